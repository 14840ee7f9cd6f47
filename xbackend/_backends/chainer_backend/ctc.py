"""The `Ctc` protocol for Chainer."""

from typing import Any

import chainer

from xbackend._backends.chainer_backend import arrays
from xbackend._core.devices import Device
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.ctc import LossArguments
from xbackend._ctc import arguments, decoding
from xbackend._ctc.forward_backward import Kernel, of_bare_array, posteriors_of_bare_array
from xbackend._ctc.loss import second_derivative_error
from xbackend._native.extension import default_threads

threads = default_threads


class CtcLoss(chainer.FunctionNode):
    """Ties a loss that has been computed to the graph."""

    def __init__(self, value: Array, kernel: Kernel) -> None:
        self.value, self.kernel = value, kernel

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        self.retain_inputs((0,))
        return (self.value,)

    def _check_data_type_forward(self, inputs: tuple[Array]) -> None:
        """`loss` has checked them, and Chainer would describe their types for no one to read."""

    def backward(self, indexes: Any, incoming: tuple[chainer.Variable]) -> tuple[chainer.Variable]:
        if chainer.config.enable_backprop:
            return CtcGradient(self.kernel).apply((*self.get_retained_inputs(), *incoming))
        # With no graph to extend, a node would only add its own cost.
        gradient = _gradient(self.kernel, self.inputs[0].data, incoming[0].array)
        return (chainer.Variable._init_unchecked(gradient),)


def _gradient(kernel: Kernel, logits: Array, incoming: Array) -> Array:
    return kernel.backward(logits, incoming).astype(logits.dtype, copy=False)


class CtcGradient(chainer.FunctionNode):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def forward(self, inputs: tuple[Array, Array]) -> tuple[Array]:
        return (_gradient(self.kernel, *inputs),)

    def backward(self, indexes: Any, incoming: Any) -> Any:
        raise second_derivative_error()


def takes(kind: type) -> bool:
    return issubclass(kind, chainer.Variable)


def fetch(objects: list[Any]) -> list[Any]:
    bare = [_data(each) if isinstance(each, chainer.Variable) else each for each in objects]
    return arguments.fetch_bare_arrays(bare)


def _data(logits: chainer.Variable) -> Array:
    # to_numpy explains a variable that has no data yet.
    return arrays.to_numpy(logits) if logits.array is None else logits.array


def loss(logits: chainer.Variable, call: LossArguments) -> chainer.Variable:
    want_gradient = logits.requires_grad and chainer.config.enable_backprop
    return CtcLoss(*of_bare_array(_data(logits), call, want_gradient)).apply((logits,))[0]


def posteriors(logits: chainer.Variable, call: LossArguments) -> chainer.Variable:
    return chainer.Variable(posteriors_of_bare_array(_data(logits), call), requires_grad=False)


def constant(data: HostArray, device: Device) -> chainer.Variable:
    return chainer.Variable(arrays.convert(data, device), requires_grad=False)


def best_classes(logits: chainer.Variable) -> tuple[HostArray, HostArray]:
    with chainer.using_device(logits.device):
        return decoding.best_classes(_data(logits))
