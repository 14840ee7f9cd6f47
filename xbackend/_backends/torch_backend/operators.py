"""Each operation as a custom operator, which `torch.compile` and `torch.func` call untraced.

An operator takes the inputs and then the call's fields, with `want_gradient` before those that have
defaults. It returns the loss and one tensor for the backward pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from xbackend._backends.torch_backend import autograd
from xbackend._backends.torch_backend.memory import memory_of
from xbackend._core.protocols.operations import OPERATIONS, Operation
from xbackend._operations.arguments import is_list_of_rows

# The targets are read on the host, which a CUDA graph cannot replay.
_UNSAFE = getattr(torch.Tag, "cudagraph_unsafe", None)
_TYPES: dict[Any, str] = {
    Any: "Tensor?",
    int: "SymInt",
    bool: "bool",
    str: "str",
    float: "float",
    float | None: "float?",
    Sequence[int] | None: "SymInt[]?",
}

in_transform = torch._C._are_functorch_transforms_active


class _Operator:
    def __init__(self, operation: Operation) -> None:
        self._operation, fields = operation, operation.call.__annotations__
        self._count, defaults = len(operation.inputs), operation.call._field_defaults
        self._required = len(fields) - len(defaults)
        self._is_tensor = [kind is Any for kind in fields.values()][1:]
        rest = [
            f"{_TYPES[kind]} {name}" + (f"={defaults[name]!r}" if name in defaults else "")
            for name, kind in fields.items()
        ]
        rest[0] = "Tensor[] targets, bool rows"
        rest.insert(self._required, "bool want_gradient")
        schema = ", ".join([*(f"Tensor {name}" for name in operation.inputs), *rest])
        self.forward = _define(operation.name, schema, 2, self._run, self._shapes)
        torch.library.register_autograd(self.forward, self.backward, setup_context=self.keep)
        if operation.resume:
            schema, name = f"Tensor saved, Tensor incoming, {schema}", f"{operation.name}_backward"
            self._backward = _define(name, schema, self._count, self._resume, self._gradient_shapes)

    def pack(self, call: Any, want_gradient: bool) -> tuple[Any, ...]:
        rows = is_list_of_rows(call.targets)
        targets = [_tensor(each) for each in (call.targets if rows else [call.targets])]
        pairs = zip(call[1:], self._is_tensor, strict=True)
        rest = [_tensor(each) if is_tensor else each for each, is_tensor in pairs]
        place = self._required - 1
        return targets, rows, *rest[:place], want_gradient, *rest[place:]

    def _unpack(self, given: Sequence[Any]) -> tuple[Sequence[torch.Tensor], Any, bool]:
        """PyTorch leaves out the last arguments that are at their defaults."""
        targets, rows, *rest = given[self._count :]
        want_gradient = rest.pop(self._required - 1)
        call = self._operation.call(list(targets) if rows else targets[0], *rest)
        return given[: self._count], call, want_gradient

    def _run(self, *given: Any) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, call, want_gradient = self._unpack(given)
        value, later = self._operation.forward(inputs, call, want_gradient, memory_of(inputs[0]))
        if not want_gradient:
            return value, value.new_empty(0)
        if self._operation.resume:
            return value, later.saved
        return value, later.backward(inputs, torch.ones_like(value))[0].contiguous()

    def _shapes(self, *given: Any) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, call, want_gradient = self._unpack(given)
        is_double = any(each.dtype == torch.float64 for each in inputs)
        empty = functools.partial(
            inputs[0].new_empty, dtype=torch.double if is_double else torch.float
        )
        value, saved = self._operation.shapes([each.shape for each in inputs], call)
        return empty(value), empty(saved if want_gradient else [0])

    def _resume(self, saved: torch.Tensor, incoming: torch.Tensor, *given: Any) -> Any:
        inputs, call, _ = self._unpack(given)
        assert self._operation.resume is not None
        later = self._operation.resume(inputs, call, memory_of(inputs[0]))
        later.saved = saved.contiguous()
        return _results([each.contiguous() for each in later.backward(inputs, incoming)])

    def _gradient_shapes(self, saved: torch.Tensor, incoming: torch.Tensor, *given: Any) -> Any:
        return _results([each.new_empty(each.shape) for each in given[: self._count]])

    def keep(self, ctx: Any, inputs: Sequence[Any], output: tuple[Any, Any]) -> None:
        ctx.save_for_backward(output[1], *inputs[: self._count])
        ctx.mark_non_differentiable(output[1])
        ctx.rest = inputs[self._count :]

    def gradients(self, ctx: Any, incoming: torch.Tensor) -> Sequence[torch.Tensor]:
        saved, *inputs = ctx.saved_tensors
        if self._operation.resume:
            with torch.no_grad():
                found = self._backward(saved, incoming, *inputs, *ctx.rest)
            gradients = found if self._count > 1 else [found]
        else:
            call = self._unpack([*inputs, *ctx.rest])[1]
            gradients = [autograd.scaled(saved, incoming, self._operation.batch_axis(call))]
        return autograd.final(self._operation, gradients, *inputs)

    def backward(self, ctx: Any, incoming: torch.Tensor, _: Any) -> tuple[Any, ...]:
        others = ctx.needs_input_grad[self._count :]
        return *self.gradients(ctx, incoming), *tree_map(lambda _: None, tuple(others))


def _results(tensors: list[torch.Tensor]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def _define(name: str, arguments: str, results: int, run: Any, shapes: Any) -> Any:
    qualified, tags = f"xbackend::{name}", () if _UNSAFE is None else (_UNSAFE,)
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * results)})"
    torch.library.define(qualified, schema, tags=tags)
    operator = getattr(torch.ops.xbackend, name).default

    def run_mapped(info: Any, axes: tuple[Any, ...], *given: Any) -> Any:
        """Under `vmap` each entry is a batch of its own, with its own reduction."""

        def entry(index: int) -> Any:
            return tree_map(
                lambda x, axis: x if axis is None else x.select(axis, index), given, axes
            )

        each = [operator(*entry(index)) for index in range(info.batch_size)]
        return tree_map(lambda *parts: torch.stack(parts), *each), (
            0,
        ) * results if results > 1 else 0

    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, shapes)
    torch.library.register_vmap(qualified, run_mapped)
    return operator


_OPERATORS = {each.name: _Operator(each) for each in OPERATIONS}


class _Transformed(torch.autograd.Function):
    """`torch.func` cannot use an operator's own autograd, so this repeats it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, rest: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        return _OPERATORS[name].forward(*inputs, *rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        ctx.operator = _OPERATORS[inputs[0]]
        ctx.operator.keep(ctx, (*inputs[2:], *inputs[1]), output)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor, unused: Any) -> tuple[Any, ...]:
        return None, None, *ctx.operator.gradients(ctx, incoming)


def _tensor(given: Any) -> torch.Tensor | None:
    if given is None or isinstance(given, torch.Tensor):
        return given
    if not isinstance(given, (list, tuple)):
        return torch.as_tensor(given)
    if any(isinstance(each, torch.Tensor) for each in given):
        return torch.stack([torch.as_tensor(each) for each in given])
    return torch.tensor(given)


def apply(operation: Operation, inputs: Sequence[torch.Tensor], call: Any) -> torch.Tensor:
    # Under `vmap`, a tensor does not tell whether the one that it wraps requires a gradient.
    wanted = in_transform() or any(each.requires_grad for each in inputs)
    operator = _OPERATORS[operation.name]
    rest = operator.pack(call, wanted and torch.is_grad_enabled())
    if in_transform():
        return _Transformed.apply(operation.name, rest, *inputs)[0]
    return operator.forward(*inputs, *rest)[0]


def gradient(operation: Operation, logits: torch.Tensor, call: Any) -> torch.Tensor:
    operator = _OPERATORS[operation.name]
    return operator.forward(logits, *operator.pack(call, True))[1]
