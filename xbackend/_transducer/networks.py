"""Calls the user's prediction network and joiner for a search, and keeps the predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xbackend._core import nested
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import DeviceMemory, Operations
from xbackend._kernels.problem import widened
from xbackend._operations import arguments
from xbackend.errors import ArgumentError

Predict = Callable[[Any, Any], tuple[Any, Any]]
Join = Callable[[Any, Any], Any]
_PARTS = "outputs", "state"


@dataclass
class _Column:
    """One array of the outputs or the state, with a row for each prefix."""

    backend: Operations
    memory: DeviceMemory
    table: Array

    def take(self, rows: Array) -> Array:
        return self.backend.wrap(self.memory.algebra.take(self.table, rows))

    def put(self, rows: Array, values: Array, capacity: int) -> None:
        if capacity > len(self.table):
            # A row of the first is there to be copied, whatever the dtype and the framework.
            grown = self.memory.algebra.take(self.table, rows[:1].repeat(2 * capacity) * 0)
            grown[: len(self.table)] = self.table
            self.table = grown
        self.table[rows] = values


class Networks:
    """`backend` and `memory` are those of the encoder's frames."""

    def __init__(
        self, predict: Predict, join: Join, backend: Operations, memory: DeviceMemory
    ) -> None:
        self._predict, self._join, self._backend, self._memory = predict, join, backend, memory
        self._forms: tuple[Any, Any] = None, None  # The outputs and the state, of `_Column`s.
        self._columns: dict[str, _Column] = {}

    def start(self, blank: Array) -> None:
        """Fill row 0 with the prediction for no labels."""
        result = self._predicted(blank, None)
        for path, array in self._arrays(result, 1).items():
            backend = arguments.backend_for(array, f"predict's {path}")
            bare = backend.unwrap(array)
            memory = backend.memory(bare)
            if memory.device != self._memory.device:
                raise ArgumentError(
                    f"predict gave {path} on {memory.device}, but the encoder's frames are on "
                    f"{self._memory.device}. Make its arrays on the device of its labels."
                )
            self._columns[path] = _Column(backend, memory, memory.algebra.take(bare, blank * 0))
        columns = iter(self._columns.values())
        self._forms = nested.map_leaves(lambda x: x if x is None else next(columns), result)

    def predict(self, capacity: int, parents: Array, labels: Array, rows: Array) -> None:
        arrays = self._arrays(self._predicted(labels, self._take(1, parents)), len(labels))
        if arrays.keys() != self._columns.keys():
            raise ArgumentError(
                f"predict gave {', '.join(arrays)}, but at first {', '.join(self._columns)}. "
                "Return the same nesting of arrays each time."
            )
        for path, column in self._columns.items():
            values = column.backend.unwrap(arrays[path])
            if (values.shape[1:], values.dtype) != (column.table.shape[1:], column.table.dtype):
                raise ArgumentError(
                    f"predict gave {path} of shape {tuple(values.shape)} and {values.dtype}, but "
                    f"at first {(1, *column.table.shape[1:])} and {column.table.dtype}. Hypotheses "
                    "of any length go in one call, so only the first axis may change."
                )
            column.put(rows, values, capacity)

    def join(self, frames: Array, numbers: Array, rows: Array) -> HostArray:
        """The logits of those frames and predictions, with two axes."""
        chosen = self._backend.wrap(self._memory.algebra.take(frames, numbers))
        logits = self._join(chosen, self._take(0, rows))
        backend = arguments.backend_for(logits, "join's result")
        bare = backend.unwrap(logits)
        host = backend.memory(bare).to_host(bare)
        arguments.check_dtype(host.dtype, "join's result")
        if host.ndim != 2 or len(host) != len(rows):
            raise ArgumentError(
                f"join gave shape {host.shape} for {len(rows)} frames and as many outputs. Join "
                f"them row by row, and return ({len(rows)}, V)."
            )
        return widened(host)

    def culprit(self, frames: Array, number: int, row: int) -> str:
        """Whose numbers are not finite, for a join whose logits are not."""
        outputs = nested.leaves(self._forms[0], is_leaf=_is_column)
        arrays = [("The encoder gave a frame", self._memory.to_host(frames[number]))]
        arrays += [
            ("predict gave outputs", x.memory.to_host(x.table[row])) for _, x in outputs if x
        ]
        named = (name for name, values in arrays if (values - values != 0).any())
        return next(named, "join gave logits")

    def _take(self, part: int, rows: Array) -> Any:
        return nested.map_leaves(
            lambda x: x and x.take(rows), self._forms[part], is_leaf=_is_column
        )

    def _predicted(self, labels: Array, state: Any) -> tuple[Any, Any]:
        result = self._predict(self._backend.wrap(labels), state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(
                f"predict gave a {type(result).__qualname__}. Return (outputs, state), with None "
                "for a state that holds nothing."
            )
        return result[0], result[1]

    @staticmethod
    def _arrays(result: tuple[Any, Any], count: int) -> dict[str, Array]:
        arrays = {}
        for name, part in zip(_PARTS, result, strict=True):
            for path, array in nested.leaves(part, name):
                if array is None:
                    continue
                if tuple(shape := getattr(array, "shape", ()))[:1] != (count,):
                    raise ArgumentError(
                        f"predict gave {path} of shape {tuple(shape)} for {count} labels. Every "
                        "array must have the hypotheses on its first axis, so transpose an LSTM's "
                        "state."
                    )
                arrays[path] = array
        return arrays


def _is_column(each: object) -> bool:
    return type(each) is _Column
