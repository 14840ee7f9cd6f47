"""SIGTERM to any or all of a job's processes, at any moment, leaves a checkpoint.

XBACKEND_TEST_SIGNALS sets the number of signals for each kind of job.
"""

import contextlib
import gc
import math
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from builders import toys
from jobs import mpiexec
from processes import LOOPBACK, run_python
from safetensors.numpy import load_file

import xbackend as xb

SCRIPT = Path(__file__).with_name("preempted.py")
SIGNALS = int(os.environ.get("XBACKEND_TEST_SIGNALS", 2))
DATA = toys.examples(2)


def is_rank_or_worker(process, ranks):
    """A fork server and the resource tracker have no job to tell, and only outlast the signal."""
    command = " ".join(process.cmdline())
    return "resource_tracker" not in command and (
        "forkserver" not in command or process.parent() not in ranks
    )


def send(script, generator, is_mpi):
    below = [x for rank in script.ranks for x in rank.children(recursive=True)]
    everyone = list({*script.ranks, *below, *[psutil.Process(script.process.pid)] * (not is_mpi)})
    if generator.random() < 0.5:
        with contextlib.suppress(psutil.Error):
            target = generator.choice([x for x in everyone if is_rank_or_worker(x, script.ranks)])
            target.terminate()
            if target not in below:
                return
            # A worker may be ending its epoch, and take the signal with it.
            with contextlib.suppress(Exception):
                script.process.wait(8)
                return
    for each in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.terminate()


@pytest.mark.timeout(120 + 30 * SIGNALS)
@pytest.mark.parametrize(
    ("backend", "size", "how"),
    [
        pytest.param(*each, marks=getattr(pytest.mark, each[0]))
        for each in [
            ("chainer", 1, "workers-spawn"),
            ("chainer", 1, "workers-forkserver"),
            ("chainer", 2, "plain-fork"),
            ("pytorch", 1, "DataLoader-forkserver"),
            ("pytorch", 2, "DataLoader-fork"),
        ]
    ],
)
def test_a_run_that_is_stopped_again_and_again_ends_on_the_same_bits(
    start, tmp_path, backend, size, how
):
    is_mpi, generator = backend == "chainer" and size > 1, random.Random(how)
    prefix = *(mpiexec(size) if is_mpi else ()), sys.executable
    devices = "cpu" if is_mpi else ",".join(["cpu"] * size)

    def run(folder, **variables):
        for each in (tmp_path / folder).glob("pid*"):
            each.unlink()
        return start(
            backend,
            devices,
            how,
            folder=folder,
            prefix=prefix,
            script=SCRIPT,
            **LOOPBACK,
            **variables,
        )

    step = 0
    for _ in range(SIGNALS):
        script = run("broken").wait_until_training(size)
        time.sleep(generator.uniform(0, 1.2))
        send(script, generator, is_mpi)
        assert script.end(30) == 0, script.output
        before, step = (
            step,
            xb.load(
                tmp_path / "broken/last", toys.layers(backend, "linear", "dropout", "linear")
            ).extra,
        )
        assert step >= before
    for script in [run(folder, LAST_STEP=str(step + 15)) for folder in ("broken", "whole")]:
        assert script.end(120) == 0, script.output
    np.testing.assert_equal(*(load_file(tmp_path / each / "last") for each in ("broken", "whole")))


def stop_in_evaluation(world):
    calls = []

    def loss_fn(model, batch):
        calls.append(1)
        if len(calls) == 3 and world.rank == world.size - 1:
            signal.raise_signal(signal.SIGTERM)
        return xb.Loss(model(batch), stats={"wer": xb.Ratio(1, 2)})

    updater = toys.updater(world, loss_fn=loss_fn)
    partial, whole = updater.evaluate([DATA] * 50), updater.evaluate([DATA])
    with pytest.raises(xb.XBackendError, match="SIGTERM: predict"):
        xb.predict(updater.model, lambda model, share: share, [[1, 2]] * 2)
    return partial, whole, len(calls)


def test_a_partial_evaluation_does_not_pass_for_a_whole_one(backend):
    partial, whole, calls = xb.launch(stop_in_evaluation, backend=backend, devices="cpu,cpu")
    assert partial.stop_requested and partial.weight == 0 and calls <= 6
    assert math.isnan(partial.loss) and math.isnan(partial.stats["wer"])
    assert (whole.stop_requested, whole.weight, whole.stats) == (True, 2, {"wer": 0.5})


@pytest.mark.pytorch
def test_a_rank_may_signal_its_own_group_and_persistent_workers_still_end():
    code = """
        import os, signal, torch, xbackend as xb

        data = torch.ones(99, 1)
        loader = torch.utils.data.DataLoader(data, num_workers=2, persistent_workers=True)

        def main(world):
            model = torch.nn.Linear(1, 1)
            updater = xb.Updater(model, xb.make_optimizer(model, "sgd", lr=0.1), lambda m, x: m(x))
            for step in updater.run(loader, collated=True):
                if step.step == 2:
                    os.killpg(0, signal.SIGTERM)
            print(step.step, step.stop_requested)

        os.setsid()
        xb.launch(main, backend="pytorch", devices="cpu")
    """
    done = run_python(code, timeout=60)
    assert done.stdout == "99 True\n" and "Error" not in done.stderr


def test_ctrl_c_while_a_worker_forks_interrupts(backend):
    code = f"""
        import multiprocessing, os, signal
        from builders import toys

        multiprocessing.set_start_method("fork")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        updater = toys.updater(toys.alone({backend!r}))
        os.register_at_fork(before=lambda: signal.raise_signal(signal.SIGINT))
        try:
            list(updater.run([toys.examples(2)] * 3, workers=1))
        except KeyboardInterrupt:
            print(updater.step, multiprocessing.active_children())
    """
    assert run_python(code).stdout == "0 []\n"


def test_a_loop_with_workers_leaves_no_descriptor_open(backend):
    updater, counts = toys.updater(toys.alone(backend)), []
    gc.disable()
    try:
        for _ in range(3):
            counts.append(psutil.Process().num_fds())
            list(updater.run([DATA] * 3, workers=2))
    finally:
        gc.enable()
    assert psutil.Process().num_fds() == counts[1] == counts[2]
