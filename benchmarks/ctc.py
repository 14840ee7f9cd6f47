"""Times the CTC loss and gradient against PyTorch's, Chainer's and optax's, and prints Markdown.

It needs both frameworks. `pip install jax optax` adds optax, and --chart needs matplotlib.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import statistics
import time
import types
from pathlib import Path
from unittest import mock

SHAPES = [
    (64, 150, 40, 28),
    (32, 150, 20, 5000),
    (32, 400, 80, 500),
    (16, 800, 250, 32),
    (2, 4000, 800, 32),
]
clock = time.perf_counter


def burst(run, between=None, seconds=0.15):
    """The median time of `run` in ms, over at least `seconds`."""
    times, deadline = [], clock() + seconds
    while clock() < deadline:
        if between:
            between()
        start = clock()
        run()
        times.append(1000 * (clock() - start))
    return statistics.median(times)


def race(runs, surroundings=None, rounds=5):
    """Each run's best burst. The runs take turns, so that a busy spell hits them all alike."""
    bursts = {name: [] for name in runs}
    for run in runs.values():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.02)  # until the last library's threads stop spinning
            with (surroundings or {}).get(name, contextlib.nullcontext)() as between:
                bursts[name].append(burst(run, between))
    return {name: min(times) for name, times in bursts.items()}


def print_table(title, rows):
    def cell(value):
        if isinstance(value, str):
            return value
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"

    names = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| B, T, L, V | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for label, row in rows.items():
        print(f"| {label} | {' | '.join(cell(row[name]) for name in names)} |", flush=True)


def label(shape):
    return ", ".join(map(str, shape))


def against_peers(options):
    import ctc_contenders as contenders

    ours = {
        "xbackend on PyTorch": contenders.xbackend_torch,
        "xbackend on Chainer": contenders.xbackend_chainer,
    }
    peers = {"PyTorch": contenders.torch_own, "Chainer": contenders.chainer_own}
    if importlib.util.find_spec("optax"):
        peers["optax"] = contenders.optax_jitted
    else:
        print("optax is not installed, so it is left out.")
    cases = {
        label(shape): (shape, False) for shape in [*SHAPES, (1, 4000, 800, 32), (1, 20, 5, 10)]
    }
    cases |= {f"{label(shape)}, ragged": (shape, True) for shape in SHAPES[:4]}
    rows = {}
    for name, (shape, ragged) in cases.items():
        batch = contenders.Batch.random(*shape, ragged=ragged)
        makers = {**ours, "drop-in": contenders.xbackend_drop_in, **peers}
        times = race({each: make(batch) for each, make in makers.items()})
        slower = max(times[each] for each in ours)
        rows[name] = {
            **times,
            "over PyTorch": f"{times['PyTorch'] / slower:.1f}x",
            "over the fastest": f"{min(times[each] for each in peers) / slower:.1f}x",
        }
    print_table("Loss and gradient, ms. The ratios are for the slower of xbackend's two.", rows)
    if options.chart:
        from ctc_chart import draw

        draw({label(shape): rows[label(shape)] for shape in SHAPES}, [*ours, *peers], options.chart)


def whole_step(options):
    """Forward, backward and Adam, with a Transformer encoder of 6 layers and a width of 256."""
    import torch
    from torch import nn

    import xbackend as xb

    def after_log_softmax(loss):
        return lambda x, *rest: loss(x.log_softmax(2).transpose(0, 1), *rest)

    losses = {
        "PyTorch's loss": after_log_softmax(nn.functional.ctc_loss),
        "drop-in": after_log_softmax(xb.dropin.torch_functional.ctc_loss),
        "ctc_loss": xb.ctc_loss,
    }

    def step(model, optimizer, loss, x, *rest):
        optimizer.zero_grad()
        loss(model(x), *rest).backward()
        optimizer.step()

    rows = {}
    for shape in (8, 200, 80, 32), (8, 200, 25, 5000):
        batch, frames, labels, classes = shape
        layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(6))
        model = nn.Sequential(*layers, nn.Linear(256, classes))
        optimizer = torch.optim.Adam(model.parameters(), 1e-6)
        inputs = torch.randn(batch, frames, 256), torch.randint(1, classes, (batch, labels))
        inputs += torch.full((batch,), frames), torch.full((batch,), labels)
        runs = {k: functools.partial(step, model, optimizer, v, *inputs) for k, v in losses.items()}
        times = race(runs, rounds=20)
        saved = 1 - times["ctc_loss"] / times["PyTorch's loss"]
        rows[label(shape)] = {**times, "saved": f"{saved:.0%}"}
    print_table("A whole training step, ms.", rows)


def variants(options):
    import ctc_contenders as contenders
    import torch

    import xbackend as xb
    from xbackend._native.extension import available_kernels

    @contextlib.contextmanager
    def on_kernel(name):
        with mock.patch.dict(os.environ, XBACKEND_CTC_KERNEL=name):
            yield

    @contextlib.contextmanager
    def on_one_thread():
        torch.set_num_threads(1)
        yield
        torch.set_num_threads(options.threads)

    square = torch.ones(400, 400)
    surroundings = {name: functools.partial(on_kernel, name) for name in available_kernels()}
    surroundings["one thread"] = on_one_thread
    surroundings["after a matmul"] = lambda: contextlib.nullcontext(lambda: square @ square)
    rows = {}
    for shape in [*SHAPES, (64, 100, 20, 12)]:  # the last has fewer classes than AVX-512 has lanes
        batch = contenders.Batch.random(*shape)
        time_major = dataclasses.replace(batch, logits=batch.logits.swapaxes(0, 1).copy())
        runs = dict.fromkeys(surroundings, contenders.xbackend_torch(batch))
        runs["TBV"] = contenders.on_torch(time_major, functools.partial(xb.ctc_loss, layout="TBV"))
        runs["loss * 0.3"] = contenders.on_torch(batch, lambda *each: xb.ctc_loss(*each) * 0.3)
        runs["float64"] = contenders.xbackend_torch(
            dataclasses.replace(batch, logits=batch.logits.astype("f8"))
        )
        runs["no gradient"] = functools.partial(
            xb.ctc_loss, torch.tensor(batch.logits), *batch.rest
        )
        rows[label(shape)] = race(runs, surroundings)
    print_table("xbackend on PyTorch, ms.", rows)


def gpu_host_time(options):
    """CPU tensors are sent down the GPU's path, to a driver whose calls do nothing."""
    import ctc_contenders as contenders
    import torch

    from xbackend._backends.torch_backend.memory import memory_of
    from xbackend._kernels.ctc import cuda
    from xbackend._native.cuda.first_use import GpuPath, Program
    from xbackend._native.cuda.module import Module

    calls = "CUstream cuCtxPushCurrent cuCtxPopCurrent cuStreamIsCapturing cuMemcpyHtoDAsync"
    stubs = dict.fromkeys([*calls.split(), "cuLaunchKernel"], lambda *arguments: (0,))
    module = Module.__new__(Module)
    vars(module).update(
        _driver=types.SimpleNamespace(**stubs), _context=None, _kernels=dict.fromkeys(cuda.KERNELS)
    )
    batch = contenders.Batch.random(1, 20, 5, 10)
    with (
        mock.patch.multiple(memory_of(torch.empty(0)), platform="cuda", stream=lambda: 0),
        mock.patch.object(Program, "_find_path", lambda *arguments: GpuPath(module)),
    ):
        makers = {"xbackend": contenders.xbackend_torch, "PyTorch": contenders.torch_own}
        times = race({name: make(batch) for name, make in makers.items()})
    title = "Our host time for a GPU, beside a whole call of PyTorch's on the CPU, ms."
    print_table(title, {"1, 20, 5, 10": times})


def accuracy(options):
    import ctc_contenders as contenders

    makers = {
        "xbackend": contenders.xbackend_torch,
        "drop-in": contenders.xbackend_drop_in,
        "PyTorch": contenders.torch_own,
    }
    rows = {}
    for shape in [*SHAPES, (1, 10000, 1000, 32)]:
        batch = contenders.Batch.random(*shape)
        exact = contenders.torch_own(
            dataclasses.replace(batch, logits=batch.logits.astype("f8"))
        )()[1]
        rows[label(shape)] = {
            name: f"{(make(batch)()[1] - exact).abs().max() * shape[0]:.1e}"
            for name, make in makers.items()
        }
    print_table("Largest error in the float32 gradient of the summed loss, against float64.", rows)

    rows = {}
    for shape in [
        (1, 200, 25, 30),
        (1, 200, 25, 5000),
        (1, 10000, 1000, 30),
        (1, 10000, 500, 5000),
    ]:
        row = rows[label(shape)] = {}
        for margin in (10, 15, 20, 25):
            batch = contenders.Batch.converged(*shape, margin)
            wide = dataclasses.replace(batch, logits=batch.logits.astype("f8"))
            exact = contenders.torch_own(wide)()[1]
            errors = [(make(batch)()[1] - exact).norm() / exact.norm() for make in makers.values()]
            row[f"margin {margin}"] = " / ".join(f"{error:.0e}" for error in errors)
    print_table(f"A converged model: the gradient's relative L2 error, {' / '.join(makers)}.", rows)


def awkward_inputs(options):
    import ctc_contenders as contenders

    rows = {}
    makers = {"xbackend": contenders.xbackend_torch, "PyTorch": contenders.torch_own}
    for shape in [SHAPES[0], (16, 400, 80, 500), (8, 800, 250, 32), SHAPES[-1]]:
        for name, batch in contenders.Batch.awkward(*shape).items():
            times = race({each: make(batch) for each, make in makers.items()}, rounds=3)
            row = rows[f"{label(shape)}: {name}"] = times
            if name.endswith("plain"):
                plain = times["xbackend"]
            row["over plain"] = times["xbackend"] / plain
    print_table("Masks and diverged logits, ms.", rows)


def measure_memory(name, shape):
    """The time of one call, and what it adds to the peak of a fresh process. Linux only."""
    import ctc_contenders as contenders

    def kilobytes(field):
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

    make = getattr(contenders, name)
    make(contenders.Batch.random(1, 200, 20, shape[3]))()
    run = make(contenders.Batch.random(*shape))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = kilobytes("VmRSS:"), time.perf_counter()
    run()
    return {
        "seconds": time.perf_counter() - start,
        "MB added": (kilobytes("VmHWM:") - before) * 1024 / 1e6,
    }


def long_inputs(options):
    rows = {}
    for title, name, shape in [
        ("loss and gradient", "xbackend_torch", (1, 20_000, 4000, 32)),
        ("PyTorch's own", "torch_own", (1, 20_000, 4000, 32)),
        ("alignment", "xbackend_alignment", (1, 180_000, 50_000, 32)),
    ]:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            rows[f"{label(shape)}: {title}"] = process.apply(measure_memory, (name, shape))
    print_table("Long inputs.", rows)


def describe_machine(threads):
    import xbackend._native.extension as extension

    processor = platform.processor()
    with contextlib.suppress(OSError):
        processor = (
            Path("/proc/cpuinfo").read_text().partition("model name\t: ")[2].partition("\n")[0]
        )
    packages = [
        name
        for name in ("numpy", "torch", "chainer", "jax", "optax")
        if importlib.util.find_spec(name)
    ]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{processor}, {threads} threads, {extension.kernel_path().name} kernel")
    print(f"Python {platform.python_version()}, {versions}")


def main():
    parts = {
        "peers": against_peers,
        "step": whole_step,
        "variants": variants,
        "host": gpu_host_time,
        "accuracy": accuracy,
        "awkward": awkward_inputs,
        "long": long_inputs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="where to draw the comparison")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with --threads 1"
    )
    options = parser.parse_args()
    if options.cpu_time:
        global clock
        clock = time.process_time

    # Before any library loads. JAX has no setting for its threads, so it is held by the cores.
    os.environ.update(OMP_NUM_THREADS=str(options.threads), JAX_PLATFORMS="cpu")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    describe_machine(options.threads)
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
