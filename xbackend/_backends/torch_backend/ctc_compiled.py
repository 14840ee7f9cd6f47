"""The loss as one custom operator, which `torch.compile` and `torch.func` call and do not trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from xbackend._backends.torch_backend import ctc_autograd
from xbackend._core.protocols.ctc import LossArguments
from xbackend._ctc.arguments import is_list_of_rows

# The targets are read on the host, which a CUDA graph cannot replay.
_UNSAFE = getattr(torch.Tag, "cudagraph_unsafe", None)
_NAME = "xbackend::ctc_loss"

torch.library.define(
    _NAME,
    "(Tensor logits, Tensor[] targets, bool rows, Tensor? input_lengths, Tensor? target_lengths, "
    "SymInt blank, str layout, str reduction, str infeasible, SymInt ignore_id, bool want_gradient,"
    " bool normalize=True, bool posteriors=False, bool as_pytorch=False) -> (Tensor, Tensor)",
    tags=() if _UNSAFE is None else (_UNSAFE,),
)


def _unpack(targets: Sequence[torch.Tensor], rows: bool, *rest: Any) -> tuple[LossArguments, bool]:
    """The operator's arguments after the logits. PyTorch leaves out those at their defaults."""
    return LossArguments(list(targets) if rows else targets[0], *rest[:7], *rest[8:]), rest[7]


def _run(logits: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and its gradient for an incoming gradient of 1 (or the posteriors)."""
    call, want_gradient = _unpack(*rest)
    value, kernel = ctc_autograd.forward(logits, call, want_gradient)
    if not want_gradient:
        return value, logits.new_empty(0)
    return value, ctc_autograd.backward(kernel, logits, torch.ones_like(value)).contiguous()


def _shapes(logits: torch.Tensor, *rest: Any) -> Any:
    call, want_gradient = _unpack(*rest)
    per_utterance = call.reduction == "none" and logits.ndim == 3
    value = logits.new_empty([logits.shape[call.layout == "TBV"]] if per_utterance else [])
    return value, logits.new_empty(logits.shape if want_gradient else [0])


def _run_mapped(info: Any, axes: tuple[Any, ...], *given: Any) -> Any:
    """Under `vmap` each entry is a batch of its own, with its own reduction."""

    def entry(index: int) -> Any:
        return tree_map(lambda x, axis: x if axis is None else x.select(axis, index), given, axes)

    results = [torch.ops.xbackend.ctc_loss(*entry(index)) for index in range(info.batch_size)]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)


def _keep_gradient(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.layout = inputs[6]
    ctx.rows = len(inputs[1])


def _backward(ctx: Any, incoming: torch.Tensor, _: Any) -> tuple[Any, ...]:
    logits, gradient = ctx.saved_tensors
    scaled = ctc_autograd.scaled(gradient, incoming, ctx.layout)
    others = [None] * (len(ctx.needs_input_grad) - 2)
    return ctc_autograd.final(scaled, logits), [None] * ctx.rows, *others


torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _shapes)
torch.library.register_autograd(_NAME, _backward, setup_context=_keep_gradient)
torch.library.register_vmap(_NAME, _run_mapped)

in_transform = torch._C._are_functorch_transforms_active


class _Transformed(torch.autograd.Function):
    """`torch.func` cannot use an operator's own autograd, so this repeats it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: torch.Tensor, rest: tuple[Any, ...]) -> Any:
        return torch.ops.xbackend.ctc_loss(logits, *rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, Any], output: tuple[Any, Any]) -> None:
        _keep_gradient(ctx, (inputs[0], *inputs[1]), output)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor, unused: Any) -> tuple[torch.Tensor, None]:
        return _backward(ctx, incoming, unused)[0], None


def _tensor(given: Any) -> torch.Tensor | None:
    if given is None or isinstance(given, torch.Tensor):
        return given
    if not isinstance(given, (list, tuple)):
        return torch.as_tensor(given)
    if any(isinstance(each, torch.Tensor) for each in given):
        return torch.stack([torch.as_tensor(each) for each in given])
    return torch.tensor(given)


def run(logits: torch.Tensor, call: LossArguments) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and its gradient if autograd may want it, or the posteriors."""
    rows = is_list_of_rows(call.targets)
    targets = [_tensor(each) for each in (call.targets if rows else [call.targets])]
    lengths = _tensor(call.input_lengths), _tensor(call.target_lengths)
    options = call.blank, call.layout, call.reduction, call.infeasible, call.ignore_id
    # Under `vmap`, a tensor does not tell whether the one that it wraps requires a gradient.
    differentiable = (logits.requires_grad or in_transform()) and torch.is_grad_enabled()
    modes = differentiable or call.posteriors, call.normalize, call.posteriors, call.as_pytorch
    rest = targets, rows, *lengths, *options, *modes
    if in_transform() and not call.posteriors:
        return _Transformed.apply(logits, rest)
    return torch.ops.xbackend.ctc_loss(logits, *rest)
