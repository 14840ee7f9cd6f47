"""From a microbatch to its loss: seed, collate, place, and call `loss_fn`."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from xbackend._core import nested, registry, seeding
from xbackend._core.devices import CPU, Device
from xbackend._core.placement import place_batch
from xbackend._core.protocols import Model
from xbackend._core.protocols.training import Engine
from xbackend._distributed.world import World
from xbackend._training import misplacement
from xbackend._training.data.microbatches import Collate, Microbatch
from xbackend._training.losses import ShareLoss, SkipBatch, read_counts, read_loss
from xbackend._training.progress import Progress

# The streams of random numbers within a step.
TRAINING, EVALUATION, OPTIMIZER, COLLATING = range(4)


def as_keys(keep_on_host: Collection[Any]) -> tuple[Any, ...]:
    return (keep_on_host,) if isinstance(keep_on_host, str) else tuple(keep_on_host)


@dataclass
class Forward:
    """Call the methods that run a user's function inside `generators_preserved`."""

    loss_fn: Callable[[Model, Any], Any]
    collate: Collate | None
    counts: Callable[[Any], Any] | None
    keep_on_host: Collection[Any]
    engine: Engine
    world: World
    progress: Progress
    # This is set whenever the generators are seeded, which the prefetching thread waits for.
    seeded: threading.Event = field(default_factory=threading.Event)

    def generators_preserved(self) -> seeding.Preserved:
        """Replicas draw differently in a step, but the program's own draws must stay alike."""
        return seeding.Preserved(registry.lookup(self.world.backend).generators, self.world.devices)

    def seed_of(self, *stream: int) -> int:
        progress = self.progress
        return seeding.derive(progress.seed, progress.step, progress.skipped_in_a_row, *stream)

    def reseed(self, value: int, replica: int) -> None:
        seeding.reseed_host(value)
        registry.lookup(self.world.backend).generators.reseed(value, self.world.devices[replica])
        if not self.seeded.is_set():
            self.seeded.set()

    def replica_number(self, microbatch: Microbatch) -> int:
        """Among those of the whole job."""
        return self.world.rank * len(self.world.devices) + microbatch.replica

    def _collated(self, microbatch: Microbatch) -> Any:
        if microbatch.ready:
            return microbatch.ready.pop()
        if microbatch.positions is None:
            return microbatch.batch
        if microbatch.seed is not None:
            self.reseed(microbatch.seed, microbatch.replica)
        examples = microbatch.examples()
        return self.collate(examples) if self.collate else examples

    def count(self, microbatch: Microbatch, *stream: int) -> None:
        """Collate the microbatch, and note its counts, or that it is skipped."""
        if self.counts is None or microbatch.is_skipped:
            return
        if microbatch.seed is None:
            microbatch.seed = self.seed_of(COLLATING, *stream, self.replica_number(microbatch))
        try:
            microbatch.ready.append(collated := self._collated(microbatch))
            microbatch.counts = read_counts(self.counts(collated))
        except SkipBatch:
            microbatch.is_skipped = True

    def prepare(self, microbatch: Microbatch, *stream: int) -> Any:
        """Seed the pass, and return the collated share. It may turn out to be skipped."""
        seed = self.seed_of(*stream, self.replica_number(microbatch))
        # Without a seed of its own, `collate` draws the first numbers of the pass's stream.
        if microbatch.seed is None:
            self.reseed(seed, microbatch.replica)
        try:
            collated = None if microbatch.is_skipped else self._collated(microbatch)
        except SkipBatch:
            collated, microbatch.is_skipped = None, True
        if microbatch.seed is not None:
            self.reseed(seed, microbatch.replica)
        return collated

    def call(self, microbatch: Microbatch, collated: Any) -> Any:
        """What `loss_fn` returns."""
        device, batch = self.world.devices[microbatch.replica], None
        with self.engine.running(microbatch.replica) as model:
            try:
                batch = self._placed(collated, device, is_own=microbatch.positions is not None)
                return self.loss_fn(model, batch)
            except Exception as error:
                if fuller := misplacement.explain(error, model, batch, device, self.keep_on_host):
                    raise fuller from error
                raise

    def _placed(self, collated: Any, device: Device, *, is_own: bool) -> Any:
        batch = place_batch(collated, self.world.backend, device, self.keep_on_host)
        if is_own or device != CPU:
            return batch
        # A step can run twice, and `loss_fn` may change in place what cannot be collated again.
        multi_tensor = registry.lookup(self.world.backend).multi_tensor
        return nested.map_leaves(multi_tensor.clone, batch)

    def loss(self, microbatch: Microbatch, collated: Any, *, may_wait: bool) -> ShareLoss | None:
        """None if `loss_fn` skips the microbatch. Unless `may_wait`, nothing waits for a GPU."""
        try:
            returned = self.call(microbatch, collated)
        except SkipBatch:
            return None
        return read_loss(returned, microbatch.size, microbatch.counts, may_wait=may_wait)

    def evaluate(self, microbatch: Microbatch, index: int) -> ShareLoss | None:
        """The loss of a share of batch `index`, inside the engine's `evaluating`."""
        self.count(microbatch, EVALUATION, index)
        collated = self.prepare(microbatch, EVALUATION, index)
        return None if microbatch.is_skipped else self.loss(microbatch, collated, may_wait=False)
