"""The `Ctc` protocol for PyTorch."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.forward_ad import unpack_dual

from xbackend._backends.torch_backend import arrays, ctc_autograd, ctc_compiled
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.ctc import LossArguments
from xbackend._ctc import arguments, decoding

_HALF = (torch.float16, torch.bfloat16)
_INDICES = {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
_FLOATS = (torch.float32, torch.float64, *_HALF)
_RECORDING = torch._C._TorchDispatchModeKey.PROXY

threads = ctc_autograd.threads


def takes(kind: type) -> bool:
    return issubclass(kind, torch.Tensor)


def fetch(objects: list[Any]) -> list[Any]:
    fetched = list(objects)
    away: list[torch.Tensor] = []
    for index, each in enumerate(objects):
        if isinstance(each, torch.Tensor):
            if each.dtype not in _INDICES:
                fetched[index] = arrays.to_numpy(each)
            elif each.is_cpu or (away and each.device != away[0].device):
                fetched[index] = each.numpy(force=True)
            else:
                away.append(each)
    if not away:
        return fetched
    joined = torch.cat([each.reshape(-1) for each in away]) if len(away) > 1 else away[0].flatten()
    return arguments.with_parts(fetched, away, arrays.to_numpy(joined))


def _check_dtype(logits: torch.Tensor) -> None:
    if logits.dtype not in _FLOATS:
        raise arguments.wrong_dtype(logits.dtype)


def _prepared(logits: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The logits as a kernel takes them, and whether they may lack data of their own.

    The loss must then be one opaque operator.
    """
    traced = torch.compiler.is_compiling() or torch._C._is_tracing() or ctc_compiled.in_transform()
    # PyTorch 2.7 traces the installed drop-in without saying that it is compiling.
    traced = traced or (type(logits) is not torch.Tensor and is_fake(logits))
    traced = traced or torch._C._get_dispatch_mode(_RECORDING) is not None  # That is `make_fx`.
    if logits.dtype is not torch.float32:
        _check_dtype(logits)
        # A gradient that is made before its scale is known would underflow in half precision.
        if logits.dtype in _HALF and (logits.is_cpu or traced):
            logits = logits.float()
    return logits, traced


def has_no_kernel(logits: torch.Tensor) -> bool:
    """Whether only PyTorch's operator can serve: there is no data, or no Python at the replay."""
    if torch.compiler.is_compiling():
        return False
    if torch._C._is_tracing():  # The trace must run where there is no Python.
        return logits.dtype not in _HALF
    if logits.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    if type(logits) is torch.Tensor:
        return not logits.is_cpu and logits.device.type in ("meta", "xla", "lazy")
    is_wrapper = type(logits).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_wrapper = is_wrapper and (logits.is_cpu or logits.is_cuda)
    return (is_wrapper or logits.is_meta) and not is_fake(logits)


def loss(logits: torch.Tensor, call: LossArguments) -> torch.Tensor:
    logits, traced = _prepared(logits)
    if traced:
        return ctc_compiled.run(logits, call)[0]
    differentiable = logits.requires_grad and torch.is_grad_enabled()
    # The function refuses a forward-mode tangent, which would otherwise be dropped in silence.
    if differentiable or unpack_dual(logits).tangent is not None:
        return ctc_autograd.with_autograd(logits, call)
    return ctc_autograd.forward(logits, call, False)[0]


def posteriors(logits: torch.Tensor, call: LossArguments) -> torch.Tensor:
    scores, traced = _prepared(logits.detach())
    if traced:
        return ctc_compiled.run(scores, call)[1].to(logits.dtype)
    value, kernel = ctc_autograd.forward(scores, call, True)
    return ctc_autograd.backward(kernel, scores, value).to(logits.dtype)


def constant(data: HostArray, device: Device) -> torch.Tensor:
    return torch.from_numpy(data) if device is CPU else arrays.convert(data, device)


def best_classes(logits: torch.Tensor) -> tuple[HostArray, HostArray]:
    _check_dtype(logits)
    if logits.is_cpu:  # NumPy's argmax is vectorised
        return decoding.best_classes(arrays.to_numpy(logits))
    peaks, classes = logits.detach().max(dim=2)
    return arrays.to_numpy(classes), arrays.to_numpy(peaks)
