"""Optimizers with one meaning on every backend, and schedules of the learning rate."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from xbackend._core import registry
from xbackend._core.protocols import Model
from xbackend._training import parts
from xbackend.errors import ArgumentError

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "adadelta": {"rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
}
_UPPER_BOUNDS = {"rho": 1.0, "dampening": 1.0}


def _within(value: Any, low: float, high: float = math.inf) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high and math.isfinite(value)


def _checked(option: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        if value in (True, False):
            return bool(value)
        wanted = "True or False"
    elif isinstance(default, tuple):
        pair = isinstance(value, tuple | list) and len(value) == 2
        if pair and all(_within(each, 0, 1) and each != 1 for each in value):
            return tuple(map(float, value))
        wanted = "two numbers from 0 up to, but not including, 1"
    else:
        if _within(value, 0, _UPPER_BOUNDS.get(option, math.inf)):
            return float(value)
        wanted = "a number from 0 to 1" if option in _UPPER_BOUNDS else "a number, 0 or more"
    raise ArgumentError(f"make_optimizer: {option} is {value!r}. Pass {wanted}.")


def make_optimizer(model: Model, name: str, *, lr: float, **options: Any) -> Any:
    """Return a native "sgd", "adam", "adamw" or "adadelta" optimizer for `model`.

    Options, defaults and arithmetic are PyTorch's on every backend.
    """
    backend, bare = registry.open_model(model, "make_optimizer")
    kind = name.lower() if isinstance(name, str) else None
    if kind not in _DEFAULTS:
        raise ArgumentError(
            f"make_optimizer has no {name!r}. Use one of {', '.join(_DEFAULTS)}, or give the "
            "Updater any optimizer of the framework."
        )
    defaults = {"lr": 0.0, **_DEFAULTS[kind], "maximize": False}
    if unknown := sorted(set(options) - set(defaults)):
        raise ArgumentError(
            f"make_optimizer: {kind} has no option {', '.join(unknown)}. "
            f"Its options are {', '.join(defaults)}."
        )
    given = {**defaults, **options, "lr": lr}
    chosen = {option: _checked(option, given[option], defaults[option]) for option in defaults}
    if chosen.get("nesterov") and (not chosen["momentum"] or chosen["dampening"]):
        raise ArgumentError("make_optimizer: nesterov needs a momentum above 0 and no dampening.")
    if not registry.models(backend).parameters(bare):
        raise ArgumentError(
            f"make_optimizer: this {type(bare).__qualname__} has no parameters. Register its "
            "layers as children; a plain list of layers is not searched."
        )
    return parts.optimizers(backend).make(bare, kind, chosen)


@dataclass(frozen=True)
class _Noam:
    model_size: float
    warmup_steps: float
    factor: float

    def __call__(self, step: int) -> float:
        if step <= 0:
            return 0.0
        return self.factor * self.model_size**-0.5 * min(step**-0.5, step * self.warmup_steps**-1.5)


def noam(model_size: int, warmup_steps: int, factor: float = 1.0) -> Callable[[int], float]:
    """Return the Transformer's schedule: a linear warm-up, then the step's inverse square root."""
    given = {"model_size": model_size, "warmup_steps": warmup_steps, "factor": factor}
    for argument, value in given.items():
        if not _within(value, 0) or value == 0:
            raise ArgumentError(f"noam: {argument} is {value!r}. Pass a positive number.")
    return _Noam(model_size, warmup_steps, factor)


class Descent:
    """An optimizer with its schedule: none, a function of the step, or the framework's own."""

    def __init__(self, backend: str, optimizer: Any, schedule: Any) -> None:
        self._optimizers, self._optimizer = parts.optimizers(backend), optimizer
        self._advance = None
        if schedule is not None:
            self._advance = self._optimizers.start_scheduler(schedule, optimizer)
        self.scheduler = schedule if self._advance else None
        self.function = None if self._advance else schedule
        if self.function is None:
            return
        if not callable(schedule):
            raise ArgumentError(
                f"schedule is {schedule!r}. Pass a function from the step to the learning rate, "
                "or a scheduler of the framework."
            )
        rates = self._optimizers.learning_rates(optimizer)
        if not rates:
            raise ArgumentError(
                f"{type(optimizer).__qualname__} has no learning rate to schedule. "
                "Use make_optimizer, or leave out schedule."
            )
        self._first_rates = rates

    def rate(self, step: int) -> float:
        """The learning rate of `step`, which counts from 1."""
        if self.function is None:
            return next(iter(self._optimizers.learning_rates(self._optimizer)), 1.0)
        rate = self.function(step)
        if not _within(rate, 0):
            raise ArgumentError(
                f"schedule({step}) returned {rate!r}. It must return a learning rate, 0 or more."
            )
        return float(rate)

    def checksum(self) -> int:
        """Of the options that are plain numbers, in every group of parameters."""
        numbers = [
            value
            for group in self._optimizers.options(self._optimizer)
            for value in group.values()
            if isinstance(value, int | float | tuple)
        ]
        return zlib.crc32(repr(numbers).encode())

    def may_draw(self) -> bool:
        return self._optimizers.may_draw(self._optimizer)

    def step(self, rate: float) -> None:
        if self.function is not None:
            first = self._first_rates
            first += self._optimizers.learning_rates(self._optimizer)[len(first) :]  # new groups
            rates = [rate * (each / first[0] if first[0] else 1.0) for each in first]
            self._optimizers.set_learning_rates(self._optimizer, rates)
        self._optimizers.step(self._optimizer)
        if self._advance:
            self._advance()
