"""How a batch's losses become the result, for any loss."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from xbackend._core.arguments import check_choice
from xbackend._core.protocols import Array
from xbackend._kernels.problem import Problem
from xbackend._operations import infeasible
from xbackend.errors import ArgumentError

Reduction = Literal["none", "sum", "batch_mean", "token_mean"]
Infeasible = Literal["zero", "inf", "raise"]
_REDUCTIONS, POLICIES = get_args(Reduction), get_args(Infeasible)


def check_options(reduction: object, policy: object, normalize: object) -> None:
    # The usual options are valid at a glance, which is much quicker than the full check.
    usual = type(reduction) is type(policy) is str and type(normalize) is bool
    if usual and reduction in _REDUCTIONS and policy in POLICIES:
        return
    if isinstance(reduction, str) and reduction == "mean":
        raise ArgumentError(
            "reduction='mean' is ambiguous: PyTorch and Chainer divide by different things. Use "
            "'batch_mean' (the sum over the number of utterances, as in Chainer and ESPnet), "
            "'token_mean' (the sum over the number of labels), 'sum' or 'none'."
        )
    check_choice("reduction", reduction, _REDUCTIONS)
    check_choice("infeasible", policy, POLICIES)
    if not isinstance(normalize, (bool, np.bool_)):
        raise ArgumentError(f"normalize is {normalize!r}. Pass True or False.")


@dataclass(slots=True)
class Objective:
    problem: Problem  # in which a target that does not fit has no frames and no labels
    reduces: bool
    divisor: int  # of each utterance's loss in the result
    weight: float  # 1 / divisor, or 0 if there is nothing to divide by
    infinite: list[int]  # infeasible utterances that report inf

    @classmethod
    def of(
        cls,
        problem: Problem,
        misfits: infeasible.Misfits | None,
        reduction: str,
        policy: str,
        warns: bool = True,
    ) -> "Objective":
        """From options that have been checked."""
        divisor = 1
        if reduction == "batch_mean":
            divisor = len(problem.frame_counts)
        elif reduction == "token_mean":
            divisor = len(problem.labels)
        infinite = []
        if misfits:
            if policy == "raise":
                raise misfits.refusal()
            if policy == "inf":
                infinite = list(misfits.faults)
            elif warns:
                misfits.warn()
            problem = misfits.left_out_of(problem)
        return cls(problem, reduction != "none", divisor, 1 / divisor if divisor else 0.0, infinite)

    def reduce(self, losses: Array) -> Array:
        """The result, from the kernel's losses on any device."""
        if self.infinite:
            losses = losses * 1
            for utterance in self.infinite:
                losses[utterance] = math.inf
        if not self.weight:  # nothing to divide by gives 0, where inf * 0 would be NaN
            losses = losses.clip(0, 1)
        return losses.sum() * self.weight if self.reduces else losses
