"""The CTC loss as a PyTorch autograd function."""

import functools
from typing import Any

import torch

from xbackend._backends.torch_backend import ctc_log_softmax, gpu
from xbackend._core.protocols.ctc import LossArguments, Threads
from xbackend._ctc.forward_backward import Kernel, for_device, on_host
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


class CtcLoss(torch.autograd.Function):
    """Ties a loss that has been computed to the graph."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, computed: tuple[torch.Tensor, Kernel]) -> Any:
        value, ctx.kernel = computed
        ctx.save_for_backward(logits)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        (logits,) = ctx.saved_tensors
        return final(backward(ctx.kernel, logits, incoming), logits, incoming), None


# What `CtcLoss.apply` comes to outside `torch.func`. Finding that out is a tenth of a small call.
_apply = super(torch.autograd.Function, CtcLoss).apply
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def with_autograd(logits: torch.Tensor, call: LossArguments) -> torch.Tensor:
    logits = _unwrap_if_dead(logits)
    computed = forward(logits, call, True)
    if not call.normalize:
        ctc_log_softmax.correct_rounding(logits)
    return _apply(logits, computed)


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
