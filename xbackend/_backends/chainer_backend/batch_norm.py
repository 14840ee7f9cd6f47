"""The `BatchNorm` protocol for Chainer.

ChainerMN's MultiNodeBatchNormalization will not do: it replaces the user's links, takes the shares
to be of one size, and needs MPI.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable, functions, links
from chainer.functions.normalization import batch_normalization as native

from xbackend._backends.batch_norm_gradient import differentiable_gradients
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import BatchStatistics, Moments

_KINDS = links.BatchNormalization, links.DecorrelatedBatchNormalization
# This holds the link that is running on this thread, and where it gets its statistics.
_running: contextvars.ContextVar[tuple[str, BatchStatistics]] = contextvars.ContextVar("link")


class _Meeting(chainer.FunctionNode):
    """Its last output is a root from which backward can reach it.

    Chainer runs deeper nodes first, and the replicas' graphs may differ in depth. So each meeting
    takes the root of the one before as an input, and all replicas come back to them in one order.
    """

    def __init__(self, layer: str, statistics: BatchStatistics) -> None:
        self._layer, self._statistics = layer, statistics

    def attend(self, *inputs: Any) -> Variable:
        roots = self._statistics.roots
        result, root = self.apply((*inputs, *roots[-1:]))
        if root.creator_node is not None:
            roots.append(root)
        return result

    def _padded(self, *gradients: Variable | None) -> list[Variable | None]:
        return [*gradients, None][: len(self.inputs)]


class _Total(_Meeting):
    """A sum over the members of a meeting. Its gradient is another such sum."""

    def __init__(self, layer: str, statistics: BatchStatistics, meeting: int) -> None:
        super().__init__(layer, statistics)
        self._meeting = meeting

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        total, self._meeting = self._statistics.total(self._layer, self._meeting, inputs[0])
        self._zeros = np.zeros_like(total)
        return total, self._zeros[:1].reshape(())

    def backward(self, indexes: Any, incoming: tuple[Variable | None, ...]) -> list[Any]:
        own = self._zeros if incoming[0] is None else incoming[0]
        return self._padded(_Total(self._layer, self._statistics, self._meeting).attend(own))


class _Normalize(_Meeting):
    """y = gamma * x̂ + beta, where x̂ = (x - mean) / std over the whole batch of N.

    dx = gamma / std * (dy - Σ dy / N - x̂ * Σ (dy * x̂) / N), with sums over the whole batch.
    """

    def __init__(self, layer: str, statistics: BatchStatistics, stock: Any) -> None:
        super().__init__(layer, statistics)
        self._stock = stock  # Chainer's own node has the options.

    def check_type_forward(self, types: Any) -> None:
        self._stock.check_type_forward(type(types)(types[:3]))

    def _normalized(self, x: Array) -> tuple[Array, Array]:
        inverse_std = ((self._moments.variance + self._stock.eps) ** -0.5).reshape(self._shape)
        return (x - self._moments.mean.reshape(self._shape)) * inverse_std, inverse_std

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        (x, gamma, beta, *_), stock = inputs, self._stock
        self.retain_inputs((0, 1))
        self._axis = axis = native._compute_axis(x.ndim, gamma.ndim, stock.axis)
        self._shape = shape = [1 if at in axis else size for at, size in enumerate(x.shape)]
        wide = x.astype(np.result_type(x.dtype, gamma.dtype, np.float32), copy=False)
        count = x.size // gamma.size
        mean = wide.sum(axis) / max(count, 1)
        variance = ((wide - mean.reshape(shape)) ** 2).sum(axis) / max(count, 1)
        own = np.concatenate([mean.ravel(), variance.ravel()])
        running = None if stock.running_mean is None else (stock.running_mean, stock.running_var)
        self._moments: Moments = self._statistics.moments(
            self._layer, own, count, running, 1 - stock.decay, chainer.config.in_recomputing
        )
        y = gamma.reshape(shape) * self._normalized(wide)[0] + beta.reshape(shape)
        return y.astype(x.dtype, copy=False), np.zeros_like(own[:1]).reshape(())

    def _differentiable(self, x: Variable, gamma: Variable, dy: Variable) -> Sequence[Variable]:
        def over_replicas(own: Sequence[Variable]) -> Sequence[Variable]:
            node = _Total(self._layer, self._statistics, self._moments.meeting)
            total = node.attend(functions.stack(own).reshape(-1))
            return functions.separate(total.reshape(len(own), *self._shape))

        dtype = self._moments.mean.dtype
        wide = (functions.cast(each, dtype) for each in (x, dy, gamma.reshape(self._shape)))
        by_channel = functools.partial(functions.sum, axis=self._axis, keepdims=True)
        x, dy, scale = wide
        eps = self._stock.eps
        return differentiable_gradients(x, dy, scale, self._moments, eps, by_channel, over_replicas)

    def _plain(self, x: Array, gamma: Array, dy: Array, has_gradient: bool) -> Sequence[Any]:
        normalized, inverse_std = self._normalized(x)
        of_beta = dy.sum(self._axis, dtype=normalized.dtype).ravel()
        of_gamma = (dy * normalized).sum(self._axis).ravel()
        own, moments = np.concatenate([of_beta, of_gamma]), self._moments
        sums, _ = self._statistics.total(self._layer, moments.meeting, own, has_gradient)
        if sums is None:
            return None, None, None
        means = (sums / (moments.count or 1)).reshape(2, *self._shape)
        dx = gamma.reshape(self._shape) * inverse_std * (dy - means[0] - normalized * means[1])
        return [Variable(each) for each in (dx, of_gamma, of_beta)]

    def backward(self, indexes: Any, incoming: tuple[Variable | None, ...]) -> list[Any]:
        (x, gamma), has_gradient = self.get_retained_inputs(), incoming[0] is not None
        dy: Any = incoming[0] if has_gradient else Variable(np.zeros_like(x.array))
        if chainer.config.enable_backprop:
            gradients = self._differentiable(x, gamma, dy)
        else:
            gradients = self._plain(x.array, gamma.array, dy.array, has_gradient)
        return self._padded(
            *(
                None if each is None else functions.cast(each, like.dtype).reshape(like.shape)
                for each, like in zip(gradients, (x, gamma, gamma), strict=True)
            )
        )


@functools.cache
def _intercept() -> None:
    """Links look this function up at each call. Outside a synchronised one, it is Chainer's."""
    plain = functions.batch_normalization

    @functools.wraps(plain)
    def batch_normalization(x: Any, gamma: Any, beta: Any, **options: Any) -> Variable:
        if (link := _running.get(None)) is None:
            return plain(x, gamma, beta, **options)
        options = {"eps": 2e-5, "decay": 0.9, **options}
        running = (options.pop(name, None) for name in ("running_mean", "running_var"))
        stock = native.BatchNormalization(options.pop("eps"), *running, **options)
        return _Normalize(*link, stock).attend(x, gamma, beta)

    functions.batch_normalization = batch_normalization


def synchronized(layer: chainer.Link, path: str, statistics: BatchStatistics) -> Callable[..., Any]:
    _intercept()
    own = layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        token = _running.set((path, statistics))
        try:
            return own(*args, **kwargs)
        finally:
            _running.reset(token)

    return forward


def explain(error: Exception) -> None:
    """Nothing of Chainer's stands in the way."""


def reaching(terms: Sequence[Any]) -> list[Variable]:
    """Chainer's backward stops where there is no gradient."""
    return []


def is_normalization(layer: chainer.Link) -> bool:
    return isinstance(layer, _KINDS)


def is_active(layer: chainer.Link) -> bool:
    return isinstance(layer, _KINDS) and chainer.config.train


def why_unreachable(layer: chainer.Link) -> str | None:
    others = links.BatchRenormalization, links.DecorrelatedBatchNormalization
    return f"is a {type(layer).__name__}, which cannot be" if isinstance(layer, others) else None


def synchronizes_itself(layer: chainer.Link) -> bool:
    return False


def running_statistics(layer: chainer.Link) -> tuple[Array, Array] | None:
    return None if layer.avg_mean is None else (layer.avg_mean, layer.avg_var)


def update(running: Sequence[Array], values: Sequence[Array], momentum: float) -> None:
    for average, value in zip(running, values, strict=True):
        average *= 1 - momentum
        average += momentum * value.reshape(average.shape)


def count_batch(layer: chainer.Link) -> None:
    """Chainer counts batches only while it fine-tunes."""


def thread_settings() -> Callable[[], None]:
    return functools.partial(_configure, dict(vars(chainer.config._local)))


def _configure(settings: dict[str, Any]) -> None:
    vars(chainer.config._local).update(settings)
