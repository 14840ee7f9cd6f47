"""The names that PyTorch's libraries give their reductions."""

from typing import Literal

from xbackend._core.arguments import check_choice
from xbackend._operations.objective import Reduction

TheirReduction = Literal["none", "mean", "sum"]
_OURS: dict[str, Reduction] = {"none": "none", "mean": "batch_mean", "sum": "sum"}


def our_reduction(theirs: str) -> Reduction:
    check_choice("reduction", theirs, ("none", "mean", "sum"))
    return _OURS[theirs]
