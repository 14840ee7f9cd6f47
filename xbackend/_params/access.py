"""Reading, writing and freezing a model's parameters, whatever wraps it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core import registry
from xbackend._core.host import host_array, to_numpy
from xbackend._core.protocols import Array, HostArray, Model, Models
from xbackend._params.names import NameMatcher, as_prefixes, is_under, listing
from xbackend.errors import StateError, XBackendError


@dataclass(frozen=True)
class LoadReport:
    """What a load did. `loaded` and `missing` hold the model's names, `unexpected` the state's."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    extra: Any = None


def _open(model: Model, operation: str) -> tuple[Models, Model]:
    backend, bare = registry.open_model(model, operation)
    return registry.models(backend), bare


def unwrap(model: Model) -> Model:
    """Peel DataParallel, DistributedDataParallel and `torch.compile`, in any nesting."""
    return _open(model, "unwrap")[1]


def named_parameters(model: Model) -> dict[str, Array]:
    """Return the live native parameters by dotted name; a tied one under each of its names."""
    models, bare = _open(model, "named_parameters")
    return models.parameters(bare)


def get_state(model: Model) -> dict[str, HostArray]:
    """Return NumPy copies of the parameters and buffers, less those that have no shape yet."""
    models, bare = _open(model, "get_state")
    return {
        name: np.array(to_numpy(value))
        for name, value in {**models.parameters(bare), **models.buffers(bare)}.items()
        if models.shape_of(value) is not None
    }


def _select(names: Iterable[str], prefixes: str | Iterable[str], argument: str) -> list[str]:
    names, prefixes = list(names), as_prefixes(prefixes)
    for prefix in prefixes:
        if not any(is_under(name, prefix) for name in names):
            raise StateError(
                f"{argument}: nothing in the model is under {prefix!r}. A prefix matches whole "
                f"components of names such as {listing(names)}."
            )
    return [name for name in names if any(is_under(name, prefix) for prefix in prefixes)]


def plan_state(
    model: Model,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
) -> tuple[dict[str, HostArray], LoadReport]:
    """Check `state` against the model, changing nothing. Return what to assign, and the report."""
    models, bare = _open(model, "set_state")
    targets = {**models.parameters(bare), **models.buffers(bare)}
    prefixes = [""] if only is None else as_prefixes(only)
    wanted = dict.fromkeys(targets if only is None else _select(targets, prefixes, "only"))
    matcher = NameMatcher(targets)
    values: dict[str, HostArray] = {}
    unexpected, problems = [], []
    for key, value in state.items():
        name = matcher.match(key)
        if name is None:
            if any(is_under(matcher.without_wrappers(key), prefix) for prefix in prefixes):
                unexpected.append(key)
        elif name in values:
            problems.append(f"{name}: the state has it twice, once as {key}")
        elif name in wanted:
            try:
                values[name] = host_array(value)
            except XBackendError as error:
                problems.append(f"{name}: {error}")

    first_name: dict[int, str] = {}
    for name, value in values.items():
        shape = models.shape_of(targets[name])
        if shape is not None and shape != value.shape:
            problems.append(f"{name}: {shape} in the model, {value.shape} in the state")
        # Chainer's plain-number buffers are shared objects without being tied.
        if registry.array_backend(targets[name]):
            twin = first_name.setdefault(id(targets[name]), name)
            if twin != name and not np.array_equal(values[twin], value, equal_nan=True):
                problems.append(f"{name}: tied to {twin} in the model, but their values differ")
    missing = [
        name
        for name in wanted
        if name not in values
        and id(targets[name]) not in first_name
        and models.shape_of(targets[name]) is not None
    ]
    if not values and not problems and (wanted or state):
        raise StateError(
            f"No name in the state matches the model, so nothing would be loaded. The state has "
            f"{listing(state)}; the model wants {listing(wanted)}. Rename the keys to match."
        )
    if strict and missing:
        problems.append(f"missing from the state: {listing(missing)}")
    if strict and unexpected:
        problems.append(f"not in the model: {listing(unexpected)}")
    if problems:
        raise StateError(
            "The state does not fit the model, which is unchanged:\n  "
            + "\n  ".join(problems)
            + "\nUse only=[...] to load part of the model, or strict=False to pass over "
            "missing and unexpected names."
        )
    return values, LoadReport(list(values), missing, unexpected)


def set_state(
    model: Model,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
) -> LoadReport:
    """Copy `state` into the model, after checking all of it.

    Keys may use either framework's spelling (`weight` or `W`) and carry wrappers' prefixes.
    `only` limits the load to names under its prefixes. A load that matches nothing is an error.
    """
    values, report = plan_state(model, state, strict=strict, only=only)
    models, bare = _open(model, "set_state")
    models.assign(bare, values)
    return report


def freeze(model: Model, prefixes: str | Iterable[str]) -> list[str]:
    """Stop training the parameters under `prefixes`, and return their names."""
    models, bare = _open(model, "freeze")
    parameters = models.parameters(bare)
    names = _select(parameters, prefixes, "freeze")
    for name in names:
        models.freeze(parameters[name])
    return names
