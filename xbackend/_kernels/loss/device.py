"""Decides how a device computes the loss: by the CUDA kernel once it proves right, else the CPU."""

import os
import threading
import warnings
from dataclasses import dataclass

import numpy as np

from xbackend._core.devices import Device
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.ctc import DeviceMemory
from xbackend._kernels.loss import cpu, cuda
from xbackend._kernels.problem import Problem
from xbackend._native.cuda import compiler
from xbackend._native.cuda.module import Module
from xbackend.errors import ArgumentError, KernelError, SlowPathWarning

_CHOICE = "XBACKEND_CTC_GPU"
# Half precision rounds a gradient of up to 2 in steps of 2^-10, and bfloat16 in steps of 2^-7.
_GRADIENT_TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-9}


@dataclass(frozen=True)
class GpuPath:
    """How one device computes CTC for one dtype."""

    module: Module | None  # None: through the host
    cause: str = ""  # why there is none, with the fix; "" if the user chose the host
    faulty: bool = False  # the kernel should work here, and does not


_paths: dict[tuple[Device, str], GpuPath] = {}
_warned: set[str] = set()
_first_use = threading.Lock()


def _check_problem() -> tuple[HostArray, Problem]:
    """Small, yet with several warps, two strips, repeats, padding and the float64 path."""
    random = np.random.default_rng(0)
    frame_counts, label_counts = np.array([[600, 37, 9, 12], [520, 11, 0, 3]], np.int32)
    labels = random.integers(1, 131, label_counts.sum(), dtype=np.int32)
    labels[1] = labels[0]
    logits = 2 * random.standard_normal((4, 600, 131))
    logits[3, :, labels[-1]] = -(2.0**21)  # which float16 makes -inf
    return logits, Problem(frame_counts, label_counts, labels, blank=0)


def _check_against_cpu(module: Module, memory: DeviceMemory, dtype: str) -> None:
    host_logits, problem = _check_problem()
    scale = np.array([1.0, -2.0, 0.5, 1.5])
    with np.errstate(over="ignore"):
        logits = memory.from_host(host_logits, dtype)
    kernel = cuda.CudaLoss(module, memory, problem)
    losses = kernel.forward(logits, True)
    gradient = kernel.backward(logits, memory.from_host(scale, cuda.loss_dtype(dtype)))
    true_losses, true_gradient = cpu.loss_and_gradient(
        memory.to_host(logits).astype(np.float64), problem
    )
    assert true_gradient is not None
    if not np.allclose(memory.to_host(losses), true_losses, rtol=1e-5, atol=0):
        raise KernelError(f"Its losses are {memory.to_host(losses)}, the CPU's {true_losses}.")
    error = np.abs(memory.to_host(gradient) - scale[:, None, None] * true_gradient).max()
    if not error <= _GRADIENT_TOLERANCE[dtype]:
        raise KernelError(f"Its gradient differs from the CPU's by {error:.1e}.")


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


def _find_path(memory: DeviceMemory, dtype: str) -> GpuPath:
    if _user_chose_host():
        return GpuPath(None)
    if memory.platform != "cuda":
        accept = f"Set {_CHOICE}=host to accept that without a warning."
        return GpuPath(None, f"There is no kernel for {memory.platform} devices. {accept}")
    build = compiler.build()
    if build is None or build.failure:
        lack = f"NVRTC is missing: {build.failure}" if build else "cuda-bindings is not installed"
        return GpuPath(None, f"{lack.rstrip('.')}. {compiler.INSTALL}")
    try:
        module = cuda.load(memory.device.index or 0, dtype)
        _check_against_cpu(module, memory, dtype)
    except Exception as error:
        if _may_pass(error, memory):
            raise  # It says nothing about the kernel, so the next call tries again.
        kind = "" if isinstance(error, KernelError) else f"{type(error).__name__}: "
        detail = f"{kind}{error}".rstrip(".")
        return GpuPath(None, f"The CUDA kernel failed its check. {detail}.", faulty=True)
    return GpuPath(module)


def path_of(memory: DeviceMemory, dtype: str) -> GpuPath:
    """The first call for a device and dtype compiles the kernel and checks it."""
    key = memory.device, dtype
    if (path := _paths.get(key)) is None:
        with _first_use:
            path = _paths[key] = _paths.get(key) or _find_path(memory, dtype)
    return path


def module_for(memory: DeviceMemory, dtype: str) -> Module | None:
    """The kernels of `path_of`. If there are none, it warns once for each cause."""
    path = path_of(memory, dtype)
    if path.cause and path.cause not in _warned:
        warnings.warn(
            f"CTC on {memory.device} copies the logits to the CPU, which is slower. {path.cause} "
            "`xbackend doctor` says more.",
            SlowPathWarning,
            stacklevel=2,
        )
        _warned.add(path.cause)  # not reached when the warning is an error, so it stays one
    return path.module
