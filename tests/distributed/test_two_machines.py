"""A job across two network namespaces, which stand for two machines."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from jobs import mpiexec
from watching import weight_after

# This range is set aside for tests, and the namespaces have no route beyond their own link.
ADDRESSES = "198.18.0.1", "198.18.0.2"
TIMEOUT = 4


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True).stdout


@pytest.fixture
def machines():
    names = [f"xbackend-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as undo:
        try:
            for name in names:
                ip("netns", "add", name)
                undo.callback(ip, "netns", "delete", name)
            ip(*f"-n {names[0]} link add wire type veth peer wire netns {names[1]}".split())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {error}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        # The kernel takes up to a second to mark a link as running, and MPI ignores it until then.
        while not all(b"state UP" in ip("-n", name, "link", "show", "wire") for name in names):
            time.sleep(0.02)
        yield names


def on(machine):
    return shutil.which("ip"), "netns", "exec", machine, sys.executable


def start_job(start, machines, backend, how):
    if backend == "pytorch":
        torchrun = f"-m torch.distributed.run --nnodes=2 --master-addr={ADDRESSES[0]}".split()
        prefixes = [(*on(name), *torchrun, f"--node-rank={at}") for at, name in enumerate(machines)]
        return [start(backend, "cpu", how, prefix=x, TIMEOUT=str(TIMEOUT)) for x in prefixes]
    # Each rank enters its machine, and MPICH may not take the shared memory between them.
    enter = f'exec ip netns exec {machines[0][:-1]}$PMI_RANK "$@"'
    prefix = *mpiexec(2), "sh", "-c", enter, "sh", sys.executable
    wire = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "sockets", "FI_SOCKETS_IFACE": "wire"}
    return [
        start(
            backend, "cpu", how, prefix=prefix, MPIR_CVAR_NOLOCAL="1", TIMEOUT=str(TIMEOUT), **wire
        )
    ]


def test_it_trains_as_on_one_host(start, machines, backend):
    scripts = start_job(start, machines, backend, "finish")
    assert [each.end(90) for each in scripts] == [0] * len(scripts), scripts[0].output
    for facts in scripts[0].facts(2):
        np.testing.assert_allclose(facts["weight"], weight_after(backend, 3), atol=1e-12)


def test_when_the_link_is_cut_each_side_ends_and_names_the_other(start, machines, backend):
    scripts = start_job(start, machines, backend, "train")
    scripts[0].wait_until_training(2)
    time.sleep(0.3)
    ip("-n", machines[1], "link", "set", "wire", "down")
    assert all(each.end(TIMEOUT + 15) != 0 for each in scripts)
    output = "".join(each.output for each in scripts)
    print(output)
    named = {(x, y) for x, y in re.findall(r"Timed out: .*?rank (\d).*?rank (\d)", output)}
    # MPI ends the whole job as soon as one side has spoken.
    assert named == {("0", "1"), ("1", "0")} or (
        backend == "chainer" and named & {("0", "1"), ("1", "0")}
    )
