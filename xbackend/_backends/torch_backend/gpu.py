"""The `Gpu` protocol for PyTorch: what its build can do, and its memory."""

import functools
import operator
from typing import Any

import torch

from xbackend._backends.torch_backend import arrays
from xbackend._core.cuda_support import Build
from xbackend._core.devices import CPU
from xbackend._core.protocols import HostArray


def _nccl_version() -> str | None:
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()[:3]))


def build() -> Build:
    title = f"PyTorch {torch.__version__}"
    replace = "Install another build of PyTorch: https://pytorch.org/get-started/locally/"
    if torch.version.cuda is None:
        # A build for ROCm has RCCL under NCCL's name.
        return Build(title, replace=replace, nccl=_nccl_version() if torch.version.hip else None)
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    targets = tuple(torch.cuda.get_arch_list())
    return Build(
        title, (major, minor), targets, replace, nccl=_nccl_version(), install_nccl=replace
    )


def trial_model(values: HostArray) -> torch.nn.Module:
    """A model for the doctor to train, whose one parameter is `logits`."""
    model = torch.nn.Module()
    model.logits = torch.nn.Parameter(torch.tensor(values))
    return model


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class TorchMemory:
    """The `DeviceMemory` protocol, with PyTorch's allocator and current stream."""

    out_of_memory: type[BaseException] = torch.OutOfMemoryError

    def __init__(self, device: torch.device) -> None:
        self._native = device
        self.device = arrays.from_native_device(device) or CPU
        self.platform = "ROCm" if torch.version.hip and device.type == "cuda" else self.device.type

    def stream(self) -> int:
        # PyTorch's own compiled code asks this way, since `current_stream` is many times slower.
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(size=shape, dtype=getattr(torch, dtype), device=self._native)

    def from_host(self, data: HostArray, dtype: str) -> torch.Tensor:
        # Cast first: not every device has float64.
        return torch.from_numpy(data).to(getattr(torch, dtype)).to(self._native)

    def to_host(self, array: torch.Tensor) -> HostArray:
        return arrays.to_numpy(array)

    def dtype(self, array: torch.Tensor) -> str:
        return _name_of(array.dtype)

    # A loss calls these a dozen times, so they have no Python of their own.
    address: Any = staticmethod(operator.methodcaller("data_ptr"))
    strides: Any = staticmethod(operator.methodcaller("stride"))
    empty_like: Any = staticmethod(torch.empty_like)


_memory_on = functools.cache(TorchMemory)


def memory(array: torch.Tensor) -> TorchMemory:
    return _memory_on(array.device)
