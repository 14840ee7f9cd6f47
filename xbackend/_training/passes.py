"""The forward and backward passes of one step on one process, and the weight that each gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xbackend._core import registry
from xbackend._core.protocols import Array
from xbackend._core.seeding import TRAINING
from xbackend._training.buffers import Buffers, Snapshot
from xbackend._training.data.microbatches import Microbatch
from xbackend._training.forward import Forward
from xbackend._training.losses import ShareLoss, WeightedSums
from xbackend.errors import TrainingError, UnsupportedTypeError


@dataclass
class Passes:
    """The `Round` protocol, for the round that was begun last.

    `totals` has what each term is expected to be a mean over, so that backward sees the step's
    true gradient. Where that is a guess, as when `loss_fn` gives the weight, `corrections` mends
    it. None stands for the own counts of a share that is the whole step.
    """

    runner: Forward
    buffers: Buffers
    totals: Mapping[str, float] | None
    loss_scale: float
    losses: dict[Microbatch, ShareLoss] = field(default_factory=dict)
    skipped_late: bool = False
    is_tainted: bool = False
    _current: dict[int, Microbatch] = field(default_factory=dict)
    _before: dict[int, Snapshot] = field(default_factory=dict)

    def begin(self, microbatches: Sequence[Microbatch], is_first_batch: bool) -> None:
        self._current = {each.replica: each for each in microbatches}
        for each in microbatches:
            self.buffers.hand_over(each.replica, each.share)
        replicas = () if is_first_batch else range(len(self.runner.world.devices))
        self._before = {replica: self.buffers.snapshot(replica) for replica in replicas}

    def undo(self, replica: int) -> None:
        """Give the replica the buffers with which it began this round."""
        self.buffers.restore(replica, self._before.get(replica))

    def loss_of(self, replica: int) -> ShareLoss | None:
        """That of the replica's share in this round, once its forward pass has run."""
        return self.losses.get(self._current[replica]) if replica in self._current else None

    def forward(self, replica: int) -> None:
        microbatch, engine = self._current.get(replica), self.runner.engine
        if microbatch is None:
            return
        gradients = engine.gradient_stamp(replica)
        loss = self.runner.loss(microbatch, TRAINING)
        is_weighted = self.totals is not None or self.loss_scale != 1
        if is_weighted and engine.gradient_stamp(replica) != gradients:
            raise TrainingError(
                "loss_fn called backward() itself, or changed a gradient, and the Updater cannot "
                "weigh that against the other shares. Return the term as part of the loss. For a "
                "gradient that loss_fn needs, use torch.autograd.grad or chainer.grad."
            )
        if loss is not None:
            self.losses[microbatch] = loss
        elif not microbatch.is_skipped:
            self.skipped_late = True
            self.undo(replica)

    def read_weights(self) -> None:
        """Fetch those that are on a GPU, so that backward can leave out a mean over nothing."""
        losses = filter(None, map(self.loss_of, self._current))
        unread = [each for each in losses if each.is_weight_unread]
        fetch = registry.lookup(self.runner.world.backend).multi_tensor.fetch
        for loss, (weight,) in zip(unread, fetch([each.weight for each in unread]), strict=True):
            loss.weight = float(weight)

    def backward(self, replica: int, roots: Sequence[Array] = ()) -> None:
        """It also starts from `roots`, with a gradient of 0."""
        if (loss := self.loss_of(replica)) is None:
            return
        microbatch, streams = self._current[replica], self.runner.streams
        terms = self._weighted_terms(loss, replica) + [(each, 0.0) for each in roots]
        # A mean over nothing may be NaN, and reading a weight on the GPU would cost a wait.
        may_drop = loss.is_weight_unread and self.totals is not None
        streams.start(streams.for_backward(microbatch.order, microbatch.share), replica)
        self.runner.engine.backward(replica, terms, loss.weight if may_drop else None)
        multi_tensor = registry.lookup(streams.backend).multi_tensor
        self.losses[microbatch] = loss = loss.mapped(multi_tensor.detach)
        if self.runner.shares.take_turns:  # A stat may be a buffer, which the next share writes.
            self.losses[microbatch] = loss.mapped(multi_tensor.clone)

    def _weighted_terms(self, loss: ShareLoss, replica: int) -> list[tuple[Array, Any]]:
        """Each term that counts, with the share's fraction of the step times the loss scale."""
        world, terms = self.runner.world, []
        multi_tensor = registry.lookup(world.backend).multi_tensor
        for name, value in loss.terms.items():
            count = loss.weight if loss.counts is None else loss.counts[name]
            if isinstance(count, float) and not count:
                continue
            if registry.array_backend(value) != world.backend:
                raise UnsupportedTypeError(
                    f"loss_fn returned a {type(value).__qualname__}, which has no gradient. "
                    f"Return the {world.backend} value itself, without float() or to_numpy()."
                )
            if self.totals is None:
                terms.append((value, self.loss_scale))
                continue
            with multi_tensor.on(device := world.devices[replica]):
                if not isinstance(count, float):
                    count = multi_tensor.pack([multi_tensor.detach(count)], device)
                terms.append((value, count * self.loss_scale / (self.totals[name] or 1)))
        return terms

    def corrections(self, sums: WeightedSums) -> set[float]:
        """For each term, the total by which backward divided, over the true one."""
        return {
            1.0 if self.totals is None else (self.totals[name] or 1) / sums.counts[name]
            for name in sums.counted_terms()
        }
