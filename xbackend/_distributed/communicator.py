"""The `Communicator` protocol, for a single process and for one rank of several."""

import collections
import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.distributed import Job, Transport
from xbackend._distributed.watchdog import COLLECTING, Watchdog, describe_disorder
from xbackend.errors import TrainingError, UnsupportedTypeError, XBackendError

_HEADER = 8
_SLACK = 1024
_LARGEST_CAPACITY = 1 << 16


class PeerError(TrainingError):
    """This rank is healthy, and another is the cause."""


class SingleProcess:
    rank, size = 0, 1

    def __init__(self) -> None:
        self._offers: list[Callable[[], Any]] = []

    def offer(self, provide: Callable[[], Any]) -> int:
        self._offers.append(provide)
        return len(self._offers) - 1

    def collect(self, key: int) -> list[Any]:
        return [self._offers[key]()]

    def gather(self, obj: Any, label: str) -> list[Any]:
        return [obj]

    def broadcast(self, array: HostArray, root: int, label: str) -> None:
        """The array is already everywhere."""

    def sum(self, array: Array, label: str) -> Array:
        return array

    def all_to_all(self, vector: Array, label: str) -> Array:
        return vector[None]

    def share_rows(self, rows: Array, label: str) -> None:
        """There is only this rank's."""

    def waiting(self, label: str, *, final: bool = True) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class MultiProcess:
    """Every wait for the other ranks is timed by the watchdog."""

    def __init__(self, transport: Transport, watchdog: Watchdog, job: Job) -> None:
        self.rank, self.size = job.rank, job.size
        self._transport, self._watchdog = transport, watchdog
        self._offers: list[Callable[[], Any]] = []
        self._recent = collections.deque([0, 0], maxlen=8)  # These are the longest payloads.

    @contextlib.contextmanager
    def waiting(self, label: str, *, final: bool = True) -> Iterator[None]:
        outer = self._watchdog.begin(label)
        try:
            yield
        except XBackendError:
            raise
        except RuntimeError as error:
            if not self._transport.is_connection_error(error):
                raise
            cause = self._watchdog.failure_of_a_peer() or "Another rank has died or is unreachable."
            raise PeerError(f"{cause}\nRank {self.rank} noticed at {label}: {error}") from error
        finally:
            self._watchdog.end(outer, final=final)

    def _gather_bytes(self, payload: bytes, capacity: int) -> tuple[list[int], HostArray]:
        row = np.zeros(_HEADER + capacity, np.uint8)
        framed = len(payload).to_bytes(_HEADER, "little") + payload[:capacity]
        row[: len(framed)] = np.frombuffer(framed, np.uint8)
        rows = self._transport.all_gather(row)
        return [int.from_bytes(each[:_HEADER].tobytes(), "little") for each in rows], rows

    def _exchange(self, obj: Any, label: str) -> list[tuple[str, Any]]:
        """It takes one collective, and a second only when an object outgrows the buffer."""
        try:
            payload = pickle.dumps((label, obj))
        except Exception as error:
            raise UnsupportedTypeError(
                f"{label} cannot send a {type(obj).__qualname__} to the other ranks ({error}). "
                "Pass something that can be pickled."
            ) from error
        with self.waiting(label):
            # A long message that comes only once must not make all the next ones long.
            capacity = min(sorted(self._recent)[-2] + _SLACK, _LARGEST_CAPACITY)
            lengths, rows = self._gather_bytes(payload, capacity)
            self._recent.append(longest := max(lengths))
            if longest > capacity:
                lengths, rows = self._gather_bytes(payload, longest)
        return [
            pickle.loads(row[_HEADER : _HEADER + length].data)
            for row, length in zip(rows, lengths, strict=True)
        ]

    def gather(self, obj: Any, label: str) -> list[Any]:
        while (received := self._exchange(obj, label))[0][0] == COLLECTING:
            answers = self._exchange(self._offers[received[0][1]](), COLLECTING)
            if label == COLLECTING:
                return [each for _, each in answers]
        if any(theirs != label for theirs, _ in received):
            raise TrainingError(describe_disorder(dict(enumerate(at for at, _ in received))))
        return [each for _, each in received]

    def offer(self, provide: Callable[[], Any]) -> int:
        self._offers.append(provide)
        return len(self._offers) - 1

    def collect(self, key: int) -> list[Any]:
        return self.gather(key, COLLECTING)

    def broadcast(self, array: HostArray, root: int, label: str) -> None:
        with self.waiting(label):
            self._transport.broadcast(array.reshape(-1).view(np.uint8), root)

    def sum(self, array: Array, label: str) -> Array:
        with self.waiting(label):
            return self._transport.sum(array)

    def all_to_all(self, vector: Array, label: str) -> Array:
        with self.waiting(label):
            return self._transport.all_to_all(vector)

    def share_rows(self, rows: Array, label: str) -> None:
        with self.waiting(label):
            self._transport.share_rows(rows)
