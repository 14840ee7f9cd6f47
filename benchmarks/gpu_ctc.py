"""CTC loss and gradient on one GPU, side by side with PyTorch's own kernel and with cuDNN's.

    python benchmarks/gpu_ctc.py [--device cuda:0] [--dtype float16]

A time is the median wall-clock time of a call, Python and validation included.
"""

import argparse
import statistics
import time
import warnings

import numpy as np
import torch
from ctc import SHAPES
from ctc_contenders import Batch

import xbackend as xb
from xbackend._core import registry
from xbackend.errors import SlowPathWarning

CALL_OVERHEAD = (1, 20, 5, 28)
OURS = "xbackend, PyTorch"


def on_torch(batch, device, dtype, loss_function):
    logits = xb.asarray(batch.logits, backend="pytorch", device=device, dtype=dtype)
    logits.requires_grad_()

    def run():
        logits.grad = None
        loss_function(logits).backward()
        return logits.grad

    return run


def xbackend_torch(batch, device, dtype):
    return on_torch(batch, device, dtype, lambda x: xb.ctc_loss(x, *batch.rest, reduction="sum"))


def xbackend_chainer(batch, device, dtype):
    if dtype == "bfloat16" or not registry.is_installed("chainer"):
        return None
    import chainer

    logits = chainer.Variable(
        xb.asarray(batch.logits, backend="chainer", device=device, dtype=dtype)
    )

    def run():
        logits.cleargrad()
        xb.ctc_loss(logits, *batch.rest, reduction="sum").backward()
        return logits.grad

    return run


def torch_loss(logits, targets, lengths):
    scores = logits.log_softmax(2, dtype=torch.float32).transpose(0, 1)
    return torch.nn.functional.ctc_loss(scores, targets, *lengths, reduction="none")


def torch_native(batch, device, dtype):
    """Padded int64 targets on the GPU rule cuDNN out, and lengths in tuples need no copy."""
    targets = xb.asarray(batch.targets, backend="pytorch", device=device)
    lengths = [tuple(each.tolist()) for each in batch.rest[1:]]
    return on_torch(batch, device, dtype, lambda x: torch_loss(x, targets, lengths).sum())


def torch_cudnn(batch, device, dtype):
    """PyTorch chooses cuDNN only for flat int32 targets on the host, of under 256 labels each."""
    targets = torch.tensor(batch.targets.ravel(), dtype=torch.int32)
    lengths = [tuple(each.tolist()) for each in batch.rest[1:]]
    sample = xb.asarray(batch.logits, backend="pytorch", device=device).requires_grad_()
    if "Cudnn" not in torch_loss(sample, targets, lengths).grad_fn.name():
        return None
    return on_torch(batch, device, dtype, lambda x: torch_loss(x, targets, lengths).sum())


CONTENDERS = {
    OURS: xbackend_torch,
    "xbackend, Chainer": xbackend_chainer,
    "PyTorch native": torch_native,
    "cuDNN": torch_cudnn,
}


def milliseconds(runs, wait, rounds, calls):
    """Rounds take turns, so that a change of clock speed reaches every contender."""
    times = {name: [] for name in runs}
    for _ in range(1 + rounds):
        for name, run in runs.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            wait()
            times[name].append(1e3 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def true_gradient(batch, dtype):
    logits = xb.asarray(batch.logits, backend="pytorch", dtype=dtype).double().requires_grad_()
    scores = logits.log_softmax(2).transpose(0, 1)
    torch.nn.functional.ctc_loss(scores, *map(torch.tensor, batch.rest), reduction="sum").backward()
    return logits.grad.numpy()


def report(shape, device, dtype, rounds, calls):
    batch = Batch.random(*shape)
    made = {name: make(batch, device, dtype) for name, make in CONTENDERS.items()}
    runs = {name: run for name, run in made.items() if run}
    truth = true_gradient(batch, dtype)
    errors = {name: np.abs(xb.to_numpy(run()) - truth).max() for name, run in runs.items()}
    times = milliseconds(runs, lambda: torch.cuda.synchronize(device.index), rounds, calls)
    for name in CONTENDERS:
        figures = "cannot run this | | "
        if name in runs:
            figures = f"{times[name]:.3f} | {times[name] / times[OURS]:.2f} | {errors[name]:.0e}"
        print(f"| {', '.join(map(str, shape))} | {name} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=xb.device, default="cuda:0")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calls", type=int, default=20, help="in each round")
    options = parser.parse_args()
    warnings.simplefilter("error", SlowPathWarning)  # the host's time must not pass for the GPU's
    try:
        xb.asarray([0.0], backend="pytorch", device=options.device)
    except xb.XBackendError as error:
        parser.error(str(error))
    print(
        f"{torch.cuda.get_device_name(options.device.index)}, PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, {options.dtype}\n\n"
        "| B, T, L, V | CTC | ms | times xbackend's | gradient error |\n|---|---|---|---|---|"
    )
    for shape in (*SHAPES, CALL_OVERHEAD):
        report(shape, options.device, options.dtype, options.rounds, options.calls)


if __name__ == "__main__":
    main()
