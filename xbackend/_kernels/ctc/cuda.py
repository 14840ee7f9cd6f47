"""Lays out the memory of a CTC problem on a GPU, and launches the kernels of `loss.cu`.

A call takes the host longer than it takes the GPU, so this file allocates twice for a loss, copies
once, and runs none of the framework's operations.
"""

import array
import functools
from pathlib import Path

from xbackend._core.protocols import Array
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._kernels.problem import Problem
from xbackend._native.cuda.module import LOGIT_TYPES, Launch, Module, check_incoming, loss_dtype
from xbackend.errors import TooLargeError

SOURCE = Path(__file__).with_name("loss.cu")
KERNELS = ("ctc_frames", "ctc_lattice", "ctc_losses", "ctc_gradient")

_WARP = 32
_FRAME_THREADS = 256
_LATTICE_THREADS = 512  # the most that leaves each thread 128 registers
_SUM_THREADS = 128  # that sum an utterance's frames, in an order that no other utterance affects
_RECORD_BYTES = 16
_UNIT_BYTES = 8  # of a class's posterior
_TILE_BYTES = 16 * 1024  # of shared memory; more would leave room for fewer blocks at a time
_LARGEST_COUNT = 2**31 - 2**16  # of blocks or classes: an int, with room for a loop's last step


def macros(dtype: str) -> tuple[str, ...]:
    """The compiler's options that make `loss.cu` agree with this file."""
    return (
        f"-DXB_LOGIT={LOGIT_TYPES[dtype]}",
        f"-DXB_FRAME_THREADS={_FRAME_THREADS}",
        f"-DXB_LATTICE_THREADS={_LATTICE_THREADS}",
        f"-DXB_SUM_THREADS={_SUM_THREADS}",
        f"-DXB_RECORD_BYTES={_RECORD_BYTES}",
    )


def load(gpu: int, dtype: str) -> Module:
    return Module(SOURCE, macros(dtype), KERNELS, gpu)


def _whole_warps(threads: int) -> int:
    return -(-threads // _WARP) * _WARP


@functools.lru_cache(1024)
def _frame_threads(items: int) -> int:
    return min(_whole_warps(-(-items // 4)), _FRAME_THREADS)


@functools.lru_cache(1024)
def _lattice_threads(longest_target: int) -> int:
    """Equal strips over the labels and the last blank, and one thread for the strip's edge."""
    strips = -(-(longest_target + 1) // (_LATTICE_THREADS - 1))
    return _whole_warps(-(-(longest_target + 1) // strips) + 1)


def _plan(problem: Problem) -> tuple[bytes, int, int]:
    """What the host sends, as `Batch` reads it; the cells of all lattices; the longest target."""
    label_starts, cell_starts = [0], [0]
    labels = cells = longest = 0
    frame_counts, label_counts = problem.frame_counts.tolist(), problem.label_counts.tolist()
    for frames, count in zip(frame_counts, label_counts, strict=True):
        label_starts.append(labels := labels + count)
        cell_starts.append(cells := cells + frames * (count + 2))
        if count > longest:
            longest = count
    starts = array.array("q", [0, *label_starts, *cell_starts]).tobytes()
    return starts + problem.frame_counts.tobytes() + problem.labels.tobytes(), cells, longest


class CudaLoss:
    """One batch's loss on a GPU, and then its gradient. It never waits for the GPU.

    Between the two, the caller may keep the `workspace`, and bring it back at another address.
    """

    __slots__ = ("_fields", "_memory", "_module", "_problem", "_sizes", "_time_major", "workspace")

    def __init__(
        self, module: Module, memory: DeviceMemory, problem: Problem, time_major: bool = False
    ) -> None:
        self._module, self._memory, self._problem = module, memory, problem
        self._time_major = time_major
        self._fields: tuple[tuple[int, ...], tuple[int, ...]] = (), ()

    def _strided(self, values: Array) -> tuple[int, ...]:
        first, second, classes = self._memory.strides(values)
        if self._time_major:
            return self._memory.address(values), second, first, classes
        return self._memory.address(values), first, second, classes

    def _inputs(self, logits: Array) -> tuple[int, ...]:
        start, (offsets, sizes) = self._memory.address(self.workspace), self._fields
        return *self._strided(logits), *[start + each for each in offsets], *sizes

    def forward(self, logits: Array, want_gradient: bool, divisor: int | None = None) -> Array:
        """Each utterance's loss, or with a `divisor` their sum over it."""
        memory, problem = self._memory, self._problem
        batch, frames, classes = logits.shape
        if self._time_major:
            batch, frames = frames, batch
        rows = batch * frames
        if rows > _LARGEST_COUNT or classes > _LARGEST_COUNT:
            raise TooLargeError(
                f"Logits of shape {tuple(logits.shape)} have more frames or classes than a GPU's "
                f"grid holds ({_LARGEST_COUNT}). Split the batch."
            )
        real = loss_dtype(memory.dtype(logits))
        plan, cells, longest_target = _plan(problem)
        # The workspace holds the plan, then the outcomes, the frames' softmaxes and the tables.
        outcomes = -(-len(plan) // _RECORD_BYTES) * _RECORD_BYTES
        softmaxes = outcomes + _RECORD_BYTES * 2 * batch
        tables = softmaxes + _RECORD_BYTES * rows
        size = tables + _RECORD_BYTES * cells * (1 + want_gradient)
        self.workspace = memory.empty((size,), "uint8")
        result = memory.empty((batch,) if divisor is None else (), real)
        options = problem.blank, want_gradient, problem.mode
        self._fields = (0, outcomes, softmaxes, tables), (batch, frames, classes, *options)
        self._sizes = batch, rows, classes, longest_target, real
        launches: list[Launch] = []
        if rows:
            # The block's size orders the softmax's sum, so the rest of the batch must not set it.
            launches.append(("ctc_frames", rows, 1, _frame_threads(classes), 0))
        threads = _lattice_threads(longest_target)
        if batch and real == "float32":
            launches.append(("ctc_lattice", batch, 1 + want_gradient, threads, 0))
        if batch:
            launches.append(("ctc_losses", batch, 1, max(threads, _SUM_THREADS), 0))
        output = memory.address(result), 0, divisor or 0, 0, 0, 0, 0, 0
        fields, start = self._inputs(logits) + output, memory.address(self.workspace)
        self._module.queue(memory.stream(), launches, fields, plan, start)
        return result

    def backward(self, logits: Array, incoming: Array, divisor: int = 1) -> Array:
        """The gradient of `sum(incoming * losses) / divisor`, or 0 for a divisor of 0."""
        memory = self._memory
        batch, rows, classes, longest_target, dtype = self._sizes
        stride = check_incoming(memory, incoming, dtype, batch)
        result = memory.empty_like(logits)
        if rows:
            tile = min(classes, _TILE_BYTES // _UNIT_BYTES)
            threads = _frame_threads(max(classes, longest_target))
            scale = memory.address(incoming), stride, divisor
            fields = *self._inputs(logits), *scale, *self._strided(result), tile
            launch = "ctc_gradient", rows, 1, threads, tile * _UNIT_BYTES
            self._module.queue(memory.stream(), [launch], fields)
        return result
