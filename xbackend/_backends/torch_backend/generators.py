"""The `Generators` protocol for PyTorch."""

from collections.abc import Sequence

import torch

from xbackend._core.devices import Device


def _generators(devices: Sequence[Device]) -> list[torch.Generator]:
    # Not torch.manual_seed, which is slow and reaches every GPU.
    generators = [torch.default_generator]
    for device in devices:
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
    return generators


def initial_seed() -> int:
    return torch.initial_seed()


def get_state(devices: Sequence[Device]) -> list[tuple[torch.Generator, torch.Tensor]]:
    return [(generator, generator.get_state()) for generator in _generators(devices)]


def set_state(state: list[tuple[torch.Generator, torch.Tensor]]) -> None:
    for generator, own in state:
        generator.set_state(own)


def reseed(value: int, device: Device) -> None:
    for generator in _generators([device]):
        generator.manual_seed(value)
