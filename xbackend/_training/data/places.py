"""The place in the data that a checkpoint holds: the one after the last step that was taken.

The `state_dict` of a sampler or a loader gives another, once anything has read ahead in it or it
has run out. So its state is noted as each batch is read, and the note travels with the batch: from
a DataLoader's queue to its delivery, and from there to the step that trains on it.
"""

import contextlib
import contextvars
import pickle
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from xbackend._core import registry

Note = bytes | None  # None stands for whatever the owner's `state_dict` says.


def has_state(obj: object) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def is_source(obj: object) -> bool:
    """Whether it is data that can have a place. A Sequential, too, is iterable and has a state."""
    return has_state(obj) and isinstance(obj, Iterable) and not registry.model_backend(obj)


def note_of(owner: Any) -> Note:
    """A state that cannot be had or copied cannot be saved either, and `save` then says why."""
    with contextlib.suppress(Exception):
        return pickle.dumps(owner.state_dict())
    return None


@dataclass(eq=False)
class Trail:
    """How far one owner of a state has been read, delivered and trained on, in its last loop."""

    read: Note = None
    delivered: Note = None
    trained: Note = None
    # Some samplers show a state that was loaded only once they are iterated.
    loaded: Note = None
    reading: "Reading | None" = None
    has_ended: bool = True
    is_ranks_own: bool = False  # A checkpoint has said so.
    why_unknown: str | None = None

    def begin(self, note: Note) -> None:
        self.read = self.delivered = self.loaded or note
        self.has_ended, self.why_unknown = False, None
        self._join()

    def deliver(self, note: Note) -> None:
        self._join()
        self.delivered, self.loaded = note, None

    def end(self) -> None:
        self._join()
        self.has_ended, self.loaded = True, None
        if self.reading is None:
            self.read = self.delivered = self.trained = None

    def _join(self) -> None:
        reading = _reading.get(None)
        if reading is None or reading is not self.reading:
            self.reading, self.trained = reading, self.delivered if reading else None
        if reading is not None:
            reading.trails.add(self)

    @property
    def is_between_epochs(self) -> bool:
        return self.has_ended and self.reading is None


_trails: dict[int, Trail] = {}
_kept_alive: list[Any] = []  # These take no weak reference, and so must not give up their `id`.


def trail_of(owner: Any) -> Trail:
    if id(owner) not in _trails:
        _trails[id(owner)] = Trail()
        try:
            weakref.finalize(owner, _trails.pop, id(owner))
        except TypeError:
            _kept_alive.append(owner)
    return _trails[id(owner)]


def known_trail(owner: Any) -> Trail | None:
    return _trails.get(id(owner))


def forget(owner: Any) -> Trail:
    """The program has moved it. A loop that is still open no longer speaks for it."""
    trail = trail_of(owner)
    vars(trail).update(vars(Trail()))
    return trail


_reading: contextvars.ContextVar["Reading"] = contextvars.ContextVar("reading")


def is_reading() -> bool:
    """Whether `Updater.run` is asking its source for a batch."""
    return _reading.get(None) is not None


class Reading:
    """One loop of `Updater.run`. It finds the owners behind its source as they deliver."""

    def __init__(self) -> None:
        self.trails: set[Trail] = set()
        self.is_ahead = False  # The source has given more than the steps have used, or has ended.

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        token = _reading.set(self)
        try:
            yield
        finally:
            _reading.reset(token)

    def batches(self, source: Iterable[Any]) -> Iterator[Any]:
        owner = source if has_state(source) else getattr(source, "iterable", None)  # It is tqdm's.
        with self._asking():
            iterator = iter(source)
            trail = trail_of(owner) if has_state(owner) else None
            if trail in self.trails:  # It tells of its deliveries itself.
                trail = None
            if trail:
                trail.begin(note_of(owner))
        while True:
            with self._asking():
                batch = next(iterator, self)
                if trail:
                    trail.read = note_of(owner)
                    trail.end() if batch is self else trail.deliver(trail.read)
            if batch is self:
                self.is_ahead = True
                return
            yield batch

    def notes(self) -> dict[Trail, Note]:
        """The place after the batches that have been read so far."""
        return {trail: trail.delivered for trail in self.trails}

    def commit(self, notes: dict[Trail, Note]) -> None:
        for trail, note in notes.items():
            if trail.reading is self:
                trail.trained = note

    def close(self, is_complete: bool) -> None:
        """A loop that breaks off leaves the place of its last step, for a `save` after it."""
        self.is_ahead &= not is_complete
        for trail in (each for each in self.trails if each.reading is self):
            trail.reading = None
            if not is_complete:
                trail.has_ended = False
            elif trail.has_ended:
                trail.end()
