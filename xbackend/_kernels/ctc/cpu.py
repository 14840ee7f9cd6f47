"""The loss of NumPy arrays indexed (B, T, V): by the C++ kernel, or without it by NumPy."""

import math

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Threads
from xbackend._kernels.numpy_lattice import NumpyLattice
from xbackend._kernels.problem import Problem, run_native
from xbackend._native import memory
from xbackend._native.extension import default_threads, kernel_name, native


def _new_gradient(logits: HostArray) -> HostArray:
    """In the logits' order of batch and time, with contiguous frames."""
    if 0 < logits.strides[0] < logits.strides[1]:
        return memory.allocate(logits.swapaxes(0, 1).shape, logits.dtype).swapaxes(0, 1)
    return memory.allocate(logits.shape, logits.dtype)


def loss_and_gradient(
    logits: HostArray, problem: Problem, weight: float | None = 1.0, threads: Threads | None = None
) -> tuple[HostArray, HostArray | None]:
    """Each utterance's loss in float64, and `weight` times the gradient of their sum.

    The logits are float32 or float64. With `weight=None` there is no gradient. If the problem asks
    for the posteriors, they take its place.
    """
    losses = np.empty(len(logits))
    gradient, weight = (None, 0.0) if weight is None else (_new_gradient(logits), weight)
    if not run_native("loss", threads, logits, problem, losses, gradient, weight, problem.mode):
        if gradient is not None:
            gradient[...] = 0
        for b, target in enumerate(problem.targets()):
            real = b, slice(problem.frame_counts[b])
            rows = None if gradient is None else gradient[real]
            divisor = max(len(target), 1) if problem.by_length else 1
            loss = _in_numpy(logits[real], target, problem, rows, weight / divisor)
            if problem.zero_infinity and loss > np.finfo(logits.dtype).max:
                loss = 0
                if rows is not None:
                    rows[...] = 0
            losses[b] = loss / divisor
    return losses, gradient


def _is_normalized(scores: HostArray, blank: int) -> bool:
    """The rule of normalization.h."""
    narrow = scores[:, blank].astype(np.float32)
    bits, is_narrow = narrow.view(np.uint32), narrow == scores[:, blank]
    halves = [is_narrow & (bits % 2**16 == 0), is_narrow & (bits % 2**13 == 0)]
    allowed = np.select(halves, [1.5 * 2**-5, 1.5 * 2**-8], 2**-14) + scores.shape[1] * 2**-24
    return bool((abs(np.exp(scores).sum(axis=1, dtype=np.float64) - 1) <= allowed).all())


def rescale(
    gradient: HostArray,
    problem: Problem,
    losses: HostArray,
    scale: HostArray | float,
    threads: Threads | None = None,
) -> None:
    """Multiply in place by one `scale`, or one per utterance, sparing what must stay exactly 0."""
    factors = np.empty(len(gradient))
    factors[...] = scale
    frame_counts = problem.frame_counts
    if math.inf in losses.tolist():  # with no possible path the gradient is 0, and 0 * inf is not
        frame_counts = frame_counts * gradient.any(axis=(1, 2))
    kernel = kernel_name()
    if kernel != "numpy":
        native.scale(kernel, *(threads or default_threads()), gradient, frame_counts, factors)
        return
    with np.errstate(all="ignore"):
        for rows, frames, factor in zip(gradient, frame_counts, factors.tolist(), strict=True):
            rows[:frames] *= factor


def _in_numpy(
    logits: HostArray,
    target: HostArray,
    problem: Problem,
    gradient: HostArray | None,
    weight: float,
) -> float:
    """The loss of (T, V) logits. `gradient`, if given, receives its gradient times `weight`."""
    with np.errstate(all="ignore"):
        lattice = NumpyLattice(logits, target, problem.blank, problem.normalize)
        value = math.nan if lattice.has_nan else lattice.solve(best_only=False)
        if gradient is None:
            return value
        if lattice.has_nan or not lattice.possible:
            gradient[...] = math.nan if lattice.has_nan else 0
            return value
        numbers, following = lattice.numbers, lattice.start()
        is_normalized = problem.finds_normalized and _is_normalized(logits, problem.blank)
        for frame, scores in lattice.backwards():
            following = lattice.spread(following, numbers.add, lattice.may_skip[::-1])
            posteriors = np.exp(numbers.decode(scores + following[::-1] - lattice.total))
            row = np.zeros(logits.shape[1])
            row[lattice.distinct] = np.bincount(lattice.columns, posteriors / posteriors.sum())
            if is_normalized or (problem.normalize and not problem.posteriors):
                gaps = logits[frame].astype(np.float64) - lattice.peaks[frame]
                row -= (terms := np.exp(gaps)) / terms.sum()
                # The row sums to 0, and its other entries have more digits than the best class's.
                row[gaps.argmax()] = 0
                row[gaps.argmax()] = -row.sum()
            gradient[frame] = row if problem.posteriors else row * -weight
            following = following + lattice.emissions(frame)[::-1]
        return value
