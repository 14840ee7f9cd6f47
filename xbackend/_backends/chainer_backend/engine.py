"""The `Engines` protocol for Chainer: all of a process's replicas, in one thread."""

import contextlib
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import chainer
import numpy as np

from xbackend._backends.chainer_backend import arrays, models
from xbackend._backends.chainer_backend.group import MpiGroup
from xbackend._backends.chainer_backend.parallel import GradientUpdater
from xbackend._core import cupy_arrays
from xbackend._core.devices import Device
from xbackend._core.protocols import Array
from xbackend._core.training_protocols import Compose, Forward, Pass
from xbackend.errors import ArgumentError


def detach(value: Any) -> Any:
    return value.array if isinstance(value, chainer.Variable) else value


def _is_array(value: Any) -> bool:
    return isinstance(value, chainer.get_array_types())


def _on_device_of(value: Any) -> contextlib.AbstractContextManager[Any]:
    return chainer.using_device(chainer.backend.get_device_from_array(value))


def copy_of(value: Any) -> Any:
    with _on_device_of(value):
        return value.copy() if _is_array(value) else value


def _fetched(scalars: Sequence[Any]) -> list[Any]:
    """Plain numbers, with one wait for the GPU that some of `scalars` are on."""
    on_gpu = [each for each in scalars if cupy_arrays.is_cupy_array(each)]
    stacked = chainer.backend.get_array_module(*on_gpu).stack(on_gpu).tolist() if on_gpu else []
    from_gpu = iter(stacked)
    return [next(from_gpu) if cupy_arrays.is_cupy_array(each) else each for each in scalars]


def differ(pairs: Sequence[tuple[Any, Any]]) -> list[bool]:
    with _on_device_of(next((before for before, _ in pairs if _is_array(before)), None)):
        flags = [(old != new).any() if _is_array(old) else old != new for old, new in pairs]
        return [bool(flag) for flag in _fetched(flags)]


def _widened(gradient: Array) -> Array:
    return gradient.astype(np.promote_types(gradient.dtype, np.float32), copy=False)


def _squared_norm(gradient: Array) -> Array:
    flat = _widened(gradient).ravel()
    return flat.dot(flat)


def _bit_sum(value: Any) -> Any:
    """Sums of integers do not depend on the order of addition."""
    if not _is_array(value) or value.dtype.kind not in "biuf":
        return value
    return value.ravel().view(f"u{value.dtype.itemsize}").sum(dtype=np.uint64)


class ChainerEngine:
    may_have_buffers = True

    def __init__(
        self,
        model: chainer.Link,
        optimizer: Any,
        devices: Sequence[Device],
        group: MpiGroup | None,
        waiting: Callable[[bool], None],
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._devices = [arrays.native_device(device) for device in devices]
        self._group, self._waiting = group, waiting
        self._parallel = GradientUpdater(model, optimizer, self._devices)
        self.trained: dict[str, chainer.Parameter] = {}

    @property
    def replicas(self) -> Sequence[chainer.Link]:
        return self._parallel.replicas

    def refresh(self) -> None:
        current = models.unique_parameters(self._model).values()
        if list(map(id, current)) != list(map(id, self._parallel.named.values())):
            self._parallel = GradientUpdater(self._model, self._optimizer, self._devices)
        for twin in self._parallel.twins:
            twin.follow()
        self.trained = {
            name: parameter
            for name, parameter in self._parallel.named.items()
            if parameter.array is not None and not models.is_frozen(parameter)
        }

    def stamp(self) -> object:
        """Chainer keeps no count of writes."""
        return self.digest()

    def digest(self) -> int:
        weights = (each.array for each in self._model.params())
        with chainer.using_device(self._devices[0]):
            sums = [_bit_sum(each) for each in (*weights, *models.buffers(self._model).values())]
            return zlib.crc32(repr(_fetched(sums)).encode())

    def gradients(self, passes: Sequence[Pass], compose: Compose) -> list[bytes] | None:
        self._parallel.passes = passes
        try:
            self._parallel.update()
        finally:
            self._parallel.passes = ()
        for name, parameter in self._parallel.named.items():
            if name not in self.trained:
                parameter.cleargrad()
        compose([name for name, parameter in self.trained.items() if parameter.grad is None])
        if self._group is not None:
            self._waiting(True)
            with chainer.using_device(self._devices[0]):
                self._sum_over_ranks(self._group)
        return None

    def _sum_over_ranks(self, group: MpiGroup) -> None:
        """In one packed buffer: ChainerMN passes over a gradient that is not contiguous."""
        xp, trained = self._devices[0].xp, list(self.trained.values())
        if not trained:
            return
        pieces = [
            xp.zeros(each.size, each.dtype) if each.grad is None else each.grad.ravel()
            for each in trained
        ]
        total = group.sum_gradient(xp.concatenate([xp.empty(0, np.float32), *pieces]))
        start = 0
        for parameter in trained:
            piece = total[start : start + parameter.size]
            parameter.grad = piece.reshape(parameter.shape).astype(parameter.dtype, copy=False)
            start += parameter.size

    def _with_gradients(self) -> list[chainer.Parameter]:
        return [parameter for parameter in self.trained.values() if parameter.grad is not None]

    def gradient_norm(self, unused: Collection[str]) -> float | None:
        for name in unused:
            self.trained[name].cleargrad()
        with chainer.using_device(self._devices[0]), np.errstate(over="ignore", invalid="ignore"):
            squares = [_squared_norm(parameter.grad) for parameter in self._with_gradients()]
            return math.sqrt(sum(squares)) if squares else None

    def scale_gradients(self, factor: float) -> None:
        with chainer.using_device(self._devices[0]):
            for parameter in self._with_gradients():
                # Not in place: backward can give two parameters the same array.
                parameter.grad = chainer.utils.force_array(
                    _widened(parameter.grad) * factor, parameter.dtype
                )

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            yield

    def infer(self, replica: int, forward: Forward) -> None:
        with chainer.using_device(self._devices[replica]):
            forward(self.replicas[replica])


def make_engine(
    model: chainer.Link,
    optimizer: Any,
    devices: Sequence[Device],
    precision: str,
    group: MpiGroup | None,
    waiting: Callable[[bool], None],
) -> ChainerEngine:
    if precision != "float32":
        raise ArgumentError(
            f"precision={precision!r} needs automatic casting, which Chainer does not have. "
            "Use precision='float32', or the pytorch backend."
        )
    models.move(model, devices[0])
    return ChainerEngine(model, optimizer, devices, group, waiting)
