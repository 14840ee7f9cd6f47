"""Threads that let the replicas of one process meet in the middle of their passes.

Only one thread runs at a time, and each has its own state of the global random generators, so a
step gives the numbers that it would give without threads.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Any, Protocol

from xbackend._core import cupy_arrays, registry, seeding
from xbackend._core.protocols import Array
from xbackend._distributed.world import World


class Group(Protocol):
    """The part of a `Communicator` that replicas on threads have too."""

    rank: int

    def gather(self, obj: Any, label: str) -> list[Any]: ...

    def sum(self, array: Array, label: str) -> Array: ...


class _Shared:
    def __init__(self, count: int) -> None:
        self.turn = threading.Lock()
        self.offered: list[Any] = [None] * count
        self.gathered: list[Any] = []
        self.barrier = threading.Barrier(count, self._collect)

    def _collect(self) -> None:
        self.gathered = list(self.offered)


class _Member:
    def __init__(self, rank: int, shared: _Shared) -> None:
        self.rank, self._shared = rank, shared

    def gather(self, obj: Any, label: str) -> list[Any]:
        shared = self._shared
        shared.offered[self.rank] = obj
        with seeding.suspended():
            shared.turn.release()
            try:
                shared.barrier.wait()
            finally:
                shared.turn.acquire()
        return shared.gathered

    def sum(self, array: Array, label: str) -> Array:
        device = cupy_arrays.device_of(array)
        first, *others = (cupy_arrays.convert(each, device) for each in self.gather(array, label))
        return sum(others, first)


def run(world: World, task: Callable[[int, Group], None]) -> None:
    """Call `task` for each replica, with its end of a group. The first runs on this thread."""
    shared = _Shared(len(world.devices))
    configure = registry.lookup(world.backend).batch_norm.thread_settings()
    errors: list[BaseException] = []

    def work(rank: int) -> None:
        configure()
        with shared.turn:
            try:
                task(rank, _Member(rank, shared))
            except BaseException as error:
                errors.append(error)
                shared.barrier.abort()  # The others then fail too, after the true cause.

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(work, rank), daemon=True)
        for rank in range(1, len(world.devices))
    ]
    for thread in threads:
        thread.start()
    work(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
