"""`warpctc_pytorch.CTCLoss`."""

from typing import Any

import torch

from xbackend._ctc.loss import ctc_loss
from xbackend._operations.objective import Reduction

__all__ = ["CTCLoss"]


class CTCLoss(torch.nn.Module):
    """The loss of (T, B, V) logits and flat labels, on the logits' device.

    It is the sum over the batch, with shape (1,). A target that does not fit its frames gives 0.

    Args:
        blank: The blank's class.
        size_average: Divide the sum by B.
        length_average: Divide the sum by the number of frames in the batch, and not by B.
        reduce: If false, return each utterance's loss, with shape (B, 1), and divide by nothing.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> labels, frames, counts = torch.IntTensor([[1], [2], [1]])
        >>> xb.dropin.warpctc_pytorch.CTCLoss()(torch.zeros(2, 1, 2), labels, frames, counts)
        tensor([0.2877])
    """

    def __init__(
        self,
        blank: int = 0,
        size_average: bool = False,
        length_average: bool = False,
        reduce: bool = True,
    ) -> None:
        super().__init__()
        self.blank = blank
        self.size_average = size_average
        self.length_average = length_average
        self.reduce = reduce

    def forward(
        self, acts: torch.Tensor, labels: Any, act_lens: Any, label_lens: Any
    ) -> torch.Tensor:
        """`act_lens` and `label_lens` give the frames and the labels of each utterance."""
        mean = self.size_average and not self.length_average
        reduction: Reduction = "none" if not self.reduce else "batch_mean" if mean else "sum"
        loss = ctc_loss(
            acts, labels, act_lens, label_lens, blank=self.blank, layout="TBV", reduction=reduction
        )
        if self.reduce and self.length_average:
            loss = loss / max(1, int(torch.as_tensor(act_lens).sum()))
        return loss.unsqueeze(-1)
