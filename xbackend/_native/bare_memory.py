"""The `DeviceMemory` and `Algebra` protocols for NumPy and CuPy arrays, which are Chainer's too."""

from typing import Any

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.devices import CPU
from xbackend._core.protocols import Array, HostArray
from xbackend._native import extension

_DTYPES = {"e": "float16", "f": "float32", "d": "float64"}


class _Algebra:
    def __init__(self, module: Any) -> None:
        self._xp = module

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def zeros(self, like: Array, dtype: str) -> Array:
        return self._xp.zeros(like.shape, dtype)

    def take(self, table: Array, rows: Array) -> Array:
        return table[rows]

    def add_rows(self, table: Array, rows: Array, values: Array) -> None:
        if self._xp is np:  # `np.add.at` takes as long as a product with hundreds of classes.
            extension.native.add_rows(table, rows, values)
        else:
            self._xp.add.at(table, rows, values)

    def activate(self, values: Array, activation: str) -> Array:
        if activation == "tanh":
            return self._xp.tanh(values, out=values)
        return self._xp.maximum(values, 0, out=values)

    def through_activation(self, gradient: Array, outputs: Array, activation: str) -> Array:
        if activation == "tanh":
            outputs *= outputs
            gradient *= self._xp.subtract(1, outputs, out=outputs)
        else:
            gradient *= outputs > 0
        return gradient

    def linear(self, inputs: Array, weight: Array, bias: Array | None) -> Array:
        outputs = inputs @ weight.T
        if bias is not None:
            outputs += bias
        return outputs

    def add_product(self, total: Array, left: Array, right: Array) -> None:
        total += left @ right


class HostMemory:
    device, platform = CPU, "cpu"
    out_of_memory: type[BaseException] = MemoryError
    _xp: Any = np
    threads = staticmethod(extension.default_threads)

    @property
    def algebra(self) -> _Algebra:
        return _Algebra(self._xp)

    def stream(self) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._xp.empty(shape, dtype)

    def empty_like(self, array: Array) -> Array:
        return self._xp.empty_like(array)

    def from_host(self, data: HostArray, dtype: str | None = None) -> Array:
        return data if dtype is None else data.astype(dtype, copy=False)

    def to_host(self, array: Array) -> HostArray:
        return array

    def dtype(self, array: Array) -> str:
        return _DTYPES[array.dtype.char]  # `dtype.name` takes several microseconds

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)


class CupyMemory(HostMemory):
    """CuPy allocates on the current GPU, so the caller makes the array's GPU current."""

    def __init__(self, array: Array) -> None:
        import cupy

        self._xp = cupy
        self.device = cupy_arrays.device_of(array)
        self.platform = "ROCm" if cupy.cuda.runtime.is_hip else "cuda"

    def stream(self) -> int:
        return self._xp.cuda.get_current_stream(self.device.index).ptr

    def from_host(self, data: HostArray, dtype: str | None = None) -> Array:
        return cupy_arrays.convert(super().from_host(data, dtype), self.device)

    def to_host(self, array: Array) -> HostArray:
        return cupy_arrays.to_numpy(array)

    def address(self, array: Array) -> int:
        return array.data.ptr


HOST = HostMemory()
