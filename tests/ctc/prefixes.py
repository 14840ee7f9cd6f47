"""References for prefix scores. The blank's column has the score of the whole transcript."""

import itertools

import numpy as np


def log_softmax(logits):
    gaps = logits.astype(np.longdouble) - logits.max(axis=-1, keepdims=True)
    return gaps - np.log(np.exp(gaps).sum(axis=-1, keepdims=True))


def over_all_paths(logits, blank=0):
    """A function from a prefix to its row of scores, by spelling out each of the V**T paths."""
    log_probs = log_softmax(logits)
    frames, classes = logits.shape
    rows = {}
    for path in itertools.product(range(classes), repeat=frames):
        score = log_probs[range(frames), path].sum()
        labels = [each for each, _ in itertools.groupby(path) if each != blank]
        for length, following in enumerate([*labels, blank]):
            row = rows.setdefault(tuple(labels[:length]), np.full(classes, -np.inf, np.longdouble))
            row[following] = np.logaddexp(row[following], score)
    return lambda prefix: rows.get(tuple(prefix), np.full(classes, -np.inf)).astype(float)


def by_lattice(logits, prefix, blank=0):
    """The same row for long inputs, from the lattice of the CTC loss in logarithms."""
    log_probs = log_softmax(logits)
    states = np.full(2 * len(prefix) + 1, blank)
    states[1::2] = prefix
    may_skip = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
    alpha = np.full(len(states) + 2, -np.inf, np.longdouble)  # two absent states come first
    alpha[2] = 0
    row = np.full(logits.shape[1], -np.inf, np.longdouble)
    for frame in log_probs:
        entering = np.full_like(row, np.logaddexp(alpha[-1], alpha[-2]))
        entering[list(prefix[-1:])] = alpha[-1]
        row = np.logaddexp(row, entering + frame)
        skipping = np.where(may_skip, alpha[:-2], -np.inf)
        alpha[2:] = np.logaddexp(np.logaddexp(alpha[2:], alpha[1:-1]), skipping) + frame[states]
    row[blank] = np.logaddexp(alpha[-1], alpha[-2])
    with np.errstate(over="ignore"):
        return row.astype(float)


def state_of(scorer, prefix, utterance=0):
    state = scorer.start()[utterance]
    for label in prefix:
        (state,) = scorer.advance([state], [label])
    return state


def speech(frames, classes, lead, seed=0, dtype=np.float32):
    """Noise in which one class leads in each frame, and the labels that those classes spell."""
    generator = np.random.default_rng(seed)
    path = generator.integers(1, classes, frames) * (generator.random(frames) < 0.2)
    logits = generator.standard_normal((frames, classes))
    logits[np.arange(frames), path] += lead
    return logits.astype(dtype), [int(each) for each, _ in itertools.groupby(path) if each]
