"""The global random generators of Python, NumPy and the frameworks."""

import functools
import hashlib
import os
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xbackend._core import arguments, registry
from xbackend._core.devices import Device
from xbackend._core.import_hooks import when_imported
from xbackend._core.protocols.training import Generators

_chosen: int | None = None
_numpy_random: Any = np.random  # NumPy's stubs lack the functions that swap its bit generator.


def derive(*parts: int) -> int:
    """A 64-bit seed that depends on each of `parts`, the same on every platform and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def numpy_seed(value: int) -> int | list[int]:
    """NumPy's legacy generator takes 32 bits at a time."""
    return value if value < 2**32 else [value % 2**32, value >> 32]


@functools.cache
def _spare_bits() -> Any:
    return np.random.MT19937(0)


def reseed_host(value: int) -> None:
    """Give Python and NumPy unrelated streams from a derived seed. NumPy gets a generator of ours.

    Both have a Mersenne Twister, and both make the same state of a 64-bit seed. So Python's quicker
    seeding gives NumPy's state, and Python's own generator gets another seed.
    """
    bits, key = _spare_bits(), random.Random(value).getstate()[1]
    with bits.lock:  # A prefetching thread may be drawing.
        bits.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    _numpy_random.set_bit_generator(bits)  # This also drops a normal value that was drawn ahead.
    random.seed(value + 2**64)


class Preserved:
    """A context that puts the generators back afterwards. Seed them inside it before drawing."""

    def __init__(self, framework: Generators, devices: Sequence[Device]) -> None:
        self._framework, self._devices = framework, devices

    def __enter__(self) -> None:
        self._python, self._native = random.getstate(), self._framework.get_state(self._devices)
        self._numpy = _numpy_random.get_bit_generator()
        _numpy_random.set_bit_generator(_spare_bits())  # This is far quicker than a copy.

    def __exit__(self, *error: object) -> None:
        _numpy_random.set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._framework.set_state(self._native)


def _seed_framework(backend: str, value: int) -> None:
    registry.for_arrays(backend).arrays.seed(value)


def seed(value: int) -> None:
    """Seed Python, NumPy, CuPy and the frameworks.

    That includes a framework that is imported later, and the ranks that `launch` spawns.

    Args:
        value: An integer from 0 to 2**64 - 1.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.seed(7)
        >>> first = torch.rand(3)
        >>> xb.seed(7)
        >>> torch.equal(first, torch.rand(3))
        True
    """
    global _chosen
    _chosen = value = arguments.seed("The seed", value)
    random.seed(value)
    np.random.seed(numpy_seed(value))
    # CuPy makes one generator for each GPU, on first use, from this variable.
    os.environ["CUPY_SEED"] = str(value)
    if cupy_random := sys.modules.get("cupy.random"):
        cupy_random.reset_states()
    for backend, framework in registry.FRAMEWORKS.items():
        when_imported(framework.module, functools.partial(_seed_framework, backend, value))


def chosen_seed() -> int | None:
    """The value last given to `seed`."""
    return _chosen
