"""`torch.nn.functional.ctc_loss`."""

from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_variadic

from xbackend._backends.torch_backend import operations
from xbackend._ctc.forward_backward import CTC_LOSS
from xbackend._ctc.objective import LossArguments
from xbackend.dropin._aliases import finish_installing
from xbackend.dropin._reductions import TheirReduction, our_reduction
from xbackend.errors import ArgumentError

__all__ = ["ctc_loss"]

_pytorchs_own = torch.nn.functional.ctc_loss  # `install` imports this module before it replaces it.


class _Refusal(ArgumentError, RuntimeError):
    """PyTorch raises a RuntimeError, which a program may catch to pass over a bad batch."""


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: TheirReduction = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """Return the value of `torch.nn.functional.ctc_loss`, which does not normalise its scores.

    An utterance of log-probabilities gets PyTorch's gradient, the softmax minus the posteriors,
    which is the true one behind any normalisation. Any other gets the true one, minus the
    posteriors. An infinite loss has a gradient of 0, not NaN.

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
    given = log_probs, targets, input_lengths, target_lengths
    if has_torch_function_variadic(*given):
        options = {"blank": blank, "reduction": reduction, "zero_infinity": zero_infinity}
        return handle_torch_function(ctc_loss, given, *given, **options)
    return with_pytorchs_options(*given, blank, reduction, zero_infinity, False)


# TorchScript compiles this in the function's place.
vars(ctc_loss)["__prepare_scriptable__"] = lambda: _pytorchs_own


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
    given = scores, targets, input_lengths, target_lengths
    if normalize and has_torch_function_variadic(*given):
        settings = blank, reduction, zero_infinity, normalize
        return handle_torch_function(with_pytorchs_options, given, *given, *settings)
    reduced = our_reduction(reduction)
    if operations.has_no_kernel(scores):
        log_probs = scores.log_softmax(-1) if normalize else scores
        return _pytorchs_own(log_probs, *given[1:], blank, reduction, zero_infinity)
    if isinstance(targets, torch.Tensor) and targets.is_floating_point():
        targets = targets.long()  # PyTorch does too.
    if unbatched := scores.dim() == 2:
        scores, targets = scores.unsqueeze(1), targets[None] if targets.dim() == 1 else targets
    reduced = "sum" if unbatched and reduction == "none" else reduced
    options = blank, "TBV", reduced, "zero" if zero_infinity else "inf", -1, normalize, False, True
    call = LossArguments(targets, _flat(input_lengths), _flat(target_lengths), *options)
    try:
        return operations.apply(CTC_LOSS, (scores,), call)
    except ArgumentError as error:
        raise _Refusal(*error.args) from None


finish_installing()
