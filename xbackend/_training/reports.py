"""The one small message that each rank sends in a step, and what must agree in it."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from xbackend._training.losses import Tally
from xbackend._training.replicas import Drift
from xbackend.errors import TrainingError

_SAME_BATCHES = (
    "Every rank must be given the same batches, which the Updater splits. If each brings its own, "
    "pass sharded=True."
)


class Report(NamedTuple):
    step: int
    rate: float | None
    options: int
    batches: int
    signature: Any
    fed: int
    unused: set[str]
    changed_buffers: set[str]
    stop_requested: bool
    tally: Tally
    drift: Drift

    def encode(self) -> bytes:
        """As built-in types, since pickle imports a module for each class that it meets."""
        return pickle.dumps((self[:-2], vars(self.tally), vars(self.drift)))

    @classmethod
    def decode(cls, message: bytes) -> "Report":
        plain, tally, drift = pickle.loads(message)
        return cls._make((*plain, Tally(**tally), Drift(**drift)))


def require_equal(values: Sequence[Any], what: str, fix: str) -> None:
    """None stands for a rank that has no say."""
    said = [(rank, value) for rank, value in enumerate(values) if value is not None]
    for rank, value in said:
        if value != said[0][1]:
            raise TrainingError(
                f"The ranks differ in {what}: {said[0][1]} on rank {said[0][0]}, "
                f"{value} on rank {rank}. {fix}"
            )


def require_same_batches(signatures: Sequence[Any]) -> None:
    require_equal([each is None for each in signatures], "sharded", "Pass it on every rank alike.")
    require_equal(signatures, "their batches' sizes and checksums", _SAME_BATCHES)


def check(reports: Sequence[Report]) -> None:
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
