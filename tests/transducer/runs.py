"""Runs the transducer losses and their gradients on NumPy or CuPy arrays, with no autograd."""

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._operations import bare
from xbackend._transducer import joint
from xbackend._transducer.forward_backward import TRANSDUCER_LOSS
from xbackend._transducer.objective import TransducerArguments

DEFAULTS = {
    "blank": 0,
    "durations": None,
    "sigma": 0.0,
    "fastemit": 0.0,
    "delay_penalty": 0.0,
    "clamp": None,
    "reduction": "none",
    "infeasible": "inf",
    "ignore_id": -1,
    "normalize": True,
}

OPTIONS = {
    "RNN-T": {},
    "blank last": {"blank": -1},
    "FastEmit and clamp": {"fastemit": 0.5, "clamp": 0.2},
    "delay": {"delay_penalty": 0.3},
    "scores as they are": {"normalize": False, "fastemit": 0.1},
    "TDT": {"durations": [0, 1, 2], "sigma": 0.05},
    "TDT with everything": {"durations": [3, 1], "fastemit": 0.3, "delay_penalty": -0.2},
    "TDT as it is": {"durations": [0, 2, 9], "sigma": 0.1, "normalize": False},
}


def run(inputs, targets, frames=None, incoming=1.0, xp=np, **options):
    """The losses, and each input's gradient. One input is logits, and more are a joiner's."""
    operation = {1: TRANSDUCER_LOSS, 3: joint.WITHOUT_BIAS, 4: joint.WITH_BIAS}[len(inputs)]
    inputs = list(map(xp.asarray, inputs))
    options = DEFAULTS | {"product_dtype": bare.product_dtype(inputs)} | options
    call = TransducerArguments(targets, frames, None, **options)
    losses, later = bare.forward(operation, inputs, call, True)
    gradients = later.backward(inputs, xp.asarray(np.full(losses.shape, incoming, losses.dtype)))
    return cupy_arrays.to_numpy(losses), list(map(cupy_arrays.to_numpy, gradients))


def ragged(frames, counts, classes, dtype="float64", durations=None, blank=0, seed=0, **_):
    """Logits whose padding is NaN, and targets."""
    random = np.random.default_rng(seed)
    labels = np.setdiff1d(range(classes), [blank % classes])
    targets = [random.choice(labels, count).tolist() for count in counts]
    shape = len(frames), max(frames), max(counts) + 1, classes + len(durations or ())
    logits = (2 * random.standard_normal(shape)).astype(dtype)
    for row, length, count in zip(logits, frames, counts, strict=True):
        row[length:], row[:, count + 1 :] = np.nan, np.nan
    return logits, targets


def ragged_joiner(frames, counts, units, classes, dtype="float64", **options):
    """A joiner's four arrays, whose padding is NaN, and targets."""
    random, (logits, targets) = np.random.default_rng(1), ragged(frames, counts, classes, **options)
    shapes = [(*logits.shape[:2], units), (len(frames), logits.shape[2], units)]
    shapes += [(logits.shape[3], units), (logits.shape[3],)]
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    for b, (length, count) in enumerate(zip(frames, counts, strict=True)):
        arrays[0][b, length:], arrays[1][b, count + 1 :] = np.nan, np.nan
    arrays[2] /= units**0.5
    return arrays, targets
