"""What the ranks tell one another at the end of a step, and what that comes to for the job."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xbackend._training.buffers import BufferReport
from xbackend._training.losses import WeightedSums
from xbackend._training.replicas import Drift, require_equal, require_same_batches


@dataclass(slots=True)
class Report:
    """The report of one rank, or of several together."""

    step: int
    rate: float | None  # A rank that had no batch gives None.
    options: int  # This is a checksum of the optimizers' options.
    batches: int
    signature: Any
    sums: WeightedSums
    unused: int
    buffers: BufferReport
    drifts: list[Drift]  # There is one for each rank.
    skipped_late: bool  # `loss_fn` skipped a share, which had been counted already.
    is_void: bool  # A share that does not belong in the step has left a trace in it.
    stop_requested: bool

    def __add__(self, other: "Report") -> "Report":
        return Report(
            step=self.step,
            rate=other.rate if self.rate is None else self.rate,
            options=self.options,
            batches=self.batches + other.batches,
            signature=self.signature,
            sums=WeightedSums.total((self.sums, other.sums)),
            unused=self.unused & other.unused,
            buffers=self.buffers.merged(other.buffers),
            drifts=self.drifts + other.drifts,
            skipped_late=self.skipped_late or other.skipped_late,
            is_void=self.is_void or other.is_void,
            stop_requested=self.stop_requested or other.stop_requested,
        )


def total(reports: Sequence[Report]) -> Report:
    """The job's report, from those of its ranks, which must agree in what they have in common."""
    if len(reports) > 1:
        _require_agreement(reports)
    return functools.reduce(Report.__add__, reports)


def _require_agreement(reports: Sequence[Report]) -> None:
    require_equal([each.step for each in reports], "the step", "Call load on every rank.")
    require_equal(
        [each.rate for each in reports], "the learning rate", "Change it on every rank alike."
    )
    require_equal(
        [each.options for each in reports],
        "the checksum of the optimizer's options",
        "Change them on every rank alike.",
    )
    require_same_batches([each.signature for each in reports])
