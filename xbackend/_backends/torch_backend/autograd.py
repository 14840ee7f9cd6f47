"""An operation as a PyTorch autograd function."""

from collections.abc import Sequence
from typing import Any

import torch

from xbackend._backends.torch_backend.memory import memory_of
from xbackend._core.protocols.operations import Operation
from xbackend.errors import KernelError


def scaled(gradient: torch.Tensor, incoming: torch.Tensor, batch_axis: int) -> torch.Tensor:
    """From the gradient for an incoming one of 1, by PyTorch's own operations."""
    scale = incoming.reshape([-1 if axis == batch_axis else 1 for axis in range(gradient.ndim)])
    return torch.where(gradient == 0, gradient, gradient * scale).to(gradient.dtype)


class Loss(torch.autograd.Function):
    """Ties a loss that has been computed to the graph."""

    @staticmethod
    def forward(ctx: Any, computed: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        value, later, ctx.operation, ctx.call = computed
        ctx.save_for_backward(later.saved, *inputs)  # It then goes with the graph.
        ctx.later, later.saved = later, None
        return value

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        later, operation = ctx.later, ctx.operation
        later.saved, *inputs = ctx.saved_tensors
        if torch._C._has_storage(incoming):
            gradients = later.backward(inputs, incoming)
        elif len(inputs) > 1 and incoming.ndim:
            raise KernelError(
                f"{operation.name} takes a batch of incoming gradients only after a reduction. "
                "Call backward for each, or use torch.func.jacrev."
            )
        else:  # Under `is_grads_batched` it stands for several, which no kernel can read.
            ones = torch.ones(incoming.shape, dtype=incoming.dtype, device=incoming.device)
            axis = operation.batch_axis(ctx.call)
            gradients = [scaled(each, incoming, axis) for each in later.backward(inputs, ones)]
        later.saved = None
        return None, *final(operation, gradients, *inputs, incoming)


# What `Loss.apply` comes to outside `torch.func`. Finding that out is a tenth of a small call.
_apply = super(torch.autograd.Function, Loss).apply
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead


def with_autograd(operation: Operation, inputs: Sequence[torch.Tensor], call: Any) -> torch.Tensor:
    inputs = list(map(_unwrap_if_dead, inputs))
    value, later = operation.forward(inputs, call, True, memory_of(inputs[0]))
    return _apply((value, later, operation, call), *inputs)


class Gradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(operation: Operation, gradient: torch.Tensor, *sources: torch.Tensor) -> Any:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.operation = inputs[0]

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> Any:
        raise ctx.operation.second_derivative_error()


def final(
    operation: Operation, gradients: Sequence[torch.Tensor], *sources: torch.Tensor
) -> Sequence[torch.Tensor]:
    """The gradients, made to refuse a second derivative with respect to any of their `sources`.

    `once_differentiable` leaves out the inputs, and their second derivative then reads as 0.
    """
    if not torch.is_grad_enabled():
        return gradients
    return [Gradient.apply(operation, each.detach(), *sources) for each in gradients]
