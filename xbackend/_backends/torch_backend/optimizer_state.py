"""The `OptimizerState` protocol for PyTorch."""

import contextlib
import inspect
import sys
from typing import Any

import torch
from torch import nn, optim

from xbackend._backends.torch_backend import models, optimizers
from xbackend._core.state import options_by_name
from xbackend.errors import StateError

GROUPS_SHARE_OPTIONS = True

_ALGORITHMS = {cls: name for name, cls in optimizers.CLASSES.items()}
# These suit a device or a process, so they stay as the running script set them.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Settings that PyTorch's schedulers keep under other names than those of their arguments.
_DERIVED_SETTINGS = (
    *("schedule_phases", "anneal_func_type", "anneal_strategy"),
    *("max_lrs", "min_lrs", "total_size", "step_ratio", "base_momentums", "max_momentums"),
)


def _algorithm(optimizer: optim.Optimizer) -> str | None:
    algorithm = _ALGORITHMS.get(type(optimizer))
    if algorithm != "adam":
        return algorithm
    decoupled = {bool(group.get("decoupled_weight_decay")) for group in optimizer.param_groups}
    return None if len(decoupled) > 1 else "adamw" if True in decoupled else "adam"


def _named(
    model: nn.Module, optimizer: optim.Optimizer, packed: dict[str, Any]
) -> list[dict[str, tuple[int, nn.Parameter]]]:
    """For each group, its parameters by name, with their numbers in the packed state."""
    names = {id(value): name for name, value in reversed(models.parameters(model).items())}
    groups = []
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        if any(id(parameter) not in names for parameter in group["params"]):
            raise StateError(
                "The optimizer trains a parameter that is not in the model, and a checkpoint "
                "would lose it. Make its layer a child of the model."
            )
        pairs = zip(numbered["params"], group["params"], strict=True)
        groups.append({names[id(parameter)]: (number, parameter) for number, parameter in pairs})
    return groups


def _own_part(optimizer: optim.Optimizer) -> dict[str, Any]:
    """As `state_dict`, which a ZeroRedundancyOptimizer gives only where it is gathered."""
    zero = sys.modules.get("torch.distributed.optim")
    if zero is None or not isinstance(optimizer, zero.ZeroRedundancyOptimizer):
        return optimizer.state_dict()
    shard, members = optimizer.optim.state, optimizers.parameters(optimizer) or []
    state = {number: shard[each] for number, each in enumerate(members) if each in shard}
    return {**optim.Optimizer.state_dict(optimizer), "state": state}


def export(model: nn.Module, optimizer: optim.Optimizer, *, whole: bool) -> dict[str, Any]:
    packed = optimizer.state_dict() if whole else _own_part(optimizer)
    algorithm = _algorithm(optimizer)
    rest, groups, state = dict(packed["state"]), [], {}
    for group, named in zip(packed["param_groups"], _named(model, optimizer, packed), strict=True):
        options = {key: value for key, value in group.items() if key not in _NOT_SAVED}
        groups.append({"options": options, "parameters": list(named)})
        for name, (number, _) in named.items():
            slots = dict(rest.pop(number, {}))
            step = int(slots.pop("step")) if algorithm and "step" in slots else None
            state[name] = {"step": step, "slots": slots}
    own = {key: value for key, value in packed.items() if key != "param_groups"}
    return {
        "type": type(optimizer).__name__,
        "algorithm": algorithm,
        "defaults": groups[0]["options"],
        "groups": groups,
        "state": state,
        "own": {**own, "state": rest},
    }


def restore(model: nn.Module, optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    options, state, own = options_by_name(saved), saved["state"], saved["own"]
    packed = _own_part(optimizer)
    groups = _named(model, optimizer, packed)
    packed = {**packed, **(own or {}), "state": {**packed["state"], **(own or {}).get("state", {})}}
    counts_steps = _algorithm(optimizer) not in (None, "sgd")
    restored = []
    for group, named in zip(packed["param_groups"], groups, strict=True):
        if not named and group is packed["param_groups"][0]:
            group.update(saved["defaults"])  # A schedule measures the other groups by this one.
        for name, (number, parameter) in named.items():
            for key, value in options.get(name, {}).items():
                on_device = torch.is_tensor(value) and torch.is_tensor(group.get(key))
                group[key] = value.to(group[key].device) if on_device else value
            if name not in state:
                continue
            packed["state"].pop(number, None)
            if slots := state[name]["slots"]:
                step = {"step": state[name]["step"]} if counts_steps else {}
                packed["state"][number] = {**step, **slots}
                restored.append((parameter, slots))
    with getattr(optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
        optimizer.load_state_dict(packed)
    # A PyTorch without that has cast every tensor to its parameter's dtype, which changes those,
    # such as NAdam's product, that had one of their own. It has also garbled any string.
    for parameter, slots in restored:
        live = optimizer.state.get(parameter) or {}
        for key, value in slots.items():
            if isinstance(value, str):
                live[key] = value
            elif torch.is_tensor(value) and key in live and live[key].dtype != value.dtype:
                live[key] = value.to(live[key].device)


def _without_code(value: Any) -> Any:
    """Functions belong to the script, which builds them again."""
    if type(value) is dict:
        return {key: _without_code(item) for key, item in value.items() if not callable(item)}
    return [_without_code(item) for item in value] if type(value) is list else value


def export_scheduler(scheduler: Any) -> dict[str, Any]:
    state = _without_code(scheduler.state_dict())
    settings = {*inspect.signature(type(scheduler)).parameters, *_DERIVED_SETTINGS}
    settings -= {"last_epoch", "schedulers"}
    parts = [export_scheduler(each) for each in getattr(scheduler, "_schedulers", ())]
    return {
        "type": type(scheduler).__name__,
        "state": state,
        "settings": [key for key in state if key in settings or _is_private(key, state, settings)],
        **({"parts": parts} if parts else {}),
    }


def _is_private(key: Any, state: dict[str, Any], settings: set[str]) -> bool:
    """A private attribute beside a public one of its name is a running value, no setting."""
    name = str(key).removeprefix("_")
    return name in settings and name not in state


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    scheduler.load_state_dict(state)
