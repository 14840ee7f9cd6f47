"""Checks the structure of a decoded manifest.

Its checksum shows that a manifest is undamaged, not that xbackend wrote it.

A form is a type; a tuple of forms, of which one must fit; `[form]` for a list; `{str: form}` for a
dict with any names; or a dict of forms, in which a key that ends in "?" may be absent.
"""

from numbers import Real
from types import NoneType
from typing import Any

from xbackend._checkpoints.contents import Checkpoint, Stored
from xbackend._core import registry
from xbackend._core.state import options_by_name

_LAYER = {"type": str, "kind": (str, NoneType), "settings": dict, "bases?": [str], "hooks?": [str]}
_WEIGHTS = {
    "tensors": {str: Stored},
    "layers": {str: _LAYER},
    "unshaped": [str],
    "objects": {str: object},
    "metadata": ({str: dict}, NoneType),
}
_OPTIMIZER = {
    "type": str,
    "algorithm": (str, NoneType),
    "defaults": dict,
    "groups": [{"options": dict, "parameters": [str]}],
    "state": {str: {"step": (Real, Stored, NoneType), "slots": dict}},
    "own": dict,
}
_SCHEDULER: dict[str, Any] = {"type": str, "state": (dict, list, tuple)}
_SCHEDULER["parts?"] = [_SCHEDULER]
_UPDATER = {
    "progress": dict,
    "optimizer": _OPTIMIZER,
    "other_optimizers?": [_OPTIMIZER],
    "scheduler": (_SCHEDULER, NoneType),
    "adjusted_options?": [str],
    "local_buffers?": [{str: Stored}],
    "shares?": (int, NoneType),
    "batch_norm_order?": {str: [str]},
    "ema?": ({"weights": {str: Stored}, "mass?": float}, NoneType),
}
_PLACE = {"is_ranks_own": bool, "between_epochs": bool, "unknown": (str, NoneType)}
_CHECKPOINT = {
    "updater": (_UPDATER, NoneType),
    "batches": ({"of_rank?": [dict]}, NoneType),
    "state": {str: {"values": list, "of_rank": [int], "place?": _PLACE}},
}


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, type):
        return isinstance(value, form)
    if isinstance(form, tuple):
        return any(_fits(value, each) for each in form)
    if not isinstance(value, type(form)):
        return False
    if isinstance(form, list):
        return all(_fits(item, form[0]) for item in value)
    if str in form:
        return all(isinstance(key, str) and _fits(item, form[str]) for key, item in value.items())
    return all(
        _fits(value[name], inner) if (name := key.rstrip("?")) in value else name != key
        for key, inner in form.items()
    )


def is_well_formed(checkpoint: Checkpoint) -> bool:
    weights, updater = checkpoint.weights, checkpoint.updater
    if not (_fits(vars(weights), _WEIGHTS) and _fits(vars(checkpoint), _CHECKPOINT)):
        return False
    optimizers = [updater["optimizer"], *updater.get("other_optimizers", ())] if updater else []
    return (
        (weights.backend in registry.FRAMEWORKS or (weights.backend is None and not updater))
        and all(each["state"].keys() <= options_by_name(each).keys() for each in optimizers)
        and all(
            set(each["of_rank"]) == set(range(len(each["values"])))
            for each in checkpoint.state.values()
        )
    )
