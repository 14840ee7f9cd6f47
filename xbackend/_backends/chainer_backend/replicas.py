"""Copies of a model that follow the original."""

import copy
import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import chainer
import numpy as np

from xbackend._backends.chainer_backend import models, multi_tensor
from xbackend._core import cupy_arrays, nested
from xbackend._core.host import is_numeric
from xbackend.errors import UnsupportedTypeError

_PLAIN = (bool, int, float, str, type(None), np.generic, np.ndarray)
_MUTABLE = {list, dict, np.ndarray}

Attributes = dict[tuple[str, str], tuple[Any, int]]  # By link and name: the value and a checksum


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for _, leaf in nested.leaves(value))


def attributes(layers: Mapping[str, chainer.Link]) -> Attributes:
    """A checksum shows that a list, a dict or a host array has been changed in place."""
    return {
        (prefix, name): (value, _checksum(value) if type(value) in _MUTABLE else 0)
        for prefix, link in layers.items()
        for name, value in vars(link).items()
    }


def _checksum(value: Any) -> int:
    return zlib.crc32(pickle.dumps(value)) if _is_plain(value) else 0


def settings_changed(before: Attributes, now: Attributes) -> dict[tuple[str, str], Any]:
    """The attributes that differ, and that hold numbers, strings or arrays."""
    return {
        key: value
        for key, (value, checksum) in now.items()
        if (old := before.get(key)) is None or old[0] is not value or old[1] != checksum
        if cupy_arrays.is_cupy_array(value) or _is_plain(value)
    }


def is_buffer(value: Any) -> bool:
    """Whether a persistent value is a number or an array of numbers."""
    value = multi_tensor.detach(value)
    numeric = isinstance(value, int | float | np.number | np.bool_) or multi_tensor.is_array(value)
    return numeric and is_numeric(value)


def sent(value: Any, device: chainer.backend.Device) -> Any:
    """A copy that shares no memory with `value`."""
    if not isinstance(value, chainer.get_array_types()):
        return value
    with chainer.using_device(device), cupy_arrays.reading(value):
        moved = device.send(value)
        return moved.copy() if moved is value else moved


def _deep_copy(model: chainer.Link, memo: dict[int, Any]) -> chainer.Link:
    """A Sequential refuses to be copied if it holds a lambda, since that cannot be pickled."""
    sequences = [link for _, link in models.walk(model) if isinstance(link, chainer.Sequential)]
    memo |= {id(link): object.__new__(type(link)) for link in sequences}
    for link in sequences:
        vars(memo[id(link)]).update(copy.deepcopy(vars(link), memo))
    return copy.deepcopy(model, memo)


class Replica:
    """A copy of a model on another device, or on the same one with the same weights in memory."""

    def __init__(
        self,
        model: chainer.Link,
        parameters: Sequence[chainer.Parameter],
        device: chainer.backend.Device,
    ) -> None:
        self.device = device
        self.parameters = [
            chainer.Parameter(each.initializer, name=each.name) for each in parameters
        ]
        # Seeding the memo keeps ties, and copies neither weights nor the optimizer's state.
        memo: dict[int, Any] = {
            id(old): new for old, new in zip(parameters, self.parameters, strict=True)
        }
        try:
            self.model = _deep_copy(model, memo)
        except Exception as error:
            raise UnsupportedTypeError(
                f"Each device needs a copy of the model, which cannot be made ({error}). Keep "
                "files, locks and the like outside it."
            ) from error
        self.model.to_device(device)
        self.layers = dict(models.walk(self.model))
        self._pairs = list(zip(parameters, self.parameters, strict=True))

    def follow(self, settings: Mapping[tuple[str, str], Any]) -> None:
        """Take the original's weights, and the `settings` that the program has changed there."""
        for original, copied in self._pairs:
            if original.array is None:
                continue
            if original.device == self.device:
                if copied.array is not original.array:
                    copied.cleargrad()
                    copied.array = original.array
            elif multi_tensor.fits(copied.array, original.array):
                with chainer.using_device(self.device), cupy_arrays.reading(original.array):
                    copied.copydata(original)
            else:  # `copydata` would make an array of the configured dtype, not the original's.
                copied.array = sent(original.array, self.device)
            copied._requires_grad = copied.node._requires_grad = not models.is_frozen(original)
        for (prefix, name), value in settings.items():
            link = self.layers[prefix]
            is_moved = cupy_arrays.is_cupy_array(value) or name in link._persistent
            vars(link)[name] = sent(value, self.device) if is_moved else copy.deepcopy(value)
