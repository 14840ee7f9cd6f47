"""The `Models` protocol for Chainer."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import chainer
import numpy as np

from xbackend._backends.chainer_backend import arrays
from xbackend._backends.chainer_backend.multi_tensor import detach
from xbackend._core.devices import Device
from xbackend._core.host import is_numeric
from xbackend._core.protocols import Array, HostArray


def is_model(obj: object) -> bool:
    return isinstance(obj, chainer.Link)


def unwrap(model: chainer.Link) -> chainer.Link:
    return model


def _named_children(link: chainer.Link) -> list[tuple[str, chainer.Link]]:
    if isinstance(link, chainer.Chain):
        return [(name, getattr(link, name)) for name in sorted(link._children)]
    # A Sequential is numbered as it is indexed, functions included, as in PyTorch. Chainer's
    # own paths count its links only.
    members = link._layers if isinstance(link, chainer.Sequential) else link.children()
    return [(str(index), child) for index, child in enumerate(members) if is_model(child)]


def walk(model: chainer.Link, prefix: str = "") -> Iterator[tuple[str, chainer.Link]]:
    """Yield each layer with the prefix of its names."""
    yield prefix, model
    for name, child in _named_children(model):
        yield from walk(child, f"{prefix}{name}.")


def parameters(model: chainer.Link) -> dict[str, chainer.Parameter]:
    return {
        prefix + name: getattr(link, name)
        for prefix, link in walk(model)
        for name in sorted(link._params)
    }


def unique_parameters(model: chainer.Link) -> dict[str, chainer.Parameter]:
    """A tied parameter under its first name only."""
    first: dict[int, tuple[str, chainer.Parameter]] = {}
    for name, parameter in parameters(model).items():
        first.setdefault(id(parameter), (name, parameter))
    return dict(first.values())


def buffer_slots(model: chainer.Link) -> dict[str, tuple[chainer.Link, str]]:
    """The link and attribute of each buffer, for those who replace its value."""
    return {
        prefix + name: (link, name)
        for prefix, link in walk(model)
        for name in sorted(link._persistent)
    }


def buffers(model: chainer.Link) -> dict[str, Any]:
    numeric = (int, float, np.number, np.bool_, chainer.Variable, *chainer.get_array_types())
    values = {name: getattr(*slot) for name, slot in buffer_slots(model).items()}
    return {
        name: value
        for name, value in values.items()
        if value is None or (isinstance(value, numeric) and is_numeric(value))
    }


def plain_arrays(model: chainer.Link) -> dict[str, Array]:
    return {
        prefix + name: value
        for prefix, link in walk(model)
        for name, value in vars(link).items()
        if isinstance(value, (chainer.Variable, *chainer.get_array_types()))
        and name not in link._params
        and name not in link._persistent
    }


def shape_of(value: Any) -> tuple[int, ...] | None:
    return None if (array := detach(value)) is None else tuple(getattr(array, "shape", ()))


def dtype_of(value: Any) -> str | None:
    return array.dtype.name if hasattr(array := detach(value), "dtype") else None


def why_unwritable(value: Any) -> str | None:
    if isinstance(array := detach(value), np.ndarray) and not array.flags.writeable:
        return "its array is read-only; give the link a copy"
    return None


def place_of(value: Any) -> tuple[str, int, tuple[int, ...], tuple[int, ...]] | None:
    if (array := detach(value)) is None:  # Tied lazy parameters share their placeholder.
        return "unshaped", id(value._data), (), ()
    if isinstance(array, np.ndarray):
        device, address = "cpu", array.ctypes.data
    else:
        device, address = "gpu", getattr(getattr(array, "data", None), "ptr", 0)
    return (device, address, array.shape, array.strides) if address and array.size else None


def _shape(parameter: chainer.Parameter, shape: tuple[int, ...]) -> None:
    """Give a lazy parameter its shape. Its own initializer is skipped, as it may refuse that."""
    initializer = parameter.initializer
    parameter.initializer = chainer.initializers.Zero(getattr(initializer, "dtype", None))
    try:
        parameter.initialize(shape)
    finally:
        parameter.initializer = initializer


def _assign_buffer(link: chainer.Link, attribute: str, value: HostArray) -> None:
    current = getattr(link, attribute)
    if isinstance(array := detach(current), chainer.get_array_types()):
        chainer.backend.copyto(array, value.astype(array.dtype))
    elif current is None:
        # A lazily shaped BatchNormalization knows the dtype that its statistics will have.
        dtype = getattr(link, "_highprec_dtype", value.dtype)
        setattr(link, attribute, link.device.send(value.astype(dtype)))
    elif isinstance(current, np.generic):
        setattr(link, attribute, current.dtype.type(value))
    else:
        setattr(link, attribute, value.item())


def host_bits(value: chainer.Variable) -> HostArray:
    return arrays.to_numpy(value)


def assign(model: chainer.Link, values: Mapping[str, HostArray]) -> None:
    trained, slots = parameters(model), buffer_slots(model)
    for name, value in values.items():
        if name in slots:
            _assign_buffer(*slots[name], value)
            continue
        parameter = trained[name]
        if not parameter.is_initialized:
            _shape(parameter, value.shape)
        chainer.backend.copyto(parameter.array, np.asarray(value, parameter.array.dtype))


def move(model: chainer.Link, device: Device) -> None:
    frozen = [parameter for parameter in model.params() if not parameter.requires_grad]
    model.to_device(arrays.native_device(device))
    for parameter in frozen:
        freeze(parameter)


@functools.cache
def _freezable(base: type) -> type:
    class Freezable(base):
        """Frozen while its rule is disabled or absent, so that `enable_update` thaws it."""

        def __setattr__(self, name: str, value: Any) -> None:
            # `optimizer.setup` replaces the rule, and would thaw the parameter.
            if name == "update_rule" and value is not None and not self.requires_grad:
                value.enabled = False
            super().__setattr__(name, value)

        # Chainer makes each copy a plain Parameter, which the next `optimizer.setup` would train.
        def __copy__(self) -> Any:
            return _copied(super().__copy__(), not self.requires_grad)

        def __reduce__(self) -> Any:
            return _recovered, (*super().__reduce__(), not self.requires_grad)

        @property
        def requires_grad(self) -> bool:
            trained = self.update_rule is not None and self.update_rule.enabled
            self._requires_grad = self.node._requires_grad = trained  # Backward then skips it.
            return trained

    Freezable.__name__ = Freezable.__qualname__ = base.__name__
    Freezable.is_freezable = True
    return Freezable


def _copied(parameter: chainer.Parameter, frozen: bool) -> chainer.Parameter:
    if frozen:
        freeze(parameter)
    return parameter


def _recovered(recover: Any, arguments: tuple[Any, ...], frozen: bool) -> chainer.Parameter:
    """Pickles name this function, so it keeps its name and place."""
    return _copied(recover(*arguments), frozen)


def freeze(parameter: chainer.Parameter) -> None:
    if not hasattr(parameter, "is_freezable"):
        base: type = type(parameter)
        parameter.__class__ = _freezable(base)
    parameter._requires_grad = parameter.node._requires_grad = False
    parameter.cleargrad()
    if parameter.update_rule is not None:
        parameter.update_rule.enabled = False


def is_frozen(parameter: chainer.Parameter) -> bool:
    rule = parameter.update_rule
    return not parameter.requires_grad or (rule is not None and not rule.enabled)
