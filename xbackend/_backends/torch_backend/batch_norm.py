"""The `BatchNorm` protocol for PyTorch.

PyTorch's SyncBatchNorm will not do: it runs only on GPUs, replaces the user's layers, and hangs
when a rank has no share. This follows its method, with native kernels, in each layer's own forward.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from xbackend._backends.torch_backend import models
from xbackend._core.protocols.training import BatchStatistics
from xbackend.errors import ArgumentError, KernelError


class _Normalize(torch.autograd.Function):
    """y = weight * x̂ + bias, where x̂ = (x - mean) / std over the whole batch of N.

    dx = weight / std * (dy - Σ dy / N - x̂ * Σ (dy * x̂) / N), with sums over the whole batch.
    """

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        layer: str,
        statistics: BatchStatistics,
        momentum: float | None,
        eps: float,
    ) -> torch.Tensor:
        count = x.numel() // x.shape[1]
        if count:
            mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        else:
            mean = variance = torch.zeros_like(weight)
        local = mean.to(weight.dtype), variance.to(weight.dtype)
        mean, variance, count = statistics.moments(layer, *local, count, momentum)
        context.save_for_backward(x, weight, mean, variance)
        context.settings = layer, statistics, count, eps
        return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, variance = context.saved_tensors
        layer, statistics, count, eps = context.settings
        if torch.is_grad_enabled():
            raise KernelError(
                f"{layer} has no second derivative under sync_batch_norm=True. Leave that out, or "
                "use GroupNorm there."
            )
        inverse_std = (variance + eps).rsqrt()
        direct, of_weight, of_bias = x, torch.zeros_like(weight), torch.zeros_like(weight)
        if x.numel():
            # This is the gradient for fixed statistics. Their own part is subtracted below.
            direct, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                incoming, x, weight, mean, variance, mean, inverse_std, False, eps, [True] * 3
            )
        sums = statistics.gradient_sums(layer, torch.cat([of_bias, of_weight]))
        shift, slope = sums.view(2, -1) * (weight * inverse_std / count)
        per_channel = (-1, *[1] * (x.ndim - 2))
        correction = torch.addcmul(
            shift.view(per_channel),
            x - mean.view(per_channel),
            (slope * inverse_std).view(per_channel),
        )
        return (direct - correction).to(x.dtype), of_weight, of_bias, None, None, None, None


class _Interception(torch.overrides.TorchFunctionMode):
    """Takes over a layer's call of `batch_norm`, and leaves the rest of its forward to it."""

    def __init__(self, layer: str, statistics: BatchStatistics, outputs: list[Any]) -> None:
        super().__init__()
        self._layer, self._statistics, self._outputs = layer, statistics, outputs

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not functional.batch_norm or not kwargs["training"]:
            return function(*args, **(kwargs or {}))
        x, running_mean, _ = args
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight, bias = (
            x.new_full(x.shape[1:2], default, dtype=dtype) if given is None else given.to(dtype)
            for given, default in ((kwargs["weight"], 1), (kwargs["bias"], 0))
        )
        momentum = None if running_mean is None else kwargs["momentum"]
        y = _Normalize.apply(
            x, weight, bias, self._layer, self._statistics, momentum, kwargs["eps"]
        )
        self._outputs.append(y)
        return y


@functools.cache
def _intercepted() -> Callable[..., Any]:
    """This is made on first use, because importing the compiler takes seconds."""

    @torch.compiler.disable
    def forward(mode: _Interception, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with mode:
            return own(*args, **kwargs)

    return forward


@contextlib.contextmanager
def synchronized(model: nn.Module, statistics: BatchStatistics) -> Iterator[list[torch.Tensor]]:
    outputs: list[torch.Tensor] = []
    before: dict[nn.Module, Any] = {}
    try:
        for prefix, layer in models.walk(model):
            path = prefix[:-1]
            if isinstance(layer, torch.jit.ScriptModule) and "BatchNorm" in layer.original_name:
                raise ArgumentError(
                    f"sync_batch_norm cannot reach {path}, which is scripted. Pass the model "
                    "without torch.jit."
                )
            if isinstance(layer, _BatchNorm) and layer not in before:
                before[layer], own = vars(layer).get("forward"), layer.forward
                if type(layer).forward is nn.SyncBatchNorm.forward:
                    own = functools.partial(_BatchNorm.forward, layer)
                mode = _Interception(path, statistics, outputs)
                vars(layer)["forward"] = functools.partial(_intercepted(), mode, own)
        yield outputs
    finally:
        for layer, forward in before.items():
            vars(layer).pop("forward")
            if forward is not None:
                vars(layer)["forward"] = forward


def is_normalization(layer: nn.Module) -> bool:
    name = layer.original_name if isinstance(layer, torch.jit.ScriptModule) else ""
    return isinstance(layer, _NormBase) or name.startswith(("BatchNorm", "InstanceNorm"))


def _layer(model: nn.Module, path: str) -> nn.Module:
    for name in filter(None, path.split(".")):
        model = models.unwrap(model._modules[name])
    return model


def running_statistics(model: nn.Module, layer: str) -> tuple[torch.Tensor, torch.Tensor] | None:
    found = _layer(model, layer)
    if found.running_mean is None or nn.parameter.is_lazy(found.running_mean):
        return None
    return found.running_mean, found.running_var


def count_batch(model: nn.Module, layer: str) -> None:
    if (count := _layer(model, layer).num_batches_tracked) is not None:
        count.add_(1)


def thread_settings() -> Callable[[], None]:
    """Each replica has a process of its own, so no thread is started."""
    return lambda: None
