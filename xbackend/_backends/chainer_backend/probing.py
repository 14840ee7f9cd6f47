"""The `Probing` protocol for Chainer."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import chainer
import numpy as np
from chainer import links

from xbackend._backends.chainer_backend import arrays, models, multi_tensor
from xbackend._core import cupy_arrays
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.probing import Observer

# A quiet link runs with this false value of `config.train`. It is not the False that a model sets,
# so its children can tell that they are still in training.
_QUIET = np.False_


def layers(model: chainer.Link) -> dict[str, chainer.Link]:
    first: dict[int, tuple[str, chainer.Link]] = {}
    for prefix, link in models.walk(model):
        first.setdefault(id(link), (prefix[:-1], link))
    return dict(first.values())


def is_batch_norm(layer: chainer.Link) -> bool:
    is_renormalization = isinstance(layer, links.BatchRenormalization)
    return isinstance(layer, links.BatchNormalization) and not is_renormalization


def is_training(model: chainer.Link) -> bool:
    return bool(chainer.config.train)


@contextlib.contextmanager
def observed(model: chainer.Link, observer: Observer, quiet: Collection[str]) -> Iterator[None]:
    """A LinkHook will not do: it misses each link that defines `__call__`, as ESPnet's do."""
    paths = {id(link): path for path, link in layers(model).items()}

    def observing(base: Any) -> type:
        def call(link: chainer.Link, *args: Any, **kwargs: Any) -> Any:
            if (path := paths.get(id(link))) is None:  # It is a copy that the model has made.
                return base.__call__(link, *args, **kwargs)
            observer.enter(path, (args, kwargs))
            train = chainer.config.train is _QUIET or chainer.config.train
            with chainer.using_config("train", _QUIET if train and path in quiet else train):
                output = base.__call__(link, *args, **kwargs)
            observer.leave(path, output)
            return output

        return type(base)(base.__name__, (base,), {"__call__": call})

    classes = [(link, type(link)) for link in layers(model).values()]
    subclasses = {base: observing(base) for base in {base for _, base in classes}}
    try:
        for link, base in classes:
            object.__setattr__(link, "__class__", subclasses[base])
        yield
    finally:
        for link, base in classes:
            object.__setattr__(link, "__class__", base)


def restorer(value: Any) -> Callable[[], None] | None:
    is_variable, array = isinstance(value, chainer.Variable), multi_tensor.detach(value)
    if not is_variable and not cupy_arrays.is_cupy_array(array):
        return None
    attributes = vars(value).copy() if is_variable else {}
    with cupy_arrays.on_device_of(array):
        saved = None if array is None or models.why_unwritable(array) else array.copy()

    def restore() -> None:
        if is_variable:
            value.array = array
            vars(value).update(attributes)
        if saved is not None:
            chainer.backend.copyto(array, saved)

    return restore


def scale(parameter: chainer.Parameter, factors: HostArray) -> None:
    with chainer.using_device(parameter.device):
        parameter.array[...] *= parameter.device.send(factors)


def gradient(parameter: chainer.Parameter) -> HostArray | None:
    return None if parameter.grad is None else cupy_arrays.to_numpy(parameter.grad)


def draw(device: Device) -> list[float]:
    if device == CPU:
        return []
    with multi_tensor.on(device):
        return [float(arrays.native_device(device).xp.random.rand())]
