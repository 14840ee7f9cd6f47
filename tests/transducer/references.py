"""The transducer loss from its definition, sharing no code with the library.

Each takes one utterance's (T, U + 1, V) logits, and gives its loss and gradient in long doubles.
"""

import numpy as np


def _arcs(logits, target, blank=0, durations=None, sigma=0, delay_penalty=0, normalize=True, **_):
    """The softmaxes, and each arc as (source, destination, token, duration's class, score)."""
    frames, tokens = len(logits), logits.shape[2] - len(durations or ())
    parts = np.split(logits.astype(np.longdouble), [tokens], axis=2)
    if normalize:
        parts = [each - np.logaddexp.reduce(each, axis=2, keepdims=True) for each in parts]
    scores, arcs = np.concatenate(parts, axis=2), []
    for t, u in np.ndindex(frames, len(target) + 1):
        for token, labels in [(blank % tokens, 0), *((each, 1) for each in target[u : u + 1])]:
            for slot, step in enumerate(durations or [1 - labels]):
                to = t + step, u + labels
                if to == (t, u) or (to[0] >= frames and (labels or to != (frames, len(target)))):
                    continue
                column = tokens + slot if durations else None
                score = scores[t, u, token] + (scores[t, u, column] if durations else 0) - sigma
                score += labels * delay_penalty * ((frames - 1) / 2 - t)
                arcs.append(((t, u), to, token, column, score))
    return np.exp(scores) * normalize, arcs


def _gradient(softmax, arcs, posteriors, fastemit=0, clamp=None, **_):
    gradient = np.zeros_like(softmax)
    for (source, to, token, column, _), posterior in zip(arcs, posteriors, strict=True):
        posterior = posterior * (1 + fastemit * (to[1] - source[1]))
        gradient[source] += posterior * softmax[source]
        gradient[source][[token] if column is None else [token, column]] -= posterior
    return gradient.clip(-clamp, clamp) if clamp else gradient


def brute_force(logits, target, **options):
    softmax, arcs = _arcs(logits, target, **options)

    def paths(cell):
        if cell == (len(logits), len(target)):
            yield []
        for index, (source, to, *_) in enumerate(arcs):
            if source == cell:
                yield from ([index, *rest] for rest in paths(to))

    weights = [(path, np.exp(sum(arcs[index][-1] for index in path))) for path in paths((0, 0))]
    total, posteriors = sum(weight for _, weight in weights), np.zeros(len(arcs), np.longdouble)
    if not total:
        return np.inf, np.zeros(logits.shape)
    for path, weight in weights:
        posteriors[path] += weight / total
    return -np.log(total), _gradient(softmax, arcs, posteriors, **options)


def forward_backward(logits, target, **options):
    softmax, arcs = _arcs(logits, target, **options)
    alpha, beta = np.full((2, len(logits) + 1, len(target) + 1), -np.inf, np.longdouble)
    alpha[0, 0] = beta[-1, -1] = 0
    for source, to, _, _, score in arcs:
        alpha[to] = np.logaddexp(alpha[to], alpha[source] + score)
    for source, to, _, _, score in reversed(arcs):
        beta[source] = np.logaddexp(beta[source], beta[to] + score)
    if beta[0, 0] == -np.inf:
        return np.inf, np.zeros(logits.shape)
    posteriors = [np.exp(alpha[a] + score + beta[b] - beta[0, 0]) for a, b, _, _, score in arcs]
    return -beta[0, 0], _gradient(softmax, arcs, posteriors, **options)


def of_batch(reference, logits, targets, frames, **options):
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for b, target in enumerate(targets):
        real = b, slice(frames[b]), slice(len(target) + 1)
        losses[b], gradient[real] = reference(logits[real], target, **options)
    return losses, gradient


def through_joiner(
    encoder, predictor, weight, bias, targets, frames, activation="tanh", mask=1, **options
):
    """The losses of a batch, and the four gradients of their sum."""
    encoder, predictor, weight = (
        np.nan_to_num(np.float64(x)) for x in (encoder, predictor, weight)
    )
    total = encoder[:, :, None] + predictor[:, None]
    hidden = np.tanh(total) if activation == "tanh" else total.clip(0)
    logits = hidden * mask @ weight.T + (0 if bias is None else bias)
    losses, gradient = of_batch(forward_backward, logits, targets, frames, **options)
    inner = gradient @ weight * mask * (1 - hidden**2 if activation == "tanh" else total > 0)
    outer = (
        np.einsum("btuv,btuh->vh", gradient, hidden * mask, optimize=True),
        gradient.sum((0, 1, 2)),
    )
    return losses, [inner.sum(2), inner.sum(1), *outer]


def converged(frames, labels, classes, margin, seed=0):
    """Logits whose right choice is `margin` above noise, and their target.

    As in a real model, some labels may come on either of two frames.
    """
    random = np.random.default_rng(seed)
    target = random.integers(1, classes, labels)
    times = 2 * np.sort(random.choice(frames // 2 - 1, labels, replace=False))
    logits = random.standard_normal((frames, labels + 1, classes), np.float32)
    logits[:, :, 0] += margin
    for u, (t, label) in enumerate(zip(times, target, strict=True)):
        logits[t + u % 2 :, u, 0] -= margin
        logits[t:, u, label] += margin
    return logits, target.tolist()


def trained_joiner(frames, labels, units, classes, margin, seed=0):
    """A ReLU joiner's four arrays for one utterance, which emits its target by `margin`."""
    random = np.random.default_rng(seed)
    target = random.permutation(np.arange(1, classes))[:labels]
    times = np.sort(random.choice(frames, labels, replace=False))
    encoder, predictor = (0.1 * random.standard_normal((n, units)) for n in (frames, labels + 1))
    weight, bias = 0.1 * random.standard_normal((classes, units)), np.zeros(classes)
    # Unit u fires in frame times[u], until its label has come.
    encoder[:, :labels], predictor[:, :labels] = 0, -np.tri(labels + 1, labels, -1)
    encoder[times, range(labels)], weight[target, range(labels)], bias[0] = 1, 2 * margin, margin
    arrays = [np.float32(each) for each in (encoder[None], predictor[None], weight, bias)]
    return arrays, target.tolist()


def relative_error(got, wanted):
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
