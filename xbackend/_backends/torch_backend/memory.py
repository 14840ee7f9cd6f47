"""The `DeviceMemory` and `Algebra` protocols, with PyTorch's allocator, stream and operations."""

import functools
import operator
from typing import Any

import torch

from xbackend._backends.torch_backend import arrays
from xbackend._core.devices import CPU
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Threads

_threads = functools.cache(Threads)


def threads() -> Threads:
    return _threads(torch.get_num_threads(), True)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Algebra:
    def cast(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.detach().to(getattr(torch, dtype))

    def zeros(self, like: torch.Tensor, dtype: str) -> torch.Tensor:
        return like.new_zeros(like.shape, dtype=getattr(torch, dtype))

    def take(self, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, rows)

    def add_rows(self, table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        # Each adds in a fixed order on its device, where the other uses atomics.
        if table.is_cpu:
            table.index_add_(0, rows, values)
        else:
            table.index_put_((rows,), values, accumulate=True)

    def activate(self, values: torch.Tensor, activation: str) -> torch.Tensor:
        return values.tanh_() if activation == "tanh" else values.relu_()

    def through_activation(
        self, gradient: torch.Tensor, outputs: torch.Tensor, activation: str
    ) -> torch.Tensor:
        if activation == "tanh":
            return torch.ops.aten.tanh_backward(gradient, outputs, grad_input=gradient)
        return torch.ops.aten.threshold_backward(gradient, outputs, 0, grad_input=gradient)

    def linear(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, weight, bias)

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total += left @ right


class TorchMemory:
    out_of_memory: type[BaseException] = torch.OutOfMemoryError
    algebra = _Algebra()
    threads = staticmethod(threads)

    def __init__(self, device: torch.device) -> None:
        self._native = device
        self.device = arrays.from_native_device(device) or CPU
        self.platform = "ROCm" if torch.version.hip and device.type == "cuda" else self.device.type

    def stream(self) -> int:
        # PyTorch's own compiled code asks this way, since `current_stream` is many times slower.
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(size=shape, dtype=getattr(torch, dtype), device=self._native)

    def from_host(self, data: HostArray, dtype: str | None = None) -> torch.Tensor:
        array = torch.from_numpy(data)
        if dtype and dtype != _name_of(array.dtype):  # Cast first: not every device has float64.
            array = array.to(getattr(torch, dtype))
        return array if self.device is CPU else array.to(self._native)

    def to_host(self, array: torch.Tensor) -> HostArray:
        is_plain = self.device is CPU and array.dtype is not torch.bfloat16
        return array.numpy(force=True) if is_plain else arrays.to_numpy(array)

    def dtype(self, array: torch.Tensor) -> str:
        return _name_of(array.dtype)

    # A loss calls these a dozen times, so they have no Python of their own.
    address: Any = staticmethod(operator.methodcaller("data_ptr"))
    strides: Any = staticmethod(operator.methodcaller("stride"))
    empty_like: Any = staticmethod(torch.empty_like)


_memory_on = functools.cache(TorchMemory)
_HOST = TorchMemory(torch.device("cpu"))


def memory_of(array: torch.Tensor) -> TorchMemory:
    return _HOST if array.is_cpu else _memory_on(array.device)
