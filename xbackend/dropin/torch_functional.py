"""`torch.nn.functional.ctc_loss`."""

from typing import Any, Literal, get_args

import torch

from xbackend._ctc import loss
from xbackend.errors import ArgumentError

__all__ = ["ctc_loss"]

_Reduction = Literal["none", "mean", "sum"]
_REDUCTIONS = get_args(_Reduction)


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: _Reduction = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """Return the value of `torch.nn.functional.ctc_loss`, which does not normalise its scores.

    The gradient is the true one of that value. PyTorch's has the scores' exponential added, which
    a `log_softmax` before the loss removes again. An infinite loss has a gradient of 0, not NaN.

    Args:
        log_probs: (T, B, V) scores, or (T, V) for one utterance.
        targets: Padded (B, L), or flat.
        input_lengths: The frames of each utterance, as a tensor or a sequence.
        target_lengths: The labels of each target, as a tensor or a sequence.
        blank: The blank's class.
        reduction: "none", "sum", or "mean": the mean of each loss over its target's length.
        zero_infinity: Whether an infinite loss, as of a target that does not fit, counts as 0.

    Returns:
        A scalar, or (B,) for a batch under "none".

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> log_probs = torch.zeros(2, 1, 2).log_softmax(2)
        >>> xb.dropin.torch_functional.ctc_loss(log_probs, torch.tensor([[1]]), [2], [1])
        tensor(0.2877)
    """
    if isinstance(targets, torch.Tensor) and targets.is_floating_point():
        targets = targets.long()  # as PyTorch does
    options = blank, reduction, zero_infinity
    return with_pytorchs_options(log_probs, targets, input_lengths, target_lengths, *options, False)


def _flat(lengths: Any) -> torch.Tensor:
    given = lengths if isinstance(lengths, torch.Tensor) else torch.as_tensor(lengths)
    return given if given.ndim == 1 else given.reshape(-1)


def with_pytorchs_options(
    scores: torch.Tensor,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    normalize: bool,
) -> torch.Tensor:
    """What this function and the `CTCLoss` drop-in share."""
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction is {reduction!r}. Use one of {_REDUCTIONS}.")
    unbatched = scores.dim() == 2
    target_lengths = _flat(target_lengths)
    if unbatched and targets.dim() == 1:
        targets = targets.unsqueeze(0)
    sums_in_kernel = reduction == "sum" and not zero_infinity
    losses = loss.ctc_loss(
        scores.unsqueeze(1) if unbatched else scores,
        targets,
        _flat(input_lengths),
        target_lengths,
        blank=blank,
        layout="TBV",
        reduction="sum" if sums_in_kernel else "none",
        infeasible="inf",
        normalize=normalize,
    )
    if sums_in_kernel:
        return losses
    if zero_infinity:
        losses = losses.masked_fill(losses.isposinf(), 0)
    if reduction == "mean":
        return (losses / target_lengths.to(losses).clamp(min=1)).mean()
    return losses if reduction == "none" and not unbatched else losses.sum()
