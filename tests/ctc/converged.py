"""A converged model's logits, and the errors to allow on them. This needs no Hypothesis."""

import numpy as np
from ctc.references import best_score, collapse


def converged_logits(frames, classes, margin, seed=0):
    """(T, V) logits whose right class is `margin` above noise, and their target.

    Labels last for one to three frames, and some follow each other with no blank between them.
    """
    random = np.random.default_rng(seed)
    runs = random.integers(1, classes, frames) * (random.random(frames) < 0.3)
    path = np.repeat(runs, random.integers(1, 4, frames))[:frames]
    logits = random.standard_normal((frames, classes), np.float32)
    logits[np.arange(frames), path] += margin
    return logits, collapse(path.tolist(), 0)


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def converged_loss_error(logits, target, loss):
    """How far float32 may take the loss of a converged model, beyond its relative error.

    Each frame's best class counts as exactly 1, so the best path's mantissa is rounded only where a
    path joins it that starts or ends a label one frame early or late. That makes four sums for each
    label. Each is off by at most half a unit of a number below 2, and by no more than what it adds.
    """
    other_paths = -best_score(logits, target, 0) - loss
    return min(4 * len(target) * 2.0**-24, other_paths)
