"""The `MultiTensor` protocol for PyTorch."""

import contextlib
import itertools
import zlib
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from xbackend._backends.torch_backend import arrays, models
from xbackend._core.devices import Device
from xbackend._core.host import host_array
from xbackend._core.protocols.training import CHECKSUM_MODULUS

_DTYPE, _NDIM = attrgetter("dtype"), attrgetter("ndim")
_NUMBERS = int, float


def on(device: Device) -> contextlib.AbstractContextManager[Any]:
    return torch.no_grad()


def detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def without_graph(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) and value.grad_fn else value


def clone(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def fetch(values: Sequence[Any]) -> list[list[float]]:
    fetched: list[list[float]] = []
    on_devices: dict[torch.device, list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, _NUMBERS):
            value = [value]
        elif not isinstance(value, torch.Tensor):
            value = host_array(value).ravel().tolist()
        elif value.is_cpu:
            value = value.flatten().tolist() if value.ndim else [value.item()]
        else:
            on_devices.setdefault(value.device, []).append(index)
        fetched.append(value)
    for indices in on_devices.values():
        indices.sort(key=lambda index: str(values[index].dtype))
        numbers = iter(_packed([values[index] for index in indices]).tolist())
        for index in indices:
            fetched[index] = list(itertools.islice(numbers, values[index].numel()))
    return fetched


def _common_ndim(values: Sequence[torch.Tensor]) -> int | None:
    """Most buffers are vectors or scalars, which are joined and split without reshaping each."""
    ndims = set(map(_NDIM, values))
    return ndims.pop() if len(ndims) == 1 else None


def _joined(values: list[torch.Tensor]) -> torch.Tensor:
    if (ndim := _common_ndim(values)) == 0:
        return torch.stack(values)
    return torch.cat(values) if ndim == 1 else _flatten_dense_tensors(values)


def _split(flat: torch.Tensor, like: list[torch.Tensor], sizes: list[int]) -> Sequence[Any]:
    if (ndim := _common_ndim(like)) == 0:
        return flat.unbind()
    return flat.split_with_sizes(sizes) if ndim == 1 else _unflatten_dense_tensors(flat, like)


def _packed(values: Sequence[torch.Tensor]) -> torch.Tensor:
    dtype = torch.float32 if values[0].is_mps else torch.float64  # Apple's GPUs have no float64.
    with torch.no_grad():
        runs = [_joined(list(run)) for _, run in itertools.groupby(values, _DTYPE)]
        real = (torch.view_as_real(each).flatten() if each.is_complex() else each for each in runs)
        widened = [each.to(dtype) for each in real]
        # Joining several values has made a new tensor already.
        return widened[0] if len(runs) == 1 < len(values) else torch.cat(widened)


def pack(values: Sequence[torch.Tensor], device: Device) -> torch.Tensor:
    return arrays.move(_packed(values), device)


def unpack(vector: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    values: list[torch.Tensor] = []
    start = 0
    for dtype, run in itertools.groupby(like, _DTYPE):
        shapes = list(run)
        sizes = list(map(torch.Tensor.numel, shapes))
        size = sum(sizes) * (1 + dtype.is_complex)
        flat, start = vector[start : start + size], start + size
        if dtype.is_complex:
            flat = torch.complex(flat[::2], flat[1::2])
        elif not dtype.is_floating_point:
            flat = flat.round()
        values += _split(flat.to(dtype), shapes, sizes)
    return values


def can_overwrite(target: Any, value: Any) -> bool:
    """Neither an inference tensor nor an expanded one can be written."""
    if target is None or value is None or target.is_inference() or 0 in target.stride():
        return False
    return (target.shape, target.dtype) == (value.shape, value.dtype)


def copy_into(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """PyTorch fuses the copies only for lists of one dtype."""
    by_dtype: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for pair in pairs:
        by_dtype.setdefault(pair[0].dtype, []).append(pair)
    with torch.no_grad():
        for group in by_dtype.values():
            torch._foreach_copy_(*zip(*group, strict=True))


def copies(values: Sequence[Any]) -> list[Any]:
    results = [None if each is None else torch.empty_like(each) for each in values]
    copy_into(pair for pair in zip(results, values, strict=True) if pair[0] is not None)
    return results


def _as_bytes(value: torch.Tensor) -> torch.Tensor:
    return value.detach().contiguous().view(-1).view(torch.uint8)


def differ(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    if all(first.is_cpu for first, _ in pairs):
        return [np.array([not torch.equal(*pair) for pair in pairs])]
    # Bytes wrap round, so their difference is 0 only where they are equal.
    filled = [map(_as_bytes, pair) for pair in pairs if pair[0].numel()]
    flags = iter(
        torch._foreach_max(torch._foreach_sub(*zip(*filled, strict=True))) if filled else ()
    )
    return [next(flags) if first.numel() else 0 for first, _ in pairs]


def _checksum(value: torch.Tensor | None) -> Any:
    if value is None or value.is_quantized or models.why_unwritable(value):
        return 0
    if (data := _as_bytes(value)).is_cpu:
        return zlib.crc32(data.numpy())
    words = data.view(torch.int16) if value.itemsize > 1 else data
    # This is Fletcher's sum, whose integers no order of adding changes.
    return (words.cumsum(0).sum() + len(words)) % CHECKSUM_MODULUS


def checksums(values: Sequence[Any]) -> list[Any]:
    return list(map(_checksum, values))


def _stamp(value: torch.Tensor | None) -> int:
    try:
        return 0 if value is None else value.data_ptr() + (value._version << 64)
    except RuntimeError:  # An inference tensor counts no writes, and a sparse one has no address.
        return id(value)


def stamps(values: Sequence[Any]) -> list[Any]:
    return list(map(_stamp, values))


def start_averages(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        each.detach().to(torch.promote_types(each.dtype, torch.float32), copy=True)
        for each in parameters
    ]


def blend(
    averages: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor], decay: float
) -> None:
    with torch.no_grad():
        if list(map(_DTYPE, averages)) != list(map(_DTYPE, parameters)):
            parameters = [b.to(a.dtype) for a, b in zip(averages, parameters, strict=True)]
        torch._foreach_lerp_(list(averages), list(parameters), 1 - decay)


def assign(parameters: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    copy_into(zip(parameters, values, strict=True))
