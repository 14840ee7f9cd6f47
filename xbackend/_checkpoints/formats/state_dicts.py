"""Finds the state dicts in the object that was given to `torch.save`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from xbackend._checkpoints.contents import Checkpoint, Stored, Weights
from xbackend._checkpoints.formats import faults, limits, pickles
from xbackend._core import nested
from xbackend._params import names
from xbackend.errors import CheckpointError

RESAVE = "Load it with PyTorch, and write it again with xbackend.save(path, model)."

_STATE_KEYS = ("model", "state_dict", "model_state_dict")
_OPTIMIZER_KEYS = {"state", "param_groups"}
_STEP_KEYS = ("updater/iteration", "global_step", "step")

States = dict[str, dict[Any, Any]]  # by dotted path; the root's is empty


def _is_array(value: Any) -> bool:
    return isinstance(value, pickles.Tensor | pickles.NumpyArray)


def _label(value: Any) -> str | None:
    is_class = isinstance(value, type) and issubclass(value, pickles.Foreign)
    return value.label if is_class or isinstance(value, pickles.Foreign) else None


def _is_state(value: Any) -> bool:
    return isinstance(value, dict) and any(map(_is_array, value.values()))


def _find_states(root: Any, file: str) -> States:
    """Every dict below the root that holds arrays, apart from an optimizer's moments."""
    found: States = {}
    searched: set[int] = set()

    def search(parent: Any, path: str, depth: int) -> None:
        limits.check_depth(depth, file)
        searched.add(id(parent))
        for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if not isinstance(value, dict | list | tuple) or not isinstance(key, str | int):
                continue
            inner = names.join(path, str(key))
            if inner.endswith(names.EXTRA_STATE) or len(inner) > limits.NAME_CHARACTERS:
                continue
            if isinstance(value, dict) and _is_state(value):
                found[inner] = value
            is_optimizer = isinstance(value, dict) and value.keys() >= _OPTIMIZER_KEYS
            if not is_optimizer and id(value) not in searched:
                search(value, inner, depth + 1)

    if isinstance(root, dict | list | tuple):
        search(root, "", 0)
    return found


def _main_states(root: Any, found: States) -> States:
    """What a load reads unless `rename` names others. It is empty if all lie further down."""
    if not isinstance(root, dict):
        return {}
    on_top = {str(key): root[key] for key in root if str(key) in found}
    if not on_top:
        return {"": root} if _is_state(root) else {}
    if usual := [key for key in _STATE_KEYS if key in on_top]:
        return {"": root[usual[0]]}
    # The file has several state dicts, such as a generator's and a discriminator's. A tensor that
    # lies beside them may be a weight too.
    loose = {
        key: value
        for key, value in root.items()
        if isinstance(value, pickles.Tensor) or str(key).endswith(names.EXTRA_STATE)
    }
    return {**on_top, "": loose}


def _named_by(prefix: str, found: States) -> list[str]:
    """The state dicts at or below `prefix`, or else the innermost one that it points into."""
    below = [path for path in found if names.is_under(path, prefix)]
    return below or sorted((path for path in found if names.is_under(prefix, path)), key=len)[-1:]


def _refuse_pickled_module(root: Any, file: str) -> None:
    inner = [root[key] for key in _STATE_KEYS if isinstance(root, dict) and key in root]
    if label := next(filter(None, map(_label, [root, *inner])), None):
        raise CheckpointError(
            f"{file} holds a pickled {label}, not a state dict, and reading that would run code "
            f"from the file. If you trust the file: {RESAVE}"
        )


def _no_state_dict(root: Any, deeper: list[str], file: str) -> CheckpointError:
    has = f"a {type(root).__name__}"
    if isinstance(root, dict):
        has = f"the keys {names.listing(list(map(str, root)))}"
    fix = "Take the state dict out with torch.load, and pass it to xbackend.set_state."
    if deeper:
        fix = (
            f"State dicts lie further down, at {names.listing(deeper)}. Choose one with "
            f"rename={{{deeper[0]!r}: ''}}."
        )
    return CheckpointError(f"{file} holds no state dict; it has {has}. {fix}")


def _step(root: Any) -> int | None:
    if not isinstance(root, dict):
        return None
    holder = root["trainer"] if isinstance(root.get("trainer"), dict) else root
    for key in _STEP_KEYS:
        value: Any = holder.get(key)
        value = value.values if isinstance(value, pickles.NumpyArray) else value
        is_number = isinstance(value, int | np.integer | np.ndarray) and np.ndim(value) == 0
        if is_number and 0 <= value < 2**63:
            return int(value)
    return None


def _weights(states: States, stored: Callable[[pickles.Tensor], Stored], file: str) -> Weights:
    @functools.cache
    def stored_array(array: pickles.NumpyArray) -> Stored:
        return Stored(array.values.dtype.name, array.values.shape, array.values.copy)

    def restore(name: str, leaf: Any) -> Any:
        if isinstance(leaf, pickles.Tensor):
            return stored(leaf)
        if isinstance(leaf, pickles.NumpyArray) and leaf.values is not None:
            return stored_array(leaf)
        if label := _label(leaf) or (_is_array(leaf) and "NumPy array of objects"):
            raise CheckpointError(
                f"{file}: {name} is a {label}, not a plain tensor, and reading it would run code "
                f"from the file. If you trust the file: {RESAVE}"
            )
        return leaf

    versions = {path: getattr(state, "_metadata", None) or {} for path, state in states.items()}
    limits.Budget(file).spend_on([states, versions])
    # A dict that leads to another of the state dicts is not itself part of a state.
    parents = {parent for path in states for parent in (*names.parents(path), path)}
    tensors, unshaped, objects = {}, [], {}
    for path, state in states.items():
        for key, value in state.items():
            if (name := names.join(path, str(key))) in parents and not _is_array(value):
                continue
            if (_label(value) or "").startswith("torch.nn.parameter.Uninitialized"):
                unshaped.append(name)
                continue
            restored = nested.map_leaves(functools.partial(restore, name), value, is_leaf=_is_array)
            if _is_array(value) and not name.endswith(names.EXTRA_STATE):
                tensors[name] = restored
            else:
                objects[name] = restored
    metadata = {
        names.join(path, str(layer)): dict(entry)
        for path, layers in versions.items()
        for layer, entry in layers.items()
    }
    weights = Weights("pytorch", tensors, unshaped=unshaped, objects=objects, metadata=metadata)
    limits.check_names([*weights.names, *metadata], file)
    return weights


def checkpoint(root: Any, stored: Callable[[pickles.Tensor], Stored], file: str) -> Checkpoint:
    found = _find_states(root, file)
    if not (main := _main_states(root, found)):
        _refuse_pickled_module(root, file)
        if not found:
            raise _no_state_dict(root, [], file)
    weights = _weights(main or found, stored, file)

    def pick(prefixes: Collection[str]) -> Weights | None:
        named = {prefix: _named_by(prefix, found) for prefix in prefixes if prefix or not main}
        spellings = [*weights.names, *map(names.without_any_wrapper, weights.names)]
        in_main = {part for name in spellings for part in (*names.parents(name), name) if main}
        if any(paths and prefix not in in_main for prefix, paths in named.items()):
            chosen = {path: found[path] for paths in named.values() for path in paths}
            with faults.parsing(file, "its index"):
                return _weights(chosen, stored, file)
        if not main:
            raise _no_state_dict(root, list(found), file)
        return None

    from_espnet = isinstance(root, dict) and root.keys() >= {"trainer", "model"}
    return Checkpoint(
        weights,
        pick=pick,
        state_dict_paths=list(found),
        step=_step(root),
        origin="ESPnet snapshot" if from_espnet else "PyTorch state dict",
    )
