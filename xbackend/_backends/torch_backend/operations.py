"""The `Operations` protocol for PyTorch."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.forward_ad import unpack_dual

from xbackend._backends.torch_backend import arrays, autograd, operators
from xbackend._backends.torch_backend.memory import TorchMemory, memory_of
from xbackend._core.devices import CPU, Device
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import Operation
from xbackend._ctc import decoding
from xbackend._operations import arguments

_HALF = (torch.float16, torch.bfloat16)
_INDICES = {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
_FLOATS = (torch.float32, torch.float64, *_HALF)
_NAMES = {each: str(each).removeprefix("torch.") for each in _FLOATS}
_AUTOCAST = ("cpu", "cuda", "mps", "xpu")
_RECORDING = torch._C._TorchDispatchModeKey.PROXY

threads = TorchMemory.threads
memory = memory_of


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


def _check_dtype(array: torch.Tensor, name: str = "logits") -> None:
    if array.dtype not in _FLOATS:
        raise arguments.wrong_dtype(array.dtype, name)


def _is_traced(array: torch.Tensor) -> bool:
    """Whether it may lack data of its own. A loss must then be one opaque operator."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or operators.in_transform():
        return True
    # PyTorch 2.7 traces the installed drop-in without saying that it is compiling.
    if type(array) is not torch.Tensor and is_fake(array):
        return True
    return torch._C._get_dispatch_mode(_RECORDING) is not None  # That is `make_fx`.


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


def _widened(logits: torch.Tensor) -> torch.Tensor:
    """A gradient that is made before its scale is known would underflow in half precision."""
    return logits.float() if logits.dtype in _HALF else logits


def apply(operation: Operation, inputs: Sequence[torch.Tensor], call: Any) -> torch.Tensor:
    differentiable = False
    for name, each in zip(operation.inputs, inputs, strict=True):
        _check_dtype(each, name)
        differentiable = differentiable or each.requires_grad
    if len(inputs) > 1:
        arguments.check_one_device(operation, [each.device for each in inputs])
    if _is_traced(inputs[0]):
        return operators.apply(operation, inputs if operation.resume else [_widened(*inputs)], call)
    # The function refuses a forward-mode tangent, which would otherwise be dropped in silence.
    if (differentiable and torch.is_grad_enabled()) or any(
        unpack_dual(each).tangent is not None for each in inputs
    ):
        return autograd.with_autograd(operation, inputs, call)
    return operation.forward(inputs, call, False, memory_of(inputs[0]))[0]


def gradient(operation: Operation, logits: torch.Tensor, call: Any) -> torch.Tensor:
    _check_dtype(logits)
    if _is_traced(logits):
        return operators.gradient(operation, _widened(logits.detach()), call).to(logits.dtype)
    value, later = operation.forward([logits], call, True, memory_of(logits))
    return later.backward([logits], value)[0]


def product_dtype(inputs: Sequence[torch.Tensor]) -> str:
    dtype, kind = inputs[0].dtype, inputs[0].device.type
    for each in inputs[1:]:
        dtype = torch.promote_types(dtype, each.dtype)
    if dtype != torch.float64 and kind in _AUTOCAST and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    return _NAMES.get(dtype, "float32")


def draw_seed() -> torch.Tensor:
    return torch.randint(2**62, (1,), device="cpu")


def unwrap(array: torch.Tensor) -> torch.Tensor:
    return array.detach() if array.requires_grad else array


wrap = unwrap


class _OneDnn:
    """Its switch is the whole process's, so the last search to end sets it back."""

    lock = threading.Lock()
    searches, was_enabled = 0, True


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """oneDNN packs an LSTM's weights anew in each call, which takes six times a single step."""
    with _OneDnn.lock:
        if not _OneDnn.searches:
            _OneDnn.was_enabled = torch._C._get_mkldnn_enabled()
            torch._C._set_mkldnn_enabled(False)
        _OneDnn.searches += 1
    try:
        with torch.no_grad():
            yield
    finally:
        with _OneDnn.lock:
            _OneDnn.searches -= 1
            if not _OneDnn.searches:
                torch._C._set_mkldnn_enabled(_OneDnn.was_enabled)


def constant(data: HostArray, device: Device) -> torch.Tensor:
    return torch.from_numpy(data) if device is CPU else arrays.convert(data, device)


def best_classes(logits: torch.Tensor) -> tuple[HostArray, HostArray]:
    _check_dtype(logits)
    if logits.is_cpu:  # NumPy's argmax is vectorised
        return decoding.best_classes(arrays.to_numpy(logits))
    peaks, classes = logits.detach().max(dim=2)
    return arrays.to_numpy(classes), arrays.to_numpy(peaks)
