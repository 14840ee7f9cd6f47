"""The transducer's steps on the CPU, also for arrays on a device that has no kernel."""

from typing import Any

import numpy as np

from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._kernels.problem import widened, with_contiguous_frames
from xbackend._kernels.transducer.problem import TransducerProblem, dropout_levels
from xbackend._native import extension
from xbackend._native.memory import allocate, within_memory


class HostSteps:
    """The `Steps` protocol. `dtype` is float32 or float64."""

    def __init__(self, problem: TransducerProblem, memory: DeviceMemory, dtype: str) -> None:
        self._problem, self._memory, self._dtype = problem, memory, np.dtype(dtype)
        self._settings = extension.native_build("A transducer loss"), *memory.threads()
        self._arguments = problem.fields(), problem.plan()
        self._records: HostArray | None = None

    @property
    def records(self) -> Array | None:
        return None if self._records is None else self._memory.from_host(self._records)

    @records.setter
    def records(self, records: Array | None) -> None:
        self._records = None if records is None else self._memory.to_host(records)

    def _native(self) -> tuple[Any, ...]:
        return *self._settings, *self._arguments, self._records

    def _rows(self, logits: Array, cells: Array | None) -> tuple[HostArray, HostArray | None]:
        rows = with_contiguous_frames(widened(self._memory.to_host(logits)))
        return rows, None if cells is None else self._memory.to_host(cells)

    def _within_memory(self, function: Any, *rest: Any) -> Any:
        batch, frames, states = self._problem.cells
        sizes = f"B={batch}, T={frames}, U={states - 1}"
        return within_memory(
            lambda limit: function(limit, self._native(), *rest), lambda: (sizes, 0)
        )

    def start(self, has_all_rows: bool) -> None:
        self._records = allocate(self._problem.records_shape, self._dtype)
        self._records[...] = np.inf

    def reduce(self, logits: Array, cells: Array | None = None) -> None:
        extension.native.transducer_reduce(self._native(), *self._rows(logits, cells))

    def frontier(self) -> HostArray:
        """The next cells that have no row yet and may matter. See frontier.h."""
        return np.frombuffer(self._within_memory(extension.native.transducer_frontier), np.int64)

    def lattice(self, want_gradient: bool) -> Array:
        losses = np.empty(self._problem.cells[0])
        self._within_memory(extension.native.transducer_lattice, losses, want_gradient)
        return self._memory.from_host(losses, self._dtype.name)

    def expand(
        self, logits: Array, incoming: Array, weight: float, cells: Array | None = None
    ) -> Array:
        rows, places = self._rows(logits, cells)
        scales = np.full(self._problem.cells[0], weight) * self._memory.to_host(incoming)
        gradient = allocate(rows.shape, self._dtype)
        flat = gradient.reshape(-1, rows.shape[-1])
        extension.native.transducer_expand(self._native(), rows, places, scales, flat)
        return self._memory.from_host(gradient, self._memory.dtype(logits))

    def mask(self, cells: Array, units: int, seed: int, probability: float) -> Array:
        mask, places = np.empty((len(cells), units), self._dtype), self._memory.to_host(cells)
        levels = dropout_levels(probability)
        extension.native.transducer_mask(self._native(), places, seed, *levels, mask)
        return self._memory.from_host(mask)

    def cells_with_gradient(self) -> HostArray:
        assert self._records is not None
        return np.flatnonzero(self._records[..., 0] != np.inf)
