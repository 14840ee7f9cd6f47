"""What each of these updaters does for a Trainer: it steps, reports, stops and validates."""

import inspect
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from chainer import training

from xbackend._checkpoints import loading, saving
from xbackend._checkpoints.formats.chainer_npz import EMBEDDED_KEY
from xbackend._training.data.batches import Batches
from xbackend._training.reports import require_equal
from xbackend._training.step import Step
from xbackend._training.updater import Updater, stepper_of
from xbackend.dropin.chainer_trainer import iterators, reporting
from xbackend.dropin.chainer_trainer.options import OptionsAsAttributes, numeric_options, postpone
from xbackend.errors import CheckpointError, UnsupportedTypeError


class _UnlessStopped:
    """A stop trigger that also fires after SIGTERM."""

    def __init__(self, trigger: Any) -> None:
        self._trigger = trigger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trigger, name)

    def __call__(self, trainer: training.Trainer) -> bool:
        return self._trigger(trainer) or trainer.updater.stop_requested


def _observed_keys(trainer: training.Trainer) -> set[str]:
    """Those of `observe_value` and `observe_lr`, which keep theirs in a closure."""
    extensions = (entry.extension for entry in trainer._extensions.values())  # noqa: SLF001
    observers = (x for x in extensions if getattr(x, "__name__", "") == "_observe_value")
    return {inspect.getclosurevars(each).nonlocals["observation_key"] for each in observers}


def stored(deserializer: Any, key: str) -> Any:
    """None if the snapshot lacks it, whether the deserializer is strict or not."""
    try:
        return deserializer(key, None)
    except KeyError:
        return None


class Driver(training.Updater):
    iteration: int
    stop_requested = False
    _cuts_rows = False

    def _drive(self, updater: Updater[Any], sources: Sequence[Any]) -> None:
        self._updater, self._sources = updater, sources
        self._checked_epoch: int | None = None
        self._postponed: list[Callable[[], None]] = []
        self._observed_keys: set[str] = set()
        forward = stepper_of(updater).forward
        forward.loss_fn = self._reports = reporting.Reports(forward.loss_fn)

    @property
    def model(self) -> Any:
        """ESPnet's `torch_snapshot` and `torch_resume` look for it here."""
        return self._updater.model

    def connect_trainer(self, trainer: training.Trainer) -> None:
        """A script may yet assign the stop trigger or add extensions, so this waits for the run."""

        def start(trainer: training.Trainer) -> None:
            trainer.stop_trigger = _UnlessStopped(trainer.stop_trigger)
            self._observed_keys = _observed_keys(trainer)

        last = training.make_extension(lambda _: False, "xbackend", -(10**9), initializer=start)
        trainer.extend(last(lambda _: None))

    def get_all_optimizers(self) -> dict[str, Any]:
        """Empty on PyTorch, since the Trainer expects each optimizer's `target` to be a link."""
        first, *others = stepper_of(self._updater).optimizers.natives
        named = {"main": first, **{f"main{at}": each for at, each in enumerate(others, 2)}}
        return named if isinstance(first, chainer.Optimizer) else {}

    def get_optimizer(self, name: str) -> Any:
        optimizers = stepper_of(self._updater).optimizers
        first = optimizers.wrapper or optimizers.natives[0]
        return (self.get_all_optimizers() or {"main": OptionsAsAttributes(first)})[name]

    def _before_drawing(self) -> None:
        self._resume_options()
        self._reports.forget()
        if self._updater.world.size > 1 and self._checked_epoch != self.epoch:
            self._checked_epoch = self.epoch
            require_equal(
                self._updater.world.all_gather([*map(iterators.order_checksum, self._sources)]),
                "the checksum of their iterators' order",
                "Call xbackend.seed before making the iterator, or use xbackend.Batches.",
            )

    def _observation(self, step: Step) -> dict[str, Any]:
        self.stop_requested = step.stop_requested
        return self._reports.of_step(step, stepper_of(self._updater).last_sums)

    def _start_epoch(self) -> None:
        for optimizer in self.get_all_optimizers().values():
            optimizer.new_epoch(auto=optimizer.use_auto_new_epoch)

    def evaluator(self, batches: Any, *, name: str = "validation") -> Any:
        """An extension that reports `validation/main/loss` and the stats each epoch.

        `batches` is a list of batches, a `Batches`, a Chainer iterator with `repeat=False`, or
        ESPnet's `ChainerDataLoader`. Every rank must be extended with it.
        """

        @training.make_extension((1, "epoch"), name, training.PRIORITY_WRITER)
        def evaluate(trainer: training.Trainer) -> None:
            source = batches
            if isinstance(batches, chainer.dataset.Iterator):
                batches.reset()
            elif iterators.is_loader(batches):
                source = iterators.examples_in(batches, batches, self._cuts_rows)
            result = self._updater.evaluate(source)
            self.stop_requested |= result.stop_requested
            observed = reporting.observation(result, result.stats)
            chainer.report({f"{name}/{key}": value for key, value in observed.items()})

        if getattr(batches, "repeat", False):
            raise UnsupportedTypeError("This iterator never ends. Make it with repeat=False.")
        return evaluate

    def _resume_options(self) -> None:
        while self._postponed:
            self._postponed.pop()()

    def _serialize_checkpoint(self, serializer: Any, batches: Batches | None = None) -> None:
        """The snapshot holds one of xbackend's checkpoints, as bytes."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "snapshot")
            if not isinstance(serializer, chainer.Deserializer):
                self._resume_options()
                streams = stepper_of(self._updater).buffers.streams()
                saving.write(path, self._updater, batches, streams)
                serializer(EMBEDDED_KEY, np.fromfile(path, np.uint8))
                return
            if (content := stored(serializer, EMBEDDED_KEY)) is None:
                raise CheckpointError(
                    "This snapshot is one of another updater's. To take its run over, call "
                    "xbackend.load(path, updater) with an xbackend.Updater; for its weights alone, "
                    "xbackend.load(path, model)."
                )
            content.tofile(path)
            initial = numeric_options(self._updater)
            loading.restore(path, self._updater, batches, is_snapshot=True)
            self._postponed = [postpone(self._updater, initial)]
