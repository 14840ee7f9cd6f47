"""Following a framework's own loaders, which read their samplers ahead of what they deliver."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from xbackend._core import registry
from xbackend._core.import_hooks import when_imported
from xbackend._training.data.cursor import HasCursor, cursor_of
from xbackend._training.data.places import Note, Trail, has_state, is_reading, note_of, trail_of


def _trails(owners: Sequence[Any]) -> dict[Trail, Any]:
    return {trail_of(each): each for each in owners if has_state(each)}


class _Loop:
    """The `LoaderLoop` protocol."""

    def __init__(self, ahead: Sequence[Any], hidden: Sequence[tuple[Any, str]]) -> None:
        # The position of a `Batches` stays behind the loader, and moves with each delivery.
        cursors = (cursor_of(each) for each in ahead if isinstance(each, HasCursor))
        self.cursors = {cursor: cursor.epoch for cursor in cursors}
        self._ahead, self._hidden = _trails(ahead), _trails([owner for owner, _ in hidden])
        self._exact: dict[Trail, Any] = {}
        self._queue: collections.deque[list[Note]] = collections.deque()
        for cursor in self.cursors:
            cursor.begin()
        for trail, owner in (self._ahead | self._hidden).items():
            trail.begin(note_of(owner))
        for owner, why in hidden:
            for trail in _trails([cursor_of(owner) if isinstance(owner, HasCursor) else owner]):
                trail.why_unknown = why

    @property
    def is_wanted(self) -> bool:
        return bool(self.cursors or self._ahead or self._hidden or self._exact)

    def start(self, exact: Sequence[Any]) -> None:
        self._exact = _trails(exact)
        for trail, owner in self._exact.items():
            trail.begin(note_of(owner) if is_reading() else None)

    def read(self, is_end: bool) -> None:
        for trail, owner in self._ahead.items():
            trail.read = note_of(owner)
        if not is_end:
            self._queue.append([trail.read for trail in self._ahead])

    def deliver(self, is_end: bool) -> None:
        for trail, owner in self._exact.items():
            trail.read = note_of(owner) if is_reading() else None
        notes = {trail: trail.read for trail in (*self._exact, *self._hidden, *self._ahead)}
        if self._queue and not is_end:
            notes.update(zip(self._ahead, self._queue.popleft(), strict=True))
        for trail, note in notes.items():
            if is_end:
                trail.end()
            else:
                trail.deliver(note)
        for cursor in (each for each, epoch in self.cursors.items() if each.epoch == epoch):
            if not is_end:
                cursor.deliver()
            if is_end or cursor.used >= cursor.length:
                cursor.end()


@contextlib.contextmanager
def _follow(ahead: Sequence[Any], hidden: Sequence[tuple[Any, str]]) -> Iterator[_Loop]:
    loop = _Loop(ahead, hidden)
    for cursor in loop.cursors:
        cursor.is_read_ahead = True
    try:
        yield loop
    finally:
        for cursor in loop.cursors:
            cursor.is_read_ahead = False


def watch_loaders() -> None:
    """From now on, in each framework that is imported."""

    def watch(backend: str) -> None:
        registry.lookup(backend).loaders.watch(_follow)

    for backend, framework in registry.FRAMEWORKS.items():
        when_imported(framework.module, functools.partial(watch, backend), "loaders")
