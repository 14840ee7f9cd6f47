"""Runs a model on any choice of the examples, whole or in shares, as the Updater would."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core import registry
from xbackend._core.protocols import HostArray
from xbackend._core.seeding import EVALUATION, TRAINING
from xbackend._training.data import microbatches
from xbackend._training.data.microbatches import Microbatch
from xbackend._training.forward import Forward, copied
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
        return copied(self.bench.examples[self.share[position]], self.bench.backend_name)


class Bench:
    """Every pass starts from the same model. Use it inside `forward.streams.preserved`."""

    def __init__(self, forward: Forward, examples: Any, snapshot: Snapshot) -> None:
        self.backend_name = forward.world.backend
        self.backend = registry.lookup(self.backend_name)
        self.examples, self.model = examples, forward.engine.replicas[0]
        self.whole = range(len(examples))
        self.quiet: set[str] = set()  # These layers run their own code in evaluation mode.
        self._forward, self._engine, self._snapshot = forward, forward.engine, snapshot
        models = self.backend.models
        if None in map(models.shape_of, models.parameters(self.model).values()):
            with self._engine.evaluating():
                forward.loss(self._microbatch(self.whole), EVALUATION)
            self._engine.refresh()
            self._snapshot = Snapshot(self.backend, self.model)

    def shares(self, parts: int) -> list[Share]:
        """As that many ranks would split the examples."""
        return list(microbatches.cut(len(self.whole), parts))

    def _microbatch(self, share: Share, number: int = 0) -> Microbatch:
        return Microbatch(0, number, 0, _Copies(self, share), range(len(share)))

    def extents(self, index: int) -> list[int]:
        """The size of each array that `collate` makes of one example, taken twice."""
        self._forward.prepare(microbatch := self._microbatch([index, index]), TRAINING)
        return [math.prod(each.shape) for each in arrays_in(microbatch.ready)]

    def _draw(self) -> list[float]:
        host = [random.random(), np.random.random()]
        return host + self.backend.probing.draw(self._forward.world.device)

    def _has_drawn_since(self, seed: int) -> bool:
        following = self._draw()
        self._forward.streams.start(seed)
        return self._draw() != following

    def _loss(self, share: Share, trial: int, number: int) -> tuple[ShareLoss | None, bool]:
        """The loss, and whether `collate` or `loss_fn` drew a random number."""
        forward, microbatch = self._forward, self._microbatch(share, number)
        place = TRAINING, trial, 0, number
        if not forward.prepare(microbatch, TRAINING, trial):
            return None, False
        has_drawn = self._has_drawn_since(forward.streams.for_collate(*place))
        gradients = self._engine.gradient_stamp(0)
        loss = forward.loss(microbatch, TRAINING, trial)
        if self._engine.gradient_stamp(0) != gradients:
            raise ArgumentError(
                "check_split: loss_fn called backward() itself, which the Updater refuses. Return "
                "that term as part of the loss."
            )
        return loss, self._has_drawn_since(forward.streams.for_forward(*place)) or has_drawn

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
        self._engine.start_step(())
        self._jitter(jitter)
        trace, sums = Trace(keeps_values=keeps_values), WeightedSums()
        trace.is_open = is_traced
        with self.backend.probing.observed(self.model, trace, self.quiet):
            loss, has_drawn = self._loss(share, trial, replica)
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
        terms = [
            (loss.terms[name], own.counts[name] / (totals.counts.get(name) or 1))
            for name in own.counted_terms()
        ]
        if any(registry.array_backend(x) != self._forward.world.backend for x, _ in terms):
            raise UnsupportedTypeError(
                "check_split: the loss has no gradient. Have loss_fn return the framework's own "
                "value, without float() or to_numpy()."
            )
        self._engine.backward(0, terms)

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
