"""The `Operations` protocol for bare NumPy and CuPy arrays, which have no autograd."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.protocols import Array
from xbackend._core.protocols.operations import Operation
from xbackend._ctc import decoding
from xbackend._native.extension import default_threads
from xbackend._operations import arguments, bare

memory = bare.memory
inference = contextlib.nullcontext
gradient = bare.gradient
product_dtype = bare.product_dtype
draw_seed = bare.draw_seed
fetch = arguments.fetch_bare_arrays
constant = cupy_arrays.convert
best_classes = decoding.best_classes
threads = default_threads


def takes(kind: type) -> bool:
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", np.ndarray)
    return issubclass(kind, np.ndarray | cupy_array)


def apply(operation: Operation, inputs: Sequence[Array], call: Any) -> Array:
    return bare.forward(operation, inputs, call, False)[0]


def unwrap(array: Array) -> Array:
    return array


wrap = unwrap
