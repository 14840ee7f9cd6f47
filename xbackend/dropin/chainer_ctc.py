"""`chainer_ctc.warpctc.ctc`."""

from typing import Any

import chainer

from xbackend._ctc.loss import ctc_loss

__all__ = ["ctc"]


def ctc(x: Any, seq_lengths: Any, labels: Any) -> chainer.Variable:
    """The batch mean, with shape (1,), for (T, B, V) logits and a list of B label arrays."""
    return ctc_loss(chainer.as_variable(x), labels, seq_lengths, layout="TBV").reshape(1)
