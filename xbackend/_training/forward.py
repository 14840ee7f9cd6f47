"""From a microbatch to its loss: seed, collate, place, and call `loss_fn`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core import nested, registry
from xbackend._core.placement import place_batch
from xbackend._core.protocols import Model
from xbackend._core.protocols.training import Engine
from xbackend._core.seeding import Streams, chosen_seed
from xbackend._distributed.world import World, communicator_of
from xbackend._training import misplacement
from xbackend._training.data.microbatches import Collate, Microbatch
from xbackend._training.losses import ShareLoss, SkipBatch, read_counts, read_loss
from xbackend._training.progress import Progress
from xbackend._training.shares import Shares


def as_keys(keep_on_host: Collection[Any]) -> tuple[Any, ...]:
    return (keep_on_host,) if isinstance(keep_on_host, str) else tuple(keep_on_host)


def copied(data: Any, backend: str) -> Any:
    """Examples or a batch for a trial pass, which may change their arrays in place."""
    clone = registry.lookup(backend).multi_tensor.clone
    return nested.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else clone(x), data)


@dataclass
class Forward:
    """Call its methods inside `streams.preserved`. `purpose` and `index` are as for `Streams`."""

    loss_fn: Callable[[Model, Any], Any]
    collate: Collate | None
    counts: Callable[[Any], Any] | None
    keep_on_host: Collection[Any]
    engine: Engine
    shares: Shares
    streams: Streams

    @property
    def world(self) -> World:
        return self.shares.world

    def prepare(self, microbatch: Microbatch, purpose: int, index: int = 0) -> bool:
        """Collate and count the share, unless that is done. Return False if it is skipped."""
        if microbatch.is_skipped or microbatch.counts or (microbatch.ready and not self.counts):
            return not microbatch.is_skipped
        seed = self.streams.for_collate(purpose, index, microbatch.order, microbatch.share)
        self.streams.start(seed, microbatch.replica)
        try:
            if not microbatch.ready and microbatch.positions is None:
                microbatch.ready.append(microbatch.batch)
            elif not microbatch.ready:
                examples = microbatch.examples()
                microbatch.ready.append(self.collate(examples) if self.collate else examples)
            if self.counts is not None:
                microbatch.counts = read_counts(self.counts(microbatch.ready[0]))
        except SkipBatch:
            microbatch.is_skipped = True
        return not microbatch.is_skipped

    def call(self, microbatch: Microbatch, purpose: int, index: int = 0) -> Any:
        """What `loss_fn` returns for a share that is prepared."""
        seed = self.streams.for_forward(purpose, index, microbatch.order, microbatch.share)
        self.streams.start(seed, microbatch.replica)
        world, kept = self.world, self.keep_on_host
        device, batch = world.devices[microbatch.replica], None
        with self.engine.running(microbatch.replica) as model:
            try:
                batch = place_batch(microbatch.ready.pop(), world.backend, device, kept)
                return self.loss_fn(model, batch)
            except Exception as error:
                if fuller := misplacement.explain(error, model, batch, device, kept):
                    raise fuller from error
                raise

    def loss(self, microbatch: Microbatch, purpose: int, index: int = 0) -> ShareLoss | None:
        """None if the share is skipped."""
        if not self.prepare(microbatch, purpose, index):
            return None
        try:
            return read_loss(self.call(microbatch, purpose, index), microbatch)
        except SkipBatch:
            return None


def without_updater(
    model: Model,
    fn: Callable[[Model, Any], Any],
    world: World,
    collate: Collate | None,
    counts: Callable[[Any], Any] | None,
    keep_on_host: Collection[Any],
) -> Forward:
    """For passes that belong to no run, and step no optimizer."""
    make_engine = registry.lookup(world.backend).engine
    engine = make_engine(model, (), world.devices, "float32", communicator_of(world))
    streams = Streams(Progress(chosen_seed() or 0), world.backend, world.devices)
    return Forward(fn, collate, counts, as_keys(keep_on_host), engine, Shares(world), streams)
