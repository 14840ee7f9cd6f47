"""Checks of plain arguments. Each names the argument, its value and what to pass instead."""

import math
import operator
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from xbackend.errors import ArgumentError, UnsupportedTypeError

Value = TypeVar("Value")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}. Use one of {', '.join(map(repr, choices))}.")


def whole_number(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool) and -(2**63) <= operator.index(value) < 2**63:
            return operator.index(value)
    except TypeError:
        pass
    raise ArgumentError(f"{name} is {value!r}. Pass an integer that fits in 64 bits.")


def at_least(lowest: int, name: str, value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < lowest:
        raise ArgumentError(f"{name} is {value!r}. Pass a whole number, {lowest} or more.")
    return int(value)


def positive_number(name: str, value: object, wanted: str = "a positive number") -> float:
    if not isinstance(value, Real) or not float(value) > 0:
        raise ArgumentError(f"{name} is {value!r}. Pass {wanted}.")
    return float(value)


def is_within(value: object, low: float, high: float = math.inf) -> bool:
    """Whether `value` is a finite number from `low` to `high`."""
    return isinstance(value, Real) and low <= float(value) <= high and math.isfinite(value)


def seed(name: str, value: object) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < 2**64:
        raise ArgumentError(f"{name} is {value!r}. Use an integer from 0 to 2**64 - 1.")
    return int(value)


def function(name: str, value: Value) -> Value:
    if not callable(value):
        raise UnsupportedTypeError(f"{name} is {value!r}. Pass a function.")
    return value


def callers_level() -> int:
    """The `stacklevel` at which a warning names the user's line."""
    frame, level = sys._getframe(1), 1  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("xbackend."):
        frame, level = frame.f_back, level + 1
    return level
