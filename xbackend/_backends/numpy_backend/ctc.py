"""The `Ctc` protocol for bare NumPy and CuPy arrays, which have no autograd."""

import sys

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.protocols import Array
from xbackend._core.protocols.ctc import LossArguments
from xbackend._ctc import arguments, decoding
from xbackend._ctc.forward_backward import of_bare_array, posteriors_of_bare_array
from xbackend._native.extension import default_threads

fetch = arguments.fetch_bare_arrays
posteriors = posteriors_of_bare_array
constant = cupy_arrays.convert
best_classes = decoding.best_classes
threads = default_threads


def takes(kind: type) -> bool:
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", np.ndarray)
    return issubclass(kind, np.ndarray | cupy_array)


def loss(logits: Array, call: LossArguments) -> Array:
    return of_bare_array(logits, call, False)[0]
