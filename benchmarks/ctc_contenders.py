"""The CTC implementations that are compared. Each makes a function that runs loss and gradient."""

import functools
from dataclasses import dataclass, replace

import numpy as np

import xbackend as xb


@dataclass
class Batch:
    logits: np.ndarray  # (B, T, V)
    targets: np.ndarray
    input_lengths: np.ndarray
    target_lengths: np.ndarray

    @classmethod
    def random(cls, batch, frames, labels, classes, *, ragged=False):
        """Logits from N(0, 4). Ragged lengths are uniform from a quarter of the longest up."""
        random = np.random.default_rng(0)
        logits = 2 * random.standard_normal((batch, frames, classes), np.float32)
        shares = np.linspace(1, 0.25 if ragged else 1, batch)[random.permutation(batch)]
        return cls(
            logits,
            random.integers(1, classes, (batch, labels)),
            (shares * frames).astype(np.int64),
            (shares * labels).astype(np.int64),
        )

    @classmethod
    def converged(cls, batch, frames, labels, classes, margin):
        """Logits from N(0, 1), and `margin` more along one alignment of the target."""
        made = cls.random(batch, frames, labels, classes)
        made.logits /= 2
        random = np.random.default_rng(1)
        for logits, target in zip(made.logits, made.targets, strict=True):
            path = np.zeros(frames, int)
            starts = 3 * np.sort(random.choice(frames // 3, labels, replace=False))
            path[starts], path[starts[::2] + 1] = target, target[::2]
            logits[np.arange(frames), path] += margin
        return made

    @classmethod
    def awkward(cls, *shape):
        """The plain input, and by name some that are hard on a kernel's range."""
        plain = cls.random(*shape)
        plain.targets[:, :5] = range(1, 6)
        cases = {"plain": plain, "converged": cls.converged(*shape, margin=20)}

        def change(name, place, values):
            cases[name] = replace(plain, logits=plain.logits.copy())
            cases[name].logits[place] = values

        for mask in (-65504, -1e9, np.finfo(np.float32).min):
            change(f"a needed label at {mask:.3g}", np.s_[:, :, 1], mask)
        change("needed labels at -1e+30 and -3.4e+38", np.s_[:, :, 1:3], (-1e30, mask))
        masks = -65504, -1e9, -1e20, -1e30, mask
        change("five needed labels at -65504 to -3.4e+38", np.s_[:, :, 1:6], masks)
        change("20 frames of -1e9", np.s_[:, -20:], -1e9)
        for factor in (1e4, 1e30):
            change(f"logits times {factor:g}", ..., plain.logits * factor)
        plain = cases["float64, plain"] = replace(plain, logits=plain.logits.astype("f8"))
        masks = -1e9, -1e30, -1e100, -1e200, np.finfo(np.float64).min
        change("float64, five needed labels at -1e+09 to -1.8e+308", np.s_[:, :, 1:6], masks)
        return cases

    @property
    def rest(self):
        return self.targets, self.input_lengths, self.target_lengths


def torch_ctc(logits, *rest, function=None):
    import torch

    function = function or torch.nn.functional.ctc_loss
    return function(logits.log_softmax(2).transpose(0, 1), *rest, reduction="sum") / len(logits)


def on_torch(batch, loss_function):
    import torch

    logits = torch.tensor(batch.logits, requires_grad=True)
    rest = [torch.tensor(each) for each in batch.rest]

    def run():
        logits.grad = None
        loss = loss_function(logits, *rest)
        loss.backward()
        return loss, logits.grad

    return run


def xbackend_torch(batch):
    return on_torch(batch, xb.ctc_loss)


def torch_own(batch):
    return on_torch(batch, torch_ctc)


def xbackend_drop_in(batch):
    """PyTorch's own code after `install(torch=True)`."""
    return on_torch(
        batch, functools.partial(torch_ctc, function=xb.dropin.torch_functional.ctc_loss)
    )


def xbackend_chainer(batch):
    import chainer

    logits = chainer.Variable(batch.logits)

    def run():
        logits.cleargrad()
        loss = xb.ctc_loss(logits, *batch.rest)
        loss.backward()
        return loss, logits.grad

    return run


def chainer_own(batch):
    import chainer
    from chainer import functions

    logits = chainer.Variable(batch.logits)
    targets, *lengths = (each.astype(np.int32) for each in batch.rest)

    def run():
        logits.cleargrad()
        frames = functions.separate(logits, axis=1)
        loss = functions.connectionist_temporal_classification(frames, targets, 0, *lengths)
        loss.backward()
        return loss, logits.grad

    return run


def optax_jitted(batch):
    import jax
    import optax

    def padding(lengths, width):
        return (np.arange(width) >= lengths[:, None]).astype(np.float32)

    arguments = jax.device_put(
        (
            batch.logits,
            padding(batch.input_lengths, batch.logits.shape[1]),
            batch.targets.astype(np.int32),
            padding(batch.target_lengths, batch.targets.shape[1]),
        )
    )
    step = jax.jit(jax.value_and_grad(lambda *each: optax.ctc_loss(*each).mean()))
    return lambda: jax.block_until_ready(step(*arguments))


def xbackend_alignment(batch):
    return lambda: xb.ctc_align(batch.logits, *batch.rest)
