"""The position of a `Batches`."""

import pickle
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xbackend._core import seeding
from xbackend._core.protocols import HostArray
from xbackend._training.data import places
from xbackend.errors import StateError


class Selection:
    """Some examples of a corpus, fetched only when asked for."""

    def __init__(self, examples: Sequence[Any], indices: HostArray) -> None:
        self.corpus, self.indices = examples, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        return self.corpus[int(self.indices[position])]

    def if_in_memory(self) -> list[Any] | None:
        if type(self.corpus) not in (list, tuple):
            return None
        return [self.corpus[index] for index in self.indices.tolist()]


class Cursor:
    """The epoch, and how many of its `length` batches are used."""

    def __init__(
        self, order: Callable[[np.random.RandomState], list[Selection]], length: int, seed: int
    ) -> None:
        self._order, self.length, self._seed = order, length, seed
        self.epoch = self.used = 0
        self.is_read_ahead = False  # A loader that is starting its loop sets this.
        # Where each rank has batches of its own, these are their states after the last step.
        self.of_ranks: list[dict[str, Any]] | None = None
        self._cached: tuple[tuple[int, int], list[Selection], int] | None = None

    def _epoch(self, seed: int, epoch: int) -> tuple[list[Selection], int]:
        """Its batches, and their checksum."""
        if self._cached is None or self._cached[0] != (seed, epoch):
            batches = self._order(seeding.for_epoch(seed, epoch))
            checksum = zlib.crc32(b"|".join(each.indices.tobytes() for each in batches))
            self._cached = (seed, epoch), batches, checksum
        return self._cached[1:]

    def batches(self) -> list[Selection]:
        """All the batches of this epoch."""
        return self._epoch(self._seed, self.epoch)[0]

    def finish_epoch(self) -> None:
        self.epoch, self.used = self.epoch + 1, 0

    def begin(self) -> None:
        """This and the next two tell `Updater.run` what a loop over the batches does."""
        _note_use(self).begin(places.note_of(self))

    def deliver(self) -> None:
        self.used += 1
        _note_use(self).deliver(places.note_of(self))

    def end(self) -> None:
        places.trail_of(self).end()
        self.finish_epoch()

    def state_after(self, note: places.Note) -> dict[str, Any]:
        return self.state_dict() if note is None else pickle.loads(note)

    def after_last_step(self) -> dict[str, Any]:
        trail = places.trail_of(self)
        return self.state_after(trail.trained if trail.reading else None)

    def state_dict(self) -> dict[str, Any]:
        order = self._epoch(self._seed, self.epoch)[1]
        return {"epoch": int(self.epoch), "used": self.used, "seed": self._seed, "order": order}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Without a seed, it keeps its own."""
        epoch, used, seed = saved.get("epoch"), saved.get("used"), saved.get("seed", self._seed)
        if not (isinstance(epoch, int) and isinstance(used, int) and isinstance(seed, int)):
            raise StateError(f"The saved position, {dict(saved)}, is damaged. Leave out batches=.")
        if used and "order" in saved and saved["order"] != self._epoch(seed, epoch)[1]:
            raise StateError(
                f"The checkpoint is {used} batches into epoch {epoch} of other batches than these. "
                "Use the same examples, sizes, lengths and shuffle; or leave out batches= and set "
                "batches.epoch, to start an epoch afresh."
            )
        self.epoch, self.used, self._seed = epoch, used, seed


class HasCursor:
    _cursor: Cursor


def cursor_of(batches: HasCursor) -> Cursor:
    return batches._cursor  # noqa: SLF001


_used: list[weakref.ref[Cursor]] = []


def _note_use(cursor: Cursor) -> places.Trail:
    _used[:] = [weakref.ref(cursor)]
    return places.trail_of(cursor)


def newly_used() -> Cursor | None:
    """The one that has last given out a batch, if any has since the last call."""
    return _used.pop()() if _used else None
