"""Running a model over all devices without training it: `Updater.evaluate` and `predict`."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xbackend._core import arguments, registry
from xbackend._core.host import to_numpy
from xbackend._core.seeding import EVALUATION
from xbackend._distributed import signals
from xbackend._distributed.world import World, communicator_of
from xbackend._training.buffers import Buffers
from xbackend._training.data.batches import Batches, is_indexed
from xbackend._training.data.cursor import Selection, cursor_of
from xbackend._training.data.loading import Loading
from xbackend._training.data.microbatches import Collate, Microbatch, StepInput
from xbackend._training.forward import Forward, without_updater
from xbackend._training.losses import ShareLoss, SkipBatch, WeightedSums
from xbackend._training.replicas import Replicas, world_for
from xbackend._training.reports import require_same_batches
from xbackend._training.step import Stepper
from xbackend.errors import ArgumentError, TrainingError

AnyModel = TypeVar("AnyModel")


@dataclass(frozen=True)
class Evaluation:
    """The result of `Updater.evaluate`, the same on every rank.

    Attributes:
        loss: The weighted mean over all devices and batches. It is NaN where `weight` is 0.
        weight: The total weight, which by default is the number of examples.
        stats: The weighted mean of each stat, or the quotient of the sums of a `Ratio`.
        terms: The mean of each term of a loss that has `counts`.
        stop_requested: True after SIGTERM, to any rank. Save and return. If that has cut the
            evaluation short, `weight` is 0 and all the means are NaN.
    """

    loss: float
    weight: float
    stats: dict[str, float]
    terms: dict[str, float] = field(default_factory=dict)
    stop_requested: bool = False


def _whole_epoch(batches: Iterable[Any]) -> Iterable[Any]:
    return cursor_of(batches).batches() if isinstance(batches, Batches) else batches


class _Together:
    """Takes the ranks through their inputs side by side, so that all can stop at once."""

    def __init__(self, world: World, label: str) -> None:
        self._communicator, self._label = communicator_of(world), label
        self._signatures: list[tuple[int, int]] = []
        self.stop_requested = self.is_partial = False

    def inputs(self, inputs: Iterator[StepInput]) -> Iterator[tuple[int, StepInput]]:
        """The first is always given, so that even a partial result has the names of the stats."""
        for index in itertools.count():
            given = next(inputs, None)
            own = given is not None, signals.requested()
            have_more, requests = zip(*self._communicator.gather(own, self._label), strict=True)
            self.stop_requested = any(requests)
            self.is_partial = self.stop_requested and index > 0 and any(have_more)
            if self.is_partial or not any(have_more):
                return
            if given is not None:
                self._signatures += given.signature or ()
                yield index, given

    def gather(self, own: Any) -> list[Any]:
        signature = len(self._signatures), hash(tuple(self._signatures))
        gathered = self._communicator.gather((own, signature), f"the end of {self._label}")
        require_same_batches([signature for _, signature in gathered])
        return [item for theirs, _ in gathered for item in theirs]


def _losses(
    buffers: Buffers, forward: Forward, given: StepInput, index: int
) -> Iterator[tuple[int, ShareLoss]]:
    """All the replicas of a round are set to work before the first loss is read."""
    replicas = forward.world.replicas
    for _, members in itertools.groupby(given.microbatches, lambda each: each.share // replicas):
        losses = []
        with forward.streams.preserved():
            for each in members:
                buffers.hand_over(each.replica, each.share)
                losses.append((each.share, forward.loss(each, EVALUATION, index)))
        yield from ((share, loss) for share, loss in losses if loss is not None)


def evaluate(
    stepper: Stepper, forward: Forward, batches: Iterable[Any], loading: Loading
) -> Evaluation:
    world, buffers = stepper.world, stepper.buffers
    fetch = registry.lookup(world.backend).multi_tensor.fetch
    own: dict[int, WeightedSums] = collections.defaultdict(WeightedSums)
    passes: collections.Counter[int] = collections.Counter()
    together = _Together(world, "evaluate")
    inputs = loading.inputs(_whole_epoch(batches), forward, EVALUATION)
    with contextlib.closing(inputs), stepper.shares.threads():
        first = list(itertools.islice(inputs, 1))
        with forward.streams.preserved():
            stepper.shape_lazy_layers(first[0] if first else StepInput([]), forward)
        stepper.replicas.align("evaluate")
        with stepper.engine.evaluating(), stepper.passing():
            for index, given in together.inputs(itertools.chain(first, inputs)):
                for share, loss in _losses(buffers, forward, given, index):
                    own[share].add(loss, iter(fetch(loss.values())))
                    passes[share] += 1
            reports = []
            for share, count in passes.items():
                values, read = buffers.changes(share)
                reports.append((share, count, own[share], read(iter(fetch(values)))))
            shares = sorted(together.gather(reports))
            sums = WeightedSums.total(sums for _, _, sums, _ in shares)
            if together.is_partial:
                buffers.restore_all()
                stats, terms = (dict.fromkeys(x, math.nan) for x in (sums.stats, sums.mean_terms))
                return Evaluation(math.nan, 0.0, stats, terms, stop_requested=True)
            # A share that the last, small batch left out cannot have counted as many calls.
            most = max((count for _, count, _, _ in shares), default=0)
            buffers.combine(
                {share: changes for share, count, _, changes in shares if count == most},
                {share: sums.weight for share, _, sums, _ in shares},
            )
    means = sums.mean_stats, sums.mean_terms
    return Evaluation(sums.loss, sums.weight, *means, together.stop_requested)


def _results(forward: Forward, microbatch: Microbatch, index: int) -> list[Any]:
    returned: Any = None
    with contextlib.suppress(SkipBatch):
        if forward.prepare(microbatch, EVALUATION, index):
            returned = to_numpy(forward.call(microbatch, EVALUATION, index))
    count = len(returned) if is_indexed(returned) and getattr(returned, "ndim", 1) > 0 else None
    if returned is None or count != microbatch.size():
        what = f"a {type(returned).__qualname__}" if count is None else f"{count} results"
        raise ArgumentError(
            f"predict: fn gave {what} for a share of {microbatch.size()} examples of batch "
            f"{index}. Return a list with one result for each example, with None in it for one to "
            "pass over."
        )
    return list(returned)


def _places(microbatch: Microbatch, index: int, by_example: bool) -> Iterator[tuple[int, int]]:
    """Keys that sort the results."""
    for position in microbatch.positions or ():
        is_ordered = by_example and isinstance(microbatch.batch, Selection)
        yield (int(microbatch.batch.indices[position]), 0) if is_ordered else (index, position)


def predict(
    model: AnyModel,
    fn: Callable[[AnyModel, Any], Any],
    batches: Iterable[Any],
    *,
    world: World | None = None,
    collate: Collate | None = None,
    keep_on_host: Collection[Any] = (),
) -> list[Any]:
    """Run `fn` on every example, in evaluation mode and over all devices. Call it on every rank.

    Args:
        model: It moves to `world.device`. If the ranks' weights differ, all take rank 0's.
        fn: `fn(model, batch)` returns a list or an array with a result for each example of the
            collated share. Arrays in the results become NumPy arrays.
        batches: Lists of examples, the same on every rank, or a `Batches`, whose position stays.
        world: By default that of the running `launch`, and else the model's device.
        collate: Makes a batch of a list of examples, as for the `Updater`.
        keep_on_host: Keys of the batch whose arrays are not sent to the device.

    Returns:
        On every rank, each example's result in the order given. For a `Batches`, that is the order
        of its examples, however they were sorted or shuffled.

    Raises:
        TrainingError: SIGTERM has cut it short.

    Example:
        >>> import numpy as np, torch, xbackend as xb
        >>> model = torch.nn.Embedding.from_pretrained(torch.eye(3))
        >>> def best_classes(model, ids):
        ...     return model(ids).argmax(1).tolist()
        >>> xb.predict(model, best_classes, [[2, 0], [1]], collate=np.array)
        [2, 0, 1]
    """
    name, bare = registry.open_model(model, "predict")
    arguments.function("fn", fn)
    collate = None if collate is None else arguments.function("collate", collate)
    world = world_for(world, name, bare)
    forward = without_updater(model, fn, world, collate, None, keep_on_host)
    engine, streams = forward.engine, forward.streams
    Replicas(engine, world, set()).sync("predict", weights_first=True)
    own: list[tuple[tuple[int, int], Any]] = []
    together = _Together(world, "predict")
    inputs = Loading().inputs(_whole_epoch(batches), forward, EVALUATION)
    with engine.evaluating():
        for index, given in together.inputs(inputs):
            with streams.preserved():
                for microbatch in given.microbatches:
                    places = _places(microbatch, index, isinstance(batches, Batches))
                    own += zip(places, _results(forward, microbatch, index), strict=True)
    if together.is_partial:
        raise TrainingError(
            "Stopped by SIGTERM: predict has results for only some of the examples. Save before "
            "calling it, and call it again after the resume."
        )
    results = dict(together.gather(own))
    return [results[place] for place in sorted(results)]
