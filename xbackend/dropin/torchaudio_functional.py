"""`torchaudio.functional.rnnt_loss`."""

from typing import Any

import torch

from xbackend._transducer.loss import transducer_loss
from xbackend.dropin._reductions import TheirReduction, our_reduction

__all__ = ["rnnt_loss"]


def rnnt_loss(
    logits: torch.Tensor,
    targets: Any,
    logit_lengths: Any,
    target_lengths: Any,
    blank: int = -1,
    clamp: float = -1,
    reduction: TheirReduction = "mean",
    fused_log_softmax: bool = True,
) -> torch.Tensor:
    """Return the RNN-T loss. As in the original, the blank is the last class by default.

    Args:
        logits: (B, T, U + 1, V) scores.
        targets: Padded (B, U) targets.
        logit_lengths: The frames of each utterance.
        target_lengths: The labels of each target.
        blank: The blank's class. A negative one counts from the end.
        clamp: If positive, a bound on each entry of an utterance's gradient.
        reduction: "none", "sum", or "mean" over the batch.
        fused_log_softmax: If false, the scores are log-probabilities already.

    Returns:
        A scalar, or (B,) under "none". It is float32 for half precision.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.dropin.torchaudio_functional.rnnt_loss(torch.zeros(1, 2, 2, 2), [[0]], [2], [1])
        tensor(1.3863)
    """
    return transducer_loss(
        logits,
        targets,
        logit_lengths,
        target_lengths,
        blank=blank,
        clamp=clamp if clamp > 0 else None,
        reduction=our_reduction(reduction),
        normalize=fused_log_softmax,
    )
