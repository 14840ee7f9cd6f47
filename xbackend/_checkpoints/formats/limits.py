"""What a file may declare. Past these limits it is refused before the work is done.

docs/checkpoints.md states them. Each is far above what real files need.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from xbackend.errors import CheckpointError

DEPTH = 100
OBJECTS = 5_000_000  # Strings and containers count as several, and a shared object at each use.
INDEX_BYTES = 100_000_000  # as in safetensors
NAME_CHARACTERS = 1000
AXES = 32  # as in NumPy 1
ELEMENTS = 2**40
# These bound how far a pickle may be compressed. torch.save itself never compresses one.
PICKLE_RATIO, PICKLE_ALLOWANCE_BYTES = 50, 2**20
# Views can repeat or overlap, so a file's tensors may be larger than the data that it holds.
VIEW_FACTOR, VIEW_ALLOWANCE_BYTES = 16, 2**27

_BYTES_PER_OBJECT = 256
_COST_OF_A_WALK = 20  # To start measuring a container takes as long as making this many objects.
_STRINGS, _CONTAINERS = (str, bytes, bytearray), (dict, list, tuple, set, frozenset)


def exceeded(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is past the limits of what xbackend reads: it declares {what}. It may be corrupt. "
        "If you trust it, load it with its framework, and write the model with xbackend.save."
    )


def check_depth(depth: int, path: str) -> None:
    if depth > DEPTH:
        raise exceeded(path, f"values that are nested more than {DEPTH} deep")


def check_index(size: int, path: str) -> None:
    if size > INDEX_BYTES:
        raise exceeded(path, f"an index of more than {INDEX_BYTES:,} bytes")


def check_names(names: Iterable[str], path: str) -> None:
    if max(map(len, names), default=0) > NAME_CHARACTERS:
        raise exceeded(path, f"a name of more than {NAME_CHARACTERS} characters")


def extent(shape: Sequence[int]) -> int:
    """The number of elements, with an empty axis counted as one, since loops still cross it."""
    return math.prod(size or 1 for size in shape)


def checked_shape(shape: Sequence[int], path: str) -> tuple[int, ...]:
    if len(shape) > AXES:
        raise exceeded(path, f"an array of more than {AXES} axes")
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a shape holds something other than sizes")
    if max(shape, default=0) > ELEMENTS or extent(shape) > ELEMENTS:
        raise exceeded(path, f"an array of more than {ELEMENTS:,} elements")
    return tuple(shape)


class Budget:
    """Counts the objects of one file. One that is used in several places counts each time."""

    def __init__(self, path: str) -> None:
        self.path, self.left = path, OBJECTS

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise exceeded(self.path, f"more than {OBJECTS:,} objects")

    def spend_on(self, value: Any) -> None:
        """Count all that `value` holds. A long string or number counts as several objects."""
        count, depth = self._measure(value, 0, {})
        self.spend(count + (_COST_OF_A_WALK if depth else 0))

    def _measure(
        self, value: Any, level: int, known: dict[int, tuple[int, int]]
    ) -> tuple[int, int]:
        """Return the count and the depth. A container that is `known` is not walked again."""
        if isinstance(value, _STRINGS):
            return len(value) // _BYTES_PER_OBJECT, 0
        if not isinstance(value, _CONTAINERS):
            return (value.bit_length() // _BYTES_PER_OBJECT if isinstance(value, int) else 0), 0
        if id(value) not in known:
            check_depth(level, self.path)
            count, depth = len(value), 0
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                inner_count, inner_depth = self._measure(item, level + 1, known)
                count, depth = count + inner_count, max(depth, inner_depth)
            check_depth(depth, self.path)
            known[id(value)] = count, depth + 1
        return known[id(value)]
