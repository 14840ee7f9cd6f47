"""Runs a model on any choice of the examples, whole or in shares, as the Updater would."""

import dataclasses
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core import nested, registry
from xbackend._core.protocols import HostArray
from xbackend._training.data import microbatches
from xbackend._training.data.microbatches import Microbatch
from xbackend._training.forward import TRAINING, Forward
from xbackend._training.losses import ShareLoss, WeightedSums
from xbackend._training.split_check.snapshot import Snapshot
from xbackend._training.split_check.traces import Trace, arrays_in, dtype_name
from xbackend.errors import ArgumentError, UnsupportedTypeError

Share = Sequence[int]  # The indices of examples, which may repeat.
Gradient = dict[str, HostArray]


@dataclass
class Pass:
    """One share's forward pass."""

    sums: WeightedSums
    trace: Trace
    has_drawn: bool  # It took numbers from a global generator.


@dataclass
class Outcome:
    """What a step on some shares gives."""

    passes: list[Pass]
    gradient: Gradient

    @property
    def sums(self) -> WeightedSums:
        return WeightedSums.total(each.sums for each in self.passes)

    def distance(self, other: "Outcome") -> float:
        """The norm of the difference of the gradients, over the norm of this one."""
        ours, theirs = self.gradient, other.gradient
        gaps = [ours.get(name, 0) - theirs.get(name, 0) for name in {**ours, **theirs}]
        if not math.isfinite(gap := norm(gaps)):
            return math.inf
        return gap / (norm([*ours.values()]) or gap or 1)


def norm(arrays: Sequence[Any]) -> float:
    return math.sqrt(sum(np.square(np.abs(each), dtype=np.float64).sum() for each in arrays))


@dataclass(frozen=True)
class _Copies:
    """Some examples, each fetched and copied when it is read, since a pass may change it."""

    bench: "Bench"
    share: Share

    def __getitem__(self, position: int) -> Any:
        clone = self.bench.backend.multi_tensor.clone
        return nested.map_leaves(
            lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else clone(leaf),
            self.bench.examples[self.share[position]],
        )


class Bench:
    """Every pass starts from the same model. Use it inside `forward.generators_preserved`."""

    def __init__(self, forward: Forward, examples: Any, snapshot: Snapshot) -> None:
        self.backend = registry.lookup(forward.world.backend)
        self.examples, self.model = examples, forward.engine.replicas[0]
        self.whole = range(len(examples))
        self.quiet: set[str] = set()  # These layers run their own code in evaluation mode.
        self._forward, self._engine, self._snapshot = forward, forward.engine, snapshot
        models = self.backend.models
        if None in map(models.shape_of, models.parameters(self.model).values()):
            forward.reseed(forward.seed_of(), 0)
            with self._engine.evaluating():
                forward.evaluate(self._microbatch(self.whole), 0)
            self._engine.refresh()
            self._snapshot = Snapshot(self.backend, self.model)

    def shares(self, parts: int) -> list[Share]:
        """As that many ranks would split the examples."""
        world = self._forward.world
        ranks = (dataclasses.replace(world, rank=rank, size=parts) for rank in range(parts))
        splits = (
            microbatches.split([list(self.whole)], each, sharded=False, collated=False)
            for each in ranks
        )
        return [share.examples() for each in splits for share in each.microbatches]

    def _microbatch(self, share: Share) -> Microbatch:
        return Microbatch(0, 0, _Copies(self, share), range(len(share)), len(share))

    def extents(self, index: int) -> list[int]:
        """The size of each array that `collate` makes of one example, taken twice."""
        collated = self._forward.prepare(self._microbatch([index, index]), TRAINING)
        return [math.prod(each.shape) for each in arrays_in(collated)]

    def _draw(self) -> list[float]:
        host = [random.random(), np.random.random()]
        return host + self.backend.probing.draw(self._forward.world.device)

    def _has_drawn_since(self, seed: int) -> bool:
        following = self._draw()
        self._forward.reseed(seed, 0)
        return self._draw() != following

    def _loss(self, share: Share, stream: tuple[int, ...]) -> tuple[ShareLoss | None, bool]:
        """The loss, and whether `collate` or `loss_fn` drew a random number."""
        forward, microbatch = self._forward, self._microbatch(share)
        forward.count(microbatch, *stream)
        # With `counts`, `collate` has run by now, on a stream of its own.
        has_drawn = microbatch.seed is not None and self._has_drawn_since(microbatch.seed)
        collated = forward.prepare(microbatch, *stream)
        if microbatch.is_skipped:
            return None, False
        loss = forward.loss(microbatch, collated, may_wait=True)
        seed = forward.seed_of(*stream, forward.replica_number(microbatch))
        return loss, has_drawn or self._has_drawn_since(seed)

    def run(
        self,
        share: Share,
        *,
        trial: int = 0,
        replica: int = 0,
        is_traced: bool = True,
        keeps_values: bool = False,
        totals: WeightedSums | None = None,
        jitter: float = 0.0,
    ) -> Pass:
        """Backward follows if `totals` is given. Empty totals make the share the whole step."""
        self._snapshot.rewind()
        self._engine.clear_gradients(())
        self._jitter(jitter)
        trace, sums = Trace(keeps_values=keeps_values), WeightedSums()
        trace.is_open = is_traced
        with self.backend.probing.observed(self.model, trace, self.quiet):
            loss, has_drawn = self._loss(share, (TRAINING, trial, replica))
            trace.is_open = False
            if loss is not None:
                sums.add(loss, iter(self.backend.multi_tensor.fetch(loss.values())))
                if totals is not None:
                    self._backward(loss, sums, totals if totals.counts else sums)
                    trace.dtypes |= set(map(dtype_name, arrays_in(loss.terms)))
        return Pass(sums, trace, has_drawn or self._snapshot.has_generators)

    def sums(self, share: Share, trial: int, replica: int = 0) -> WeightedSums:
        """The sums of a pass that is not traced, which is quicker."""
        return self.run(share, trial=trial, replica=replica, is_traced=False).sums

    def _jitter(self, amount: float) -> None:
        generator = np.random.default_rng(0)
        for parameter in self._engine.trained.values() if amount else ():
            signs = generator.choice([-1.0, 1.0], tuple(parameter.shape))
            self.backend.probing.scale(parameter, np.asarray(1 + amount * signs))

    def _backward(self, loss: ShareLoss, own: WeightedSums, totals: WeightedSums) -> None:
        if self._engine.has_stray_gradient(0):
            raise ArgumentError(
                "check_split: loss_fn called backward() itself, which the Updater refuses. Return "
                "that term as part of the loss."
            )
        terms = [
            (loss.terms[name], own.counts[name] / (totals.counts.get(name) or 1))
            for name in own.counted_terms()
        ]
        if any(registry.array_backend(x) != self._forward.world.backend for x, _ in terms):
            raise UnsupportedTypeError(
                "check_split: the loss has no gradient. Have loss_fn return the framework's own "
                "value, without float() or to_numpy()."
            )
        self._engine.backward(0, terms, last=False)

    def step(self, shares: Sequence[Share], *, trial: int = 0, **options: Any) -> Outcome:
        """Each share has the random stream of its own replica. `options` are those of `run`."""
        # The weights of the shares are known only after their forward passes.
        ahead = enumerate(shares if len(shares) > 1 else ())
        totals = WeightedSums.total(self.sums(share, trial, at) for at, share in ahead)
        outcome = Outcome([], {})
        for at, share in enumerate(shares):
            outcome.passes.append(
                self.run(share, trial=trial, replica=at, totals=totals, **options)
            )
            for name, parameter in self._engine.trained.items():
                if (gradient := self.backend.probing.gradient(parameter)) is not None:
                    outcome.gradient[name] = outcome.gradient.get(name, 0) + gradient
        return outcome
