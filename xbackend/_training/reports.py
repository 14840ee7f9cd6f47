"""What each rank tells the others before and after a step's passes. All ranks decide alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xbackend._training.buffers import Changes
from xbackend._training.losses import WeightedSums
from xbackend._training.replicas import Edits
from xbackend.errors import TrainingError


class Plan(NamedTuple):
    """What a rank is about to do."""

    step: int
    rate: float | None  # A rank that has no batch gives None.
    options: int  # This is a checksum of the optimizers' options.
    shares: tuple[int | None, bool]  # This has their fixed number, and whether they synchronise.
    has_batch_norm: bool
    batches: int
    signature: Any
    # For each batch and share, this has what each term of the loss is expected to be a mean over.
    counts: dict[tuple[int, int], dict[str, float]]
    edits: Edits
    position: dict[str, Any] | None  # This is that of a rank's own `Batches`, after the step.


class Report(NamedTuple):
    """What a rank's passes have given."""

    sums: dict[int, WeightedSums]  # This and `buffers` are by share, for those that had data.
    buffers: dict[int, Changes]
    unused: int
    has_shaped: bool  # A pass gave a lazy layer its shape.
    skipped_late: bool  # `loss_fn` skipped a share, which had been counted already.
    is_tainted: bool  # A share that was skipped has left a trace in the others.
    stop_requested: bool


def require_equal(values: Sequence[Any], what: str, fix: str) -> None:
    """`values` has one for each rank. None stands for a rank that has no say."""
    said = [(rank, value) for rank, value in enumerate(values) if value is not None]
    for rank, value in said:
        if value != said[0][1]:
            raise TrainingError(
                f"The ranks differ in {what}: {said[0][1]} on rank {said[0][0]}, "
                f"{value} on rank {rank}. {fix}"
            )


def require_same_batches(signatures: Sequence[Any]) -> None:
    require_equal([each is None for each in signatures], "sharded", "Pass it on every rank alike.")
    require_equal(
        signatures,
        "their batches' sizes and checksums",
        "Every rank must be given the same batches, which the Updater splits. If each brings its "
        "own, pass sharded=True.",
    )


def require_agreement(plans: Sequence[Plan]) -> None:
    alike = "Make such changes on every rank alike."
    require_equal([each.step for each in plans], "the step", "Call load on every rank.")
    require_equal([each.rate for each in plans], "the learning rate", alike)
    require_equal(
        [each.options for each in plans], "the checksum of the optimizer's options", alike
    )
    require_equal([each.shares for each in plans], "shares and sync_batch_norm", alike)
    require_same_batches([each.signature for each in plans])
