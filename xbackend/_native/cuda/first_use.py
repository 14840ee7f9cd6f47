"""Decides how a device computes a loss: by its CUDA kernels once they prove right, else the CPU."""

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xbackend._core.devices import Device
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._native.cuda import compiler
from xbackend._native.cuda.module import GRADIENT_TOLERANCE, Module
from xbackend.errors import ArgumentError, KernelError, SlowPathWarning

_CHOICE = "XBACKEND_CTC_GPU"


@dataclass(frozen=True)
class GpuPath:
    """How one device computes one loss for one dtype."""

    module: Module | None  # None: through the host
    cause: str = ""  # why there is none, with the fix; "" if the user chose the host
    faulty: bool = False  # the kernel should work here, and does not


_paths: dict[tuple[str, Device, str], GpuPath] = {}
_warned: set[str] = set()
_first_use = threading.Lock()


def _user_chose_host() -> bool:
    choice = os.environ.get(_CHOICE) or "cuda"
    if choice not in ("cuda", "host"):
        raise ArgumentError(f"${_CHOICE} is {choice!r}. Set it to 'cuda' or 'host', or unset it.")
    return choice == "host"


def _may_pass(error: Exception, memory: DeviceMemory) -> bool:
    """Whether it is of the moment: a lack of memory, a graph's capture, or the framework's own."""
    if isinstance(error, KernelError):
        return "capture" in str(error).lower()
    return isinstance(error, (MemoryError, RuntimeError, memory.out_of_memory))


@dataclass(frozen=True)
class Program:
    """One loss's CUDA source.

    Attributes:
        title: The loss's name at the start of a sentence.
        load: It compiles the kernels for a GPU's index and a dtype.
        check: It raises KernelError unless they agree with the CPU's on a small problem.
    """

    title: str
    load: Callable[[int, str], Module]
    check: Callable[[Module, DeviceMemory, str], None]

    def _find_path(self, memory: DeviceMemory, dtype: str) -> GpuPath:
        if _user_chose_host():
            return GpuPath(None)
        if memory.platform != "cuda":
            accept = f"Set {_CHOICE}=host to accept that without a warning."
            return GpuPath(None, f"There is no kernel for {memory.platform} devices. {accept}")
        build = compiler.build()
        if build is None or build.failure:
            lack = (
                f"NVRTC is missing: {build.failure}" if build else "cuda-bindings is not installed"
            )
            return GpuPath(None, f"{lack.rstrip('.')}. {compiler.INSTALL}")
        try:
            module = self.load(memory.device.index or 0, dtype)
            self.check(module, memory, dtype)
        except Exception as error:
            if _may_pass(error, memory):
                raise  # It says nothing about the kernel, so the next call tries again.
            kind = "" if isinstance(error, KernelError) else f"{type(error).__name__}: "
            detail = f"{kind}{error}".rstrip(".")
            return GpuPath(None, f"The CUDA kernel failed its check. {detail}.", faulty=True)
        return GpuPath(module)

    def path_of(self, memory: DeviceMemory, dtype: str) -> GpuPath:
        """The first call for a device and dtype compiles the kernels and checks them."""
        key = self.title, memory.device, dtype
        if (path := _paths.get(key)) is None:
            with _first_use:
                path = _paths[key] = _paths.get(key) or self._find_path(memory, dtype)
        return path

    def module_for(self, memory: DeviceMemory, dtype: str) -> Module | None:
        """The kernels of `path_of`. If a GPU has none, it warns once for each cause."""
        if memory.platform == "cpu":
            return None
        path = self.path_of(memory, dtype)
        if path.cause and path.cause not in _warned:
            warnings.warn(
                f"{self.title} on {memory.device} copies the logits to the CPU, which is slower. "
                f"{path.cause} `xbackend doctor` says more.",
                SlowPathWarning,
                stacklevel=2,
            )
            _warned.add(path.cause)  # not reached when the warning is an error, so it stays one
        return path.module


def require_agreement(
    found: tuple[HostArray, HostArray], true: tuple[HostArray, HostArray], dtype: str
) -> None:
    """Each pair is the losses and the gradient: a GPU's, and the CPU's in float64."""
    if not np.allclose(found[0], true[0], rtol=1e-5, atol=0):
        raise KernelError(f"Its losses are {found[0]}, the CPU's {true[0]}.")
    if not (error := np.abs(found[1] - true[1]).max()) <= GRADIENT_TOLERANCE[dtype]:
        raise KernelError(f"Its gradient differs from the CPU's by {error:.1e}.")
