"""Arrays that share memory, which a load must give the same values where they overlap."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from xbackend._core.host import bfloat16_widened
from xbackend._core.protocols import HostArray


def equal(first: HostArray, second: HostArray) -> bool:
    return np.array_equal(bfloat16_widened(first), bfloat16_widened(second), equal_nan=True)


class Place(NamedTuple):
    """Where an array's elements lie. The address and strides count bytes."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and highest address at which an element starts."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        down = sum(reach for reach in reaches if reach < 0)
        return self.address + down, self.address + sum(reaches) - down

    def addresses(self) -> HostArray:
        axes = np.indices(self.shape, np.int64, sparse=True)
        offsets = sum(axis * step for axis, step in zip(axes, self.strides, strict=True))
        return np.ravel(self.address + offsets)


def clashes(
    places: Mapping[str, Place], values: Mapping[str, HostArray]
) -> Iterator[tuple[str, str]]:
    """Each pair of names whose common elements get different values. Equal places are left out."""
    spans = {name: place.span for name, place in places.items()}
    overlapping: list[str] = []
    for name in sorted(spans, key=spans.__getitem__):
        overlapping = [other for other in overlapping if spans[other][1] >= spans[name][0]]
        for other in overlapping:
            here, there = places[name], places[other]
            if here.device == there.device and here != there:
                _, ours, theirs = np.intersect1d(
                    here.addresses(), there.addresses(), return_indices=True
                )
                common = values[name].ravel()[ours], values[other].ravel()[theirs]
                if not equal(*common):
                    yield name, other
        overlapping.append(name)
