"""The `Generators` protocol for PyTorch."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from xbackend._core.devices import Device


def _generators(devices: Sequence[Device]) -> list[torch.Generator]:
    # Not torch.manual_seed, which is slow and reaches every GPU.
    gpus = [device.index for device in devices if device.type == "cuda"]
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]


def initial_seed() -> int:
    return torch.initial_seed()


@contextlib.contextmanager
def preserved(devices: Sequence[Device]) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in _generators(devices)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def reseed(value: int, device: Device) -> None:
    for generator in _generators([device]):
        generator.manual_seed(value)
