"""The CTC loss as a PyTorch autograd function."""

import functools
from typing import Any

import torch

from xbackend._backends.torch_backend import ctc_log_softmax, gpu
from xbackend._core.protocols.ctc import Threads
from xbackend._ctc.loss import HostLoss, Kernel, Objective, for_device, second_derivative_error

_threads = functools.cache(Threads)


def threads() -> Threads:
    return _threads(torch.get_num_threads(), True)


def forward(
    logits: torch.Tensor, objective: Objective, want_gradient: bool
) -> tuple[torch.Tensor, Kernel]:
    """The loss, and the kernel that `backward` takes. On the CPU, logits are not half precision."""
    if logits.is_cpu:
        host = HostLoss(objective, threads())
        return torch.from_numpy(host.forward(logits.numpy(force=True), want_gradient)), host
    device = for_device(objective, gpu.memory(logits), logits)
    return device.forward(logits, want_gradient), device


def backward(kernel: Kernel, logits: torch.Tensor, incoming: torch.Tensor) -> torch.Tensor:
    if isinstance(kernel, HostLoss):
        scale = incoming.numpy(force=True) if incoming.ndim else incoming.item()
        again = logits.numpy(force=True) if kernel.needs_logits else None
        return torch.from_numpy(kernel.backward(again, scale))
    return kernel.backward(logits, incoming)


class CtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, objective: Objective) -> torch.Tensor:
        value, ctx.kernel = forward(logits, objective, True)
        ctx.save_for_backward(logits)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        (logits,) = ctx.saved_tensors
        return final(backward(ctx.kernel, logits, incoming), logits, incoming), None


# What `CtcLoss.apply` comes to outside `torch.func`. Finding that out is a tenth of a small call.
_apply = super(torch.autograd.Function, CtcLoss).apply
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def with_autograd(logits: torch.Tensor, objective: Objective) -> torch.Tensor:
    if not objective.problem.normalize:
        ctc_log_softmax.correct_rounding(logits)
    return _apply(_unwrap_if_dead(logits), objective)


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
