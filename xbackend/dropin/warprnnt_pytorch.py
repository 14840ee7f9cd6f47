"""`warprnnt_pytorch`, as in ESPnet's fork of warp-transducer."""

from typing import Any

import torch

from xbackend._transducer.loss import transducer_loss
from xbackend.dropin._reductions import TheirReduction, our_reduction

__all__ = ["RNNTLoss", "rnnt_loss"]


def rnnt_loss(
    acts: torch.Tensor,
    labels: Any,
    act_lens: Any,
    label_lens: Any,
    blank: int = 0,
    reduction: TheirReduction = "mean",
    fastemit_lambda: float = 0.001,
) -> torch.Tensor:
    """Return the RNN-T loss. As in the original, FastEmit is on by default.

    Args:
        acts: (B, T, U + 1, V) logits.
        labels: Padded (B, U) targets.
        act_lens: The frames of each utterance.
        label_lens: The labels of each target.
        blank: The blank's class.
        reduction: "none", "sum", or "mean" over the batch.
        fastemit_lambda: FastEmit's lambda, which changes the gradient and not the value.

    Returns:
        Shape (1,), or (B,) under "none".

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.dropin.warprnnt_pytorch.rnnt_loss(torch.zeros(1, 2, 2, 2), [[1]], [2], [1])
        tensor([1.3863])
    """
    given, reduced = (acts, labels, act_lens, label_lens), our_reduction(reduction)
    return transducer_loss(*given, blank=blank, reduction=reduced, fastemit=fastemit_lambda).view(
        -1
    )


class RNNTLoss(torch.nn.Module):
    """`rnnt_loss` as a module.

    Args:
        blank: The blank's class.
        fastemit_lambda: FastEmit's lambda, which changes the gradient and not the value.
        reduction: "none", "sum", or "mean" over the batch.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.dropin.warprnnt_pytorch.RNNTLoss()(torch.zeros(1, 2, 2, 2), [[1]], [2], [1])
        tensor([1.3863])
    """

    def __init__(
        self, blank: int = 0, fastemit_lambda: float = 0.001, reduction: TheirReduction = "mean"
    ) -> None:
        super().__init__()
        self.blank, self.fastemit_lambda, self.reduction = blank, fastemit_lambda, reduction

    def forward(
        self, acts: torch.Tensor, labels: Any, act_lens: Any, label_lens: Any
    ) -> torch.Tensor:
        """`act_lens` and `label_lens` give the frames and the labels of each utterance."""
        options = self.blank, self.reduction, self.fastemit_lambda
        return rnnt_loss(acts, labels, act_lens, label_lens, *options)
