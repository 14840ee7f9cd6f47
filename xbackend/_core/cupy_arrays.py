"""NumPy and CuPy arrays side by side. CuPy is optional, and imported on first need."""

import contextlib
import functools
import shutil
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from xbackend._core.cuda_support import INSTALL_CUPY
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import Array, HostArray
from xbackend.errors import DeviceError


def is_cupy_array(obj: object) -> bool:
    array_type = getattr(sys.modules.get("cupy"), "ndarray", None)
    return array_type is not None and isinstance(obj, array_type)


def _how_to_get_cupy() -> str:
    if sys.platform == "darwin":
        return ", and there is none for macOS."
    if shutil.which("rocm-smi") and not shutil.which("nvidia-smi"):
        return ". For an AMD GPU, install its build for ROCm."
    return f". {INSTALL_CUPY}"


@functools.cache
def probe_gpus() -> tuple[int, str]:
    """The number of GPUs that CuPy can use, and the cause when there is none."""
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount(), "CuPy sees no GPU. Check `nvidia-smi`."
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return 0, f"CuPy is not installed{_how_to_get_cupy()}"
        return 0, f"CuPy cannot reach a GPU ({error}). Run `xbackend doctor`."


def device_of(array: Array) -> Device:
    return Device("cuda", array.device.id) if is_cupy_array(array) else CPU


def on_device_of(array: Array) -> contextlib.AbstractContextManager[Any]:
    """CuPy computes on the current GPU, wherever the operands are."""
    if not is_cupy_array(array):
        return contextlib.nullcontext()
    return sys.modules["cupy"].cuda.Device(array.device.id)


def to_numpy(array: Array) -> HostArray:
    return array.get() if is_cupy_array(array) else np.asarray(array)


@contextlib.contextmanager
def reading(source: Any) -> Iterator[None]:
    """Order the current GPU's work in this block among that of the GPU which holds `source`.

    That must have written the array before, and may reuse its memory only afterwards.
    """
    cuda = sys.modules["cupy"].cuda if is_cupy_array(source) else None
    if cuda is None or source.device.id == cuda.Device().id:
        yield
        return
    own = cuda.get_current_stream()
    with source.device:
        theirs = cuda.get_current_stream()
        written = theirs.record()
    own.wait_event(written)
    yield
    read = own.record()
    with source.device:
        theirs.wait_event(read)


def convert(data: Array, device: Device, dtype: Any = None) -> Array:
    if device == CPU:
        return np.asarray(to_numpy(data), dtype)
    if device.type != "cuda":
        raise DeviceError(f"NumPy and CuPy arrays cannot be on {device}. Use 'cpu' or 'cuda:N'.")
    import cupy

    with cupy.cuda.Device(device.index), reading(data):
        return cupy.asarray(data if device_of(data) in (CPU, device) else data.copy(), dtype)


def from_native_device(obj: object) -> Device | None:
    cuda = sys.modules.get("cupy.cuda")
    return Device("cuda", obj.id) if cuda and isinstance(obj, cuda.Device) else None
