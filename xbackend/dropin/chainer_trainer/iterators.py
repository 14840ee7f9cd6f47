"""Other sources of batches, as the iterators that a Trainer expects."""

import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import chainer
import numpy as np

from xbackend._core import nested, registry
from xbackend._training.data import microbatches
from xbackend._training.data.batches import Batches
from xbackend._training.data.cursor import cursor_of
from xbackend.errors import ArgumentError, UnsupportedTypeError


class _BatchesIterator(chainer.dataset.Iterator):
    """A Trainer expects the epoch to advance with its last batch, and no end."""

    def __init__(self, batches: Batches) -> None:
        self._cursor = cursor_of(batches)
        self.is_new_epoch = False
        self.previous_epoch_detail: float | None = None

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def epoch_detail(self) -> float:
        return self.epoch + self._cursor.used / self._cursor.length

    def __next__(self) -> Any:
        cursor = self._cursor
        if cursor.used >= cursor.length:
            cursor.finish_epoch()
        self.previous_epoch_detail = self.epoch_detail
        batch = cursor.batches()[cursor.used]
        cursor.used += 1
        self.is_new_epoch = cursor.used == cursor.length
        if self.is_new_epoch:
            cursor.finish_epoch()
        return batch

    def serialize(self, serializer: Any) -> None:
        self.is_new_epoch = bool(serializer("is_new_epoch", self.is_new_epoch))
        previous = -1.0 if self.previous_epoch_detail is None else self.previous_epoch_detail
        previous = float(serializer("previous_epoch_detail", previous))
        self.previous_epoch_detail = None if previous < 0 else previous


def is_loader(source: Any) -> bool:
    """Whether it is like ESPnet's ChainerDataLoader, which counts the epochs of a DataLoader."""
    return all(hasattr(source, name) for name in ("loader", "next", "epoch", "current_position"))


@dataclass(frozen=True)
class _Row:
    batch: Any
    index: int


def _rows(batch: Any) -> list[_Row]:
    if len(sizes := microbatches.first_axes(batch)) != 1:
        found = ", ".join(f"{path} has {size}" for size, path in sizes.items()) or "it has no array"
        raise ArgumentError(
            f"The loader's batch is split along the first axis of its arrays, but {found}. Let the "
            "loader give lists of examples, and pass collate= to the Updater."
        )
    return [_Row(batch, index) for index in range(*sizes)]


def join_rows(share: list[Any]) -> Any:
    """The `collate` for a loader that collates: it cuts the share out, as DataParallel does."""
    if not isinstance(share[0], _Row):
        return share
    batch, part = share[0].batch, slice(share[0].index, share[-1].index + 1)
    size = next(iter(microbatches.first_axes(batch)))

    def is_column(each: Any) -> bool:
        """A list of texts or ids has an entry for each example too."""
        return isinstance(each, list) and [type(x) for x in each] == [str] * size

    def cut(each: Any) -> Any:
        has_rows = is_column(each) or (registry.array_backend(each) and each.ndim)
        return each[part] if has_rows else each

    return nested.map_leaves(cut, batch, is_leaf=is_column)


def examples_in(source: Any, batches: Iterable[Any], are_collated: bool) -> Iterator[Any]:
    """The `batches` of a loader, each as a list that can be split into shares."""
    if are_collated:
        return map(_rows, batches)
    return microbatches.uncollated(source.loader, iter(batches))


class _LoaderIterator(chainer.dataset.Iterator):
    def __init__(self, source: Any, is_collated: bool) -> None:
        self._source, self._is_collated = source, is_collated

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    @property
    def is_new_epoch(self) -> bool:
        return self._source.epoch > 0 and self._source.current_position == 0

    def __next__(self) -> Any:
        return next(examples_in(self._source, [self._source.next()], self._is_collated))

    def serialize(self, serializer: Any) -> None:
        self._source.serialize(serializer)

    def finalize(self) -> None:
        self._source.finalize()


def as_iterator(source: Any, is_collated: bool) -> Any:
    if isinstance(source, Batches):
        return _BatchesIterator(source)
    if hasattr(source, "is_new_epoch"):
        return source
    if is_loader(source):
        return _LoaderIterator(source, is_collated)
    raise UnsupportedTypeError(
        f"A {type(source).__qualname__} counts no epochs. Pass a Chainer iterator, ESPnet's "
        "ChainerDataLoader or an xbackend.Batches."
    )


def order_checksum(iterator: Any) -> int:
    """Of what decides the next epoch's order. It comes from generators that ranks may not share."""
    parts = [
        getattr(getattr(iterator, "_state", None), "order", None),
        getattr(getattr(iterator, "dataset", None), "_order", None),
    ]
    if is_loader(iterator) and getattr(iterator, "kwargs", {}).get("shuffle"):
        generator = iterator.loader.generator or sys.modules["torch"].default_generator
        parts.append(generator.get_state())
    return zlib.crc32(b"".join(np.asarray(x).tobytes() for x in parts if x is not None))
