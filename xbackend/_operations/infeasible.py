"""Targets that do not fit their frames."""

import dataclasses
import itertools
import warnings

import numpy as np

from xbackend._core.arguments import callers_level
from xbackend._kernels.problem import Problem
from xbackend.errors import ArgumentError, InfeasibleTargetWarning

_NAMED = 5


class _WarningCount:
    """Counts afresh inside `warnings.catch_warnings`, as Python's own record of warnings does."""

    filters: object = None
    batches = 0
    utterances = 0


@dataclasses.dataclass
class Misfits:
    """Those of one batch."""

    loss: str  # its name in a sentence
    faults: dict[int, str]  # what is wrong with each such utterance
    fix: str

    def left_out_of(self, problem: Problem) -> Problem:
        """The problem in which they have no frames and no labels."""
        kept = np.ones(len(problem.frame_counts), bool)
        kept[list(self.faults)] = False
        return dataclasses.replace(
            problem,
            frame_counts=problem.frame_counts * kept,
            label_counts=problem.label_counts * kept,
            labels=problem.labels[np.repeat(kept, problem.label_counts)],
        )

    def _describe(self) -> str:
        first = itertools.islice(self.faults.items(), _NAMED)
        named = "; ".join(f"utterance {utterance} {fault}" for utterance, fault in first)
        more = f"; and {len(self.faults) - _NAMED} more" if len(self.faults) > _NAMED else ""
        return f"A {self.loss} target does not fit its frames: {named}{more}."

    def refusal(self) -> ArgumentError:
        return ArgumentError(f"{self._describe()} {self.fix}")

    def warn(self) -> None:
        """Warn for the first three batches that have any, then for the 10th, the 100th, ..."""
        count = _WarningCount
        if count.filters is not warnings.filters:
            count.filters, count.batches, count.utterances = warnings.filters, 0, 0
        batches, utterances = count.batches + 1, count.utterances + len(self.faults)
        if batches <= 3 or str(batches).rstrip("0") == "1":
            upcoming = f"the next warning comes at batch {10 ** len(str(batches))}"
            so_far = f" So far: {utterances} utterances in {batches} batches; {upcoming}."
            warnings.warn(
                f"{self._describe()} Such an utterance gets loss 0 and gradient 0. {self.fix}"
                + (so_far if batches >= 3 else ""),
                InfeasibleTargetWarning,
                stacklevel=callers_level(),
            )
        count.batches, count.utterances = batches, utterances
