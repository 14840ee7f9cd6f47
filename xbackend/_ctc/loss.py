"""What `ctc_loss` means, for every framework and device. The backends add only autograd."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from xbackend._core.arguments import check_choice
from xbackend._core.protocols import Array
from xbackend._core.protocols.ctc import LossArguments
from xbackend._ctc import arguments, feasibility
from xbackend._ctc.arguments import Layout, Logits
from xbackend._kernels.problem import Problem
from xbackend.errors import ArgumentError, KernelError

Reduction = Literal["none", "sum", "batch_mean", "token_mean"]
Infeasible = Literal["zero", "inf", "raise"]
_REDUCTIONS, POLICIES = get_args(Reduction), get_args(Infeasible)


def ctc_loss(
    logits: Logits,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    blank: int = 0,
    layout: Layout = "BTV",
    reduction: Reduction = "batch_mean",
    infeasible: Infeasible = "zero",
    ignore_id: int = -1,
    normalize: bool = True,
) -> Logits:
    """Return the CTC loss: minus the log-probability of all the ways to spell each target.

    Args:
        logits: Unnormalised scores: a torch tensor, a Chainer variable, or a NumPy or CuPy array.
        targets: Padded (B, L), a list of B sequences, or flat with `target_lengths`. Like the
            lengths, they may be of any integer type, framework or device.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.
        reduction: "none" gives (B,). "sum", "batch_mean" (the sum divided by B) and "token_mean"
            (the sum divided by the number of labels) give a scalar.
        infeasible: For a target that needs more frames than it has: "zero" (loss 0 and a warning),
            "inf" (loss inf) or "raise". Its gradient is 0, and it still counts in a mean.
        ignore_id: The value that pads `targets`.
        normalize: If false, there is no softmax: a path's weight is the exponential of its summed
            scores, as label priors and blank penalties need. The loss may then be negative.

    Returns:
        The loss, in the logits' framework and on their device, and differentiable once. It is
        float64 for float64 logits, and float32 for the others.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> logits = torch.zeros(1, 2, 2, requires_grad=True)
        >>> loss = xb.ctc_loss(logits, [[1]])  # three of the four paths spell the target
        >>> print(f"{(-loss).exp():.2f}")
        0.75
        >>> loss.backward()
    """
    options = blank, layout, reduction, infeasible, ignore_id, normalize
    call = LossArguments(targets, input_lengths, target_lengths, *options)
    return arguments.backend_for(logits).loss(logits, call)


def ctc_posteriors(
    logits: Logits,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    blank: int = 0,
    layout: Layout = "BTV",
    ignore_id: int = -1,
    normalize: bool = True,
) -> Logits:
    """Return each frame's occupancy of each class: its probability, given the target.

    Args:
        logits: Unnormalised scores: a torch tensor, a Chainer variable, or a NumPy or CuPy array.
        targets: Padded (B, L), a list of B sequences, or flat with `target_lengths`.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.
        ignore_id: The value that pads `targets`.
        normalize: As in `ctc_loss`. A softmax scales all paths alike, so this decides only whether
            NaN or +inf in a class outside the target makes the utterance NaN.

    Returns:
        An array with the logits' type, shape, dtype and device, outside autograd. A real frame sums
        to 1. Padding is 0, as is an utterance that has no alignment.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> xb.ctc_posteriors(np.zeros((1, 2, 2)), [[1]]).round(2)  # the paths 01, 10 and 11
        array([[[0.33, 0.67],
                [0.33, 0.67]]])
    """
    options = blank, layout, "none", "zero", ignore_id, normalize
    call = LossArguments(targets, input_lengths, target_lengths, *options, posteriors=True)
    return arguments.backend_for(logits).posteriors(logits, call)


def _check_options(reduction: object, policy: object, normalize: object) -> None:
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


def second_derivative_error() -> KernelError:
    return KernelError(
        "ctc_loss has no second derivative, but its gradient is being differentiated. "
        "Detach that gradient, or leave the CTC term out of the second backward pass."
    )


def options_of(call: LossArguments) -> tuple[bool, ...]:
    """Those of the call's `Problem`, in the order of its fields."""
    normalize = bool(call.normalize)
    if not call.as_pytorch:
        return normalize, call.posteriors, False, False, False
    return (
        normalize,
        False,
        not normalize,
        call.reduction == "batch_mean",
        call.infeasible == "zero",
    )


@dataclass(slots=True)
class Objective:
    problem: Problem
    layout: str
    reduces: bool
    divisor: int  # of each utterance's loss in the result
    weight: float  # 1 / divisor, or 0 if there is nothing to divide by
    infinite: list[int]  # infeasible utterances that report inf

    @classmethod
    def of(cls, logits_shape: Sequence[int], call: LossArguments) -> "Objective":
        reduction, policy, normalize = call.reduction, call.infeasible, call.normalize
        # The usual options are valid at a glance, which is much quicker than the full check.
        usual = type(reduction) is type(policy) is str and type(normalize) is bool
        if not (usual and reduction in _REDUCTIONS and policy in POLICIES):
            _check_options(reduction, policy, normalize)
        shape = arguments.Shape.of(logits_shape, call.layout)
        problem, too_long = arguments.read_problem(
            shape, call.targets, call.input_lengths, call.target_lengths, call.blank, call.ignore_id
        )
        return cls.checked(problem, too_long, call)

    @classmethod
    def checked(
        cls, problem: Problem, too_long: list[feasibility.InfeasibleTarget], call: LossArguments
    ) -> "Objective":
        """From what `read_problem` has made of a call whose options are valid."""
        reduction, policy = call.reduction, call.infeasible
        problem.normalize, problem.posteriors, *pytorchs = options_of(call)
        problem.finds_normalized, problem.by_length, problem.zero_infinity = pytorchs
        divisor = 1
        if reduction == "batch_mean":
            divisor = len(problem.frame_counts)
        elif reduction == "token_mean":
            divisor = len(problem.labels)
        infinite = []
        if too_long:
            if policy == "raise":
                raise feasibility.refusal(too_long)
            if policy == "inf":
                infinite = [each.utterance for each in too_long]
            elif not call.as_pytorch:
                feasibility.warn(too_long)
            problem = feasibility.without(problem, too_long)
        weight = 1 / divisor if divisor else 0.0
        return cls(problem, call.layout, reduction != "none", divisor, weight, infinite)

    def reduce(self, losses: Array) -> Array:
        """The result, from the kernel's losses on any device."""
        if self.infinite:
            losses = losses * 1
            for utterance in self.infinite:
                losses[utterance] = math.inf
        if not self.weight:  # nothing to divide by gives 0, where inf * 0 would be NaN
            losses = losses.clip(0, 1)
        return losses.sum() * self.weight if self.reduces else losses
