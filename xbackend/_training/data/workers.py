"""Processes that run `collate` ahead of the step."""

import concurrent.futures
import contextlib
import copyreg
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
from xbackend._distributed import shielding, threads
from xbackend._training.data.cursor import Selection
from xbackend._training.data.microbatches import Collate, Microbatch
from xbackend._training.losses import SkipBatch
from xbackend.errors import TrainingError, UnsupportedTypeError

_POLL = 0.5


class Workers:
    """They start as a DataLoader's do, by multiprocessing's default method, for one loop.

    Each gets the `corpus` once, and after that only the indices of the examples.
    """

    def __init__(
        self, count: int, backend: str, collate: Collate | None, corpus: Sequence[Any] | None
    ) -> None:
        self._corpus, self._count, self._method = corpus, count, shielding.start_method()
        context, guard = multiprocessing.get_context(self._method), shielding.Guard(_start)
        self._pool = ProcessPoolExecutor(count, context, guard, (backend, collate, corpus))
        self._processes: dict[int, BaseProcess] = self._pool._processes  # type: ignore[assignment]  # noqa: SLF001

    def submit(self, microbatch: Microbatch, seed: int) -> Future[Any]:
        batch, positions = microbatch.batch, microbatch.positions
        by_index = isinstance(batch, Selection) and batch.corpus is self._corpus
        items = batch.indices[positions].tolist() if by_index else microbatch.examples()
        may_start = len(self._processes) < self._count
        try:
            with shielding.starting(self._method) if may_start else contextlib.nullcontext():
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
            return pickle.loads(future.result())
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
        processes = list(self._processes.values())
        for process in processes:
            process.kill()
        # The pool's thread may be reading half a result, which ends only when no writer is left.
        results._writer.close()  # type: ignore[attr-defined]  # noqa: SLF001
        self._pool.shutdown(cancel_futures=True)
        for process in processes:
            process.join()
            process.close()


# In a worker, these are the collate function and the corpus.
_task: tuple[Any, Any] = None, None


def _start(backend: str, collate: Collate | None, corpus: Sequence[Any] | None) -> None:
    global _task
    _task = collate, corpus
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The rank gets Ctrl-C too, and ends its workers.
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


def _rebuilt(kind: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    vars(error).update(fields)
    error.args = args
    return error


def _survives_pickling(error: Exception) -> bool:
    with contextlib.suppress(Exception):
        return str(pickle.loads(pickle.dumps(error))) == str(error)
    return False


def _collate(seed: int, content: bytes, by_index: bool) -> bytes:
    """The result travels by plain pickle. A tensor would go through /dev/shm, small in Docker."""
    collate, corpus = _task
    seeding.reseed_worker(seed)
    try:
        items = pickle.loads(content)
        examples = [corpus[index] for index in items] if by_index else items
        batch = collate(examples) if collate else examples
    except Exception as error:
        if not _survives_pickling(error):
            # Unpickling calls the class with the message, which its constructor may not take.
            copyreg.pickle(
                type(error), lambda each: (_rebuilt, (type(each), each.args, vars(each)))
            )
        if _survives_pickling(error):
            raise
        kind = SkipBatch if isinstance(error, SkipBatch) else TrainingError
        raise kind(f"collate raised {type(error).__qualname__}: {error}") from error
    try:
        return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise UnsupportedTypeError(
            f"A worker cannot send back what collate returned ({error}). Return arrays, "
            "numbers and strings, in containers that can be pickled."
        ) from error
