"""Turns live models and states into a checkpoint's contents, and back."""

import dataclasses
import functools
from typing import Any

import numpy as np

from xbackend._checkpoints.contents import Stored, Weights, is_stored
from xbackend._core import nested, registry
from xbackend._core.backend import saved_arrays
from xbackend._core.devices import CPU
from xbackend._core.host import host_array, is_numeric
from xbackend._core.protocols import Model


def is_array(value: Any) -> bool:
    """Whether it is an array of numbers, of any backend."""
    return registry.array_backend(value) is not None and is_numeric(value)


def stored(value: Any) -> Stored:
    """A view of a live array or number, which is fetched when it is read."""
    backend = registry.array_backend(value)
    if backend in registry.FRAMEWORKS:
        models = registry.lookup(backend).models
        fetch = functools.partial(models.host_bits, value)
        return Stored(models.dtype_of(value) or "", tuple(value.shape), fetch, backend)
    array = value if backend else np.asarray(value)
    return Stored(array.dtype.name, array.shape, functools.partial(host_array, value))


def stored_tree(tree: Any) -> Any:
    """`tree` with a `Stored` for each array."""
    return nested.map_leaves(lambda leaf: stored(leaf) if is_array(leaf) else leaf, tree)


def live_tree(tree: Any, backend: str | None = None) -> Any:
    """`tree` with each `Stored` read to the host.

    What was a framework's tensor becomes one of `backend`, or without that, of the same framework
    again. It stays a NumPy array if the program has not imported that framework.
    """
    imported = set(registry.imported_backends())

    def read(leaf: Any) -> Any:
        if not is_stored(leaf):
            return leaf
        if not leaf.native or (into := backend or leaf.native) not in imported:
            return leaf.read()
        return registry.for_arrays(into).arrays.convert(leaf.read_for(into), CPU, leaf.dtype)

    return nested.map_leaves(read, tree, is_leaf=is_stored)


def weights_of(backend: str, model: Model) -> Weights:
    models, layers = registry.lookup(backend).models, registry.lookup(backend).layers
    tensors, unshaped = {}, []
    by_identity: dict[int, Stored] = {}
    for name, value in saved_arrays(models, model).items():
        if models.shape_of(value) is None:
            unshaped.append(name)
        elif registry.array_backend(value):
            tensors[name] = by_identity.setdefault(id(value), stored(value))
        else:
            tensors[name] = stored(value)
    owners = {x: each for x, each in layers.object_owners(model).items() if x not in unshaped}
    objects = stored_tree({name: owner.state_dict() for name, owner in owners.items()})
    return Weights(backend, tensors, layers.describe(model), unshaped, objects)


def weights_to_save(backend: str, model: Model) -> Weights:
    """`weights_of`, with what the model's own code adds to its state dict."""
    # This comes first, since that code may also bring the arrays up to date.
    added, metadata = registry.lookup(backend).layers.added_state(model)
    weights = weights_of(backend, model)
    for name, value in stored_tree(added).items():
        (weights.tensors if is_stored(value) else weights.objects)[name] = value
    return dataclasses.replace(weights, metadata=metadata)
