"""What NumPy and CuPy arrays need for CTC, bare or inside a framework's variable."""

from typing import Any

from xbackend._core import cupy_arrays
from xbackend._core.protocols import Array, HostArray
from xbackend._kernels.arguments import wrong_dtype


def check_dtype(dtype: Any) -> None:
    if dtype.char not in "efd":
        raise wrong_dtype(dtype)


def best_classes(logits: Array) -> tuple[HostArray, HostArray]:
    check_dtype(logits.dtype)
    classes = cupy_arrays.to_numpy(logits.argmax(axis=2))
    return classes, cupy_arrays.to_numpy(logits.max(axis=2))
