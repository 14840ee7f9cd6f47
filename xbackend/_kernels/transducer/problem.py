"""A transducer problem after validation, and what each device can do with one."""

import math
import struct
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from xbackend._core.protocols import Array, HostArray
from xbackend._kernels.problem import Int32Array, Problem

# These are problem.cuh's.
MOST_DURATIONS, LONGEST_DURATION = 16, 1000
RECORD_FIELDS = 4  # and one for each duration
_OPTIONS = struct.Struct(f"=6q4d{1 + MOST_DURATIONS}q")


@dataclass(frozen=True)
class TransducerProblem:
    """An utterance whose target does not fit has no frames and no labels."""

    targets: Problem
    cells: tuple[int, int, int]  # B, T and U + 1, with the padding
    tokens: int  # the classes before those of the durations
    durations: tuple[int, ...] = ()
    normalize: bool = True
    sigma: float = 0.0
    fastemit: float = 0.0
    delay_penalty: float = 0.0
    clamp: float = math.inf

    @property
    def records_shape(self) -> tuple[int, ...]:
        return *self.cells, RECORD_FIELDS + len(self.durations)

    def fields(self) -> bytes:
        """`Options` of problem.cuh."""
        sizes = *self.cells, self.tokens, self.targets.blank, self.normalize
        numbers = self.sigma, self.fastemit, self.delay_penalty, self.clamp
        unused = [0] * (MOST_DURATIONS - len(self.durations))
        return _OPTIONS.pack(*sizes, *numbers, len(self.durations), *self.durations, *unused)

    def plan(self) -> Int32Array:
        """The frames of each utterance, then its labels, then each cell's next label or -1."""
        counts = self.targets.label_counts
        padded = np.full((len(counts), self.cells[2]), -1, np.int32)
        padded[np.arange(self.cells[2]) < counts[:, None]] = self.targets.labels
        return np.concatenate([self.targets.frame_counts, counts, padded.ravel()])

    def real_cells(self) -> HostArray:
        """The places of those that are no padding."""
        frames = np.arange(self.cells[1]) < self.targets.frame_counts[:, None]
        states = np.arange(self.cells[2]) <= self.targets.label_counts[:, None]
        return np.flatnonzero(frames[:, :, None] & states[:, None])


def dropout_levels(probability: float) -> tuple[int, float]:
    """The least of a unit's 31 random bits that keeps it, and the factor on one that is kept."""
    return min(round(probability * 2**31), 2**31 - 1), 1 / (1 - probability)


class Steps(Protocol):
    """The steps of problem.cuh on one device. Arrays are the framework's, on that device.

    Logits are (B, T, U + 1, V), or with `cells` a row for each of those places.
    """

    records: Array | None

    def start(self, has_all_rows: bool) -> None:
        """Make the records."""

    def reduce(self, logits: Array, cells: Array | None = None) -> None: ...

    def lattice(self, want_gradient: bool) -> Array:
        """Each utterance's loss."""

    def expand(
        self, logits: Array, incoming: Array, weight: float, cells: Array | None = None
    ) -> Array:
        """The gradient of `weight * sum(incoming * losses)`, like the logits."""

    def mask(self, cells: Array, units: int, seed: int, probability: float) -> Array:
        """Dropout's factor for each unit of each cell."""

    def cells_with_gradient(self) -> HostArray: ...
