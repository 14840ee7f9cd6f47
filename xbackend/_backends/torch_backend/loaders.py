"""The `Loaders` protocol for PyTorch."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from xbackend._backends.torch_backend import arrays
from xbackend._core.devices import Device
from xbackend._core.import_hooks import when_imported
from xbackend._core.protocols.training import Follow

_TORCHDATA = "torchdata.stateful_dataloader"  # Its loader has an `__iter__` of its own.


def upload(array: torch.Tensor, device: Device) -> torch.Tensor:
    if device.type != "cuda" or not array.is_cpu or array.layout != torch.strided:
        return arrays.move(array, device)
    # A copy from pageable memory would wait for all the work that is queued on the GPU.
    if 0 in array.stride():  # Pinning cannot write to elements that share their memory.
        array = array.contiguous()
    return array.pin_memory().to(arrays.native_device(device), non_blocking=True)


class _Followed:
    """A DataLoader's iterator that tells of each delivery, and of its end."""

    def __init__(self, iterator: Any, deliver: Callable[[bool], None]) -> None:
        self._iterator, self._deliver = iterator, deliver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def __iter__(self) -> "_Followed":
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._deliver(True)
            raise
        self._deliver(False)
        return batch


def _wrap(kind: type[DataLoader[Any]], follow: Follow) -> None:
    plain = kind.__iter__

    @functools.wraps(plain)
    def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
        if not loader.num_workers:
            return plain(loader)
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        with follow(sampler) as deliver:
            return plain(loader) if deliver is None else _Followed(plain(loader), deliver)

    kind.__iter__ = iterate


@functools.cache
def watch(follow: Follow) -> None:
    """A DataLoader never tells its sampler what it has delivered, so its `__iter__` is wrapped."""
    _wrap(DataLoader, follow)
    when_imported(_TORCHDATA, lambda: _wrap(sys.modules[_TORCHDATA].StatefulDataLoader, follow))
