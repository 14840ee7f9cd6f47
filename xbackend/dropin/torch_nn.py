"""`torch.nn.CTCLoss`."""

from typing import Any, Literal

import torch

from xbackend.dropin.torch_functional import ctc_loss, with_pytorchs_options

__all__ = ["CTCLoss"]


class CTCLoss(torch.nn.CTCLoss):
    """As `torch.nn.CTCLoss`, on `torch_functional.ctc_loss`.

    Args:
        blank: The blank's class.
        reduction: "none", "sum", or "mean": the mean of each loss over its target's length.
        zero_infinity: Whether an infinite loss, as of a target that does not fit, counts as 0.
        normalize: If true, the scores are logits, and no `log_softmax` is needed before the loss.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> log_probs = torch.zeros(2, 1, 2).log_softmax(2)  # (T, B, V)
        >>> print(f"{xb.dropin.torch_nn.CTCLoss()(log_probs, torch.tensor([[1]]), [2], [1]):.3f}")
        0.288
    """

    normalize = True  # A module that was pickled without it did normalise.

    def __init__(
        self,
        blank: int = 0,
        reduction: Literal["none", "mean", "sum"] = "mean",
        zero_infinity: bool = False,
        *,
        normalize: bool = False,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.normalize = normalize

    def forward(
        self, log_probs: torch.Tensor, targets: Any, input_lengths: Any, target_lengths: Any
    ) -> torch.Tensor:
        """The loss of (T, B, V) or (T, V) scores, for padded or flat targets."""
        given = log_probs, targets, input_lengths, target_lengths
        if self.normalize:
            return with_pytorchs_options(
                *given, self.blank, self.reduction, self.zero_infinity, True
            )
        return ctc_loss(*given, self.blank, self.reduction, self.zero_infinity)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """TorchScript compiles this in the module's place."""
        kind = _OfLogits if self.normalize else torch.nn.CTCLoss
        return kind(self.blank, self.reduction, self.zero_infinity)


class _OfLogits(torch.nn.CTCLoss):
    def forward(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        input_lengths: torch.Tensor,
        target_lengths: torch.Tensor,
    ) -> torch.Tensor:
        given = logits.log_softmax(-1), targets, input_lengths, target_lengths
        return torch.nn.functional.ctc_loss(*given, self.blank, self.reduction, self.zero_infinity)
