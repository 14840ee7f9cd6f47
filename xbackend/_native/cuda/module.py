"""Loads compiled kernels on a GPU and launches them, through NVIDIA's `cuda-bindings`."""

import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xbackend._core.protocols import Array
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._native.cuda import compiler
from xbackend.errors import KernelError

# CUDA queues a copy of up to this size from ordinary memory, and does not wait for the stream.
_QUEUED_COPY_BYTES = 64 * 1024

# What XB_LOGIT of runtime.cuh is for each dtype.
LOGIT_TYPES = {
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
}
# Half precision rounds a gradient of up to 2 in steps of 2^-10, and bfloat16 in steps of 2^-7.
GRADIENT_TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-9}

# A kernel's name, its grid's two sizes, a block's threads, and its bytes of dynamic shared memory.
Launch = tuple[str, int, int, int, int]


def loss_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def check_incoming(memory: DeviceMemory, incoming: Array, dtype: str, batch: int) -> int:
    """Its stride over the utterances, which is 0 for a scalar."""
    if memory.dtype(incoming) != dtype or (incoming.ndim and incoming.shape != (batch,)):
        raise KernelError(
            f"The loss's incoming gradient is {memory.dtype(incoming)} of shape "
            f"{tuple(incoming.shape)}. Pass a {dtype} array of the loss's shape."
        )
    return memory.strides(incoming)[0] if incoming.ndim else 0


def _failure(status: Any, action: str) -> Exception:
    kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else KernelError
    return kind(f"NVIDIA's driver gave {status.name} when asked to {action}.")


def _checked(reply: tuple[Any, ...], action: str) -> Any:
    if reply[0]:
        raise _failure(reply[0], action)
    return reply[-1]


class Module:
    """The kernels of one source file, in the primary context of a GPU, which frameworks use too.

    Each kernel takes one argument: a struct whose fields all have 8 bytes.
    """

    def __init__(self, source: Path, macros: Sequence[str], names: Sequence[str], gpu: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
        _checked(driver.cuInit(0), "start")
        card = _checked(driver.cuDeviceGet(gpu), f"find GPU {gpu}")
        major, minor = (
            _checked(driver.cuDeviceGetAttribute(attribute, card), "describe the card")
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.target = compiler.choose_target(10 * major + minor)
        code = compiler.compiled(source, macros, self.target)
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(card), "open the GPU")
        _checked(driver.cuCtxPushCurrent(self._context), "use the GPU")
        try:
            module = _checked(driver.cuModuleLoadData(code), f"load code for {self.target}")
            self._kernels = {
                name: _checked(driver.cuModuleGetFunction(module, name.encode()), f"find {name}")
                for name in names
            }
        finally:
            driver.cuCtxPopCurrent()

    def queue(
        self,
        stream: int,
        launches: Sequence[Launch],
        fields: Sequence[int],
        upload: bytes = b"",
        destination: int = 0,
    ) -> None:
        """Queue a copy of `upload` to the GPU, then the launches, all with the struct `fields`."""
        driver, handle = self._driver, self._driver.CUstream(stream)
        # The driver takes a list of pointers to the arguments. The first number is that list, and
        # it points to the struct, which follows it.
        memory = array.array("q", [0, *fields])
        arguments = memory.buffer_info()[0]
        memory[0] = arguments + 8
        if status := driver.cuCtxPushCurrent(self._context)[0]:
            raise _failure(status, "use the GPU")
        try:
            if upload:
                self._upload(upload, destination, handle)
            for name, columns, rows, threads, shared in launches:
                kernel = self._kernels[name]
                (status,) = driver.cuLaunchKernel(
                    kernel, columns, rows, 1, threads, 1, 1, shared, handle, arguments, 0
                )
                if status:
                    raise _failure(status, "launch a kernel")
        finally:
            driver.cuCtxPopCurrent()

    def _upload(self, data: bytes, destination: int, stream: Any) -> None:
        if _checked(self._driver.cuStreamIsCapturing(stream), "describe the stream"):
            raise KernelError(
                "A CUDA graph cannot capture this call, which sends its targets from the host "
                "each time. Make it outside the graph."
            )
        for start in range(0, len(data), _QUEUED_COPY_BYTES):
            part = data[start : start + _QUEUED_COPY_BYTES]
            reply = self._driver.cuMemcpyHtoDAsync(destination + start, part, len(part), stream)
            _checked(reply, "copy to the GPU")
