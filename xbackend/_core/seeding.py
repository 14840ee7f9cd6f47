"""Random numbers: the program's seed, and the stream that each part of training draws from.

The global generators are those of Python, NumPy and the frameworks.
"""

import contextlib
import functools
import hashlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from xbackend._core import arguments, registry
from xbackend._core.devices import CPU, Device
from xbackend._core.import_hooks import when_imported

# These tell the streams of one step apart. Stored runs repeat their draws by them.
TRAINING, EVALUATION, _OPTIMIZER, _COLLATING, _BACKWARD = range(5)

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
    bits.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
    _numpy_random.set_bit_generator(bits)  # This also drops a normal value that was drawn ahead.
    random.seed(value + 2**64)


def reseed(value: int, backend: str, device: Device) -> None:
    """Seed the generators that a model on `device` draws from."""
    reseed_host(value)
    registry.lookup(backend).generators.reseed(value, device)


def reseed_worker(value: int) -> None:
    reseed_host(value)
    for backend in registry.imported_backends():
        registry.lookup(backend).generators.reseed(value, CPU)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Keep a pass's place in its stream, while another thread's pass draws from its own."""
    python, numpy = random.getstate(), np.random.get_state()
    yield
    random.setstate(python)
    np.random.set_state(numpy)


def for_epoch(seed: int, epoch: int) -> np.random.RandomState:
    """RandomState's stream is frozen, so a checkpoint's order outlives a NumPy upgrade."""
    return np.random.RandomState(numpy_seed(derive(seed, int(epoch))))


class Clock(Protocol):
    """How far a run has come."""

    seed: int
    step: int
    # Without this, a draw that made one step be skipped would make all later ones be skipped.
    skipped_in_a_row: int
    steps_tried: int  # Unlike the others, this can be foretold for the steps to come.


@dataclass(frozen=True)
class Streams:
    """The seeds of a run. Each follows from the clock and a share's place, so a resume repeats it.

    `purpose` is TRAINING or EVALUATION. `index` counts the steps, or the steps' worth of batches,
    from the clock's; `order` counts the batches within one.
    """

    clock: Clock
    backend: str
    devices: Sequence[Device]

    def _of_step(self, *place: int) -> int:
        return derive(self.clock.seed, self.clock.step, self.clock.skipped_in_a_row, *place)

    def for_collate(self, purpose: int, index: int, order: int, share: int) -> int:
        tried = self.clock.steps_tried + index
        return derive(self.clock.seed, _COLLATING, purpose, tried, order, share)

    def for_forward(self, purpose: int, index: int, order: int, share: int) -> int:
        return self._of_step(purpose, index + order, share)

    def for_backward(self, order: int, share: int) -> int:
        """Chainer runs the other replicas' forward passes between a replica's two."""
        return self._of_step(_BACKWARD, order, share)

    def for_optimizer(self) -> int:
        """Any noise that it adds must be the same on every rank."""
        return self._of_step(_OPTIMIZER)

    def start(self, value: int, replica: int = 0) -> None:
        """Call this inside `preserved`."""
        reseed(value, self.backend, self.devices[replica])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Replicas draw differently in a step, but the program's own draws must stay alike."""
        framework = registry.lookup(self.backend).generators
        python, native = random.getstate(), framework.get_state(self.devices)
        numpy = _numpy_random.get_bit_generator()  # Putting it aside is far quicker than a copy.
        _numpy_random.set_bit_generator(_spare_bits())
        try:
            yield
        finally:
            _numpy_random.set_bit_generator(numpy)
            random.setstate(python)
            framework.set_state(native)


def for_run(backend: str) -> int:
    """The seed that was given to `seed`, or else one that follows the framework's own."""
    return registry.lookup(backend).generators.initial_seed() if _chosen is None else _chosen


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
