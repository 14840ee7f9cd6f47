"""What moves an optimizer's options during a run: a schedule, `lr_scale` and `set_options`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from xbackend._core import registry
from xbackend._core.arguments import is_within
from xbackend._core.state import in_proportion
from xbackend._training.optimizers import Optimizers
from xbackend.errors import ArgumentError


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
    """Return the Transformer's schedule: a linear warm-up, then the step's inverse square root.

    The rate is `factor * model_size**-0.5 * min(step**-0.5, step * warmup_steps**-1.5)`.

    Args:
        model_size: The model's width. The rate goes with its inverse square root.
        warmup_steps: The step at which the rate peaks.
        factor: Multiplies the whole schedule.

    Returns:
        A function from the step to the learning rate, for the Updater's `schedule`.

    Example:
        >>> import xbackend as xb
        >>> schedule = xb.noam(256, warmup_steps=100)
        >>> round(schedule(100), 6), round(schedule(400), 6)
        (0.00625, 0.003125)
    """
    given = {"model_size": model_size, "warmup_steps": warmup_steps, "factor": factor}
    for argument, value in given.items():
        if not is_within(value, 0) or value == 0:
            raise ArgumentError(f"noam: {argument} is {value!r}. Pass a positive number.")
    return _Noam(model_size, warmup_steps, factor)


class _RateOfWrapper:
    """The function in ESPnet's NoamOpt. The Updater counts the steps, and the wrapper follows."""

    def __init__(self, wrapper: Any, schedule: Any) -> None:
        name = type(wrapper).__qualname__
        if schedule is not None:
            raise ArgumentError(f"A {name} sets the learning rate itself. Leave out schedule.")
        if steps := vars(wrapper)["_step"]:
            raise ArgumentError(
                f"This {name} has taken {steps} steps, and the Updater counts from 0. Pass its "
                f".optimizer, with schedule=lambda step: noam.rate(step + {steps})."
            )
        self._wrapper, self._step = wrapper, 0

    def __call__(self, step: int) -> float:
        self._step = step
        return self._wrapper.rate(step)

    def took_step(self, rate: float) -> None:
        vars(self._wrapper).update(_step=self._step, _rate=rate)


class Schedule:
    """`schedule` is None, a function of the step, or one of the framework's schedulers."""

    def __init__(self, backend: str, optimizers: Optimizers, schedule: Any) -> None:
        self._backend, self._optimizers = registry.lookup(backend), optimizers
        self._advance = None
        if optimizers.wrapper is not None:
            schedule = _RateOfWrapper(optimizers.wrapper, schedule)
        if schedule is not None:
            self._advance = self._backend.optimizers.start_scheduler(schedule, optimizers.natives)
        self.scheduler = schedule if self._advance else None
        self.function = None if self._advance else schedule
        if self.function is not None and not callable(schedule):
            raise ArgumentError(
                f"schedule is {schedule!r}. Pass a function from the step to the learning rate, "
                "or a scheduler of the framework."
            )
        if self.function is not None:
            optimizers.require_rates("to schedule. Use make_optimizer, or leave out schedule.")
        self._scale = 1.0
        self._first_rates = optimizers.rates()  # Under a function, the groups keep their ratios.
        self._last_rates: list[float] = []  # The function set these.
        self._adjusted: set[str] = set()

    @property
    def scale(self) -> float:
        self._absorb_changes()
        return self._scale

    @scale.setter
    def scale(self, value: float) -> None:
        if not is_within(value, 0):
            raise ArgumentError(f"lr_scale is set to {value!r}. Use a number, 0 or more.")
        if value != 1:
            self._optimizers.require_rates("for lr_scale to multiply. Use make_optimizer.")
        self._absorb_changes()
        self._scale = float(value)

    def set_options(self, options: Mapping[str, Any]) -> None:
        checked = self._optimizers.checked_options(options)
        if "lr" in checked and self.function is not None:
            raise ArgumentError(
                "set_options: the schedule sets lr at every step, and would undo this. Use "
                "updater.lr_scale, which multiplies the schedule's rate."
            )
        for name, value in checked.items():
            if name == "lr":
                self._optimizers.set_rates(in_proportion(self._optimizers.rates(), value))
            else:
                self._optimizers.set_option(name, value)
        self._adjusted.update(checked)

    def rate(self, step: int) -> float:
        """The first group's learning rate at `step`, which counts from 1."""
        if self.function is None:
            return next(iter(self._optimizers.rates()), 1.0) * self._scale
        rate = self.function(step)
        if not is_within(rate, 0):
            raise ArgumentError(
                f"schedule({step}) returned {rate!r}. It must return a learning rate, 0 or more."
            )
        return float(rate) * self.scale

    def step_optimizers(self, rate: float) -> None:
        """Step them at `rate`, which is what the method of that name gave for this step."""
        optimizers, unscaled = self._optimizers, None
        if self.function is not None:
            self._absorb_changes()
            optimizers.set_rates(in_proportion(self._ratios(), rate))
            self.note_rates()
        elif self._scale != 1:
            unscaled = optimizers.rates()
            optimizers.set_rates([each * self._scale for each in unscaled])
        try:
            optimizers.step()
        finally:
            if unscaled is not None:  # A scheduler may work out the next rates from these.
                optimizers.set_rates(unscaled)
        if self._advance:
            self._advance()
        elif isinstance(self.function, _RateOfWrapper):
            self.function.took_step(rate)

    def _ratios(self) -> list[float]:
        """A group that was added since the last step has its first rate still."""
        self._first_rates += self._optimizers.rates()[len(self._first_rates) :]
        return self._first_rates

    def note_rates(self) -> None:
        """Any later change of the optimizers' rates is the program's."""
        self._last_rates = [] if self.function is None else self._optimizers.rates()

    def _absorb_changes(self) -> None:
        """Make a cut between steps, as by ReduceLROnPlateau, outlast the function's next rate."""
        last = self._last_rates
        if not last or last == (now := self._optimizers.rates()[: len(last)]):
            return
        if any(new != old == 0 for new, old in zip(now, last, strict=True)):
            self._optimizers.set_rates(last + self._optimizers.rates()[len(last) :])
            raise ArgumentError(
                "The optimizer's learning rate was changed from 0, and the Updater's schedule can "
                "keep a change only as a factor. Set updater.lr_scale instead."
            )
        factors = [new / old if old else 1.0 for new, old in zip(now, last, strict=True)]
        self._scale *= factors[0]
        for group, factor in enumerate(factors) if factors[0] else ():
            self._first_rates[group] *= factor / factors[0]
        self._last_rates = now

    def state_dict(self) -> dict[str, Any]:
        scheduler = None
        if self.scheduler is not None:
            scheduler = self._backend.optimizer_state.export_scheduler(self.scheduler)
        return {
            "scheduler": copy.deepcopy(scheduler),
            "lr_scale": self.scale,
            "first_rates": None if self.function is None else list(self._ratios()),
            "adjusted_options": sorted(self._adjusted),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Format version 1 has only the scheduler."""
        self._last_rates = []
        self.scale = saved.get("lr_scale", 1.0)
        self._adjusted = set(saved.get("adjusted_options", ()))
        if len(saved.get("first_rates") or ()) == len(self._first_rates) > 0:
            self._first_rates = list(saved["first_rates"])
        if saved["scheduler"] is not None:
            state = saved["scheduler"]["state"]
            self._backend.optimizer_state.restore_scheduler(self.scheduler, state)
