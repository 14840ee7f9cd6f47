"""`warpctc_pytorch.CTCLoss`."""

from typing import Any

import torch

from xbackend._ctc.loss import ctc_loss

__all__ = ["CTCLoss"]


class CTCLoss(torch.nn.Module):
    """The loss of (T, B, V) logits and flat labels, on the logits' device.

    It is the sum, with shape (1,): divided by all input frames under `length_average`, else by B
    under `size_average`. `reduce=False` gives (B, 1), not averaged. An infeasible target gives 0.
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
        per_utterance = self.size_average and not self.length_average
        reduction = "none" if not self.reduce else "batch_mean" if per_utterance else "sum"
        loss = ctc_loss(
            acts, labels, act_lens, label_lens, blank=self.blank, layout="TBV", reduction=reduction
        )
        if self.reduce and self.length_average:
            loss = loss / max(1, int(torch.as_tensor(act_lens).sum()))
        return loss.unsqueeze(-1)
