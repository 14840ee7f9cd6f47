"""The CTC loss and its posteriors, for every framework and device."""

from typing import Any

from xbackend._ctc.forward_backward import CTC_LOSS
from xbackend._ctc.objective import LossArguments
from xbackend._operations import arguments
from xbackend._operations.arguments import Layout, Logits
from xbackend._operations.objective import Infeasible, Reduction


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
    return arguments.backend_for(logits).apply(CTC_LOSS, (logits,), call)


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
    return arguments.backend_for(logits).gradient(CTC_LOSS, logits, call)
