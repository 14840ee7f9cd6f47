"""Loads the C++ extension, and picks its instruction set and its number of threads."""

import functools
import importlib
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from xbackend._core.protocols.operations import Threads
from xbackend.errors import KernelError, SlowPathWarning

_OVERRIDE = "XBACKEND_CTC_KERNEL"
_MOST_THREADS = 1024

try:
    native: Any = importlib.import_module("xbackend._native._extension")
    _load_error = ""
except ImportError as error:
    native, _load_error = None, str(error)


class KernelPath(NamedTuple):
    name: str  # "avx512", "avx2", "portable" or "numpy"
    reason: str


def available_kernels() -> list[str]:
    """Those that run here, the fastest first."""
    return [*(native.builds().split() if native else ()), "numpy"]


def kernel_path() -> KernelPath:
    """The kernel in use, and why."""
    available = available_kernels()
    if wanted := os.environ.get(_OVERRIDE):
        if wanted not in available:
            raise KernelError(
                f"${_OVERRIDE} is {wanted!r}, but the kernels that run here are "
                f"{', '.join(available)}. Name one of those, or unset it."
            )
        return KernelPath(wanted, f"${_OVERRIDE} asks for it.")
    if native:
        return KernelPath(available[0], "It is the fastest build that this processor runs.")
    root = Path(__file__).parents[2]
    if (root / "setup.py").exists():
        # A script in the checkout imports the source beside it, even if xbackend is installed.
        return KernelPath(
            "numpy",
            f"Python imported the checkout in {root}, whose C++ kernel was not built or does not "
            f"load ({_load_error}). If xbackend is installed, run from another folder. To use the "
            "checkout, run `pip install -e .` there, with a C++17 compiler.",
        )
    return KernelPath(
        "numpy",
        f"The C++ kernel was not built or does not load ({_load_error}). Install a C++17 compiler "
        "and Python's headers (Debian: apt install g++ python3-dev), then install xbackend again "
        "from its folder or git URL with `pip install -v --force-reinstall --no-deps "
        "--no-cache-dir`.",
    )


@functools.cache
def _choose(override: str | None) -> str:
    name, reason = kernel_path()
    if name == "numpy" and not override:
        message = f"CTC is running on NumPy, up to 1000 times slower. {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=1)
    return name


def kernel_name() -> str:
    """The name in `kernel_path`. It warns once if that is the fallback."""
    return _choose(getenv(_OVERRIDE))


def native_build(user: str) -> str:
    """The name in `kernel_path`, for an operation that has no NumPy form."""
    if native and (name := kernel_name()) != "numpy":
        return name
    raise KernelError(f"{user} needs the C++ kernel, and has no NumPy form. {kernel_path().reason}")


def requested_threads() -> int:
    """The number in `OMP_NUM_THREADS`, or 0 if there is none."""
    asked = (getenv("OMP_NUM_THREADS") or "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() else 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> Threads:
    return Threads(min(requested_threads(), _MOST_THREADS) or usable_cores())


# os.environ.get takes as long as the loss of a short utterance.
getenv = native.getenv if native else os.environ.get
