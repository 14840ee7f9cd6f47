"""Finds arrays of a model that share memory but are given different values."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from xbackend._core.protocols import HostArray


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
    reaching: list[str] = []
    for name in sorted(spans, key=spans.__getitem__):
        reaching = [other for other in reaching if spans[other][1] >= spans[name][0]]
        for other in reaching:
            here, there = places[name], places[other]
            if here.device == there.device and here != there:
                _, ours, theirs = np.intersect1d(
                    here.addresses(), there.addresses(), return_indices=True
                )
                common = values[name].ravel()[ours], values[other].ravel()[theirs]
                if not np.array_equal(*common, equal_nan=True):
                    yield name, other
        reaching.append(name)
