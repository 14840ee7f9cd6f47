"""`check_split`: its arguments, and the comparison itself."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from xbackend._core import arguments, placement, registry
from xbackend._distributed.world import World
from xbackend._training.data.batches import is_indexed
from xbackend._training.data.microbatches import Collate
from xbackend._training.forward import without_updater
from xbackend._training.split_check.bench import Bench, Outcome, norm
from xbackend._training.split_check.causes import Diagnosis, Limits
from xbackend._training.split_check.report import SplitCheck, conclude
from xbackend._training.split_check.snapshot import Snapshot
from xbackend.errors import ArgumentError, UnsupportedTypeError

AnyModel = TypeVar("AnyModel")

_FLOAT32 = Limits(epsilon=2.0**-23, gradient=1e-4, value=1e-4, doubt=1e-3)
_FLOAT64 = Limits(epsilon=2.0**-52, gradient=1e-10, value=1e-6, doubt=1e-6)


def check_split(
    model: AnyModel,
    loss_fn: Callable[[AnyModel, Any], Any],
    examples: Sequence[Any],
    *,
    collate: Collate | None = None,
    counts: Callable[[Any], Mapping[str, Any]] | None = None,
    parts: int = 2,
    keep_on_host: Collection[Any] = (),
) -> SplitCheck:
    """Find out whether a batch has the same gradient on several devices as on one, and why not.

    It runs on the model's one device, in the mode that the model is in. The model, its gradients
    and the random generators are left as they were, but not other objects that a hook changes. It
    holds a copy of the weights and buffers on the device.

    The gradients agree if they differ by less than 1e-4 in float32 or 1e-10 in float64; or by up to
    1e-2, as the report then says, where no cause is found and rounding can explain it. It shows
    what happens with `sync_batch_norm=False`, so put BatchNorm in evaluation mode to see past it.
    It blames the layer around a scripted one, and the loss's weights for a contrastive loss. Random
    draws that seem to have no effect cost 200 more forward passes.

    Args:
        model: A model of either backend, in float32 or float64.
        loss_fn: As for the `Updater`.
        examples: One batch, as a list of two or more examples. Let their lengths differ.
        collate: As for the `Updater`.
        counts: As for the `Updater`.
        parts: The number of devices to split the batch for.
        keep_on_host: As for the `Updater`.

    Returns:
        A `SplitCheck`. Print it to read each cause, its layer and its fix.

    Example:
        >>> import numpy as np, torch, xbackend as xb
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.BatchNorm1d(3))
        >>> def loss_fn(model, x):
        ...     return model(x).exp().mean()
        >>> examples = list(np.eye(8, dtype=np.float32))
        >>> result = xb.check_split(model, loss_fn, examples, collate=np.stack)
        >>> result.ok, result.layer, result.cause
        (False, '1', 'batch statistics')
    """
    name, bare = registry.open_model(model, "check_split")
    arguments.function("loss_fn", loss_fn)
    collate = None if collate is None else arguments.function("collate", collate)
    counts = None if counts is None else arguments.function("counts", counts)
    parts = arguments.at_least(2, "parts", parts)
    if not is_indexed(examples):
        raise UnsupportedTypeError(
            f"check_split got a {type(examples).__qualname__} as the examples. Pass a list of "
            "them, and let collate= make the arrays."
        )
    if len(examples) < 2:
        raise ArgumentError(f"check_split cannot split {len(examples)} examples. Pass 2 or more.")
    backend, world = registry.lookup(name), World(name, (placement.device_of(bare),))
    snapshot = Snapshot(backend, bare)
    try:
        forward = without_updater(bare, loss_fn, world, collate, counts, keep_on_host)
        with forward.streams.preserved():
            return _check(Bench(forward, examples, snapshot), min(parts, len(examples)))
    finally:
        snapshot.restore()


def _check(bench: Bench, parts: int) -> SplitCheck:
    shares, whole = bench.shares(parts), bench.step([bench.whole])
    _require_gradient(whole)
    diagnosis = Diagnosis(bench, shares, _limits(bench, whole))
    split = bench.step(shares)
    difference = whole.distance(split)
    diagnosis.note_order(whole)
    diagnosis.find_random_draws()
    if diagnosis.findings and difference <= diagnosis.limits.doubt:
        # The draws agreed by chance, so the difference is taken with some that do not.
        quiet, bench.quiet = bench.quiet, set()
        difference = bench.step([bench.whole], trial=diagnosis.telling_trial).distance(split)
        bench.quiet = quiet
    if diagnosis.findings or difference > diagnosis.limits.gradient:
        diagnosis.find_the_rest(difference)
    return conclude(bench, shares, diagnosis, difference)


def _require_gradient(whole: Outcome) -> None:
    size = norm([*whole.gradient.values()])
    if not whole.sums.counted_terms():
        problem = "the batch is skipped, or its weight is 0. Pass other examples"
    elif not (whole.sums.is_finite and math.isfinite(size)):
        problem = (
            f"the whole batch's loss is {whole.sums.loss} and its gradient's norm is {size}. Pass "
            "examples for which both are finite"
        )
    elif not size:
        problem = "the gradient is 0. Check that the model is not frozen, nor the loss detached"
    else:
        return
    raise ArgumentError(f"check_split has nothing to compare: {problem}.")


def _limits(bench: Bench, whole: Outcome) -> Limits:
    """The limits for the coarsest dtype among the weights, the layers' outputs and the loss."""
    models = bench.backend.models
    weights = models.parameters(bench.model).values()
    dtypes = {*whole.passes[0].trace.dtypes, *map(models.dtype_of, weights)}
    if halves := dtypes & {"float16", "bfloat16"}:
        raise ArgumentError(
            f"check_split: the model computes in {halves.pop()}, whose rounding hides what it "
            "looks for. Check it in float32, without autocast."
        )
    return _FLOAT32 if dtypes & {"float32", "complex64"} else _FLOAT64
