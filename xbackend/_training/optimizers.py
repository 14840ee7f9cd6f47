"""Optimizers with one meaning on every backend, and those that an Updater steps."""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from xbackend._core import registry
from xbackend._core.arguments import is_within
from xbackend._core.backend import Backend
from xbackend._core.protocols import Array, Model
from xbackend._params import names
from xbackend._params.staging import select
from xbackend.errors import ArgumentError, UnsupportedTypeError

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "adadelta": {"rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
}
_COMMON = {"lr": 0.0, "maximize": False}
_NO_OPTIONS = ("params", "param_names", "_parent")
_UPPER_BOUNDS = {"rho": 1.0, "dampening": 1.0}


def _checked(where: str, option: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        if value in (True, False):
            return bool(value)
        wanted = "True or False"
    elif isinstance(default, tuple):
        pair = isinstance(value, tuple | list) and len(value) == 2
        if pair and all(is_within(each, 0, 1) and each != 1 for each in value):
            return tuple(map(float, value))
        wanted = "two numbers from 0 up to, but not including, 1"
    else:
        if is_within(value, 0, _UPPER_BOUNDS.get(option, math.inf)):
            return float(value)
        wanted = "a number from 0 to 1" if option in _UPPER_BOUNDS else "a number, 0 or more"
    raise ArgumentError(f"{where}: {option} is {value!r}. Pass {wanted}.")


def _checked_options(where: str, kind: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """All the options of `kind`, with defaults for those that are not given."""
    defaults = _COMMON | _DEFAULTS[kind]
    if unknown := sorted(set(options) - set(defaults)):
        raise ArgumentError(
            f"{where}: {kind} has no option {', '.join(unknown)}. "
            f"Its options are {', '.join(defaults)}."
        )
    chosen = {
        k: _checked(where, k, options.get(k, default), default) for k, default in defaults.items()
    }
    if chosen.get("nesterov") and (not chosen["momentum"] or chosen["dampening"]):
        raise ArgumentError(f"{where}: nesterov needs a momentum above 0 and no dampening.")
    return chosen


def _members(parameters: Mapping[str, Array], groups: Any) -> dict[str, list[Array]]:
    """Each parameter belongs to the longest prefix of any of its names."""
    if not (isinstance(groups, Mapping) and all(isinstance(g, Mapping) for g in groups.values())):
        raise UnsupportedTypeError(
            f"make_optimizer: groups is {groups!r}. Pass a dict from prefixes of names to options, "
            "such as {'encoder': {'lr': 1e-5}}."
        )
    owners = {
        id(parameters[name]): prefix
        for prefix in sorted(names.as_prefixes(groups), key=len)
        for name in select(parameters, prefix, "groups")
    }
    members: dict[str, list[Array]] = {prefix: [] for prefix in groups}
    for parameter in parameters.values():
        if id(parameter) in owners:
            members[owners.pop(id(parameter))].append(parameter)
    return members


def make_optimizer(
    model: Model,
    name: Literal["sgd", "adam", "adamw", "adadelta"],
    *,
    lr: float,
    groups: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> Any:
    """Return a native optimizer whose options, defaults and arithmetic are PyTorch's.

    Args:
        model: A model of either backend.
        name: The algorithm.
        lr: The learning rate. A schedule replaces it, and each group keeps its ratio to it.
        groups: Options that differ for the parameters under a prefix of names. The longest prefix
            wins.
        **options: These are named as in `torch.optim`, and have its defaults. All algorithms take
            `weight_decay` and `maximize`. "sgd" also takes `momentum`, `dampening` and `nesterov`;
            "adam" and "adamw" take `betas`, `eps` and `amsgrad`; "adadelta" takes `rho` and `eps`.

    Returns:
        A `torch.optim.Optimizer`, or a `chainer.Optimizer` that is set up for the model.

    Example:
        >>> import torch, xbackend as xb
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = xb.make_optimizer(model, "adamw", lr=1e-3, groups={"bias": {"lr": 0.1}})
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.001, 0.1]
    """
    backend, bare = registry.open_model(model, "make_optimizer")
    kind = name.lower() if isinstance(name, str) else None
    if kind not in _DEFAULTS:
        raise ArgumentError(
            f"make_optimizer has no {name!r}. Use one of {', '.join(_DEFAULTS)}, or give the "
            "Updater any optimizer of the framework."
        )
    chosen = _checked_options("make_optimizer", kind, {**options, "lr": lr})
    parameters = registry.lookup(backend).models.parameters(bare)
    if not parameters:
        raise ArgumentError(
            f"make_optimizer: this {type(bare).__qualname__} has no parameters. Register its "
            "layers as children; a plain list of layers is not searched."
        )
    own_options = []
    for prefix, members in _members(parameters, {} if groups is None else groups).items():
        given = (groups or {})[prefix]
        checked = _checked_options(f"make_optimizer: groups[{prefix!r}]", kind, {**chosen, **given})
        if members:
            own_options.append(({option: checked[option] for option in given}, members))
    return registry.lookup(backend).optimizers.make(bare, kind, chosen, own_options)


@dataclass(frozen=True)
class OptimizerState:
    """The `Stateful` protocol for one of a framework's optimizers."""

    backend: Backend
    model: Model
    native: Any

    def state_dict(self, *, whole: bool = False) -> dict[str, Any]:
        """Of an optimizer that is sharded over the ranks, a file needs the `whole` state."""
        return self.backend.optimizer_state.export(self.model, self.native, whole=whole)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.backend.optimizer_state.restore(self.model, self.native, saved)


def _sets_the_rate(given: Any) -> bool:
    """Whether it is like ESPnet's NoamOpt: an optimizer with a function of the step around it."""
    return all(hasattr(given, name) for name in ("optimizer", "rate", "_step"))


class Optimizers:
    """One optimizer of the framework, or several over disjoint parameters that step as one."""

    def __init__(self, backend: str, model: Model, given: Any) -> None:
        self._backend, self._model = registry.lookup(backend), model
        self._functions = self._backend.optimizers
        self.wrapper = given if _sets_the_rate(given) else None
        given = given.optimizer if self.wrapper else given
        self.natives = list(given) if isinstance(given, list | tuple) and given else [given]
        for native in self.natives:
            if self._functions.parameters(native) is None:
                raise UnsupportedTypeError(
                    f"The optimizer, a {type(native).__qualname__}, is not one of {backend}'s that "
                    "is set up for a model. Pass make_optimizer(model, ...) or a native one."
                )
            self._functions.check(native)
        self.states = [OptimizerState(self._backend, model, native) for native in self.natives]
        self._checked: list[set[int]] = []
        self.stepped()

    def stepped(self) -> Collection[int]:
        """The `id` of each parameter. They are checked again whenever a group has been added."""
        each = [set(map(id, self._functions.parameters(native) or ())) for native in self.natives]
        if each != self._checked:
            self._check()
            self._checked = each
        return set().union(*each)

    def _check(self) -> None:
        owned = {id(each): k for k, each in self._backend.models.parameters(self._model).items()}
        taken: set[int] = set()
        for native in self.natives:
            own = list(map(id, self._functions.parameters(native) or ()))
            if strays := sum(each not in owned for each in own):
                raise ArgumentError(
                    f"{strays} of the optimizer's {len(own)} parameters are not in the model, so "
                    "the replicas could not share them. Make the optimizer from this model, with "
                    "everything that is trained as a child of it."
                )
            if twice := [owned[each] for each in own if each in taken]:
                raise ArgumentError(
                    f"Two of the optimizers step {names.listing(twice)}. Give each to only one."
                )
            taken.update(own)

    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self.natives for group in self._functions.options(each)]

    def checksum(self) -> int:
        """Of the options that are plain numbers, in every group of parameters."""
        values = (value for group in self.groups() for value in group.values())
        return zlib.crc32(repr([v for v in values if isinstance(v, int | float | tuple)]).encode())

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        known = [name for group in self.groups() for name in group if name not in _NO_OPTIONS]
        known = list(dict.fromkeys(["lr", *known] if self.rates() else known))
        if unknown := sorted(set(options) - set(known)):
            raise ArgumentError(
                f"set_options: the optimizer has no option {', '.join(unknown)}. "
                f"Its options are {', '.join(known)}."
            )
        if "amsgrad" in options:
            raise ArgumentError("set_options: amsgrad has state. Give it to a new optimizer.")
        defaults = {k: v for each in (_COMMON, *_DEFAULTS.values()) for k, v in each.items()}
        return {
            name: _checked("set_options", name, value, defaults[name])
            if name in defaults
            else value
            for name, value in options.items()
        }

    def set_option(self, name: str, value: Any) -> None:
        for native in self.natives:
            if any(name in group for group in self._functions.options(native)):
                self._functions.set_option(native, name, value)

    def rates(self) -> list[float]:
        """Those of all groups of parameters."""
        return [rate for each in self.natives for rate in self._functions.learning_rates(each)]

    def require_rates(self, purpose: str) -> None:
        for native in self.natives:
            if not self._functions.learning_rates(native):
                raise ArgumentError(f"{type(native).__qualname__} has no learning rate {purpose}")

    def set_rates(self, rates: list[float]) -> None:
        for native in self.natives:
            if count := len(self._functions.learning_rates(native)):
                self._functions.set_learning_rates(native, rates[:count])
                rates = rates[count:]

    def step(self) -> None:
        for native in self.natives:
            self._functions.step(native)
