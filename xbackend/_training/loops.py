"""The loops that feed steps, and what they keep of the place in the data."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from xbackend._core.seeding import TRAINING
from xbackend._training.data import cursor as cursors
from xbackend._training.data import places
from xbackend._training.data.cursor import Cursor
from xbackend._training.data.loading import Loading
from xbackend._training.data.microbatches import StepInput
from xbackend._training.step import Step, Stepper


class Loops:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._cursor: Cursor | None = None  # This is of the `Batches` that the steps come from.
        self._reading: places.Reading | None = None
        self.is_ranks_own = False  # In the last step, each rank brought its own batches.

    @property
    def has_lost_the_place(self) -> bool:
        """Whether the last loop has read past its steps, in a source that hides what it reads."""
        return self._reading is not None and self._reading.is_ahead and not self._reading.trails

    def take(
        self, given: StepInput, is_ranks_own: bool, used: int | None = None
    ) -> tuple[Step, bool]:
        """Return whether any rank had a batch, too. `used` is the cursor's count after the step.

        The ranks tell one another their positions, so that rank 0 can save them all by itself.
        """
        if (new := cursors.newly_used()) and used is None:
            self._cursor = new
        self.is_ranks_own, cursor, position = is_ranks_own, self._cursor, None
        if cursor is not None and is_ranks_own and self._stepper.world.size > 1:
            position = cursor.state_after(given.notes.get(places.trail_of(cursor)))
            position["used"] = position["used"] if used is None else used
        step, plans = self._stepper.take(given, position)
        if cursor is not None:
            positions = [plan.position for plan in plans if plan.position is not None]
            cursor.of_ranks = positions if len(positions) == len(plans) else None
        return step, any(plan.batches for plan in plans)

    def _steps(
        self,
        batches: Iterable[Any],
        loading: Loading,
        reading: places.Reading,
        used: Callable[[], int | None],
    ) -> Generator[Step, None, None]:
        inputs = loading.inputs(batches, self._stepper.forward, TRAINING, reading)
        with contextlib.closing(inputs):
            for given in inputs:
                step, _ = self.take(given, loading.is_ranks_own, used())
                reading.commit(given.notes)
                yield step
        while loading.is_ranks_own and self._stepper.world.size > 1:
            step, any_had_batches = self.take(StepInput([], notes=reading.notes()), True, used())
            if not any_had_batches:
                return
            yield step

    def run(self, batches: Iterable[Any], loading: Loading) -> Iterator[Step]:
        reading, is_complete = places.Reading(), False
        reading.is_ahead = bool(loading.workers)
        self._reading = None if isinstance(batches, list | tuple) else reading
        try:
            yield from self._steps(batches, loading, reading, lambda: None)
            is_complete = True
        finally:
            cursor = self._cursor
            if not is_complete and cursor and places.trail_of(cursor).reading is reading:
                cursor.load_state_dict(
                    cursor.after_last_step()
                )  # The next loop goes on from there.
            reading.close(is_complete)

    def run_epoch(self, cursor: Cursor, loading: Loading) -> Iterator[Step]:
        """The position moves when a step is done, and so alike on ranks that have run out."""
        self._reading = None
        places.forget(cursor)

        def after_the_step() -> int:
            self._cursor = cursor
            return used + loading.batches_per_step(self._stepper.shares)

        while True:
            batches, used = cursor.batches(), cursor.used
            steps = self._steps(batches[used:], loading, places.Reading(), after_the_step)
            with contextlib.closing(steps):
                for step in steps:
                    cursor.used = used = after_the_step()
                    yield step
                    if cursor.used != used or cursor.batches() is not batches:
                        break  # A load has moved the position.
                else:
                    cursor.finish_epoch()
                    return
