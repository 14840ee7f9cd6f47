"""The `Arrays` protocol for PyTorch."""

import functools
import math
import sys
from typing import Any

import numpy as np
import torch

from xbackend._core import nested
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import BFLOAT16_BITS, Array, HostArray

nested.FIXED_FIELDS[torch.nn.utils.rnn.PackedSequence] = ("batch_sizes",)  # always on the CPU


def is_array(obj: object) -> bool:
    return isinstance(obj, torch.Tensor)


@functools.cache
def native_device(device: Device) -> torch.device:
    return torch.device(str(device))


def _neutral_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return CPU
    if device.type == "cuda" and device.index is None:
        return Device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return Device(device.type, device.index)


def from_native_device(obj: object) -> Device | None:
    return _neutral_device(obj) if isinstance(obj, torch.device) else None


def device_of(array: torch.Tensor) -> Device:
    return _neutral_device(array.device)


def to_numpy(array: torch.Tensor) -> HostArray:
    host = array.detach().cpu()
    return (host.float() if host.dtype == torch.bfloat16 else host).numpy(force=True)


def move(array: torch.Tensor, device: Device) -> torch.Tensor:
    return array.to(native_device(device))


def _native_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, dtype if dtype == "bfloat16" else np.dtype(dtype).name)


def convert(data: Array, device: Device, dtype: Any = None) -> torch.Tensor:
    if isinstance(data, np.ndarray):
        if data.dtype.names and data.dtype == BFLOAT16_BITS:
            data = convert(data.view(np.int16), CPU).view(torch.bfloat16)
            return convert(data, device, dtype)
        # PyTorch shares no memory that is read-only, byte-swapped or oddly strided.
        odd_strides = min(data.strides, default=0) < 0 or math.gcd(*data.strides) % data.itemsize
        if odd_strides or not data.flags.writeable or not data.dtype.isnative:
            data = data.astype(data.dtype.newbyteorder("="), order="C")
        data = torch.from_numpy(data)
        if device is CPU and dtype is None:
            return data
    return data.to(native_device(device), _native_dtype(dtype))


def gpu_count() -> int:
    return torch.cuda.device_count()


def why_no_gpu() -> str:
    if torch.version.hip is not None:
        return "PyTorch sees no AMD GPU. Check `rocm-smi` and HIP_VISIBLE_DEVICES."
    if sys.platform == "darwin":
        return "A Mac has no CUDA."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build."
    return "PyTorch sees no GPU. Check `nvidia-smi`, or run `xbackend doctor`."


def seed(value: int) -> None:
    torch.manual_seed(value)
