"""A call of `ctc_loss`, checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xbackend._kernels.problem import Problem
from xbackend._operations import arguments
from xbackend._operations.infeasible import Misfits
from xbackend._operations.objective import Objective, check_options

_FIX = (
    "A target needs a frame for each label, and one more between equal neighbours. "
    "Subsample less, use longer units, or leave such utterances out."
)


class LossArguments(NamedTuple):
    """The arguments of `ctc_loss` after the logits, unchecked."""

    targets: Any
    input_lengths: Any
    target_lengths: Any
    blank: int
    layout: str
    reduction: str
    infeasible: str
    ignore_id: int
    normalize: bool = True
    posteriors: bool = False  # `ctc_posteriors` is the caller
    # A drop-in for PyTorch's is. "batch_mean" and "zero" then mean its "mean" and zero_infinity.
    as_pytorch: bool = False


def options_of(call: LossArguments) -> tuple[bool, ...]:
    """Those of the call's `Problem`, in the order of its fields."""
    normalize = bool(call.normalize)
    if not call.as_pytorch:
        return normalize, call.posteriors, False, False, False
    by_length, zero_infinity = call.reduction == "batch_mean", call.infeasible == "zero"
    return normalize, False, not normalize, by_length, zero_infinity


def find_misfits(problem: Problem) -> Misfits | None:
    frames, counts = problem.frame_counts.tolist(), problem.label_counts.tolist()
    tight = [index for index, count in enumerate(counts) if 2 * count - 1 > frames[index]]
    if not tight:
        return None
    targets = problem.targets()
    needs = (counts[b] + int(np.count_nonzero(targets[b][1:] == targets[b][:-1])) for b in tight)
    faults = {
        b: f"needs {need} frames and has {frames[b]}"
        for b, need in zip(tight, needs, strict=True)
        if need > frames[b]
    }
    return Misfits("CTC", faults, _FIX) if faults else None


def read_objective(logits_shape: Sequence[int], call: LossArguments) -> Objective:
    check_options(call.reduction, call.infeasible, call.normalize)
    shape = arguments.Shape.of(logits_shape, call.layout)
    return objective_of(arguments.read_problem(shape, *call[:4], call.ignore_id), call)


def objective_of(problem: Problem, call: LossArguments) -> Objective:
    """From what `read_problem` has made of a call whose options are valid."""
    problem.normalize, problem.posteriors, *pytorchs = options_of(call)
    problem.finds_normalized, problem.by_length, problem.zero_infinity = pytorchs
    policy = call.reduction, call.infeasible, not call.as_pytorch
    return Objective.of(problem, find_misfits(problem), *policy)
