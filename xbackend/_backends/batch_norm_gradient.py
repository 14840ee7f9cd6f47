"""The gradient of a synchronised BatchNorm, in operations that either autograd can follow."""

from collections.abc import Callable, Sequence

from xbackend._core.protocols import Array
from xbackend._core.protocols.training import Moments


def differentiable_gradients(
    x: Array,
    dy: Array,
    weight: Array,
    moments: Moments,
    eps: float,
    by_channel: Callable[[Array], Array],
    over_replicas: Callable[[Sequence[Array]], Sequence[Array]],
) -> tuple[Array, Array, Array]:
    """Those of x, the weight and the bias, for a second derivative.

    The statistics are taken again as functions of x, around their known mean. `by_channel` sums to
    the shape of `weight`, which broadcasts against x.
    """
    shifted = x - moments.mean.reshape(weight.shape)
    own = [by_channel(each) for each in (shifted, shifted * shifted, dy, dy * shifted)]
    mean, square, mean_dy, product = (each / (moments.count or 1) for each in over_replicas(own))
    inverse_std = (square - mean * mean + eps) ** -0.5
    normalized = (shifted - mean) * inverse_std
    slope = (product - mean * mean_dy) * inverse_std
    dx = weight * inverse_std * (dy - mean_dy - normalized * slope)
    return dx, by_channel(dy * normalized), own[2]
