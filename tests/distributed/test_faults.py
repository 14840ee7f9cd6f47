"""Real jobs on a machine that misbehaves: frozen and suspended processes, and full disks."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from builders import toys
from processes import LOOPBACK, free_port, run_python
from watching import Script, joined, weight_after

import xbackend as xb
from xbackend._core.devices import Device
from xbackend._core.protocols.distributed import Job
from xbackend._distributed.running import Task
from xbackend._distributed.supervisor import supervise
from xbackend._distributed.world import communicator_of

pytestmark = pytest.mark.pytorch

PROMPTLY = 10
TROUBLED = Path(__file__).with_name("troubled.py")


def join(start, size, how, **options):
    port = free_port()
    options = {**LOOPBACK, "TIMEOUT": "2", **options}
    return [
        start("pytorch", "cpu", how, **joined(rank, size, port), **options) for rank in range(size)
    ]


def test_the_others_name_a_frozen_rank_0_that_serves_the_store(start):
    ranks = join(start, 3, "freeze rank 0")
    ranks[0].wait_until_training(3)
    for rank in ranks[1:]:
        assert rank.end(2 + PROMPTLY) == 1
        assert "Timed out: rank 0 does not answer" in rank.output


def test_a_rank_that_dies_is_told_from_an_error_of_ones_own(start):
    ranks = join(start, 2, "kill", TIMEOUT="60")
    assert ranks[0].wait_until_training(2).end(PROMPTLY) == 1
    assert "Another rank has died" in ranks[0].output


def test_a_suspended_job_goes_on(start):
    script = start("pytorch", "cpu,cpu", "waits_for_a_file", script=TROUBLED, TIMEOUT="3")
    script.wait_until_training(2)
    time.sleep(0.3)
    os.killpg(script.process.pid, signal.SIGSTOP)
    time.sleep(6.5)
    os.killpg(script.process.pid, signal.SIGCONT)
    time.sleep(0.8)  # The watchdog has a look while rank 0 still waits.
    (script.folder / "go").touch()
    assert script.end(PROMPTLY) == 0, script.output
    assert script.output == "2.0\n"


def test_a_rank_that_can_print_nothing_ends_after_the_timeout(start):
    ranks = join(start, 2, "hang", OUTPUT="broken")
    ranks[1].wait_until_training(2)
    assert ranks[0].end(2 + PROMPTLY) == 1


@pytest.mark.parametrize("output", ["closed", "broken", "full", "unread"])
def test_no_kind_of_output_prevents_an_exit(output):
    code = f"""
        import os, sys, time
        sys.path.append("distributed")
        from misbehaving import spoil_output
        from xbackend._distributed import signals
        with signals.accepting(grace=0.1):
            signals.listen()
            spoil_output("{output}")
            os.kill(os.getpid(), 15)
            time.sleep(600)
    """
    done = run_python(code, check=False, timeout=30)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert ("had not ended" in done.stderr) == (output != "broken")


@pytest.fixture(scope="module")
def shortages(tmp_path_factory):
    """What one job gives that runs out of memory, and then of disk space."""
    folder, function = tmp_path_factory.mktemp("job"), "runs_out_of_memory_and_disk"
    script = Script(folder, "pytorch", "cpu,cpu", function, script=TROUBLED, TIMEOUT="60")
    try:
        assert script.end(120) == 0, script.output
    finally:
        script.kill()
    return json.loads(script.output)


def test_a_job_goes_on_when_the_disk_fills(shortages):
    assert shortages["disk"] == [0, 1]


@pytest.mark.parametrize("room", [0, 300], ids=["for nothing", "for the task alone"])
def test_a_job_that_cannot_start_names_the_full_folder(tmp_path, room):
    code = f"""
        import resource, tempfile, xbackend as xb
        tempfile.gettempdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, resource.RLIM_INFINITY))
        xb.launch(repr, backend="pytorch", devices="cpu,cpu")
    """
    done = run_python(code, check=False, TMPDIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    assert done.returncode == 1
    assert f"a file in {tmp_path}" in done.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_inside_ddp_is_the_ranks_own_error(shortages):
    assert shortages["memory"] == ["OutOfMemoryError", "RuntimeError"]


@pytest.mark.parametrize("spawned", [True, False], ids=["spawned", "joined"])
def test_the_timeout_holds_while_a_rank_waits_in_the_store(start, spawned):
    if spawned:
        ranks = [start("pytorch", "cpu,cpu", "starts_lazily", script=TROUBLED, TIMEOUT="2")]
    else:
        ranks = join(start, 2, "starts_lazily", script=TROUBLED)
    ranks[-1].wait_until_training(2)
    assert ranks[0].end(2 + PROMPTLY) == 1
    assert "rank 1 did not arrive while rank 0 waited 2 s at update" in ranks[0].output


def train_and_sum(world):
    import torch

    updater = toys.updater(world)
    updater.update(toys.examples(8))
    total = communicator_of(world).sum(torch.ones(1), "a sum").item()
    size = torch.distributed.get_world_size()
    return size, total, toys.state(updater.model)["first.weight"]


def test_a_supervised_job_may_have_a_group_of_one():
    task = Task(train_and_sum, (), "pytorch", timeout=60, grace=5)
    size, total, weight = supervise(task, [xb.device("cpu")])
    assert (size, total) == (1, 1.0)
    assert weight == pytest.approx(weight_after("pytorch", 1), abs=1e-12)


def test_ranks_that_share_a_gpu_take_gloo(tmp_path, monkeypatch):
    import torch.distributed as dist

    from xbackend._backends.torch_backend import distributed

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, LOOPBACK["GLOO_SOCKET_IFNAME"])
    job = Job("xbackend", 0, 1, 0, 1, folder=str(tmp_path), shares_gpu=True)
    transport = distributed.connect(job, Device("cuda", 0), timeout=60)
    transport.start()
    try:
        assert dist.get_backend() == dist.get_backend(distributed.watched_group()) == "gloo"
    finally:
        transport.close()
