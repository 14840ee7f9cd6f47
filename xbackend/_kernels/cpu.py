"""CTC on NumPy arrays indexed (B, T, V): picks the kernel, and gives it memory and threads."""

import functools
import importlib
import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._kernels import exact, memory
from xbackend._kernels.bare_arrays import check_dtype
from xbackend._kernels.problem import Problem
from xbackend.errors import KernelError, SlowPathWarning, TooLargeError

_OVERRIDE = "XBACKEND_CTC_KERNEL"
_MOST_THREADS = 1024

try:
    _native: Any = importlib.import_module("xbackend._kernels._native")
    _load_error = ""
except ImportError as error:
    _native, _load_error = None, str(error)


class KernelPath(NamedTuple):
    name: str  # "avx512", "avx2", "portable" or "numpy"
    reason: str


class Team(NamedTuple):
    threads: int
    shares_openmp: bool = False  # run on the OpenMP workers that the caller's framework keeps


def available_kernels() -> list[str]:
    """Those that run here, the fastest first."""
    return [*(_native.builds().split() if _native else ()), "numpy"]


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
    if _native:
        return KernelPath(available[0], "It is the fastest build that this processor runs.")
    return KernelPath(
        "numpy",
        f"The C++ kernel was not built or does not load ({_load_error}). Install a C++17 compiler "
        "and Python's headers (Debian: apt install g++ python3-dev), then install xbackend again "
        "from its folder or git URL with `pip install -v --force-reinstall --no-deps "
        "--no-cache-dir`.",
    )


@functools.cache
def _kernel(override: str | None) -> str:
    name, reason = kernel_path()
    if name == "numpy" and not override:
        message = f"CTC is running on NumPy, about 100 times slower. {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=1)
    return name


def default_team() -> Team:
    """`OMP_NUM_THREADS`, else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return Team(min(int(asked), _MOST_THREADS))
    if hasattr(os, "sched_getaffinity"):
        return Team(len(os.sched_getaffinity(0)))
    return Team(os.cpu_count() or 1)


def widened(logits: HostArray) -> HostArray:
    """The logits in the dtype that they are computed in."""
    check_dtype(logits.dtype)
    return np.asarray(logits, np.float64 if logits.dtype.char == "d" else np.float32)


def _empty_like(logits: HostArray) -> HostArray:
    """In the logits' order of batch and time, with contiguous frames."""
    batch, frames, classes = logits.shape
    if 0 < logits.strides[0] < logits.strides[1]:
        return np.empty((frames, batch, classes), logits.dtype).swapaxes(0, 1)
    return np.empty(logits.shape, logits.dtype)


def _readable(logits: HostArray) -> bool:
    return logits.strides[2] == logits.itemsize and logits.flags.aligned


def _contiguous_frames(logits: HostArray) -> HostArray:
    return logits if _readable(logits) else np.array(logits, order="C")


def _describe(logits: HostArray, problem: Problem) -> str:
    batch, frames, classes = logits.shape
    return f"B={batch}, T={frames}, V={classes}, L={problem.label_counts.max(initial=0)}"


def _within_memory(
    run: Callable[[int], Any], logits: HostArray, problem: Problem, output_bytes: int
) -> Any:
    """Call `run(limit)`, where the native kernel raises MemoryError(bytes) above the limit."""
    fixed = output_bytes + (0 if _readable(logits) else logits.nbytes)
    needed = fixed
    try:
        if fixed <= memory.UNCHECKED_BYTES:
            try:
                return run(memory.UNCHECKED_BYTES)
            except TooLargeError:
                raise
            except MemoryError:
                pass
        room = memory.available_bytes() - fixed
        if room >= 0:
            return run(min(room, sys.maxsize))
    except TooLargeError:
        raise
    except MemoryError as error:
        needed += error.args[0] if type(error) is MemoryError and error.args else 0
    raise memory.too_large(needed, _describe(logits, problem))


def _call(
    name: str, team: Team | None, limit: int, logits: HostArray, problem: Problem, *outputs: Any
) -> list[int]:
    """Run a native function, and return the utterances that it leaves to the exact kernel."""
    kernel = _kernel(os.environ.get(_OVERRIDE))
    if kernel == "numpy":
        return list(range(len(logits)))
    return getattr(_native, name)(
        kernel,
        *(team or default_team()),
        limit,
        _contiguous_frames(logits),
        problem.frame_counts,
        problem.label_counts,
        problem.labels,
        problem.blank,
        *outputs,
    )


def loss_and_gradient(
    logits: HostArray, problem: Problem, weight: float | None = 1.0, team: Team | None = None
) -> tuple[HostArray, HostArray | None]:
    """Each utterance's loss in float64, and `weight` times the gradient of their sum.

    The logits are float32 or float64. With `weight=None` there is no gradient.
    """

    def run(limit: int) -> tuple[HostArray, HostArray | None]:
        losses = np.empty(len(logits))
        gradient = None if weight is None else _empty_like(logits)
        if unresolved := _call("loss", team, limit, logits, problem, losses, gradient, weight or 0):
            targets = problem.targets()
            for b in unresolved:
                frames = problem.frame_counts[b]
                if gradient is not None:
                    gradient[b, frames:] = 0
                rows = None if gradient is None else gradient[b, :frames]
                losses[b] = exact.loss(
                    logits[b, :frames], targets[b], problem.blank, rows, weight or 0
                )
        return losses, gradient

    return _within_memory(run, logits, problem, 0 if weight is None else logits.nbytes)


def rescale(
    gradient: HostArray,
    problem: Problem,
    losses: HostArray,
    scale: HostArray,
    team: Team | None = None,
) -> None:
    """Multiply in place by one `scale`, or one per utterance, sparing what must stay exactly 0."""
    factors = np.empty(len(gradient))
    factors[...] = scale
    frame_counts = problem.frame_counts
    if math.inf in losses.tolist():  # with no possible path the gradient is 0, and 0 * inf is not
        frame_counts = frame_counts * gradient.any(axis=(1, 2))
    kernel = _kernel(os.environ.get(_OVERRIDE))
    if kernel != "numpy":
        _native.scale(kernel, *(team or default_team()), gradient, frame_counts, factors)
        return
    with np.errstate(all="ignore"):
        for rows, frames, factor in zip(gradient, frame_counts, factors.tolist(), strict=True):
            rows[:frames] *= factor


def best_paths(
    logits: HostArray, problem: Problem, team: Team | None = None
) -> tuple[HostArray, HostArray]:
    """The lattice state and its log-probability on each frame of each best path: both (B, T).

    State 2i + 1 is label i, and the even states are blanks. With no path, the states are -1.
    """

    def run(limit: int) -> tuple[HostArray, HostArray]:
        losses = np.empty(len(logits))
        states, scores = np.empty(logits.shape[:2], np.int32), np.empty(logits.shape[:2])
        if unresolved := _call("align", team, limit, logits, problem, losses, states, scores):
            targets = problem.targets()
            for b in unresolved:
                real = b, slice(problem.frame_counts[b])
                exact.align(logits[real], targets[b], problem.blank, states[real], scores[real])
        return states, scores

    return _within_memory(run, logits, problem, 12 * logits.shape[0] * logits.shape[1])
