"""A problem after validation, which every kernel starts from, and its way into C++."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Threads
from xbackend._native import memory
from xbackend._native.extension import default_threads, kernel_name, native

Int32Array = npt.NDArray[np.int32]
_FLOAT32 = np.dtype(np.float32)


@functools.cache
def mode_of(*options: bool) -> int:
    """A problem's options as the kernels take them: a bit for each, in the order of its fields."""
    return sum(each << bit for bit, each in enumerate(options))


@dataclass(slots=True)
class Problem:
    """Contiguous host arrays that belong to the problem alone.

    Every label is a class other than `blank`, and every target fits in its frames: an utterance
    whose target does not fit is given no frames and no labels, so its loss and gradient are 0.
    """

    frame_counts: Int32Array  # (B,)
    label_counts: Int32Array  # (B,)
    labels: Int32Array  # the targets end to end
    blank: int
    # The rest is for the CTC loss.
    normalize: bool = True  # whether the scores go through a softmax
    posteriors: bool = False  # whether the posteriors take the gradient's place
    # These three are PyTorch's. An utterance of log-probabilities gets the softmax's gradient; each
    # loss is divided by its target's length; and an infinite one counts as 0.
    finds_normalized: bool = False
    by_length: bool = False
    zero_infinity: bool = False

    @property
    def mode(self) -> int:
        pytorchs = self.finds_normalized, self.by_length, self.zero_infinity
        return mode_of(self.normalize, self.posteriors, *pytorchs)

    @classmethod
    def unpacked(cls, packed: bytearray, batch: int, blank: int) -> "Problem":
        """From the extension's form: the three arrays end to end."""
        numbers = np.frombuffer(packed, np.int32)
        return cls(numbers[:batch], numbers[batch : 2 * batch], numbers[2 * batch :], blank)

    def targets(self) -> list[Int32Array]:
        ends = np.cumsum(self.label_counts).tolist()
        return [self.labels[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def widened(logits: HostArray) -> HostArray:
    """The logits in the dtype that they are computed in."""
    if logits.dtype is _FLOAT32 and type(logits) is np.ndarray:
        return logits
    return np.asarray(logits, np.float64 if logits.dtype.char == "d" else np.float32)


def with_contiguous_frames(logits: HostArray) -> HostArray:
    """The C++ kernels take any strides but those within a frame."""
    if logits.strides[-1] == logits.itemsize and logits.flags.aligned:
        return logits
    copy = memory.allocate(logits.shape, logits.dtype)
    copy[...] = logits
    return copy


def run_native(
    function: str, threads: Threads | None, logits: HostArray, problem: Problem, *rest: Any
) -> bool:
    """Call a function of the extension, with the memory that it asks for. False under NumPy."""
    kernel = kernel_name()
    if kernel == "numpy":
        return False
    logits = with_contiguous_frames(logits)
    inputs = logits, problem.frame_counts, problem.label_counts, problem.labels, problem.blank
    run, settings = getattr(native, function), (kernel, *(threads or default_threads()))

    def describe() -> tuple[str, int]:
        batch, frames, classes = logits.shape
        sizes = f"B={batch}, T={frames}, V={classes}, L={problem.label_counts.max()}"
        return sizes, sum(getattr(output, "nbytes", 0) for output in rest)

    memory.within_memory(lambda limit: run(*settings, limit, *inputs, *rest), describe)
    return True
