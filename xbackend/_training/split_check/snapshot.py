"""Putting a model back as it was, whatever its forward pass has done to it.

A copy of the model will not do: `loss_fn` and hooks may refer to the original, and many models
cannot be copied.
"""

import collections
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from xbackend._core.backend import Backend, saved_arrays
from xbackend._core.protocols import Model

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_COLLECTIONS = (list, set, collections.deque)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(contents)


def _generator_restorer(value: Any) -> Callable[[], None] | None:
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    # These are NumPy's RandomState and PyTorch's Generator.
    if all(hasattr(type(value), name) for name in ("seed", "get_state", "set_state")):
        return functools.partial(value.set_state, value.get_state())
    return None


class Snapshot:
    """Saves each layer's class and attributes, with their arrays, containers and generators."""

    def __init__(self, backend: Backend, model: Model) -> None:
        self._probing = backend.probing
        self._restorers: list[Callable[[], None]] = []
        self._generators: list[Callable[[], None]] = []
        layers = self._probing.layers(model).values()
        self._seen: dict[int, Any] = {id(layer): layer for layer in layers}
        for layer in layers:
            # A lazy layer changes its class when it gets its shape.
            self._keep(object.__setattr__, layer, "__class__", type(layer))
            self._note(vars(layer))
        for array in saved_arrays(backend.models, model).values():  # Scripted layers hide theirs.
            self._note(array)

    @property
    def has_generators(self) -> bool:
        return bool(self._generators)

    def _keep(self, function: Callable[..., None], *args: Any) -> None:
        self._restorers.append(functools.partial(function, *args))

    def _note(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if type(value) in (*_DICTS, *_COLLECTIONS, tuple):
            if not isinstance(value, tuple):
                self._keep(_refill, value, value.copy())
            for each in value.values() if isinstance(value, dict) else value:
                self._note(each)
        elif type(value) is np.ndarray and value.flags.writeable:
            self._keep(np.copyto, value, value.copy())
        elif restore := self._probing.restorer(value):
            self._restorers.append(restore)
        elif restore := _generator_restorer(value):
            self._generators.append(restore)

    def rewind(self) -> None:
        """Restore all but the model's own generators, whose draws must show between passes."""
        for restore in self._restorers:
            restore()

    def restore(self) -> None:
        self.rewind()
        for restore in self._generators:
            restore()
