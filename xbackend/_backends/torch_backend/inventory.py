"""A model's parameters and buffers, listed once and kept up to date without walking it again."""

import gc
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from xbackend._backends.torch_backend import models, multi_tensor

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def _is_ordinary(buffer: torch.Tensor | None) -> bool:
    return buffer is None or not (
        is_lazy(buffer) or buffer.is_quantized or models.why_unwritable(buffer)
    )


class Inventory:
    """A tied parameter or a shared layer is listed under its first name."""

    def __init__(self, model: nn.Module) -> None:
        layers: dict[nn.Module, str] = {}
        for prefix, layer in models.walk(model):
            layers.setdefault(layer, prefix)
        first_names: dict[int, tuple[str, nn.Parameter]] = {}
        self._slots: dict[str, tuple[nn.Module, Any, str]] = {}
        self._lazy: list[torch.Tensor] = []
        for layer, prefix in layers.items():
            for name, each in layer._parameters.items():
                if each is not None and not is_lazy(each):
                    first_names.setdefault(id(each), (prefix + name, each))
            for name, each in layer._buffers.items():
                if _is_ordinary(each):
                    self._slots[prefix + name] = layer, layer._buffers, name
            tensors = (*layer._parameters.values(), *layer._buffers.values())
            self._lazy += [each for each in tensors if is_lazy(each)]
        self.parameters = [each for _, each in first_names.values()]
        self.trained = {name: each for name, each in first_names.values() if each.requires_grad}
        # A scripted module has no real dicts, and cannot change.
        plain = [each for each in layers if not isinstance(each, torch.jit.ScriptModule)]
        self._dicts = [held for each in plain for held in (each._modules, each._parameters)]
        self._buffer_dicts = [each._buffers for each in plain]
        self._members = self._current_members()
        self._flags = list(map(_REQUIRES_GRAD, self.parameters))

    def _current_members(self) -> list[object]:
        """The layers, the parameters and the buffers' names."""
        # This lists the values of all the dicts in one call, where a loop would make an iterator
        # for each.
        values = gc.get_referents(*self._dicts)
        values += itertools.chain.from_iterable(filter(None, self._buffer_dicts))
        return values

    def is_current(self) -> bool:
        members = self._current_members()
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self._flags == list(map(_REQUIRES_GRAD, self.parameters))
            and all(map(is_lazy, self._lazy))
        )

    def buffers(self) -> dict[str, Any]:
        """A buffer may be None. One that the forward pass has deleted is left out."""
        return {name: held[key] for name, (_, held, key) in self._slots.items() if key in held}

    def write_buffers(self, values: Mapping[str, Any]) -> None:
        in_place = []
        for name, value in values.items():
            _, held, key = self._slots[name]
            # A scripted module's buffers have no `get`.
            buffer: Any = held[key] if key in held else None  # noqa: SIM401
            # Neither an inference tensor nor an expanded one can be written.
            if multi_tensor.fits(buffer, value) and not (
                buffer.is_inference() or 0 in buffer.stride()
            ):
                in_place.append((buffer, value))
            else:
                held[key] = None if value is None else value.clone()
        multi_tensor.copy_into(in_place)

    def owner(self, name: str) -> nn.Module:
        return self._slots[name][0]

    def normalization_buffers(self) -> set[str]:
        kind = nn.modules.batchnorm._NormBase
        return {name for name, (layer, _, _) in self._slots.items() if isinstance(layer, kind)}
