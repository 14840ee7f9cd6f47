"""Updaters for `chainer.training.Trainer` that take xbackend's step, on either backend."""

from xbackend.dropin.chainer_trainer.parallel_updaters import (
    MultiprocessParallelUpdater,
    ParallelUpdater,
)
from xbackend.dropin.chainer_trainer.trainer_updater import TrainerUpdater

__all__ = ["MultiprocessParallelUpdater", "ParallelUpdater", "TrainerUpdater"]
