"""The `Ctc` protocol for PyTorch."""

from typing import Any

import torch

from xbackend._backends.torch_backend import arrays
from xbackend._core import registry
from xbackend._core.protocols import HostArray
from xbackend._kernels import arguments, cpu
from xbackend._kernels.objective import (
    DeviceLoss,
    HostLoss,
    Objective,
    Request,
    second_derivative_error,
)

_HALF = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALF)


def team() -> cpu.Team:
    return cpu.Team(torch.get_num_threads(), shares_openmp=True)


def check_dtype(logits: torch.Tensor) -> None:
    if logits.dtype not in _FLOATS:
        raise arguments.wrong_dtype(logits.dtype)


def forward(
    logits: torch.Tensor, request: Request, want_gradient: bool
) -> tuple[torch.Tensor, HostLoss | DeviceLoss]:
    """The loss, and the kernel that `backward` takes. On the CPU, logits are not half precision."""
    objective = Objective.of(logits.shape, request)
    if logits.is_cpu:
        host = HostLoss(objective, team())
        return torch.from_numpy(host.forward(logits.numpy(force=True), want_gradient)), host
    device = DeviceLoss(objective, registry.part("pytorch", "ctc_gpu"))
    return device.forward(logits.detach(), want_gradient), device


def backward(
    kernel: HostLoss | DeviceLoss, logits: torch.Tensor, incoming: torch.Tensor
) -> torch.Tensor:
    if isinstance(kernel, HostLoss):
        return torch.from_numpy(
            kernel.backward(logits.numpy(force=True), incoming.numpy(force=True))
        )
    return kernel.backward(logits.detach(), incoming.detach().expand(kernel.batch))


class CtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, request: Request) -> torch.Tensor:
        value, ctx.kernel = forward(logits, request, True)
        ctx.save_for_backward(logits)
        return value

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor, None]:
        (logits,) = ctx.saved_tensors
        run = CtcGradient.apply if torch.is_grad_enabled() else backward
        return run(ctx.kernel, logits, incoming), None


class CtcGradient(torch.autograd.Function):
    """Depends on the logits, unlike `once_differentiable`, so a second derivative must meet it."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Any, logits: torch.Tensor, incoming: torch.Tensor
    ) -> torch.Tensor:
        return backward(kernel, logits, incoming)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> Any:
        raise second_derivative_error()


def loss(logits: torch.Tensor, request: Request) -> torch.Tensor:
    check_dtype(logits)
    if logits.dtype in _HALF and logits.is_cpu:
        logits = logits.float()
    if logits.requires_grad and torch.is_grad_enabled():
        return CtcLoss.apply(logits, request)
    return forward(logits, request, False)[0]


def best_classes(logits: torch.Tensor) -> tuple[HostArray, HostArray]:
    check_dtype(logits)
    peaks, classes = logits.detach().max(dim=2)
    return arrays.to_numpy(classes), arrays.to_numpy(peaks)
