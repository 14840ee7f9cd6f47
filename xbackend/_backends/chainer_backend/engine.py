"""The `Engine` protocol for Chainer: all of a process's replicas."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import functions, links

from xbackend._backends.chainer_backend import arrays, models, multi_tensor
from xbackend._backends.chainer_backend.replicas import Replica, is_buffer, sent
from xbackend._core.devices import Device
from xbackend._core.protocols import Array
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import UPDATE, Report
from xbackend.errors import ArgumentError

_NORMALIZATIONS = (links.BatchNormalization, links.DecorrelatedBatchNormalization)


def _scaled(term: chainer.Variable, factor: Any) -> chainer.Variable:
    if multi_tensor.is_array(factor):
        factor = factor.astype(term.dtype).reshape(term.shape)
    scaled = term * factor
    return functions.sum(scaled) if scaled.ndim else scaled


def _flat_gradient(parameters: Sequence[chainer.Parameter], dtype: Any, xp: Any) -> Array:
    """Joined end to end, with zeros for a parameter that has no gradient."""
    pieces = [each.grad for each in parameters]
    missing = [each.size for each, piece in zip(parameters, pieces, strict=True) if piece is None]
    zeros = xp.zeros(max(missing), dtype) if missing else None
    flat = xp.concatenate(
        [
            zeros[: each.size] if piece is None and zeros is not None else piece.ravel()
            for each, piece in zip(parameters, pieces, strict=True)
        ]
    )
    return flat.astype(dtype, copy=False)


class ChainerEngine:
    """Chainer's ParallelUpdater will not do: it weighs the shares equally, fails on an empty one,
    and adds a tied gradient twice.
    """

    def __init__(
        self,
        model: chainer.Link,
        optimizers: Sequence[Any],
        devices: Sequence[Device],
        precision: str,
        communicator: Communicator,
    ) -> None:
        if precision != "float32":
            raise ArgumentError(
                f"precision={precision!r} needs automatic casting, which Chainer does not have. "
                "Use precision='float32', or the pytorch backend."
            )
        models.move(model, devices[0])
        self._model, self._communicator = model, communicator
        self._devices = [arrays.native_device(device) for device in devices]
        self._is_evaluating = False
        self.trained: dict[str, chainer.Parameter] = {}
        self._replicate(models.unique_parameters(model))
        self.refresh()

    def _replicate(self, parameters: dict[str, chainer.Parameter]) -> None:
        self._parameters, originals = parameters, list(parameters.values())
        self._copies = [Replica(self._model, originals, device) for device in self._devices[1:]]
        self.replicas = [self._model, *(each.model for each in self._copies)]
        self._replicated = [originals, *(each.parameters for each in self._copies)]

    def refresh(self) -> None:
        current = models.unique_parameters(self._model)
        if list(map(id, current.values())) != list(map(id, self._parameters.values())):
            self._replicate(current)
        for replica in self._copies:
            replica.follow()
        self.trained = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter.array is not None and not models.is_frozen(parameter)
        }
        self._slots = list(map(models.buffer_slots, self.replicas))

    def buffers(self, replica: int) -> dict[str, Any]:
        values = ((name, getattr(*slot)) for name, slot in self._slots[replica].items())
        return {name: multi_tensor.detach(value) for name, value in values if is_buffer(value)}

    def write_buffers(self, replica: int, values: Mapping[str, Any]) -> None:
        device = self._devices[replica]
        with chainer.using_device(device):
            for name, value in values.items():
                link, attribute = self._slots[replica][name]
                buffer = multi_tensor.detach(getattr(link, attribute))
                if multi_tensor.fits(buffer, value):
                    chainer.backend.copyto(buffer, value)
                else:
                    setattr(link, attribute, sent(value, device))

    def buffer_owner(self, replica: int, name: str) -> chainer.Link:
        return self._slots[replica][name][0]

    def normalization_buffers(self) -> set[str]:
        slots = self._slots[0].items()
        return {name for name, (link, _) in slots if isinstance(link, _NORMALIZATIONS)}

    def stamp(self, ignored: Collection[str]) -> Any:
        """Chainer keeps no count of writes."""
        return self.digest(ignored)

    def edits(self, stamp: Any, ignored: Collection[str]) -> list[Any]:
        digest = self.digest(ignored)
        with chainer.using_device(self._devices[0]):
            return [digest != stamp, digest]

    def digest(self, ignored: Collection[str]) -> Any:
        weights = (each.array for each in self._parameters.values())
        buffers = (each for name, each in self.buffers(0).items() if name not in ignored)
        with chainer.using_device(self._devices[0]):
            return multi_tensor.checksum([*weights, *buffers])

    def clear_gradients(self, stepped: Collection[int]) -> None:
        self._stepped = stepped
        for parameters in self._replicated:
            for parameter in parameters:
                parameter.cleargrad()
        self._after_backward = [[None] * len(each) for each in self._replicated]

    @contextlib.contextmanager
    def running(self, replica: int) -> Iterator[chainer.Link]:
        with (
            chainer.using_config("enable_backprop", not self._is_evaluating),
            chainer.using_device(self._devices[replica]),
        ):
            yield self.replicas[replica]

    def has_stray_gradient(self, replica: int) -> bool:
        pairs = zip(self._replicated[replica], self._after_backward[replica], strict=True)
        return any(parameter.grad is not gradient for parameter, gradient in pairs)

    def backward(
        self, replica: int, terms: Sequence[tuple[chainer.Variable, Any]], *, last: bool
    ) -> None:
        with self.running(replica):
            if scaled := [_scaled(*term) for term in terms if term[0].requires_grad]:
                sum(scaled[1:], scaled[0]).backward()
        if not last:
            self._after_backward[replica] = [each.grad for each in self._replicated[replica]]

    def end_backward(self) -> None:
        """The gradient becomes one vector, stepped parameters first, to take few kernels."""
        names = list(self._parameters)
        trained = [index for index, name in enumerate(names) if name in self.trained]
        is_unused = [all(each[at].grad is None for each in self._replicated) for at in trained]
        self._unused = sum(1 << position for position, flag in enumerate(is_unused) if flag)
        if self._communicator.size == 1:
            trained = [index for index, flag in zip(trained, is_unused, strict=True) if not flag]
        originals = self._replicated[0]
        trained.sort(key=lambda index: id(originals[index]) not in self._stepped)
        self._packed = [originals[index] for index in trained]
        self._stepped_size = sum(each.size for each in self._packed if id(each) in self._stepped)
        self._gradient, self._square = None, 0.0
        if trained:
            self._gradient = self._summed_gradient(trained)
            with chainer.using_device(self._devices[0]), np.errstate(all="ignore"):
                stepped = self._gradient[: self._stepped_size]
                self._square = stepped.dot(stepped)
        for parameters in self._replicated:
            for parameter in parameters:
                parameter.cleargrad()
        self._after_backward = []

    def _summed_gradient(self, indices: list[int]) -> Array:
        dtype = np.result_type(np.float32, *{each.dtype for each in self._packed})
        first, flats = self._devices[0], []
        for device, parameters in zip(self._devices, self._replicated, strict=True):
            with chainer.using_device(device):
                flats.append(_flat_gradient([parameters[at] for at in indices], dtype, device.xp))
        with chainer.using_device(first), np.errstate(all="ignore"):
            for flat in flats[1:]:
                flats[0] += first.send(flat)
            return self._communicator.sum(flats[0], UPDATE)

    def fetch(self, values: Sequence[Any]) -> list[list[float]]:
        # Under NCCL, this is where the sum over the ranks is waited for.
        with self._communicator.waiting(UPDATE, final=False):
            *fetched, (square,) = multi_tensor.fetch([*values, self._square])
        self._norm = math.sqrt(square)
        return fetched

    def unused(self) -> int:
        return self._unused

    def exchange(self, report: Report) -> tuple[list[Report], float]:
        return self._communicator.gather(report, UPDATE), self._norm

    def finish_gradients(self, unused: int, factor: float, clip: float) -> None:
        gradient, self._gradient, end = self._gradient, None, 0
        if gradient is None:
            return
        without = {id(each) for at, each in enumerate(self.trained.values()) if unused >> at & 1}
        with chainer.using_device(self._devices[0]):
            stepped, others = gradient[: self._stepped_size], gradient[self._stepped_size :]
            for part, scale in ((stepped, factor * clip), (others, factor)):
                if part.size and scale != 1:
                    part *= scale
            dtypes = {each.dtype for each in self._packed}
            cast = {dtype: gradient.astype(dtype, copy=False) for dtype in dtypes}
            for parameter in self._packed:
                piece = cast[parameter.dtype][end : (end := end + parameter.size)]
                if id(parameter) not in without:
                    parameter.grad = piece.reshape(parameter.shape)

    def abandon(self) -> None:
        self._gradient = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._is_evaluating = True
        try:
            with chainer.using_config("train", False):
                yield
        finally:
            self._is_evaluating = False
