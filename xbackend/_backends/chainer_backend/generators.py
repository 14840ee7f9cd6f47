"""The `Generators` protocol for Chainer, which draws from NumPy, and on GPUs from CuPy."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer.backends import cuda

from xbackend._core.devices import Device


def initial_seed() -> int:
    state = np.random.get_state(legacy=False)
    value = int(np.random.randint(2**63, dtype=np.int64))
    np.random.set_state(state)
    return value


def get_state(devices: Sequence[Device]) -> dict[int | None, Any]:
    """`reseed` puts ours in place of a GPU's generator, so keeping that one keeps its state."""
    generators = {}
    for device in devices:
        if device.type == "cuda":
            with cuda.Device(device.index):
                generators[device.index] = cuda.cupy.random.get_random_state()
    return generators


def set_state(state: dict[int | None, Any]) -> None:
    for index, generator in state.items():
        with cuda.Device(index):
            cuda.cupy.random.set_random_state(generator)


@functools.cache
def _own_generator(index: int | None) -> Any:
    """It is counter-based, so that seeding it sets up no table of states."""
    return cuda.cupy.random.RandomState(0, cuda.cupy.cuda.curand.CURAND_RNG_PSEUDO_PHILOX4_32_10)


def reseed(value: int, device: Device) -> None:
    if device.type == "cuda":
        with cuda.Device(device.index):
            generator = _own_generator(device.index)
            generator.seed(value)
            cuda.cupy.random.set_random_state(generator)
