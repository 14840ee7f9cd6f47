"""The `Loaders` protocol for PyTorch."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from xbackend._backends.torch_backend import arrays
from xbackend._core.devices import Device
from xbackend._core.import_hooks import when_imported
from xbackend._core.protocols.training import Follow, LoaderLoop
from xbackend._distributed import shielding, signals

_TORCHDATA = "torchdata.stateful_dataloader"  # Its loader has an `__iter__` of its own.


def upload(array: torch.Tensor, device: Device) -> torch.Tensor:
    if device.type != "cuda" or not array.is_cpu or array.layout != torch.strided:
        return arrays.move(array, device)
    # A copy from pageable memory would wait for all the work that is queued on the GPU.
    if 0 in array.stride():  # Pinning cannot write to elements that share their memory.
        array = array.contiguous()
    return array.pin_memory().to(arrays.native_device(device), non_blocking=True)


def is_loader(obj: object) -> bool:
    return isinstance(obj, DataLoader)


class _Told:
    """An iterator that calls `tell` after each item with False, and at its end with True."""

    def __init__(self, iterator: Any, tell: Any) -> None:
        self._iterator, self._tell = iterator, tell

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def __iter__(self) -> "_Told":
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._iterator)
        except StopIteration:
            self._tell(True)
            raise
        self._tell(False)
        return item


class _Sampler:
    """It stands in for a loader's sampler. Persistent workers keep it from one loop to the next."""

    sampler: Any
    loop: LoaderLoop

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return _Told(iter(self.sampler), self.loop.read)


_samplers: weakref.WeakKeyDictionary[DataLoader[Any], _Sampler] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _replaced(loader: DataLoader[Any], name: str, value: Any) -> Iterator[None]:
    before, vars(loader)[name] = getattr(loader, name), value
    try:
        yield
    finally:
        vars(loader)[name] = before


@contextlib.contextmanager
def _shielded(loader: DataLoader[Any]) -> Iterator[None]:
    if not (loader.num_workers and shielding.IS_POSSIBLE and signals.are_accepted()):
        yield
        return
    with (
        shielding.starting(shielding.start_method(loader.multiprocessing_context)),
        _replaced(loader, "worker_init_fn", shielding.Guard(loader.worker_init_fn)),
    ):
        yield


def _iterate(loader: DataLoader[Any], plain: Any, follow: Follow, is_stateful: bool) -> Any:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    samplers = [sampler, getattr(sampler, "sampler", None)]
    datasets = [loader.dataset] if isinstance(loader.dataset, IterableDataset) else []
    hidden: list[tuple[Any, str]] = []
    if loader.num_workers:
        why = "a DataLoader's workers iterate copies of it. Use torchdata's StatefulDataLoader"
        hidden = [(each, f"{why}, and save that") for each in datasets]
        if not getattr(loader, "in_order", True):
            why = "its DataLoader delivers out of order. Leave out in_order=False"
            hidden += [(each, why) for each in (*samplers, loader)]
        if is_stateful:  # It looks at the type of its sampler, so none can stand in.
            why = "a StatefulDataLoader has read ahead in it. Save the loader itself"
            hidden += [(each, why) for each in samplers if hasattr(each, "state_dict")]
    with follow(samplers if loader.num_workers else [], hidden) as loop, _shielded(loader):
        if loader.num_workers and loop.is_wanted and not is_stateful:
            stand_in = _samplers.setdefault(loader, _Sampler())
            stand_in.sampler, stand_in.loop = sampler, loop
            with _replaced(loader, name, stand_in):
                iterator = plain(loader)
        else:
            iterator = plain(loader)
        loop.start([loader] * is_stateful + ([] if loader.num_workers else samplers + datasets))
    return _Told(iterator, loop.deliver) if loop.is_wanted else iterator


def _wrap(kind: Any, follow: Follow) -> None:
    plain = kind.__iter__
    kind.__iter__ = functools.wraps(plain)(
        lambda loader: _iterate(loader, plain, follow, kind is not DataLoader)
    )


def _wrap_torchdata(follow: Follow) -> None:
    kind = sys.modules[_TORCHDATA].StatefulDataLoader
    plain = kind.state_dict

    @functools.wraps(plain)
    def state_dict(loader: Any) -> Any:
        # Before the first loop, this starts the workers that it will use.
        with _shielded(loader) if loader._iterator is None else contextlib.nullcontext():
            return plain(loader)

    kind.state_dict = state_dict
    _wrap(kind, follow)


@functools.cache
def watch(follow: Follow) -> None:
    """A DataLoader never tells its sampler what it has delivered, so its `__iter__` is wrapped."""
    _wrap(DataLoader, follow)
    when_imported(_TORCHDATA, functools.partial(_wrap_torchdata, follow))
