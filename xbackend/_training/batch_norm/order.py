"""Which BatchNorm layer goes first, when replicas wait at different ones.

It must be one that no other replica is still to reach, which only the rest of their passes would
tell. The order that earlier passes took decides. Where that is silent, the layer that comes first
in the program goes first, as a GPU's threads reconverge after a branch.
"""

import collections
import functools
import itertools
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple


class Place(NamedTuple):
    """Where a replica waits. `lines` has the line of each call, after its function's first."""

    layer: str
    lines: tuple[tuple[int, int], ...]


def calling_lines(outermost: CodeType) -> tuple[tuple[int, int], ...]:
    """For a `Place`, from that function inwards."""
    frames = traceback.walk_stack(sys._getframe())  # noqa: SLF001
    inner = itertools.takewhile(lambda each: each[0].f_code is not outermost, frames)
    return tuple((frame.f_code.co_firstlineno, line or 0) for frame, line in inner)[::-1]


def _in_the_program(defined: Sequence[str], first: Place, second: Place) -> int:
    names = zip(first.layer.split("."), second.layer.split("."), strict=False)
    # The members of a list are called from a loop, so their lines say nothing.
    if not next((a.isdecimal() and b.isdecimal() for a, b in names if a != b), False):
        calls = zip(first.lines, second.lines, strict=False)
        ours, theirs = next(((a, b) for a, b in calls if a != b), ((0, 0), (1, 0)))
        if ours[0] == theirs[0]:
            return ours[1] - theirs[1]
    return defined.index(first.layer) - defined.index(second.layer)


class Order:
    """Every rank notes the same, and so chooses alike. It is saved, so that a resume does too."""

    def __init__(self) -> None:
        self._next: dict[str, set[str]] = collections.defaultdict(set)

    def note(self, layer: str, following: str) -> None:
        self._next[layer].add(following)

    def _reachable(self, layer: str) -> set[str]:
        found, pending = set[str](), [layer]
        while pending:
            new = self._next.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found

    def precedes(self, first: str, second: str) -> bool:
        return second in self._reachable(first) and first not in self._reachable(second)

    def first(
        self, places: Collection[Place], defined: Sequence[str], served: Mapping[str, int]
    ) -> str:
        """`served` counts each layer's meetings in this round, which tells a loop's laps apart."""
        layers = {each.layer for each in places}
        layers = {each for each in layers if not any(self.precedes(x, each) for x in layers)}
        if all(each in self._reachable(each) for each in layers):
            fewest = min(served.get(each, 0) for each in layers)
            layers = {each for each in layers if served.get(each, 0) == fewest}
        key = functools.cmp_to_key(functools.partial(_in_the_program, defined))
        return min((each for each in places if each.layer in layers), key=key).layer

    def state_dict(self) -> dict[str, Any]:
        return {"batch_norm_order": {layer: sorted(each) for layer, each in self._next.items()}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        pairs = saved.get("batch_norm_order", {}).items()
        self._next = collections.defaultdict(set, {layer: set(each) for layer, each in pairs})
