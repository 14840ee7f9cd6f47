"""Threads, forks, memory and the fallback, each in a process of its own."""

import functools
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from ctc.cases import random_logits, random_targets, run_backend
from processes import run_python

import xbackend as xb
from xbackend._native import memory
from xbackend._native.extension import available_kernels, kernel_path

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

START = """
import os, signal, sys
import numpy as np

def status(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))

def batch(size, frames, count):
    random = np.random.default_rng(0)
    logits = random.standard_normal((size, frames, 32), np.float32)
    return logits, random.integers(1, 32, (size, count))

def in_a_fork(check):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(*lines, **variables):
    return run_python("\n".join([START, *lines]), **variables)


def test_the_native_kernel_is_built_and_is_the_default(monkeypatch):
    monkeypatch.delenv("XBACKEND_CTC_KERNEL", raising=False)
    assert kernel_path().name == available_kernels()[0] != "numpy"


def test_an_unknown_kernel_is_an_error(monkeypatch):
    monkeypatch.setenv("XBACKEND_CTC_KERNEL", "sse9")
    with pytest.raises(xb.XBackendError, match=r"'sse9'.* portable, numpy"):
        xb.ctc_loss(random_logits(1, 3, 3), [[1]])


@linux_only
@pytest.mark.parametrize("threads", [1, 3])
def test_threads_follow_the_environment_and_survive_a_fork(threads):
    run(
        "import xbackend as xb",
        "arguments, before = batch(8, 400, 50), status('Threads')",
        "loss = xb.ctc_loss(*arguments)",
        f"assert status('Threads') - before == {threads - 1}",
        f"in_a_fork(lambda: xb.ctc_loss(*arguments) == loss and status('Threads') == {threads})",
        OMP_NUM_THREADS=str(threads),
    )


@linux_only
@pytest.mark.pytorch
def test_tensors_use_the_threads_of_pytorch_except_after_a_fork():
    run(
        "import torch",
        "arguments = [torch.from_numpy(each) for each in batch(8, 400, 50)]",
        "loss = lambda: __import__('xbackend').ctc_loss(*arguments).item()",
        "torch.set_num_threads(3)",
        "torch.ones(1 << 20).exp()",
        # After a fork, LLVM's OpenMP goes back to the variable's number, and GNU's keeps the 3.
        "follows_pytorch = lambda: status('Threads') == torch.get_num_threads()",
        "in_a_fork(lambda: loss() > 0 and follows_pytorch())",  # imported only in the child
        "before, expected = status('Threads'), loss()",
        "assert status('Threads') == before",
        "in_a_fork(lambda: loss() == expected and follows_pytorch())",
        OMP_NUM_THREADS="1",
    )


@pytest.mark.pytorch
def test_the_very_first_call_can_be_a_compiled_one():
    run(
        "import torch, xbackend as xb",
        "arguments = [torch.from_numpy(each) for each in batch(2, 9, 3)]",
        "compiled = torch.compile(xb.ctc_loss, fullgraph=True, backend='eager')",
        "assert compiled(*arguments) == xb.ctc_loss(*arguments)",
    )


@pytest.mark.parametrize(("reduction", "caller"), [("sum", "attempt"), ("none", "<lambda>")])
def test_the_kernel_releases_the_gil(reduction, caller):
    arguments = random_logits(1, 8000, 8), random_targets(1, 3000, 8)
    loss = functools.partial(xb.ctc_loss, *arguments, reduction=reduction)
    loss()
    seen = []
    worker = threading.Thread(target=lambda: seen.append(loss()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that the worker gives up the GIL only of its own accord
    try:
        worker.start()
        frame = sys._current_frames().get(worker.ident)
        stopped_in = frame and frame.f_code.co_name
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert (stopped_in, len(seen)) == (caller, 1)


@linux_only
def test_a_long_utterance_needs_little_memory():
    run(
        "from xbackend._kernels import problem; from xbackend._kernels.ctc import cpu",
        "logits, targets = batch(1, 20000, 4000)",
        "long = problem.Problem(np.int32([20000]), np.int32([4000]), np.int32(targets[0]), 0)",
        "before = status('VmRSS')",
        "losses, gradient = cpu.loss_and_gradient(logits, long)",
        "assert status('VmHWM') - before < 100_000 and abs(gradient.sum(axis=2)).max() < 2e-5",
    )


@linux_only
def test_an_hour_of_speech_aligns_in_under_a_gigabyte():
    run(
        "import xbackend as xb",
        "logits, targets = batch(1, 180_000, 50_000)",
        "starts = np.arange(50_000) * 18 // 5",
        "logits[0, :, 0] += 15",
        "logits[0, starts, targets[0]] += 30",
        "assert [span.start for span in xb.ctc_align(logits, targets)[0].spans] == starts.tolist()",
        "assert status('VmHWM') < 1_000_000",
    )


def test_a_problem_that_cannot_fit_is_refused_with_its_size():
    frames, count = 1 << 28, 1 << 25
    logits = np.broadcast_to(np.zeros(3, np.float32), (1, frames, 3))
    targets = np.tile(np.int32([1, 2]), (1, count // 2))
    with pytest.raises(
        MemoryError, match=rf"needs [\d,.]+ GB for .*T={frames}.* L={count}"
    ) as caught:
        xb.ctc_align(logits, targets)
    assert isinstance(caught.value, xb.XBackendError)


def test_a_gradient_that_cannot_fit_is_refused(backend):
    shape = 4096, 4096, 1 << 16
    if backend == "chainer":
        import chainer

        logits = chainer.Variable(np.broadcast_to(np.zeros(shape[2], np.float32), shape))
    else:
        logits = (
            xb.asarray(np.zeros(shape[2], np.float32), backend=backend)
            .requires_grad_()
            .expand(shape)
        )
    with pytest.raises(
        xb.XBackendError, match=r"4,398\.05 GB for an array of shape \(4096, 4096, 65536\)"
    ):
        xb.ctc_loss(logits, np.ones((4096, 1), int))


@linux_only
def test_a_large_gradient_s_memory_is_reused_only_once_it_is_dropped(backend, monkeypatch):
    arguments = random_logits(2, 30, 9), [[1], [2]], [30, 4]
    expected = run_backend(backend, *arguments)[1]
    monkeypatch.setattr(memory, "RECYCLED_BYTES", 2000)
    monkeypatch.setattr(memory, "_spare", [])
    held = run_backend(backend, *arguments)[1][1]
    dropped = run_backend(backend, arguments[0] + np.nan, [[1], [2]])[1].ctypes.data
    reused = run_backend(backend, *arguments)[1]
    assert reused.ctypes.data == dropped
    assert np.array_equal(reused, expected) and np.array_equal(held, expected[1])


def test_a_large_workspace_is_granted_after_a_look_at_the_memory(monkeypatch):
    arguments = random_logits(2, 300, 9), random_targets(2, 50, 9)
    expected = xb.ctc_loss(*arguments)
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 1000)
    assert xb.ctc_loss(*arguments) == expected


@linux_only
@pytest.mark.parametrize(
    "membership, folder, names",
    [
        ("0::/job/step", "job", ("max", "current", "")),
        ("4:memory:/job/step", "memory/job", ("limit_in_bytes", "usage_in_bytes", "total_")),
    ],
)
def test_a_container_s_limit_counts(tmp_path, monkeypatch, membership, folder, names):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "membership").write_text(membership)
    (tmp_path / folder / f"memory.{names[0]}").write_text("9000\n")
    (tmp_path / folder / f"memory.{names[1]}").write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(
        f"{names[2]}inactive_file 20\n{names[2]}active_file 1"
    )
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    assert memory.available_bytes() == 4021


def test_with_no_compiler_the_build_succeeds_and_the_fallback_warns_once(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    checkout = Path(__file__).resolve().parents[2]
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(checkout / name, tmp_path)
    shutil.copytree(
        checkout / "xbackend", tmp_path / "xbackend", ignore=shutil.ignore_patterns("*.so")
    )
    command = [sys.executable, "setup.py", "-q", "build", "--build-lib", "built"]
    environment = {**os.environ, "CC": "no-compiler", "CXX": "no-compiler"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    done = run(
        "sys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each)]",
        "import xbackend as xb",
        "for _ in range(3): loss = xb.ctc_loss(np.zeros((1, 2, 2), np.float32), np.array([[1]]))",
        "print(loss)",
        PYTHONPATH=str(tmp_path / "built"),
        PYTHONWARNINGS="always",
    )
    assert float(done.stdout) == pytest.approx(-np.log(3 / 4))
    assert done.stderr.count("SlowPathWarning: CTC is running on NumPy") == 1
    assert "C++17 compiler" in done.stderr and "checkout" not in done.stderr
    done = run(
        "sys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each)]",
        "from xbackend._native.extension import kernel_path; print(kernel_path().reason)",
        PYTHONPATH=str(tmp_path),
    )
    assert f"imported the checkout in {tmp_path}" in done.stdout
