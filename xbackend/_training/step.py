"""One training step: agree on a plan, run the passes once, report, decide and apply.

It is the same for every backend and any number of devices.
"""

import contextlib
import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from xbackend._core import registry
from xbackend._core.arguments import callers_level
from xbackend._core.protocols.training import UPDATE, Engine
from xbackend._core.seeding import EVALUATION, TRAINING
from xbackend._distributed import signals
from xbackend._distributed.world import World, communicator_of
from xbackend._training import reports
from xbackend._training.batch_norm import rounds as batch_norm
from xbackend._training.batch_norm.order import Order
from xbackend._training.buffers import Buffers
from xbackend._training.data.microbatches import Microbatch, StepInput
from xbackend._training.forward import Forward, copied
from xbackend._training.losses import WHOLE, WeightedSums, add_to
from xbackend._training.moving_average import MovingAverage
from xbackend._training.optimizers import Optimizers
from xbackend._training.passes import Passes
from xbackend._training.progress import Progress
from xbackend._training.replicas import Replicas
from xbackend._training.reports import Plan, Report
from xbackend._training.schedules import Schedule
from xbackend._training.shares import Shares
from xbackend.errors import TrainingError


@dataclass(frozen=True)
class Step:
    """The result of one step, the same on every rank.

    Attributes:
        loss: The weighted mean over all devices and batches; the sum of `terms` if there are any.
        weight: The total weight, which by default is the number of examples.
        stats: The weighted mean of each stat, or the quotient of the sums of a `Ratio`.
        grad_norm: The norm of the gradient that the optimizers step, before clipping.
        lr: The learning rate of the first group of parameters, times `lr_scale`.
        skipped: True if the step changed nothing, as when it had no data or was not finite.
        step: The number of steps taken so far, with this one.
        stop_requested: True after SIGTERM, to any rank. Save and return.
        terms: The mean of each term of a loss that has `counts`.
    """

    loss: float
    weight: float
    stats: dict[str, float]
    grad_norm: float
    lr: float
    skipped: bool
    step: int
    stop_requested: bool
    terms: dict[str, float] = field(default_factory=dict)


@dataclass
class Stepper:
    world: World
    engine: Engine
    forward: Forward
    replicas: Replicas
    buffers: Buffers
    optimizers: Optimizers
    schedule: Schedule
    average: MovingAverage
    progress: Progress
    clip_norm: float | None
    max_nonfinite: int
    shares: Shares
    batch_norm_order: Order = field(default_factory=Order)
    last_sums: WeightedSums = field(default_factory=WeightedSums)
    _has_warned_of_mode: bool = False

    def take(self, given: StepInput, position: Any = None) -> tuple[Step, list[Plan]]:
        signals.refuse_if_ignored()
        self.average.require_own_weights("train")
        self._warn_of_evaluation_mode()
        with self.shares.threads(), self.forward.streams.preserved():
            self.shape_lazy_layers(given, self.forward)
            plans = communicator_of(self.world).gather(self._plan(given, position), "update")
            reports.require_agreement(plans)
            self.replicas.reconcile([plan.edits for plan in plans])
            with self.passing():
                try:
                    return self._run(given, plans), plans
                except BaseException:
                    self.engine.abandon()
                    raise

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        """Passes belong inside this. After an error, the buffers are as they were."""
        self.buffers.save()
        try:
            yield
        except BaseException:
            self.buffers.restore_all()
            raise
        finally:
            self.buffers.settle()
            self.replicas.settle()

    def _warn_of_evaluation_mode(self) -> None:
        probing = registry.lookup(self.world.backend).probing
        if not (self._has_warned_of_mode or probing.is_training(self.engine.replicas[0])):
            self._has_warned_of_mode = True
            warnings.warn(
                "The whole model is in evaluation mode, as from_pretrained leaves it, so it trains "
                "with no dropout and with fixed BatchNorm statistics. Unless that is intended, "
                "call model.train(), or set chainer.config.train.",
                stacklevel=callers_level(),
            )

    def shape_lazy_layers(self, given: StepInput, forward: Forward) -> None:
        """Once, by a pass in evaluation mode, in which no statistic moves and no dropout draws.

        It runs on the user's model alone, since shaping a layer can write to shared weights.
        """
        if not self.replicas.awaits_first_input:
            return
        self.replicas.align("the first pass")
        for first in given.microbatches[:1]:
            if self.shares.fixed and first.share:
                break  # Only the first share runs on the same rank in every job.
            trial = dataclasses.replace(first, replica=0, ready=[])
            if first.positions is None:
                trial.batch = copied(first.batch, self.world.backend)
            with self.engine.evaluating():
                forward.loss(trial, EVALUATION)
        self.replicas.share_shaped()

    def _plan(self, given: StepInput, position: Any) -> Plan:
        edits = self.replicas.edits()
        counts = {
            (each.order, each.share): each.counts or {WHOLE: each.size() or 1}
            for each in given.microbatches
            if self.forward.counts is None or self.forward.prepare(each, TRAINING)
        }
        return Plan(
            step=self.progress.step,
            # A rank with no batch may be past the schedule's end, finding out that all are done.
            rate=self.schedule.rate(self.progress.step + 1) if given.batches else None,
            options=self.optimizers.checksum(),
            shares=(self.shares.fixed, self.shares.synchronize_batch_norm),
            has_batch_norm=batch_norm.is_needed(self.engine, self.shares),
            batches=given.batches,
            signature=given.signature,
            counts=counts,
            edits=edits,
            position=position,
        )

    def _run(self, given: StepInput, plans: list[Plan]) -> Step:
        """In a round, each replica runs at most one share, and all are of one batch."""
        own = {(each.order, each.share): each for each in given.microbatches}
        totals: dict[str, float] = {}
        rounds: dict[tuple[int, int], list[Microbatch]] = {}
        for place, counts in sorted(item for plan in plans for item in plan.counts.items()):
            add_to(totals, counts)
            members = rounds.setdefault((place[0], place[1] // self.world.replicas), [])
            members += [own[place]] if place in own else []
        is_whole, scale = self.shares.count == len(rounds) == 1, self.progress.loss_scale or 1.0
        passes = Passes(self.forward, self.buffers, None if is_whole else totals, scale)
        self.engine.start_step(self.optimizers.stepped(), self.shares.fixed is not None)
        meet = any(plan.has_batch_norm for plan in plans)
        # With BatchNorm's collectives the sum must wait, since NCCL may deadlock if two overlap.
        (last_order, _), last = ((0, 0), []) if meet or not rounds else rounds.popitem()
        for (order, _), microbatches in rounds.items():
            passes.begin(microbatches, order == 0)
            together = batch_norm.Synchronized(passes, self.batch_norm_order) if meet else passes
            self.engine.run(together, None)
        passes.begin(last, last_order == 0)
        steps: list[Step] = []
        self.engine.run(passes, lambda: steps.append(self._conclude(passes, plans)))
        return steps[0]

    def _report(self, passes: Passes) -> tuple[Report, float]:
        """Return the gradient's norm too. All that they need from the device comes in one wait."""
        losses = sorted(passes.losses.items(), key=lambda item: item[0].order)
        fed = {each.share for each, _ in losses}
        probes = {share: self.buffers.changes(share) for share in fed}
        values = [value for own, _ in probes.values() for value in own]
        values += [value for _, loss in losses for value in loss.values()]
        # On a GPU, this is where the sum over the ranks is waited for.
        with communicator_of(self.world).waiting(UPDATE, final=False):
            multi_tensor = registry.lookup(self.world.backend).multi_tensor
            fetched = iter(multi_tensor.fetch([*values, self.engine.norm()]))
        changes = {share: read(fetched) for share, (_, read) in probes.items()}
        sums = {share: WeightedSums() for share in probes}
        for microbatch, loss in losses:
            sums[microbatch.share].add(loss, fetched)
        report = Report(
            sums=sums,
            buffers=changes,
            unused=self.engine.unused(),
            has_shaped=self.replicas.has_shaped(),
            skipped_late=passes.skipped_late,
            is_tainted=passes.is_tainted,
            stop_requested=signals.requested(),
        )
        return report, next(fetched)[0]

    def _conclude(self, passes: Passes, plans: list[Plan]) -> Step:
        if self.shares.is_alone and self.replicas.has_shaped():
            self.replicas.share_shaped()  # With no other replica to disagree, the step can stand.
        own, norm = self._report(passes)
        ranks: list[Report] = communicator_of(self.world).gather(own, UPDATE)
        if self.shares.fixed and any(each.has_shaped for each in ranks):
            raise TrainingError(
                "A lazy layer that the first share did not reach has got its shape in training. "
                "With shares=, its first weights would depend on the devices. Give it its size, "
                "or call it once before making the Updater."
            )
        shares = dict(sorted(item for each in ranks for item in each.sums.items()))
        sums, progress = WeightedSums.total(shares.values()), self.progress
        rate = next((plan.rate for plan in plans if plan.rate is not None), math.nan)
        corrections = passes.corrections(sums)
        is_exact = not any(
            # One factor cannot mend several terms whose totals a skipped share has changed.
            each.is_tainted or (each.skipped_late and len(corrections) > 1) or each.has_shaped
            for each in ranks
        )
        has_gradient = is_exact and bool(sums.weight and corrections)
        to_mean = max(corrections, default=0.0) / passes.loss_scale
        norm = norm * to_mean if has_gradient else 0.0
        is_taken = has_gradient and sums.is_finite and math.isfinite(norm)
        had_batches = any(plan.batches for plan in plans)
        if is_taken:
            changes = dict(item for each in ranks for item in each.buffers.items())
            self.buffers.combine(changes, {share: each.weight for share, each in shares.items()})
            unused = functools.reduce(operator.and_, (each.unused for each in ranks))
            self._apply(unused, to_mean, norm, rate)
        else:
            self.buffers.restore_all()
            progress.skipped_in_a_row += had_batches
        progress.steps_tried += had_batches
        if any(each.has_shaped for each in ranks):
            self.replicas.share_shaped()
        if has_gradient and not is_taken:
            by_rank = [WeightedSums.total(each.sums.values()) for each in ranks]
            progress.met_nonfinite(by_rank, norm, self.max_nonfinite)
        if (stop_requested := any(each.stop_requested for each in ranks)) and had_batches:
            signals.announce()
        self.last_sums = sums
        return Step(
            loss=sums.loss,
            weight=sums.weight,
            stats=sums.mean_stats,
            grad_norm=norm,
            lr=rate,
            skipped=not is_taken,
            step=progress.step,
            stop_requested=stop_requested,
            terms=sums.mean_terms,
        )

    def _apply(self, unused: int, to_mean: float, norm: float, rate: float) -> None:
        if unused.bit_count() == len(self.engine.trained):
            warnings.warn(
                "No parameter got a gradient in this step. Check that the model is not all frozen "
                "and that loss_fn does not detach the loss.",
                stacklevel=1,
            )
        clip = min(1.0, self.clip_norm / (norm + 1e-6)) if self.clip_norm else 1.0
        self.engine.finish_gradients(unused, to_mean, clip)
        self.forward.streams.start(self.forward.streams.for_optimizer())
        with self.average.following(self.engine.trained):
            self.schedule.step_optimizers(rate)
        self.progress.took_step()
