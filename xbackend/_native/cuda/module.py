"""Loads compiled kernels on a GPU and launches them, through NVIDIA's `cuda-bindings`."""

import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xbackend._native.cuda import compiler
from xbackend.errors import KernelError

# CUDA queues a copy of up to this size from ordinary memory, and does not wait for the stream.
_QUEUED_COPY_BYTES = 64 * 1024

# A kernel's name, its grid's two sizes, a block's threads, and its bytes of dynamic shared memory.
Launch = tuple[str, int, int, int, int]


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
