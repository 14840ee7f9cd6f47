"""From an iterable of batches to the inputs of steps, collated ahead of time if that is wanted."""

import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from xbackend._core import arguments
from xbackend._training.data import microbatches
from xbackend._training.data.batches import Batches
from xbackend._training.data.cursor import Selection
from xbackend._training.data.microbatches import StepInput
from xbackend._training.data.places import Reading
from xbackend._training.data.workers import Workers
from xbackend._training.forward import Forward
from xbackend._training.losses import SkipBatch
from xbackend._training.shares import Shares
from xbackend.errors import ArgumentError

_MICROBATCHES_PER_WORKER = 2


@dataclass(frozen=True)
class Loading:
    """The options of `run` and `evaluate` that say what the batches are, and who collates them."""

    sharded: bool = False
    collated: bool = False
    workers: int = 0
    accum_grad: int = 1

    @property
    def is_ranks_own(self) -> bool:
        return self.sharded or self.collated

    def check(self, batches: Any) -> None:
        arguments.at_least(1, "accum_grad", self.accum_grad)
        arguments.at_least(0, "workers", self.workers)
        if self.collated and self.workers:
            raise ArgumentError(
                "workers= runs collate, but with collated=True there is nothing to "
                "collate. Give the workers to your loader, as in DataLoader(num_workers=...)."
            )
        if self.collated and isinstance(batches, Batches):
            raise ArgumentError(
                "A Batches yields lists of examples, which are not collated. Leave out "
                "collated=True, and give the Updater a collate= function."
            )

    def batches_per_step(self, shares: Shares) -> int:
        are_shares = shares.are_batches(sharded=self.sharded, collated=self.collated)
        return self.accum_grad * (shares.per_process() if are_shares else 1)

    def inputs(
        self, batches: Iterable[Any], forward: Forward, purpose: int, reading: Reading | None = None
    ) -> Generator[StepInput, None, None]:
        """`purpose` tells the random numbers of training from those of evaluation."""
        source = reading.batches(batches) if reading else iter(batches)
        source = source if self.collated else microbatches.uncollated(batches, source)
        size = self.batches_per_step(forward.shares)

        def split(group: list[Any]) -> StepInput:
            given = microbatches.split(
                group, forward.shares, sharded=self.sharded, collated=self.collated
            )
            given.notes = reading.notes() if reading else {}
            return given

        inputs = (split(each) for each in iter(lambda: list(itertools.islice(source, size)), []))
        if not self.workers:
            return inputs
        first = batches[0] if isinstance(batches, list) and batches else None
        corpus = first.corpus if isinstance(first, Selection) else None
        return _by_workers(inputs, forward, purpose, self.workers, corpus)


def _by_workers(
    inputs: Iterator[StepInput],
    forward: Forward,
    purpose: int,
    count: int,
    corpus: Sequence[Any] | None,
) -> Generator[StepInput, None, None]:
    """The source is read between steps, since during one the global generators differ by rank."""
    queue: collections.deque[tuple[StepInput, list[Future[Any]]]] = collections.deque()
    clock, failure = forward.streams.clock, None
    first = clock.steps_tried

    def submit(index: int, given: StepInput) -> list[Future[Any]]:
        ahead = first + index - clock.steps_tried
        return [
            workers.submit(
                each, forward.streams.for_collate(purpose, ahead, each.order, each.share)
            )
            for each in given.microbatches
        ]

    def collated() -> StepInput:
        given, futures = queue.popleft()
        for microbatch, future in zip(given.microbatches, futures, strict=True):
            try:
                microbatch.ready.append(workers.result(future))
            except SkipBatch:
                microbatch.is_skipped = True
        return given

    workers = Workers(count, forward.world.backend, forward.collate, corpus)
    with contextlib.closing(workers):
        for index in itertools.count():
            try:
                queue.append((given := next(inputs), submit(index, given)))
            except Exception as error:  # It waits for its turn, so that no step before it is lost.
                failure = error
                break
            while sum(len(each) or 1 for _, each in queue) > _MICROBATCHES_PER_WORKER * count:
                yield collated()
        while queue:
            yield collated()
    if failure and not isinstance(failure, StopIteration):
        raise failure
