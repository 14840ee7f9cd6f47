"""Runs an operation on NumPy or CuPy arrays, for the backends whose arrays those are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.protocols import Array
from xbackend._core.protocols.operations import Backward, Operation
from xbackend._native.bare_memory import HOST, CupyMemory, HostMemory
from xbackend._operations import arguments


def memory(array: Array) -> HostMemory:
    return HOST if isinstance(array, np.ndarray) else CupyMemory(array)


def forward(
    operation: Operation, inputs: Sequence[Array], call: Any, want_gradient: bool
) -> tuple[Array, Backward]:
    for name, each in zip(operation.inputs, inputs, strict=True):
        arguments.check_dtype(each.dtype, name)
    if len(inputs) > 1:
        arguments.check_one_device(operation, list(map(cupy_arrays.device_of, inputs)))
    if isinstance(inputs[0], np.ndarray):
        return operation.forward(inputs, call, want_gradient, HOST)
    with cupy_arrays.on_device_of(inputs[0]):
        return operation.forward(inputs, call, want_gradient, CupyMemory(inputs[0]))


def gradient(operation: Operation, logits: Array, call: Any) -> Array:
    loss, later = forward(operation, [logits], call, True)
    with cupy_arrays.on_device_of(logits):
        return later.backward([logits], loss)[0]


def product_dtype(inputs: Sequence[Array]) -> str:
    """NumPy has no quick product in half precision."""
    kinds = {np.dtype(each.dtype).char for each in inputs}
    if kinds == {"e"} and cupy_arrays.is_cupy_array(inputs[0]):
        return "float16"
    return "float64" if "d" in kinds else "float32"


def draw_seed() -> Any:
    return np.random.randint(2**62, size=1, dtype=np.int64)
