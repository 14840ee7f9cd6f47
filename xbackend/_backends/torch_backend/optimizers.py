"""The `Optimizers` protocol for PyTorch."""

import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn, optim

from xbackend.errors import ArgumentError

_PARAMETERS = operator.itemgetter("params")
CLASSES = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW, "adadelta": optim.Adadelta}


def make(
    model: nn.Module,
    name: str,
    options: dict[str, Any],
    groups: Sequence[tuple[dict[str, Any], list[nn.Parameter]]],
) -> optim.Optimizer:
    grouped = {id(each) for _, members in groups for each in members}
    others = [each for each in model.parameters() if id(each) not in grouped]
    listed = [{"params": others}, *({**own, "params": members} for own, members in groups)]
    return CLASSES[name](listed, **options)


def parameters(optimizer: Any) -> list[nn.Parameter] | None:
    if not isinstance(optimizer, optim.Optimizer):
        return None
    return list(itertools.chain.from_iterable(map(_PARAMETERS, optimizer.param_groups)))


def check(optimizer: optim.Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(
            f"{type(optimizer).__name__} computes the loss again and again through a closure, and "
            "the Updater computes it once a step. Use another optimizer, or a loop of your own."
        )


def options(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    return optimizer.param_groups


def set_option(optimizer: optim.Optimizer, name: str, value: Any) -> None:
    for group in (optimizer.defaults, *optimizer.param_groups):
        group[name] = value


def learning_rates(optimizer: optim.Optimizer) -> list[float]:
    rates = []
    for group in optimizer.param_groups:
        if group.get("lr") is None:
            return []
        rates.append(float(group["lr"]))
    return rates


def set_learning_rates(optimizer: optim.Optimizer, rates: Sequence[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def step(optimizer: optim.Optimizer) -> None:
    optimizer.step()


def start_scheduler(
    schedule: Any, optimizers: Sequence[optim.Optimizer]
) -> Callable[[], None] | None:
    if isinstance(schedule, optim.lr_scheduler.ReduceLROnPlateau):
        raise ArgumentError(
            "ReduceLROnPlateau follows a metric, not the step. Leave out schedule, and call its "
            "step(updater.evaluate(...).loss) on every rank."
        )
    if not isinstance(schedule, optim.lr_scheduler.LRScheduler):
        return None
    if not any(schedule.optimizer is each for each in optimizers):
        raise ArgumentError("The scheduler belongs to another optimizer. Make it from this one.")
    return schedule.step
