"""The `BatchNorm` protocol for Chainer.

ChainerMN's MultiNodeBatchNormalization will not do: it replaces the user's links, takes the shares
to be of one size, and needs MPI.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer.functions.normalization import batch_normalization as native

from xbackend._backends.chainer_backend import probing
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import BatchStatistics
from xbackend.errors import ArgumentError, KernelError


class _Normalize:
    """The two passes of one call, which replace those of Chainer's own node.

    y = gamma * x̂ + beta, where x̂ = (x - mean) / std over the whole batch of N.
    dx = gamma / std * (dy - Σ dy / N - x̂ * Σ (dy * x̂) / N), with sums over the whole batch.
    """

    def __init__(
        self, node: native.BatchNormalization, layer: str, statistics: BatchStatistics
    ) -> None:
        self._layer, self._statistics = layer, statistics
        self._axis, self._eps = node.axis, node.eps
        self._momentum = None if node.running_mean is None else 1 - node.decay

    def forward(self, inputs: tuple[Array, Array, Array]) -> tuple[Array]:
        x, gamma, beta = inputs
        self._axis = axis = native._compute_axis(x.ndim, gamma.ndim, self._axis)
        self._shape = shape = [1 if at in axis else size for at, size in enumerate(x.shape)]
        wide = x.astype(np.result_type(x.dtype, gamma.dtype, np.float32), copy=False)
        count = x.size // gamma.size
        mean = wide.sum(axis) / max(count, 1)
        variance = ((wide - mean.reshape(shape)) ** 2).sum(axis) / max(count, 1)
        mean, variance, self._count = self._statistics.moments(
            self._layer, mean.ravel(), variance.ravel(), count, self._momentum
        )
        inverse_std = ((variance + self._eps) ** -0.5).reshape(shape)
        self._normalized = (wide - mean.reshape(shape)) * inverse_std
        self._gain, self._like = gamma.reshape(shape) * inverse_std, gamma
        y = gamma.reshape(shape) * self._normalized + beta.reshape(shape)
        return (y.astype(x.dtype, copy=False),)

    def backward(self, indexes: Any, incoming: tuple[chainer.Variable]) -> list[chainer.Variable]:
        if chainer.config.enable_backprop:
            raise KernelError(
                f"{self._layer} has no second derivative under sync_batch_norm=True. Leave that "
                "out, or use GroupNormalization there."
            )
        dy, normalized = incoming[0].array, self._normalized
        of_beta = dy.sum(self._axis, dtype=normalized.dtype).ravel()
        of_gamma = (dy * normalized).sum(self._axis).ravel()
        sums = self._statistics.gradient_sums(self._layer, np.concatenate([of_beta, of_gamma]))
        means = (sums / self._count).reshape(2, *self._shape)
        dx = self._gain * (dy - means[0] - normalized * means[1])
        like = self._like
        own = (each.reshape(like.shape).astype(like.dtype) for each in (of_gamma, of_beta))
        return [chainer.Variable(each) for each in (dx.astype(dy.dtype, copy=False), *own)]


class _Links(chainer.LinkHook):
    """Knows which of the model's links is running, and keeps the outputs of its BatchNorms."""

    name = "xbackend-sync-batch-norm"

    def __init__(self, model: chainer.Link) -> None:
        self._paths = {id(link): path for path, link in probing.layers(model).items()}
        self.path = ""
        self.outputs: list[chainer.Variable] = []

    def forward_preprocess(self, args: Any) -> None:
        self.path = self._paths.get(id(args.link), self.path)
        if isinstance(args.link, chainer.links.BatchRenormalization) and chainer.config.train:
            raise ArgumentError(
                f"sync_batch_norm cannot synchronise {self.path}, a BatchRenormalization. Use "
                "BatchNormalization there, or leave out sync_batch_norm."
            )

    def forward_postprocess(self, args: Any) -> None:
        if isinstance(args.link, chainer.links.BatchNormalization) and chainer.config.train:
            self.outputs.append(args.out)


class _Nodes(chainer.FunctionHook):
    name = "xbackend-sync-batch-norm"

    def __init__(self, links: _Links, statistics: BatchStatistics) -> None:
        self._links, self._statistics = links, statistics

    def forward_preprocess(self, function: Any, in_data: Any) -> None:
        if type(function) is native.BatchNormalization:
            passes = _Normalize(function, self._links.path, self._statistics)
            function.forward, function.backward = passes.forward, passes.backward


@contextlib.contextmanager
def synchronized(
    model: chainer.Link, statistics: BatchStatistics
) -> Iterator[list[chainer.Variable]]:
    """Hooks belong to the thread that enters them."""
    with _Links(model) as links, _Nodes(links, statistics):
        yield links.outputs


def is_normalization(layer: chainer.Link) -> bool:
    links = chainer.links
    return isinstance(layer, links.BatchNormalization | links.DecorrelatedBatchNormalization)


def running_statistics(model: chainer.Link, layer: str) -> tuple[Array, Array] | None:
    for name in filter(None, layer.split(".")):
        model = model[int(name)] if isinstance(model, chainer.ChainList) else getattr(model, name)
    if not isinstance(model, chainer.links.BatchNormalization):
        raise ArgumentError(
            f"sync_batch_norm cannot find the running statistics that {layer or 'the model'} gives "
            "to F.batch_normalization. Use a BatchNormalization link there."
        )
    return None if model.avg_mean is None else (model.avg_mean, model.avg_var)


def count_batch(model: chainer.Link, layer: str) -> None:
    """Chainer counts batches only while it fine-tunes."""


def thread_settings() -> Callable[[], None]:
    return functools.partial(_configure, dict(vars(chainer.config._local)))


def _configure(settings: dict[str, Any]) -> None:
    vars(chainer.config._local).update(settings)
