"""The encoder, and a transducer on it, in Chainer."""

import chainer
import numpy as np
from chainer import Variable, functions, links

import xbackend as xb


class Block(chainer.Chain):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        with self.init_scope():
            self.conv = links.Convolution1D(
                channels, channels, 5, pad=2 * dilation, dilate=dilation
            )
            self.norm = links.LayerNormalization(channels, eps=1e-5)

    def forward(self, hidden: Variable) -> Variable:
        frames = self.conv(hidden.transpose(0, 2, 1)).transpose(0, 2, 1)
        normalised = self.norm(frames.reshape(-1, hidden.shape[2]))
        return hidden + functions.relu(normalised).reshape(hidden.shape)


class Encoder(chainer.Chain):
    def __init__(
        self, bins: int, labels: int, channels: int, dilations: tuple[int, ...], dropout: float
    ) -> None:
        super().__init__()
        self.dropout = dropout
        with self.init_scope():
            self.subsample = links.Convolution1D(bins, channels, 5, stride=3, pad=2)
            self.blocks = chainer.ChainList(*(Block(channels, dilation) for dilation in dilations))
            self.output = links.Linear(channels, labels)

    def forward(self, x: np.ndarray, lengths: np.ndarray) -> tuple[Variable, np.ndarray]:
        """(B, T, bins) features to (B, T / 3, labels) logits, and their lengths."""
        hidden = functions.relu(self.subsample(x.transpose(0, 2, 1))).transpose(0, 2, 1)
        lengths = (lengths + 2) // 3
        # Without the mask, an utterance's result would depend on how far it was padded.
        real = np.arange(hidden.shape[1]) < lengths[:, None]
        mask = xb.asarray(real[..., None], like=hidden, dtype=hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden * mask)
        return self.output(functions.dropout(hidden, self.dropout), n_batch_axes=2), lengths


class Transducer(Encoder):
    """The encoder's output is the joiner's input. The predictor knows the last two labels."""

    def __init__(
        self, bins: int, labels: int, channels: int, dilations: tuple[int, ...], dropout: float
    ) -> None:
        super().__init__(bins, channels, channels, dilations, dropout)
        with self.init_scope():
            self.last = links.EmbedID(labels, channels)
            self.earlier = links.EmbedID(labels, channels)
            self.joiner = links.Linear(channels, labels)
            self.ctc = links.Linear(channels, labels)

    def predict(self, last: Variable, earlier: Variable) -> Variable:
        return self.last(last) + self.earlier(earlier)

    def join(self, frames: Variable, outputs: Variable) -> Variable:
        return self.joiner(functions.tanh(frames + outputs))

    def last_layer(self) -> tuple[Variable, Variable]:
        return self.joiner.W, self.joiner.b

    def ctc_logits(self, frames: Variable) -> Variable:
        return self.ctc(frames, n_batch_axes=2)
