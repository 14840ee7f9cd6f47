"""The `Arrays` protocol for Chainer, whose inputs are bare NumPy and CuPy arrays."""

from typing import Any

import chainer
from chainer import functions

from xbackend._core import cupy_arrays
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import Array, HostArray
from xbackend.errors import ArgumentError, DeviceError


def is_array(obj: object) -> bool:
    return isinstance(obj, chainer.Variable)


def native_device(device: Device) -> chainer.backend.Device:
    if device == CPU:
        return chainer.backend.CpuDevice()
    if device.type != "cuda":
        raise DeviceError(f"Chainer has no device {device}. Use 'cpu' or 'cuda:N'.")
    return chainer.backend.GpuDevice.from_device_id(device.index)


def _neutral_device(device: chainer.backend.Device) -> Device:
    if device.name == "@numpy":
        return CPU
    if device.name.startswith("@cupy:"):
        return Device("cuda", int(device.name.partition(":")[2]))
    raise DeviceError(f"Chainer's device {device.name} is not supported. Use @numpy or @cupy:N.")


def from_native_device(obj: object) -> Device | None:
    return _neutral_device(obj) if isinstance(obj, chainer.backend.Device) else None


def device_of(array: chainer.Variable) -> Device:
    if isinstance(array, chainer.Parameter) and not array.is_initialized:
        return _neutral_device(array._initial_device)
    return _neutral_device(array.device)


def to_numpy(array: chainer.Variable) -> HostArray:
    if array.array is None:
        raise ArgumentError(
            f"The variable {array.name!r} has no data yet. Run the model once to shape it."
        )
    return cupy_arrays.to_numpy(array.array)


def move(array: chainer.Variable, device: Device) -> chainer.Variable:
    return array if device_of(array) == device else functions.copy(array, native_device(device))


def convert(data: Array, device: Device, dtype: Any = None) -> Array:
    if isinstance(dtype, str) and dtype == "bfloat16":
        raise ArgumentError("Chainer has no bfloat16. Use float32 or float16.")
    if is_array(data):
        moved = move(data, device)
        return moved if dtype is None else functions.cast(moved, dtype)
    return native_device(device).send(data if dtype is None else data.astype(dtype, copy=False))


def gpu_count() -> int:
    # chainer.backends.cuda.available is true whenever CuPy imports, even with no driver.
    return cupy_arrays.probe_gpus()[0]


def why_no_gpu() -> str:
    return cupy_arrays.probe_gpus()[1]


def seed(value: int) -> None:
    """Chainer draws from NumPy and CuPy, and has no generator of its own."""
