"""The `Models` protocol for PyTorch."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from xbackend._backends.torch_backend import arrays
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import BFLOAT16_BITS, HostArray

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def is_model(obj: object) -> bool:
    return isinstance(obj, nn.Module)


def _wrappers() -> tuple[Any, ...]:
    # Importing torch._dynamo takes seconds, and no compiled module exists before it.
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)
    return (*PARALLEL_WRAPPERS, compiled) if compiled else PARALLEL_WRAPPERS


def unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, _wrappers()):
        model = model.module if isinstance(model, PARALLEL_WRAPPERS) else model._orig_mod
    return model


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each layer with the prefix of its names, looking through wrappers at any depth."""
    pending, wrappers = [("", model)], _wrappers()
    while pending:
        prefix, layer = pending.pop()
        layer = unwrap(layer) if isinstance(layer, wrappers) else layer
        yield prefix, layer
        if children := layer._modules.items():
            pending += [(f"{prefix}{k}.", x) for k, x in reversed(list(children)) if x is not None]


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        prefix + name: parameter
        for prefix, layer in walk(model)
        for name, parameter in layer._parameters.items()
        if parameter is not None
    }


def buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        prefix + name: buffer
        for prefix, layer in walk(model)
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
    }


def plain_arrays(model: nn.Module) -> dict[str, torch.Tensor]:
    found = {}
    for prefix, layer in walk(model):
        unsaved = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
        for name, value in {**vars(layer), **unsaved}.items():
            if isinstance(value, torch.Tensor):
                found[prefix + name] = value
    return found


def shape_of(value: Any) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(value) else tuple(value.shape)


def dtype_of(value: torch.Tensor) -> str:
    return str(value.dtype).removeprefix("torch.")


def why_unwritable(value: torch.Tensor) -> str | None:
    if value.is_meta:
        return "it is on the meta device, which holds no data; call model.to_empty(device=...)"
    if value.layout != torch.strided:
        return "it is sparse; make it dense, or a buffer with persistent=False"
    return None


def place_of(value: torch.Tensor) -> tuple[str, int, tuple[int, ...], tuple[int, ...]] | None:
    if nn.parameter.is_lazy(value) or why_unwritable(value) or not value.numel():
        return None
    if 0 in value.stride() or not value.data_ptr():  # `assign` gives an expanded one new memory
        return None
    strides = tuple(step * value.element_size() for step in value.stride())
    return str(value.device), value.data_ptr(), tuple(value.shape), strides


def host_bits(value: torch.Tensor) -> HostArray:
    if value.dtype != torch.bfloat16:
        return arrays.to_numpy(value)
    return arrays.to_numpy(value.detach().view(torch.int16)).view(BFLOAT16_BITS)


def assign(model: nn.Module, values: Mapping[str, HostArray]) -> None:
    trained, saved = parameters(model), buffers(model)
    with torch.no_grad():
        for name, value in values.items():
            target = trained[name] if name in trained else saved[name]
            if nn.parameter.is_lazy(target):
                target.materialize(value.shape)
            # A tensor that was made in inference mode can be written only there.
            with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
                if 0 in target.stride():  # the elements of an expanded buffer share their memory
                    target.data = target.data.clone(memory_format=torch.contiguous_format)
                target.copy_(arrays.convert(value, CPU))


def move(model: nn.Module, device: Device) -> None:
    model.to(arrays.native_device(device))


def freeze(parameter: nn.Parameter) -> None:
    parameter.requires_grad = False
    parameter.grad = None


def is_frozen(parameter: nn.Parameter) -> bool:
    return not parameter.requires_grad
