"""The encoder, and a transducer on it, in PyTorch."""

import torch
from torch import nn

import xbackend as xb


class Block(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 5, padding=2 * dilation, dilation=dilation)
        self.norm = nn.LayerNorm(channels, eps=1e-5)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + torch.relu(self.norm(self.conv(hidden.transpose(1, 2)).transpose(1, 2)))


class Encoder(nn.Module):
    def __init__(
        self, bins: int, labels: int, channels: int, dilations: tuple[int, ...], dropout: float
    ) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(bins, channels, 5, stride=3, padding=2)
        self.blocks = nn.ModuleList(Block(channels, dilation) for dilation in dilations)
        self.dropout = dropout
        self.output = nn.Linear(channels, labels)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(B, T, bins) features to (B, T / 3, labels) logits, and their lengths."""
        hidden = torch.relu(self.subsample(x.transpose(1, 2))).transpose(1, 2)
        lengths = (lengths + 2) // 3
        # Without the mask, an utterance's result would depend on how far it was padded.
        real = torch.arange(hidden.shape[1]) < lengths[:, None]
        mask = xb.asarray(real[..., None], like=hidden, dtype=hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden * mask)
        return self.output(nn.functional.dropout(hidden, self.dropout, self.training)), lengths


class Transducer(Encoder):
    """The encoder's output is the joiner's input. The predictor knows the last two labels."""

    def __init__(
        self, bins: int, labels: int, channels: int, dilations: tuple[int, ...], dropout: float
    ) -> None:
        super().__init__(bins, channels, channels, dilations, dropout)
        self.last = nn.Embedding(labels, channels)
        self.earlier = nn.Embedding(labels, channels)
        self.joiner = nn.Linear(channels, labels)
        self.ctc = nn.Linear(channels, labels)

    def predict(self, last: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
        return self.last(last) + self.earlier(earlier)

    def join(self, frames: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return self.joiner(torch.tanh(frames + outputs))

    def last_layer(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.joiner.weight, self.joiner.bias

    def ctc_logits(self, frames: torch.Tensor) -> torch.Tensor:
        return self.ctc(frames)
