"""Runs an Updater of either backend under `chainer.training.Trainer`."""

import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from chainer import training

from xbackend._checkpoints import loading, saving
from xbackend._checkpoints.formats.chainer_npz import EMBEDDED_KEY
from xbackend._core.arguments import at_least
from xbackend._training.data.batches import Batches
from xbackend._training.data.cursor import cursor_of
from xbackend._training.reports import require_equal
from xbackend._training.updater import Updater, stepper_of
from xbackend.dropin import _reporting
from xbackend.dropin._options import OptionsAsAttributes, numeric_options, postpone
from xbackend.errors import CheckpointError, UnsupportedTypeError

__all__ = ["TrainerUpdater"]


class _BatchesIterator(chainer.dataset.Iterator):
    """A Trainer expects the epoch to advance with its last batch, and no end."""

    def __init__(self, batches: Batches) -> None:
        self._cursor = cursor_of(batches)
        self.is_new_epoch = False
        self.previous_epoch_detail: float | None = None

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def epoch_detail(self) -> float:
        return self.epoch + self._cursor.used / self._cursor.length

    def __next__(self) -> Any:
        cursor = self._cursor
        if cursor.used >= cursor.length:
            cursor.finish_epoch()
        self.previous_epoch_detail = self.epoch_detail
        batch = cursor.batches()[cursor.used]
        cursor.used += 1
        self.is_new_epoch = cursor.used == cursor.length
        if self.is_new_epoch:
            cursor.finish_epoch()
        return batch

    def serialize(self, serializer: Any) -> None:
        self.is_new_epoch = bool(serializer("is_new_epoch", self.is_new_epoch))
        previous = -1.0 if self.previous_epoch_detail is None else self.previous_epoch_detail
        previous = float(serializer("previous_epoch_detail", previous))
        self.previous_epoch_detail = None if previous < 0 else previous


class _UnlessStopped:
    """A stop trigger that also fires after SIGTERM."""

    def __init__(self, trigger: Any) -> None:
        self._trigger = trigger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trigger, name)

    def __call__(self, trainer: training.Trainer) -> bool:
        return self._trigger(trainer) or trainer.updater.stop_requested


class TrainerUpdater(training.Updater):
    """Lets a `chainer.training.Trainer` and its extensions drive an Updater of either backend.

    It reports `main/loss`, `main/loss/<term>`, `main/grad_norm`, `main/skipped`, `lr`, the stats of
    `loss_fn`, and what the model passes to `chainer.report`, each over all replicas. A `Ratio` is
    reported with its denominator as its weight, so a log's mean is sum over sum. After SIGTERM,
    `stop_requested` turns true and the Trainer stops.

    Args:
        updater: The Updater that takes the steps.
        iterator: A Chainer iterator or a `Batches`, with the same batches on every rank.
        accum_grad: The batches in each step, which is one of the Trainer's iterations.

    Example:
        >>> import numpy as np, xbackend as xb
        >>> import chainer
        >>> model = chainer.links.Linear(1, 1)
        >>> optimizer = xb.make_optimizer(model, "sgd", lr=0.1)
        >>> updater = xb.Updater(model, optimizer, lambda model, x: model(x), collate=np.stack)
        >>> batches = xb.Batches(np.ones((3, 1), "float32"), batch_size=1)
        >>> adapter = xb.dropin.chainer_trainer.TrainerUpdater(updater, batches)
        >>> chainer.training.Trainer(adapter, (2, "epoch")).run()
        >>> updater.step
        6
    """

    def __init__(self, updater: Updater[Any], iterator: Any, *, accum_grad: int = 1) -> None:
        if not isinstance(updater, Updater):
            raise UnsupportedTypeError(
                f"TrainerUpdater got a {type(updater).__qualname__}. Pass an xbackend.Updater."
            )
        self._batches = iterator if isinstance(iterator, Batches) else None
        self._iterator = iterator if self._batches is None else _BatchesIterator(iterator)
        if not hasattr(self._iterator, "is_new_epoch"):
            raise UnsupportedTypeError(
                f"A {type(iterator).__qualname__} counts no epochs. Pass a Chainer iterator or "
                "an xbackend.Batches."
            )
        self._updater = updater
        self._accum_grad = at_least(1, "accum_grad", accum_grad)
        self._checked_epoch: int | None = None
        self._postponed: list[Callable[[], None]] = []
        self.iteration = 0
        self.previous_epoch_detail: float | None = None
        self.stop_requested = False
        forward = stepper_of(updater).forward
        forward.loss_fn = _reporting.with_reports(forward.loss_fn)

    @property
    def model(self) -> Any:
        """ESPnet's `torch_snapshot` and `torch_resume` look for it here."""
        return self._updater.model

    @property
    def epoch(self) -> int:
        return self._iterator.epoch

    @property
    def epoch_detail(self) -> float:
        return self._iterator.epoch_detail

    @property
    def is_new_epoch(self) -> bool:
        return self._iterator.is_new_epoch

    def connect_trainer(self, trainer: training.Trainer) -> None:
        trainer.stop_trigger = _UnlessStopped(trainer.stop_trigger)

    def finalize(self) -> None:
        self._iterator.finalize()

    def get_iterator(self, name: str) -> Any:
        return {"main": self._iterator}[name]

    def get_all_optimizers(self) -> dict[str, Any]:
        """Empty on PyTorch, since the Trainer expects each optimizer's `target` to be a link."""
        first, *others = stepper_of(self._updater).optimizers.natives
        named = {"main": first, **{f"main{at}": each for at, each in enumerate(others, 2)}}
        return named if isinstance(first, chainer.Optimizer) else {}

    def get_optimizer(self, name: str) -> Any:
        first = stepper_of(self._updater).optimizers.natives[0]
        return (self.get_all_optimizers() or {"main": OptionsAsAttributes(first)})[name]

    def _require_same_order(self) -> None:
        """Chainer's iterators shuffle with NumPy's global generator, which ranks may not share."""
        order = getattr(getattr(self._iterator, "_state", None), "order", None)
        if order is not None and self._checked_epoch != self.epoch:
            self._checked_epoch = self.epoch
            require_equal(
                self._updater.world.all_gather(zlib.crc32(np.asarray(order).tobytes())),
                "the checksum of their iterators' order",
                "Call xbackend.seed before making the iterator, or use xbackend.Batches.",
            )

    def update(self) -> None:
        self._resume_options()
        self._require_same_order()
        self.previous_epoch_detail = self.epoch_detail
        batches = [next(self._iterator)]
        while len(batches) < self._accum_grad and not self.is_new_epoch:
            batches.append(next(self._iterator))
        step = self._updater.update(*batches)
        self.iteration += 1
        self.stop_requested = step.stop_requested
        observed = {"main/skipped": float(step.skipped), "lr": step.lr}
        if not step.skipped:  # One NaN would spoil a whole interval's mean.
            stats: dict[str, Any] = {"grad_norm": step.grad_norm, **step.stats}
            sums = stepper_of(self._updater).last_sums
            for name in sums.ratios:  # With these weights, an interval's mean is sum over sum.
                value, denominator = stats.pop(name), sums.stats[name][1]
                if denominator:
                    stats[name] = _reporting.WeightedValue((value, denominator))
            observed |= _reporting.observation(step, stats)
        chainer.report(observed)
        for optimizer in self.get_all_optimizers().values() if self.is_new_epoch else ():
            optimizer.new_epoch(auto=optimizer.use_auto_new_epoch)

    def evaluator(self, batches: Any, *, name: str = "validation") -> Any:
        """An extension that reports `validation/main/loss` and the stats each epoch.

        `batches` is a list of batches, a `Batches`, or a Chainer iterator with `repeat=False`.
        Every rank must be extended with it.
        """

        @training.make_extension((1, "epoch"), name, training.PRIORITY_WRITER)
        def evaluate(trainer: training.Trainer) -> None:
            if isinstance(batches, chainer.dataset.Iterator):
                batches.reset()
            result = self._updater.evaluate(batches)
            self.stop_requested |= result.stop_requested
            observed = _reporting.observation(result, result.stats)
            chainer.report({f"{name}/{key}": value for key, value in observed.items()})

        if getattr(batches, "repeat", False):
            raise UnsupportedTypeError("This iterator never ends. Make it with repeat=False.")
        return evaluate

    def _load(self, path: Path) -> None:
        initial = numeric_options(self._updater)
        loading.restore(path, self._updater, self._batches, is_snapshot=True)
        self._postponed = [postpone(self._updater, initial)]

    def _resume_options(self) -> None:
        while self._postponed:
            self._postponed.pop()()

    def serialize(self, serializer: Any) -> None:
        """A snapshot holds one of xbackend's checkpoints, as bytes."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "snapshot")
            if isinstance(serializer, chainer.Deserializer):
                _embedded(serializer).tofile(path)
                self._load(path)
            else:
                self._resume_options()
                streams = stepper_of(self._updater).buffers.streams()
                saving.write(path, self._updater, self._batches, streams)
                serializer(EMBEDDED_KEY, np.fromfile(path, np.uint8))
        self._iterator.serialize(serializer["iterator:main"])
        self.iteration = int(serializer("iteration", self.iteration))
        previous = float(serializer("previous_epoch_detail", self.previous_epoch_detail or 0.0))
        self.previous_epoch_detail = previous if self.iteration else None


def _embedded(deserializer: Any) -> Any:
    try:
        content = deserializer(EMBEDDED_KEY, None)
    except KeyError:
        content = None
    if content is None:
        raise CheckpointError(
            "This snapshot was not made with a TrainerUpdater. To start from its weights, call "
            "xbackend.load(path, model)."
        )
    return content
