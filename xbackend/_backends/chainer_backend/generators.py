"""The `Generators` protocol for Chainer, which draws from NumPy, and on GPUs from CuPy."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from chainer.backends import cuda

from xbackend._core.devices import Device


def initial_seed() -> int:
    state = np.random.get_state(legacy=False)
    value = int(np.random.randint(2**63, dtype=np.int64))
    np.random.set_state(state)
    return value


@contextlib.contextmanager
def preserved(devices: Sequence[Device]) -> Iterator[None]:
    states = {}
    for device in devices:
        if device.type == "cuda":
            with cuda.Device(device.index):
                states[device.index] = cuda.cupy.random.get_random_state()
    try:
        yield
    finally:
        for index, state in states.items():
            with cuda.Device(index):
                cuda.cupy.random.set_random_state(state)


def reseed(value: int, device: Device) -> None:
    if device.type == "cuda":
        # Counter-based, so that a new generator sets up no table of states.
        method = cuda.cupy.cuda.curand.CURAND_RNG_PSEUDO_PHILOX4_32_10
        with cuda.Device(device.index):
            cuda.cupy.random.set_random_state(cuda.cupy.random.RandomState(value, method))
