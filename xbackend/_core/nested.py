"""Recursion through dicts, lists, tuples and dataclasses that keeps their types."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

# Fields that a framework's named tuple must keep as they are. Its backend lists them here.
FIXED_FIELDS: dict[type, Collection[str]] = {}
_COMMON_LEAVES = {np.ndarray, str, int, float}


def _children(obj: Any) -> list[tuple[Any, str, Any]] | None:
    """Return (key, step of the path, value) for each child, or None for a leaf."""
    if type(obj) in _COMMON_LEAVES:
        return None
    if isinstance(obj, Mapping):
        return [(key, f"[{key!r}]", value) for key, value in obj.items()]
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        fields, fixed = zip(obj._fields, obj, strict=True), FIXED_FIELDS.get(type(obj), ())
        return [(name, f".{name}", value) for name, value in fields if name not in fixed]
    if isinstance(obj, list | tuple):
        return [(index, f"[{index}]", value) for index, value in enumerate(obj)]
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        names = [field.name for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
        return [(name, f".{name}", getattr(obj, name)) for name in names]
    return None


def _rebuild(obj: Any, items: dict[Any, Any]) -> Any:
    if isinstance(obj, MutableMapping):
        # A copy keeps what a constructor would lose, such as a defaultdict's factory.
        mapping = copy.copy(obj)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    if isinstance(obj, Mapping):
        mapping_type: Any = type(obj)
        return mapping_type(items)
    if isinstance(obj, tuple) and hasattr(obj, "_replace"):
        return obj._replace(**items)
    if isinstance(obj, list | tuple):
        return type(obj)(list(items.values()))
    instance = copy.copy(obj)
    for name, value in items.items():
        object.__setattr__(instance, name, value)  # frozen dataclasses too
    return instance


def leaves(
    obj: Any, path: str = "", *, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, written as in Python: `batch['x'][0]`."""
    children = None if is_leaf(obj) else _children(obj)
    if children is None:
        yield path, obj
    else:
        for _, step, value in children:
            yield from leaves(value, path + step, is_leaf=is_leaf)


def map_leaves(
    function: Callable[[Any], Any],
    obj: Any,
    *,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    under_keys: tuple[Collection[Any], Callable[[Any], Any]] | None = None,
) -> Any:
    """Rebuild `obj` with `function` applied to each leaf.

    `under_keys` is `(keys, other)`: leaves below one of those keys go through `other` instead.
    """
    children = None if is_leaf(obj) else _children(obj)
    if children is None:
        return function(obj)
    items = {}
    for key, _, value in children:
        chosen = under_keys[1] if under_keys and key in under_keys[0] else function
        items[key] = map_leaves(chosen, value, is_leaf=is_leaf, under_keys=under_keys)
    return _rebuild(obj, items)
