"""The `Engine` protocol for Chainer: all of a process's replicas."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import functions

from xbackend._backends.chainer_backend import arrays, models, multi_tensor, replicas
from xbackend._backends.chainer_backend.parallel_updater import run_round
from xbackend._backends.chainer_backend.replicas import Replica, is_buffer, sent
from xbackend._core import cupy_arrays
from xbackend._core.devices import Device
from xbackend._core.protocols import Array
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.protocols.training import UPDATE, Round
from xbackend._distributed.total import Total
from xbackend.errors import ArgumentError


def _scaled(term: chainer.Variable, factor: Any) -> chainer.Variable:
    if multi_tensor.is_array(factor):
        factor = factor.astype(term.dtype).reshape(term.shape)
    scaled = term * factor
    return functions.sum(scaled) if scaled.ndim else scaled


class ChainerEngine:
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
        self._members: list[int] = []
        self.refresh()

    def _replicate(self, layers: dict[str, chainer.Link]) -> None:
        originals = list(self.parameters.values())
        self._copies = [Replica(self._model, originals, device) for device in self._devices[1:]]
        self.replicas = [self._model, *(each.model for each in self._copies)]
        self._replicated = [originals, *(each.parameters for each in self._copies)]
        self.layers = [layers, *(each.layers for each in self._copies)]
        self.settle()

    def refresh(self) -> None:
        layers = dict(models.walk(self._model))
        self.parameters = models.unique_parameters(self._model)
        members = list(map(id, (*layers.values(), *self.parameters.values())))
        if members != self._members:
            self._replicate(layers)
            self._members = members
        before = self._attributes
        self.settle()
        changed = replicas.settings_changed(before, self._attributes)
        for replica in self._copies:
            replica.follow(changed)
        self.trained = {
            name: parameter
            for name, parameter in self.parameters.items()
            if parameter.array is not None and not models.is_frozen(parameter)
        }
        self._slots = list(map(models.buffer_slots, self.replicas))

    def settle(self) -> None:
        self._attributes = replicas.attributes(self.layers[0] if self._copies else {})

    def buffers(self, replica: int) -> dict[str, Any]:
        values = ((name, getattr(*slot)) for name, slot in self._slots[replica].items())
        return {name: multi_tensor.detach(value) for name, value in values if is_buffer(value)}

    def write_buffers(
        self, replica: int, values: Mapping[str, Any], borrowed: Collection[str] = ()
    ) -> None:
        device = self._devices[replica]
        with chainer.using_device(device):
            for name, value in values.items():
                link, attribute = self._slots[replica][name]
                buffer = multi_tensor.detach(getattr(link, attribute))
                if name not in borrowed and multi_tensor.fits(buffer, value):
                    with cupy_arrays.reading(value):
                        chainer.backend.copyto(buffer, value)
                else:
                    setattr(link, attribute, sent(value, device))

    def start_step(self, stepped: Collection[int], in_order: bool = False) -> None:
        self._stepped, self._in_order, self._used = stepped, in_order, set[int]()
        self._total = Total(self._communicator, UPDATE, in_order=in_order)
        self._totals: dict[int, Array] = {}  # These are by the `id` of the model's parameter.
        self._clear(0)

    def _clear(self, replica: int) -> None:
        for parameter in self._replicated[replica]:
            parameter.cleargrad()

    def run(self, passes: Round, conclude: Callable[[], None] | None) -> None:
        def end_step() -> None:
            if conclude is not None:
                self._sum_over_ranks()
                conclude()

        run_round(passes, self._devices, self._clear, self._collect, end_step)

    @contextlib.contextmanager
    def running(self, replica: int) -> Iterator[chainer.Link]:
        with (
            chainer.using_config("enable_backprop", not self._is_evaluating),
            chainer.using_device(self._devices[replica]),
        ):
            yield self.replicas[replica]

    def gradient_stamp(self, replica: int) -> object:
        return [id(each.grad) for each in self._replicated[replica]]

    def backward(
        self, replica: int, terms: Sequence[tuple[chainer.Variable, Any]], only_if: Array = None
    ) -> None:
        with self.running(replica):
            if scaled := [_scaled(*term) for term in terms if term[0].requires_grad]:
                sum(scaled[1:], scaled[0]).backward()
            if only_if is not None:
                counts = multi_tensor.detach(only_if).reshape(()) != 0
                for each in self._replicated[replica]:
                    if each.grad is not None:
                        each.grad = np.where(counts, each.grad, each.dtype.type(0))

    def _collect(self, replica: int) -> None:
        """Move a replica's gradient into the step's. One array may be that of two parameters."""
        first, totals = self._devices[0], self._totals
        with chainer.using_device(first), np.errstate(all="ignore"):
            for original, own in zip(self._replicated[0], self._replicated[replica], strict=True):
                if (gradient := own.grad) is not None:
                    wide = np.promote_types(gradient.dtype, np.float32)
                    with cupy_arrays.reading(gradient):
                        gradient = first.send(gradient).astype(wide, copy=False)
                    key = id(original)
                    totals[key] = totals[key] + gradient if key in totals else gradient
        self._clear(replica)
        if self._in_order:
            self._hand_in()

    def _hand_in(self) -> None:
        """The gradient becomes one vector, stepped parameters first, to take few kernels."""
        totals, self._totals = self._totals, {}
        self._used.update(totals)
        packed = list(self.trained.values())
        if self._communicator.size == 1 and not self._in_order:
            # This takes in a lazy parameter that a pass has shaped.
            reached = (x for x in self.parameters.values() if id(x) in totals)
            packed = [x for x in reached if x.array is not None and not models.is_frozen(x)]
        self._packed = sorted(packed, key=lambda each: id(each) not in self._stepped)
        if not packed:
            return
        xp = self._devices[0].xp
        dtype = np.result_type(np.float32, *{each.dtype for each in packed})
        with chainer.using_device(self._devices[0]), np.errstate(all="ignore"):
            pieces = (
                totals.pop(id(each)).ravel() if id(each) in totals else xp.zeros(each.size, dtype)
                for each in self._packed
            )
            self._total.add(xp.concatenate([*pieces]).astype(dtype, copy=False))

    def _sum_over_ranks(self) -> None:
        if not self._in_order:
            self._hand_in()
        self._stepped_size = sum(each.size for each in self._packed if id(each) in self._stepped)
        with chainer.using_device(self._devices[0]), np.errstate(all="ignore"):
            self._gradient = self._total.result() if self._packed else None

    def norm(self) -> Any:
        if self._gradient is None:
            return 0.0
        with chainer.using_device(self._devices[0]), np.errstate(all="ignore"):
            stepped = self._gradient[: self._stepped_size]
            return np.sqrt(stepped.dot(stepped).astype(np.float64))

    def unused(self) -> int:
        trained = enumerate(self.trained.values())
        return sum(1 << at for at, each in trained if id(each) not in self._used)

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
        self.start_step(())
        self._gradient = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._is_evaluating = True
        try:
            with chainer.using_config("train", False):
                yield
        finally:
            self._is_evaluating = False
