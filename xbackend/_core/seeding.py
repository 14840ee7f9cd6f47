"""The global random generators of Python, NumPy and the frameworks."""

import functools
import hashlib
import os
import random
import sys
from numbers import Integral

import numpy as np

from xbackend._core import registry
from xbackend._core.import_hooks import when_imported
from xbackend.errors import ArgumentError

_chosen: int | None = None


def checked_seed(value: object, argument: str) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < 2**64:
        raise ArgumentError(f"{argument} is {value!r}. Use an integer from 0 to 2**64 - 1.")
    return int(value)


def derive(*parts: int) -> int:
    """A 64-bit seed that depends on each of `parts`, the same on every platform and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def numpy_seed(value: int) -> int | list[int]:
    """NumPy's legacy generator takes 32 bits at a time."""
    return value if value < 2**32 else [value % 2**32, value >> 32]


def seed_host(value: int) -> None:
    random.seed(value)
    np.random.seed(numpy_seed(value))


def _seed_framework(backend: str, value: int) -> None:
    registry.arrays(backend).seed(value)


def seed(value: int) -> None:
    """Seed Python, NumPy, CuPy and the frameworks, also one that is imported later."""
    global _chosen
    _chosen = value = checked_seed(value, "The seed")
    seed_host(value)
    # CuPy makes one generator for each GPU, on first use, from this variable.
    os.environ["CUPY_SEED"] = str(value)
    if cupy_random := sys.modules.get("cupy.random"):
        cupy_random.reset_states()
    for backend, framework in registry.FRAMEWORKS.items():
        when_imported(framework.module, functools.partial(_seed_framework, backend, value))


def chosen_seed() -> int | None:
    """The value last given to `seed`."""
    return _chosen
