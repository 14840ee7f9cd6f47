"""A ParallelUpdater over copies of a model that follow the original."""

import copy
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import training

from xbackend._backends.chainer_backend import models
from xbackend._core import cupy_arrays, nested
from xbackend._core.protocols import Array
from xbackend._core.training_protocols import Pass
from xbackend.errors import UnsupportedTypeError

_PLAIN = (bool, int, float, str, type(None), np.generic, np.ndarray)
_ABSENT = object()


def _is_plain(value: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for _, leaf in nested.leaves(value))


def _sent(value: Any, device: chainer.backend.Device) -> Any:
    """A copy that shares no memory with `value`."""
    if not isinstance(value, chainer.get_array_types()):
        return value
    with chainer.using_device(device):
        sent = device.send(value)
        return sent.copy() if sent is value else sent


def _deep_copy(model: chainer.Link, memo: dict[int, Any]) -> chainer.Link:
    """A Sequential refuses to be copied if it holds a lambda, since that cannot be pickled."""
    sequences = [link for _, link in models.walk(model) if isinstance(link, chainer.Sequential)]
    memo |= {id(link): object.__new__(type(link)) for link in sequences}
    for link in sequences:
        vars(memo[id(link)]).update(copy.deepcopy(vars(link), memo))
    return copy.deepcopy(model, memo)


class Twin:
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
            (link, twin)
            for (_, link), (_, twin) in zip(
                models.walk(model), models.walk(self.model), strict=True
            )
        ]

    def follow(self) -> None:
        """Take the original's weights, buffers and plain settings, such as a dropout ratio."""
        for original, twin in self._pairs:
            if original.array is None:
                continue
            if original.device == self.device:
                if twin.array is not original.array:
                    twin.cleargrad()
                    twin.array = original.array
            else:
                with chainer.using_device(self.device):
                    twin.copydata(original)
            twin._requires_grad = twin.node._requires_grad = not models.is_frozen(original)
        for link, twin in self._links:
            settings = vars(twin)
            for name, value in vars(link).items():
                if name in link._persistent:
                    settings[name] = _sent(value, self.device)
                elif cupy_arrays.is_cupy_array(value):
                    if self._sources.get((id(link), name)) is not value:
                        self._sources[id(link), name] = value
                        settings[name] = _sent(value, self.device)
                elif settings.get(name, _ABSENT) is not value and _is_plain(value):
                    settings[name] = value


class _NoBatches(chainer.dataset.Iterator):
    """Batches come split and collated, in the passes."""


class GradientUpdater(training.ParallelUpdater):
    """Its update leaves the sum of the replicas' gradients on the main model, and stops there.

    Chainer's own weighs the shares equally, fails on an empty one, and adds a tied gradient twice.
    """

    def __init__(
        self, model: chainer.Link, optimizer: Any, devices: Sequence[chainer.backend.Device]
    ) -> None:
        self.named = models.unique_parameters(model)
        self.twins = [Twin(model, list(self.named.values()), device) for device in devices[1:]]
        self.replicas = [model, *(twin.model for twin in self.twins)]
        self.passes: Sequence[Pass] = ()
        self._names = ["main", *(f"replica{index}" for index in range(1, len(devices)))]
        super().__init__(
            _NoBatches(),
            optimizer,
            models=dict(zip(self._names, self.replicas, strict=True)),
            devices=dict(zip(self._names, devices, strict=True)),
            auto_new_epoch=False,
        )

    def update_core(self) -> None:
        main = list(self.named.values())
        for parameters in (main, *(twin.parameters for twin in self.twins)):
            for parameter in parameters:
                parameter.cleargrad()
        for replica, forward in self.passes:
            name = self._names[replica]
            with chainer.force_backprop_mode(), chainer.using_device(self._devices[name]):
                _backward(forward(self._models[name]))
        device = self._devices["main"]
        with chainer.using_device(device):
            for twin in self.twins:
                for parameter, theirs in zip(main, twin.parameters, strict=True):
                    # One that only the twin has shaped makes the step start again.
                    if theirs.grad is not None and parameter.array is not None:
                        _add_gradient(parameter, device.send(theirs.grad))


def _backward(result: tuple[chainer.Variable, float] | None) -> None:
    if result is not None and result[0].requires_grad:
        (result[0] * result[1]).backward()


def _add_gradient(parameter: chainer.Parameter, gradient: Array) -> None:
    # Not in place: backward can give two parameters the same array.
    total = gradient if parameter.grad is None else parameter.grad + gradient
    parameter.grad = chainer.utils.force_array(total)
