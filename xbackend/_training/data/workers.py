"""Processes that run `collate` ahead of the step."""

import concurrent.futures
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

from xbackend._core import registry, seeding
from xbackend._distributed import threads
from xbackend._training.data.batches import Selection
from xbackend._training.data.microbatches import Collate, Microbatch
from xbackend.errors import TrainingError, UnsupportedTypeError

_POLL = 0.5


class Workers:
    """They start as a DataLoader's do, by multiprocessing's default method, for one loop.

    Each gets the `corpus` once, and after that only the indices of the examples.
    """

    def __init__(
        self, count: int, backend: str, collate: Collate | None, corpus: Sequence[Any] | None
    ) -> None:
        self._corpus = corpus
        # Asking for the default context would fix the method, which the program may still set.
        method = multiprocessing.get_start_method(allow_none=True)
        context = multiprocessing.get_context(method or multiprocessing.get_all_start_methods()[0])
        self._pool = ProcessPoolExecutor(count, context, _start, (backend, collate, corpus))
        self._processes: dict[int, BaseProcess] = self._pool._processes  # type: ignore[assignment]  # noqa: SLF001

    def submit(self, microbatch: Microbatch, seed: int) -> Future[Any]:
        batch, positions = microbatch.batch, microbatch.positions
        by_index = isinstance(batch, Selection) and batch.corpus is self._corpus
        items = batch.indices[positions].tolist() if by_index else microbatch.examples()
        try:
            return self._pool.submit(_collate, seed, pickle.dumps(items), by_index)
        except BrokenProcessPool:
            raise self._failure() from None
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UnsupportedTypeError(
                f"workers= cannot send the examples or collate to another process ({error}). Use "
                "examples that can be pickled, such as ids, and a top-level function."
            ) from error

    def result(self, future: Future[Any]) -> Any:
        # The pool misses the death of a worker that was half way through sending its result.
        while not concurrent.futures.wait([future], _POLL).done:
            if self._dead():
                raise self._failure()
        try:
            return future.result()
        except BrokenProcessPool:
            raise self._failure() from None

    def _dead(self) -> list[BaseProcess]:
        return [each for each in list(self._processes.values()) if not each.is_alive()]

    def _failure(self) -> TrainingError:
        codes = [each.exitcode for each in self._dead() if each.exitcode]
        how = f" with exit code {codes[0]}" if codes else ""
        return TrainingError(
            f"A worker that runs collate has died{how}. Code -9 often means that memory ran out: "
            "use fewer workers. For any other, run with workers=0 to see the fault itself."
        )

    def close(self) -> None:
        """What the workers still collate is not wanted, and one that hangs must not hold us up."""
        results = self._pool._result_queue  # noqa: SLF001
        for process in list(self._processes.values()):
            process.kill()
        # The pool's thread may be reading half a result, which ends only when no writer is left.
        results._writer.close()  # type: ignore[attr-defined]  # noqa: SLF001
        self._pool.shutdown(cancel_futures=True)


class _Pickled:
    """Travels by plain pickle. A tensor would go through /dev/shm, which is small in Docker."""

    def __init__(self, value: Any) -> None:
        try:
            self._content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise UnsupportedTypeError(
                f"A worker cannot send back what collate returned ({error}). Return arrays, "
                "numbers and strings, in containers that can be pickled."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)


# In a worker, these are the collate function and the corpus.
_task: tuple[Any, Any] = None, None


def _start(backend: str, collate: Collate | None, corpus: Sequence[Any] | None) -> None:
    global _task
    _task = collate, corpus
    # These signals reach a whole job at once, and the rank still needs batches until it has saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_rank, daemon=True).start()
    # OpenMP's threads do not survive a fork, and a parallel operation would wait for them.
    for name in {backend, *registry.imported_backends()}:
        threads.limit(1, name)


def _exit_with_the_rank() -> None:
    """Another child can keep the pipe behind `is_alive` open, so this also watches the ppid."""
    parent, first = multiprocessing.parent_process(), os.getppid()
    while parent is not None and parent.is_alive() and os.getppid() == first:
        parent.join(_POLL)
    os._exit(1)


def _collate(seed: int, content: bytes, by_index: bool) -> _Pickled:
    collate, corpus = _task
    seeding.reseed_worker(seed)
    items = pickle.loads(content)
    examples = [corpus[index] for index in items] if by_index else items
    return _Pickled(collate(examples) if collate else examples)
