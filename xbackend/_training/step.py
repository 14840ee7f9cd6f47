"""One training step: count, forward and backward, exchange, decide, apply.

It is the same for every backend and any number of devices. Each decision follows from the reports
of all ranks, which every rank has, so all of them decide alike.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from xbackend._core import registry
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import Engine
from xbackend._distributed import signals
from xbackend._distributed.world import World, communicator_of
from xbackend._training import batch_norm, reports
from xbackend._training.buffers import Buffers
from xbackend._training.data.microbatches import Microbatch, StepInput
from xbackend._training.forward import OPTIMIZER, TRAINING, Forward
from xbackend._training.losses import WHOLE, Ratio, ShareLoss, WeightedSums, add_to
from xbackend._training.moving_average import MovingAverage
from xbackend._training.optimizers import Optimizers
from xbackend._training.progress import Progress
from xbackend._training.replicas import Replicas
from xbackend._training.reports import Report
from xbackend._training.schedules import Schedule
from xbackend.errors import TrainingError, UnsupportedTypeError


@dataclass(frozen=True)
class Step:
    """The result of one step, the same on every rank.

    Attributes:
        loss: The weighted mean over all devices and batches; the sum of `terms` if there are any.
        weight: The total weight, which by default is the number of examples.
        stats: The weighted mean of each stat, or the quotient of the sums of a `Ratio`.
        grad_norm: The norm of the gradient that the optimizers step, before clipping.
        lr: The learning rate of the first group of parameters, times `lr_scale`.
        skipped: True if the step had no data or was not finite, and so changed nothing.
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
class _Passes:
    """What this rank's forward and backward passes have given so far."""

    # Each term's expected total, by which backward divides. None stands for the sole share's own.
    totals: Mapping[str, float] | None
    losses: dict[Microbatch, ShareLoss] = field(default_factory=dict)
    weights: dict[int, float] = field(default_factory=dict)  # These are of the replicas with data.
    skipped_late: bool = False
    is_void: bool = False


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
    sync_batch_norm: bool
    last_sums: WeightedSums = field(default_factory=WeightedSums)

    def take(self, given: StepInput) -> tuple[Step, bool]:
        """Return the step, and whether any rank had a batch."""
        signals.refuse_if_ignored()
        self.average.require_own_weights("train")
        # A rank with no batch may be past the schedule's end, finding out that all are done.
        rate = self.schedule.rate(self.progress.step + 1) if given.batches else None
        with self.forward.generators_preserved():
            if self.replicas.unshaped and not self.replicas.is_probed:
                self.align(given, self.forward, "the first update")
            while True:
                self.engine.refresh()
                edits = self.replicas.edits()
                self.buffers.save()
                try:
                    self.replicas.agree_on_trained()
                    passes = _Passes(self._count(given))
                    self._forward_and_backward(given.microbatches, passes)
                    ranks, norm = self.engine.exchange(self._report(given, passes, rate, edits))
                    job = reports.total(ranks)
                    if not _must_repeat(job, passes):
                        return self._decide(job, ranks, passes, norm), job.batches > 0
                except BaseException:
                    self.engine.abandon()
                    self.buffers.restore()
                    self.replicas.start_afresh()
                    raise
                # The next attempt draws the same random numbers, and leaves out what was skipped.
                self.buffers.restore()
                self.replicas.reconcile(job.drifts)

    def _count(self, given: StepInput) -> dict[str, float] | None:
        """The totals that are known before the first pass, so that backward sees true gradients.

        Where one is only a guess, as when `loss_fn` gives the weight, `_decide` corrects it.
        """
        own: dict[str, float] = {}
        if self.forward.counts is not None:
            for microbatch in given.microbatches:
                self.forward.count(microbatch, TRAINING, microbatch.order)
                add_to(own, {} if microbatch.is_skipped else microbatch.counts or {})
        elif self.world.replicas == len(given.microbatches) == 1:
            return None
        elif given.signature is not None:
            return {WHOLE: sum(size for size, _ in given.signature)}
        elif self.world.size > 1 and not given.is_collated:
            return {WHOLE: 1.0}  # Learning the size of the other ranks' batches would cost a wait.
        else:
            sizes = (each.size for each in given.microbatches)
            own[WHOLE] = sum(1 if isinstance(size, str) else size for size in sizes)
        totals: dict[str, float] = {}
        for theirs in communicator_of(self.world).gather(own, "the start of update"):
            add_to(totals, theirs)
        return totals

    def _forward_and_backward(self, microbatches: list[Microbatch], passes: _Passes) -> None:
        self.engine.clear_gradients(self.optimizers.stepped())
        if self.sync_batch_norm:
            # No pass is the last, because NCCL may deadlock if two kinds of collective overlap.
            train = functools.partial(self._train, passes=passes, last=False)
            batch_norm.run_together(self.world, self.engine, microbatches, train)
        else:
            for microbatch in microbatches:
                self._train(microbatch, (), passes=passes, last=microbatch is microbatches[-1])
        self.engine.end_backward()

    def _train(
        self, microbatch: Microbatch, normalized: Sequence[Array], *, passes: _Passes, last: bool
    ) -> bool:
        """Return False for a skipped share. `normalized` collects the BatchNorms' outputs."""
        replica, scale = microbatch.replica, self.progress.loss_scale or 1.0
        collated = self.forward.prepare(microbatch, TRAINING, microbatch.order)
        if microbatch.is_skipped:
            return False
        may_wait = microbatch.is_weightless
        loss = self.forward.loss(microbatch, collated, may_wait=may_wait)
        if (passes.totals is not None or scale != 1) and self.engine.has_stray_gradient(replica):
            raise TrainingError(
                "loss_fn called backward() itself, or changed a gradient, and the Updater cannot "
                "weigh that against the other shares. Return the term as part of the loss. For a "
                "gradient that loss_fn needs, use torch.autograd.grad or chainer.grad."
            )
        if loss is None:
            microbatch.is_skipped = passes.skipped_late = True
            if self.sync_batch_norm:
                passes.is_void = True
            elif any(each.replica == replica for each in passes.losses):
                passes.is_void |= bool(self.buffers.changed(replica))
            else:
                self.buffers.restore(replica)
            return False
        terms = self._weighted_terms(microbatch, loss, passes.totals, scale)
        if self.sync_batch_norm and _lacks_a_term(loss, passes.totals):
            # The other replicas' gradients still flow through this share's part of the statistics.
            terms += [(output, 0.0) for output in normalized]
        self.engine.backward(replica, terms, last=last)
        self._detach(loss)
        passes.losses[microbatch] = loss
        return True

    def _weighted_terms(
        self,
        microbatch: Microbatch,
        loss: ShareLoss,
        totals: Mapping[str, float] | None,
        scale: float,
    ) -> list[tuple[Array, Any]]:
        """Each term that counts, with the share's fraction of the step times `scale`."""
        terms = []
        for name, value in loss.terms.items():
            count = loss.weight if loss.counts is None else loss.counts[name]
            if isinstance(count, float) and not count:
                continue
            if registry.array_backend(value) != self.world.backend:
                raise UnsupportedTypeError(
                    f"loss_fn returned a {type(value).__qualname__}, which has no gradient. "
                    f"Return the {self.world.backend} value itself, without float() or to_numpy()."
                )
            if totals is None:
                terms.append((value, scale))
                continue
            multi_tensor = registry.lookup(self.world.backend).multi_tensor
            if isinstance(count, float):
                terms.append((value, count * scale / (totals[name] or 1)))
            else:
                device = self.world.devices[microbatch.replica]
                with multi_tensor.on(device):
                    count = multi_tensor.pack([multi_tensor.detach(count)], device)
                    terms.append((value, count * (scale / (totals[name] or 1))))
        return terms

    def _detach(self, loss: ShareLoss) -> None:
        """Reading the numbers would wait for the device, so only the graph is let go for now."""
        detach = registry.lookup(self.world.backend).multi_tensor.detach
        for name, value in loss.terms.items():
            loss.terms[name] = detach(value)
        for name, stat in loss.stats.items():
            if isinstance(stat, Ratio):
                loss.stats[name] = Ratio(detach(stat.numerator), detach(stat.denominator))
            else:
                loss.stats[name] = detach(stat)
        loss.weight = detach(loss.weight)

    def _report(
        self, given: StepInput, passes: _Passes, rate: float | None, edits: list[Any]
    ) -> Report:
        """Everything that it needs from the device comes in one wait."""
        flags, watched = self.buffers.probe({each.replica for each in passes.losses})
        values = [*edits, *flags, *watched]
        for loss in passes.losses.values():
            values += loss.values()
        fetched = iter(self.engine.fetch(values))
        edits, flags, watched = [
            list(islice(fetched, len(each))) for each in (edits, flags, watched)
        ]
        sums = WeightedSums()
        for microbatch, loss in passes.losses.items():
            weight = sums.add(loss, fetched)
            passes.weights[microbatch.replica] = passes.weights.get(microbatch.replica, 0) + weight
            if not weight and loss.counts is None and not isinstance(loss.weight, float):
                # Backward could not know that its loss, which may be NaN, does not count.
                microbatch.is_weightless = passes.is_void = True
        return Report(
            step=self.progress.step,
            rate=rate,
            options=self.optimizers.checksum() if self.world.size > 1 else 0,
            batches=given.batches,
            signature=given.signature,
            sums=sums,
            unused=self.engine.unused(),
            buffers=self.buffers.report(flags, watched),
            drifts=[self.replicas.drift(edits)],
            skipped_late=passes.skipped_late,
            is_void=passes.is_void,
            stop_requested=signals.requested(),
        )

    def _decide(self, job: Report, ranks: list[Report], passes: _Passes, norm: float) -> Step:
        """`norm` is that of the summed gradient."""
        progress, sums, had_batches = self.progress, job.sums, job.batches > 0
        corrections = _corrections(passes, sums)
        has_data = bool(sums.weight and corrections)
        rate = math.nan if job.rate is None else job.rate
        if has_data and job.unused.bit_count() == len(self.engine.trained):
            warnings.warn(
                "No parameter got a gradient in this step. Check that the model is not all frozen "
                "and that loss_fn does not detach the loss.",
                stacklevel=4,
            )
        to_mean = max(corrections, default=0.0) / (progress.loss_scale or 1.0)
        norm = norm * to_mean if has_data else 0.0
        is_taken = has_data and sums.is_finite and math.isfinite(norm)
        if is_taken:
            clip = min(1.0, self.clip_norm / (norm + 1e-6)) if self.clip_norm else 1.0
            fractions = {replica: own / sums.weight for replica, own in passes.weights.items()}
            self.buffers.combine(job.buffers, fractions)
            self.engine.finish_gradients(job.unused, to_mean, clip)
            self._apply(rate)
        else:
            self.buffers.restore()
            progress.skipped_in_a_row += had_batches
        progress.steps_tried += had_batches
        self.buffers.settle()
        self.replicas.settle()
        if has_data and not is_taken:
            progress.met_nonfinite([each.sums for each in ranks], norm, self.max_nonfinite)
        if job.stop_requested and had_batches:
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
            stop_requested=job.stop_requested,
            terms=sums.mean_terms,
        )

    def _apply(self, rate: float) -> None:
        if self.optimizers.may_draw():  # Any noise must be the same on every rank.
            self.forward.reseed(self.forward.seed_of(OPTIMIZER), 0)
        self.average.start(self.engine.trained)
        self.schedule.step_optimizers(rate)
        self.average.update()
        self.progress.took_step()

    def align(self, given: StepInput, forward: Forward, label: str) -> None:
        """Make the replicas equal, giving lazily shaped layers their shape if they have none.

        That pass is in evaluation mode, so that no statistic moves and dropout draws nothing. It
        runs on the user's model alone, since shaping a layer can write to weights that are shared.
        """
        replicas = self.replicas
        self.engine.refresh()
        edits = registry.lookup(self.world.backend).multi_tensor.fetch(replicas.edits())
        if replicas.unshaped and not replicas.is_probed and given.microbatches:
            with self.engine.evaluating(), forward.generators_preserved():
                first = dataclasses.replace(given.microbatches[0], replica=0, ready=[])
                forward.evaluate(first, 0)
        replicas.is_probed = True
        replicas.reconcile(communicator_of(self.world).gather(replicas.drift(edits), label))
        self.buffers.save()


def _lacks_a_term(loss: ShareLoss, totals: Mapping[str, float] | None) -> bool:
    """Whether other shares may add to a term that this one does not."""
    if loss.counts is None or totals is None:
        return isinstance(loss.weight, float) and not loss.weight
    return any(total and not loss.counts.get(name) for name, total in totals.items())


def _corrections(passes: _Passes, sums: WeightedSums) -> set[float]:
    """For each term, the total by which backward divided, over the true one."""
    totals = passes.totals
    return {
        1.0 if totals is None else (totals[name] or 1) / sums.counts[name]
        for name in sums.counted_terms()
    }


def _must_repeat(job: Report, passes: _Passes) -> bool:
    """One factor cannot correct several terms whose totals a skipped share has changed."""
    if job.skipped_late and len(_corrections(passes, job.sums)) > 1:
        return True
    return job.is_void or Replicas.have_drifted(job.drifts)
