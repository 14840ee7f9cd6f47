"""The `BatchNorm` protocol for PyTorch.

PyTorch's SyncBatchNorm will not do: it runs only on GPUs, replaces the user's layers, and hangs
when a rank has no share. This follows its method, with native kernels, in each layer's own forward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from xbackend._backends.batch_norm_gradient import differentiable_gradients
from xbackend._backends.torch_backend.reducer import NoGradient
from xbackend._core.protocols.training import BatchStatistics, Moments


class _Total(torch.autograd.Function):
    """A sum over the members of a meeting. Its gradient is another such sum."""

    @staticmethod
    def forward(
        context: Any, sums: torch.Tensor, layer: str, statistics: BatchStatistics, meeting: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total, meeting = statistics.total(layer, meeting, sums)
        context.settings = layer, statistics, meeting
        return total, sums.new_zeros(())

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor, _: Any) -> tuple[torch.Tensor | None, ...]:
        return _total(incoming, *context.settings), None, None, None


def _total(sums: torch.Tensor, layer: str, statistics: BatchStatistics, meeting: int) -> Any:
    total, root = _Total.apply(sums, layer, statistics, meeting)
    statistics.roots.append(root)
    return total


class _Normalize(torch.autograd.Function):
    """y = weight * x̂ + bias, where x̂ = (x - mean) / std over the whole batch of N.

    dx = weight / std * (dy - Σ dy / N - x̂ * Σ (dy * x̂) / N), with sums over the whole batch.

    The second output is a root from which backward can reach this call, without holding y.
    """

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        settings: tuple[str, BatchStatistics, Moments, float],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        *_, moments, eps = context.settings = settings
        context.set_materialize_grads(False)
        context.save_for_backward(x, weight)
        y = functional.batch_norm(x, moments.mean, moments.variance, weight, bias, False, 0.0, eps)
        return y, weight.new_zeros(())

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor | None, _: Any) -> tuple[Any, ...]:
        x, weight = context.saved_tensors
        layer, statistics, moments, eps = context.settings
        mean, variance, count, meeting = moments
        per_channel = (1, -1, *[1] * (x.ndim - 2))
        if torch.is_grad_enabled():
            dx, of_weight, of_bias = differentiable_gradients(
                x.to(weight.dtype),
                (torch.zeros_like(x) if incoming is None else incoming).to(weight.dtype),
                scale := weight.view(per_channel),
                moments,
                eps,
                lambda each: each.sum_to_size(scale.shape),
                lambda own: (
                    _total(torch.cat(own).flatten(), layer, statistics, meeting)
                    .view(len(own), *scale.shape)
                    .unbind()
                ),
            )
            return dx.to(x.dtype), of_weight.flatten(), of_bias.flatten(), None
        inverse_std = (variance + eps).rsqrt()
        if has_gradient := incoming is not None and x.numel() > 0:
            # This is the gradient for fixed statistics. Their own part is subtracted below.
            dx, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward.default(
                incoming, x, weight, mean, variance, mean, inverse_std, False, eps, [True] * 3
            )
            sums = torch.cat([of_bias, of_weight])
        else:
            dx, of_weight, of_bias = torch.zeros_like(x), None, None
            sums = weight.new_zeros(2 * len(weight))
        sums, _ = statistics.total(layer, meeting, sums, has_gradient)
        if sums is None:
            return None, None, None, None
        shift, slope = (sums.view(2, -1) * (weight * inverse_std / count)).unbind()
        # The part of the statistics is an affine map of x, which this kernel takes in one pass.
        dx -= functional.batch_norm(x, mean, variance, slope, shift, False, 0.0, eps)
        return dx, of_weight, of_bias, None


class _Interception(torch.overrides.TorchFunctionMode):
    """Takes over a layer's call of `batch_norm`, and leaves the rest of its forward to it."""

    def __init__(self, layer: str, statistics: BatchStatistics) -> None:
        super().__init__()
        self._layer, self._statistics = layer, statistics

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not functional.batch_norm or not kwargs["training"]:
            return function(*args, **(kwargs or {}))
        (x, *running), statistics = args, self._statistics
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight, bias = (
            x.new_full(x.shape[1:2], default, dtype=dtype) if given is None else given.to(dtype)
            for given, default in ((kwargs["weight"], 1), (kwargs["bias"], 0))
        )
        if count := x.numel() // x.shape[1]:
            # A GPU's kernel widens half precision by itself.
            values = x.detach().to(dtype) if x.is_cpu else x.detach()
            own = torch.cat(torch.batch_norm_update_stats(values, None, None, 0.0)).to(dtype)
        else:
            own = x.new_zeros(2 * x.shape[1], dtype=dtype)
        is_repeat = torch._C._current_graph_task_id() != -1  # Backward is running.
        kept = None if running[0] is None else (running[0], running[1])
        moments = statistics.moments(self._layer, own, count, kept, kwargs["momentum"], is_repeat)
        settings = self._layer, statistics, moments, kwargs["eps"]
        y, root = _Normalize.apply(x, weight, bias, settings)
        statistics.roots.append(root)
        statistics.lacks_a_graph |= not torch.is_grad_enabled()
        return y


@functools.cache
def _uncompiled() -> Callable[..., Any]:
    """This is made on first use, because importing the compiler takes seconds."""

    @torch.compiler.disable
    def synchronized_batch_norm(mode: _Interception, own: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return own(*args, **kwargs)

    return synchronized_batch_norm


def synchronized(layer: nn.Module, path: str, statistics: BatchStatistics) -> Callable[..., Any]:
    own = layer.forward
    if type(layer).forward is nn.SyncBatchNorm.forward:
        own = functools.partial(_BatchNorm.forward, layer)
    return functools.partial(_uncompiled(), _Interception(path, statistics), own)


def explain(error: Exception) -> str | None:
    if type(error).__module__.startswith("torch._dynamo") and "synchronized_batch" in str(error):
        return "the replicas cannot meet inside one compiled graph. Compile without fullgraph=True"
    return None


def reaching(terms: Sequence[Any]) -> list[torch.Tensor]:
    attached = [each for each in terms if torch.is_tensor(each) and each.requires_grad]
    with torch.enable_grad():
        return [NoGradient.apply(*attached)] if attached else []


def _is_scripted_norm(layer: nn.Module) -> bool:
    """A subclass may have any name, and scripting keeps no other trace of its class."""
    is_scripted = isinstance(layer, torch.jit.ScriptModule)
    return is_scripted and (
        layer.original_name.startswith(("BatchNorm", "InstanceNorm"))
        or "num_batches_tracked" in layer._buffers
    )


def is_normalization(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) or _is_scripted_norm(layer)


def is_active(layer: nn.Module) -> bool:
    if isinstance(layer, _BatchNorm):
        return layer.training or layer.running_mean is None
    return _is_scripted_norm(layer) and layer.training and "Instance" not in layer.original_name


def why_unreachable(layer: nn.Module) -> str | None:
    return None if isinstance(layer, _BatchNorm) else "is scripted, and cannot be reached"


def synchronizes_itself(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm)


def running_statistics(layer: nn.Module) -> tuple[torch.Tensor, torch.Tensor] | None:
    mean = layer.running_mean
    return None if mean is None or nn.parameter.is_lazy(mean) else (mean, layer.running_var)


def update(
    running: Sequence[torch.Tensor], values: Sequence[torch.Tensor], momentum: float
) -> None:
    """As in the native kernel, this counts as no write for autograd."""
    for average, value in zip(running, values, strict=True):
        average.data.lerp_(value.to(average.dtype), momentum)


def count_batch(layer: nn.Module) -> None:
    if (count := layer.num_batches_tracked) is not None:
        count.add_(1)


def thread_settings() -> Callable[[], None]:
    """Each replica has a process of its own, so no thread is started."""
    return lambda: None
