"""Runs an Updater of either backend under `chainer.training.Trainer`."""

from typing import Any

import chainer

from xbackend._core.arguments import at_least
from xbackend._training.data.batches import Batches
from xbackend._training.updater import Updater, stepper_of
from xbackend.dropin.chainer_trainer import iterators
from xbackend.dropin.chainer_trainer.driver import Driver
from xbackend.errors import UnsupportedTypeError


class TrainerUpdater(Driver):
    """Lets a `chainer.training.Trainer` and its extensions drive an Updater of either backend.

    It reports `main/loss`, `main/loss/<term>`, `main/grad_norm`, `main/skipped`, the stats of
    `loss_fn`, and what the model passes to `chainer.report`, each over all replicas; and `lr`,
    unless `observe_lr` does. A `Ratio` is reported with its denominator as its weight, so a log's
    mean is sum over sum. After SIGTERM, `stop_requested` turns true and the Trainer stops.

    Args:
        updater: The Updater that takes the steps.
        iterator: A Chainer iterator, a `Batches` or ESPnet's `ChainerDataLoader`, with the same
            batches on every rank. Unless the Updater has a `collate`, such a loader's batches are
            collated already, and are split along the first axis of their arrays.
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
        forward = stepper_of(updater).forward
        collates = forward.collate not in (None, iterators.join_rows)
        self._cuts_rows = iterators.is_loader(iterator) and not collates
        self._iterator = iterators.as_iterator(iterator, self._cuts_rows)
        self._accum_grad = at_least(1, "accum_grad", accum_grad)
        self.iteration = 0
        self.previous_epoch_detail: float | None = None
        if self._cuts_rows:
            forward.collate = iterators.join_rows
        self._drive(updater, [self._iterator])

    @property
    def epoch(self) -> int:
        return self._iterator.epoch

    @property
    def epoch_detail(self) -> float:
        return self._iterator.epoch_detail

    @property
    def is_new_epoch(self) -> bool:
        return self._iterator.is_new_epoch

    def finalize(self) -> None:
        self._iterator.finalize()

    def get_iterator(self, name: str) -> Any:
        return {"main": self._iterator}[name]

    def update(self) -> None:
        self._before_drawing()
        self.previous_epoch_detail = self.epoch_detail
        batches = [next(self._iterator)]
        while len(batches) < self._accum_grad and not self.is_new_epoch:
            batches.append(next(self._iterator))
        step = self._updater.update(*batches)
        self.iteration += 1
        rate = {} if "lr" in self._observed_keys else {"lr": step.lr}
        chainer.report(self._observation(step) | rate)
        if self.is_new_epoch:
            self._start_epoch()

    def serialize(self, serializer: Any) -> None:
        self._serialize_checkpoint(serializer, self._batches)
        self._iterator.serialize(serializer["iterator:main"])
        self.iteration = int(serializer("iteration", self.iteration))
        previous = float(serializer("previous_epoch_detail", self.previous_epoch_detail or 0.0))
        self.previous_epoch_detail = previous if self.iteration else None
