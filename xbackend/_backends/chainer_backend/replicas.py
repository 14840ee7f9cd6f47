"""Copies of a model that follow the original."""

import copy
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np

from xbackend._backends.chainer_backend import models, multi_tensor
from xbackend._core import cupy_arrays, nested
from xbackend._core.host import is_numeric
from xbackend._core.protocols import Array
from xbackend.errors import UnsupportedTypeError

_PLAIN = (bool, int, float, str, type(None), np.generic, np.ndarray)
_ABSENT = object()


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for _, leaf in nested.leaves(value))


def is_buffer(value: Any) -> bool:
    """Whether a persistent value is a number or an array of numbers."""
    value = multi_tensor.detach(value)
    numeric = isinstance(value, int | float | np.number | np.bool_) or multi_tensor.is_array(value)
    return numeric and is_numeric(value)


def sent(value: Any, device: chainer.backend.Device) -> Any:
    """A copy that shares no memory with `value`."""
    if not isinstance(value, chainer.get_array_types()):
        return value
    with chainer.using_device(device):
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
        self._sources: dict[tuple[int, str], Array] = {}
        self._pairs = list(zip(parameters, self.parameters, strict=True))
        self._links = [
            (link, copied)
            for (_, link), (_, copied) in zip(
                models.walk(model), models.walk(self.model), strict=True
            )
        ]

    def follow(self) -> None:
        """Take the original's weights and plain settings, such as a dropout ratio."""
        for original, copied in self._pairs:
            if original.array is None:
                continue
            if original.device == self.device:
                if copied.array is not original.array:
                    copied.cleargrad()
                    copied.array = original.array
            elif multi_tensor.fits(copied.array, original.array):
                with chainer.using_device(self.device):
                    copied.copydata(original)
            else:  # `copydata` would make an array of the configured dtype, not the original's.
                copied.array = sent(original.array, self.device)
            copied._requires_grad = copied.node._requires_grad = not models.is_frozen(original)
        for link, copied in self._links:
            settings = vars(copied)
            for name, value in vars(link).items():
                if name in link._persistent:
                    # The Updater's policy decides on the buffers that both replicas have.
                    if settings.get(name) is None or not is_buffer(value):
                        settings[name] = sent(value, self.device)
                elif cupy_arrays.is_cupy_array(value):
                    if self._sources.get((id(link), name)) is not value:
                        self._sources[id(link), name] = value
                        settings[name] = sent(value, self.device)
                elif settings.get(name, _ABSENT) is not value and _is_plain(value):
                    settings[name] = value
