"""The CTC loss as a PyTorch autograd function."""

import functools
from typing import Any

import torch

from xbackend._backends.torch_backend import gpu
from xbackend._core.protocols.ctc import LossArguments, Threads
from xbackend._ctc.forward_backward import GpuLoss, Kernel, for_device, on_host
from xbackend._ctc.loss import Objective, second_derivative_error

_threads = functools.cache(Threads)


def threads() -> Threads:
    return _threads(torch.get_num_threads(), True)


def forward(
    logits: torch.Tensor, call: LossArguments, want_gradient: bool
) -> tuple[torch.Tensor, Kernel]:
    """The loss, and the kernel that `backward` takes. On the CPU, logits are not half precision."""
    if logits.is_cpu:
        value, host = on_host(logits.numpy(force=True), call, want_gradient, threads())
        return torch.from_numpy(value), host
    device = for_device(Objective.of(logits.shape, call), gpu.memory(logits), logits)
    return device.forward(logits, want_gradient), device


def backward(kernel: Kernel, logits: torch.Tensor, incoming: torch.Tensor) -> torch.Tensor:
    if logits.is_cpu:
        scale = incoming.numpy(force=True) if incoming.ndim else incoming.item()
        return torch.from_numpy(kernel.backward(logits, scale))
    return kernel.backward(logits, incoming)


def scaled(gradient: torch.Tensor, incoming: torch.Tensor, layout: str) -> torch.Tensor:
    """From the gradient for an incoming one of 1, by PyTorch's own operations."""
    scale = incoming.reshape((1, -1, 1) if layout == "TBV" else (-1, 1, 1))
    return torch.where(gradient == 0, gradient, gradient * scale)


class CtcLoss(torch.autograd.Function):
    """Ties a loss that has been computed to the graph."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, computed: tuple[Any, Kernel, str]) -> Any:
        value, ctx.kernel, ctx.layout = computed
        if type(ctx.kernel) is GpuLoss:  # As a saved tensor, the workspace goes with the graph.
            ctx.save_for_backward(logits, ctx.kernel.exchange_workspace(None))
        else:
            ctx.save_for_backward(logits)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, *workspace = ctx.saved_tensors
        if workspace:
            ctx.kernel.exchange_workspace(*workspace)
        if torch._C._has_storage(incoming):
            gradient = backward(ctx.kernel, logits, incoming)
        else:  # Under `is_grads_batched` it stands for several, which no kernel can read.
            ones = torch.ones(incoming.shape, dtype=incoming.dtype, device=incoming.device)
            gradient = scaled(backward(ctx.kernel, logits, ones), incoming, ctx.layout)
        if workspace:
            ctx.kernel.exchange_workspace(None)
        return final(gradient, logits, incoming), None


# What `CtcLoss.apply` comes to outside `torch.func`. Finding that out is a tenth of a small call.
_apply = super(torch.autograd.Function, CtcLoss).apply
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def with_autograd(logits: torch.Tensor, call: LossArguments) -> torch.Tensor:
    logits = _unwrap_if_dead(logits)
    return _apply(logits, (*forward(logits, call, True), call.layout))


class CtcGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to keep, but `torch.func` requires this method."""

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> Any:
        raise second_derivative_error()


def final(gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    """The gradient, made to refuse a second derivative with respect to any of its `sources`.

    `once_differentiable` leaves out the logits, and their second derivative then reads as 0.
    """
    return CtcGradient.apply(gradient, *sources) if torch.is_grad_enabled() else gradient
