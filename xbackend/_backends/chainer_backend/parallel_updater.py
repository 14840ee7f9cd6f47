"""Chainer's ParallelUpdater, whose own `update_core` runs each round of a step.

It deals out the shares, enters each device, clears the gradients, runs all the forward passes and
then all the backward passes, adds the copies' gradients to the main model's, and calls the
optimizer. By itself it would weigh the shares equally, fail on an empty one and add a tied gradient
twice. So its models, iterator and optimizer are thin stand-ins, which leave those to the step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import chainer
from chainer.training.updaters import ParallelUpdater

from xbackend._core.protocols.training import Round

_ByReplica = Callable[[int], None]


class _Model:
    """One replica. It also stands for its own loss, which the step has weighed."""

    def __init__(self, replica: int, clear: _ByReplica, collect: _ByReplica) -> None:
        self._replica, self._clear, self._collect = replica, clear, collect
        self._passes: Round | None = None
        self._has_gradient = False

    def cleargrads(self) -> None:
        # The call between the two passes is for lazy parameters, which the first has covered.
        if self._passes is None:
            self._clear(self._replica)

    def __call__(self, passes: Round) -> "_Model":
        passes.forward(self._replica)
        self._passes = passes
        return self

    def backward(self, loss_scale: None) -> None:
        passes, self._passes = self._passes, None
        assert passes is not None
        passes.backward(self._replica)
        self._has_gradient = True

    def hand_in(self) -> None:
        if self._has_gradient:
            self._has_gradient = False
            self._collect(self._replica)

    def addgrads(self, other: "_Model") -> None:
        self.hand_in()  # The shares are added in their order, and this one's is the first.
        other.hand_in()

    def copyparams(self, main: "_Model") -> None:
        """A copy takes the weights just before its next pass, with any change by the program."""


class _Optimizer:
    def __init__(self, target: _Model, end: Callable[[], None]) -> None:
        self.target, self._end = target, end

    def update(self) -> None:
        self.target.hand_in()
        self._end()


class _Iterator(chainer.dataset.Iterator):
    def __init__(self, batch: list[Round]) -> None:
        self._batch = batch

    def __next__(self) -> list[Round]:
        return self._batch


def _only(share: list[Round], device: Any) -> Round:
    """The step collates and places each share, under that share's seed."""
    return share[0]


def run_round(
    passes: Round,
    devices: Sequence[chainer.backend.Device],
    clear: _ByReplica,
    collect: _ByReplica,
    end: Callable[[], None],
) -> None:
    """`collect` adds a replica's gradient to the step's, and `end` comes when all have been."""
    names = ["main", *map(str, range(1, len(devices)))]
    models = {name: _Model(replica, clear, collect) for replica, name in enumerate(names)}
    ParallelUpdater(
        _Iterator([passes] * len(devices)),
        _Optimizer(models["main"], end),
        converter=_only,
        models=models,
        devices=dict(zip(names, devices, strict=True)),
        auto_new_epoch=False,
    ).update()
