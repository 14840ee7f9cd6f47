"""The textbook CTC, in float64 logarithms. It shares nothing with the kernels."""

import numpy as np


def _walk(log_p, states):
    """Each state's log-probability before each frame's own is added."""
    may_skip = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
    before = np.full((len(log_p), len(states)), -np.inf)
    before[0, :2] = 0
    for t in range(1, len(log_p)):
        last = np.r_[-np.inf, -np.inf, before[t - 1] + log_p[t - 1, states]]
        skipping = np.where(may_skip, last[:-2], -np.inf)
        before[t] = np.logaddexp(np.logaddexp(last[2:], last[1:-1]), skipping)
    return before


def _utterance(logits, labels, blank):
    log_p = logits - logits.max(axis=1, keepdims=True)
    log_p -= np.log(np.exp(log_p).sum(axis=1, keepdims=True))
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    alpha = _walk(log_p, states) + log_p[:, states]
    total = np.logaddexp.reduce(alpha[-1, -2:])
    if total == -np.inf:
        return np.inf, 0
    posterior = np.exp(alpha + _walk(log_p[::-1], states[::-1])[::-1, ::-1] - total)
    return -total, np.exp(log_p) - posterior @ (states[:, None] == np.arange(log_p.shape[1]))


def reference(logits, frame_counts, targets, blank=0):
    """The loss of each utterance of (B, T, V) logits, and the gradient of their sum."""
    logits = np.asarray(logits, np.float64)
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for b, (frames, labels) in enumerate(zip(frame_counts, targets, strict=True)):
        if frames:
            losses[b], gradient[b, :frames] = _utterance(logits[b, :frames], labels, blank)
    return losses, gradient
