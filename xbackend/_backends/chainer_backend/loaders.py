"""The `Loaders` protocol for Chainer."""

from xbackend._backends.chainer_backend import arrays
from xbackend._core.devices import Device
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import Follow


def upload(array: Array, device: Device) -> Array:
    """CuPy copies through its pool of pinned memory, which does not wait."""
    return arrays.convert(array, device)


def is_loader(obj: object) -> bool:
    return False


def watch(follow: Follow) -> None:
    """Chainer's iterators index a dataset, and take no sampler."""
