"""The `Operations` protocol for Chainer."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import chainer

from xbackend._backends.chainer_backend import arrays
from xbackend._core.devices import Device
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import Backward, Operation
from xbackend._ctc import decoding
from xbackend._native.extension import default_threads
from xbackend._operations import arguments, bare

threads = default_threads
memory = bare.memory
draw_seed = bare.draw_seed


class Loss(chainer.FunctionNode):
    """Ties a loss that has been computed to the graph."""

    def __init__(self, operation: Operation, value: Array, later: Backward) -> None:
        self.operation, self.value, self.later = operation, value, later

    @property
    def label(self) -> str:
        return self.operation.name

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        self.retain_inputs(range(len(inputs)))
        return (self.value,)

    def _check_data_type_forward(self, inputs: tuple[Array, ...]) -> None:
        """`apply` has checked them, and Chainer would describe their types for no one to read."""

    def backward(self, indexes: Any, incoming: tuple[chainer.Variable]) -> Sequence[Any]:
        if chainer.config.enable_backprop:
            node = Gradient(self.operation, self.later)
            return node.apply((*self.get_retained_inputs(), *incoming))
        # With no graph to extend, a node would only add its own cost.
        gradients = self.later.backward([each.data for each in self.inputs], incoming[0].array)
        return tuple(map(chainer.Variable._init_unchecked, gradients))


class Gradient(chainer.FunctionNode):
    def __init__(self, operation: Operation, later: Backward) -> None:
        self.operation, self.later = operation, later

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(self.later.backward(inputs[:-1], inputs[-1]))

    def backward(self, indexes: Any, incoming: Any) -> Any:
        raise self.operation.second_derivative_error()


def takes(kind: type) -> bool:
    return issubclass(kind, chainer.Variable)


def unwrap(array: Any) -> Any:
    if not isinstance(array, chainer.Variable):
        return array
    # to_numpy explains a variable that has no data yet.
    return arrays.to_numpy(array) if array.array is None else array.array


def wrap(array: Array) -> chainer.Variable:
    return chainer.Variable(array, requires_grad=False)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    with chainer.no_backprop_mode(), chainer.using_config("train", False):
        yield


def fetch(objects: list[Any]) -> list[Any]:
    return arguments.fetch_bare_arrays(list(map(unwrap, objects)))


def apply(operation: Operation, inputs: Sequence[Any], call: Any) -> chainer.Variable:
    wanted = chainer.config.enable_backprop and any(
        getattr(each, "requires_grad", False) for each in inputs
    )
    computed = bare.forward(operation, list(map(unwrap, inputs)), call, wanted)
    return Loss(operation, *computed).apply(tuple(inputs))[0]


def gradient(operation: Operation, logits: chainer.Variable, call: Any) -> chainer.Variable:
    return wrap(bare.gradient(operation, unwrap(logits), call))


def product_dtype(inputs: Sequence[Any]) -> str:
    return bare.product_dtype(list(map(unwrap, inputs)))


def constant(data: HostArray, device: Device) -> chainer.Variable:
    return wrap(arrays.convert(data, device))


def best_classes(logits: chainer.Variable) -> tuple[HostArray, HostArray]:
    with chainer.using_device(logits.device):
        return decoding.best_classes(unwrap(logits))
