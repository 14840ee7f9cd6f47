"""Inputs for the CTC tests, and ways to run them."""

import hypothesis
import numpy as np
from ctc.references import frames_needed
from hypothesis import strategies as st

import xbackend as xb
from xbackend._kernels.ctc import cpu
from xbackend._kernels.problem import Problem


def examples(count):
    """Settings that hold also where the suite's own profile is not loaded."""
    return hypothesis.settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def random_logits(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(dtype)


def random_targets(batch, count, classes, seed=0):
    return np.random.default_rng(seed).integers(1, classes, (batch, count))


def spoken_logits(target, frames, classes, margin, *, blank=0, seed=0):
    """(T, V) logits as a trained model gives them, and the path that they favour."""
    random = np.random.default_rng(seed)
    path = np.full(frames, blank)
    path[2 * np.sort(random.choice(frames // 2, len(target), replace=False))] = target
    logits = random.standard_normal((frames, classes), np.float32)
    logits[np.arange(frames), path] += margin
    return logits, path


def problem_of(targets, frame_counts, blank=0):
    return Problem(
        np.array(frame_counts, np.int32),
        np.array([len(target) for target in targets], np.int32),
        np.array([label for target in targets for label in target], np.int32),
        blank,
    )


def run_kernel(logits, target, blank=0):
    """The loss in float64 and the gradient of one utterance, with no framework."""
    losses, gradient = cpu.loss_and_gradient(
        logits[None], problem_of([target], [len(logits)], blank)
    )
    return losses[0], gradient[0]


def variable(backend, logits):
    """A leaf that shares the array's memory and strides."""
    if backend == "chainer":
        import chainer

        return chainer.Variable(logits)
    import torch

    return torch.from_numpy(logits).requires_grad_()


def backward(backend, loss, incoming=1.0):
    incoming = np.full(tuple(loss.shape), incoming, xb.to_numpy(loss).dtype)
    if backend == "chainer":
        loss.grad = incoming
        loss.backward()
    else:
        loss.backward(xb.asarray(incoming, like=loss), retain_graph=True)


def run_backend(backend, logits, *arguments, incoming=1.0, **options):
    """The loss and gradient through the public function and the framework's autograd."""
    leaf = variable(backend, logits)
    loss = xb.ctc_loss(leaf, *arguments, **options)
    backward(backend, loss, incoming)
    return xb.to_numpy(loss), xb.to_numpy(leaf.grad)


@st.composite
def tiny_utterances(draw, masks=False):
    """(logits, target, blank), small enough to list every path."""
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    classes = draw(st.sampled_from([2, 3, 5, 8, 17, 70]))
    blank = draw(st.integers(0, classes - 1))
    labels = [(blank + step) % classes for step in range(1, min(classes, 3))]
    target = draw(st.lists(st.sampled_from(labels), max_size=3))
    frames = draw(st.integers(frames_needed(target), 6))
    logits = random_logits(frames, classes, dtype=dtype, seed=draw(st.integers(0, 999)))
    logits *= draw(st.sampled_from([0, 1, 1, 10, 60]))
    logits += draw(st.sampled_from([0, 0, -300, 500]))
    sizes = [-150, -1e4, -21990, -22010, -1e5, -1e9, -1e30, np.finfo(dtype).min, -np.inf]
    for _ in range(draw(st.integers(1, 3)) if masks and frames else 0):
        first = draw(st.integers(0, frames - 1))
        rows = draw(st.sampled_from([slice(None), slice(first, None), first]))
        logits[rows, draw(st.sampled_from([blank, *labels]))] = draw(st.sampled_from(sizes))
    hypothesis.assume(np.isfinite(logits).any(axis=1).all())
    return logits, target, blank


@st.composite
def utterances(draw):
    """(logits, target, blank), across the widths of the vectors and the lengths of the segments."""
    dtype = draw(st.sampled_from([np.float32, np.float32, np.float64]))
    classes = draw(st.sampled_from([2, 3, 4, 7, 8, 9, 16, 28, 33, 100, 300]))
    blank = draw(st.integers(0, classes - 1))
    count = draw(st.integers(0, 40) | st.integers(0, 260))
    seed = draw(st.integers(0, 999))
    target = ((random_targets(1, count, classes, seed)[0] + blank) % classes).tolist()
    frames = max(1, frames_needed(target) + draw(st.integers(0, 20) | st.integers(0, 400)))
    logits = random_logits(frames, classes, dtype=dtype, seed=seed)
    logits *= draw(st.sampled_from([0, 0.1, 1, 1, 8, 40]))
    if frames >= 2 * count + 2 and draw(st.booleans()):
        logits += spoken_logits(target, frames, classes, 20, blank=blank, seed=seed)[0]
    return logits, target, blank


@st.composite
def short_utterances(draw):
    """(logits, target, blank) for the short kernel, with many repeats and few frames to spare."""
    classes = draw(st.sampled_from([2, 3, 7, 12, 16, 17, 28, 32]))
    blank = draw(st.integers(0, classes - 1))
    count = draw(st.sampled_from([1, 4, 8, 9, 16, 17, 32]) | st.integers(1, 95))
    seed, used = draw(st.integers(0, 999)), min(classes, draw(st.sampled_from([2, 3, 32])))
    target = ((random_targets(1, count, used, seed)[0] + blank) % classes).tolist()
    frames = min(195, frames_needed(target) + draw(st.integers(0, 17) | st.integers(0, 190)))
    logits = random_logits(frames, classes, seed=seed) * draw(st.sampled_from([0, 0.5, 1, 3]))
    logits[:, blank] += draw(st.sampled_from([0, 0, 8]))
    if frames >= 2 * count + 2 and draw(st.booleans()):
        logits += spoken_logits(target, frames, classes, 12, blank=blank, seed=seed)[0]
    return logits, target, blank
