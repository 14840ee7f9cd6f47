"""The `MultiTensor` protocol for PyTorch."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from xbackend._backends.torch_backend import arrays
from xbackend._core.devices import Device
from xbackend._core.host import host_array

_DTYPE, _NDIM = attrgetter("dtype"), attrgetter("ndim")
_NUMBERS = int, float
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def on(device: Device) -> contextlib.AbstractContextManager[Any]:
    return torch.no_grad()


def detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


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


def fits(target: Any, value: Any) -> bool:
    """Whether `value` can be copied into `target` as it is."""
    return (
        target is not None
        and value is not None
        and target.shape == value.shape
        and target.dtype == value.dtype
    )


def copy_into(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """PyTorch fuses the copies only for lists of one dtype."""
    by_dtype: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for pair in pairs:
        by_dtype.setdefault(pair[0].dtype, []).append(pair)
    with torch.no_grad():
        for group in by_dtype.values():
            torch._foreach_copy_(*zip(*group, strict=True))


def copies(values: Sequence[Any], reusing: Sequence[Any]) -> list[Any]:
    results, pairs = [], []
    for value, old in zip(values, reusing, strict=True):
        if value is not None and not fits(old, value):
            old = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        if value is not None:
            pairs.append((old, value))
        results.append(None if value is None else old)
    copy_into(pairs)
    return results


def as_bytes(value: torch.Tensor) -> torch.Tensor:
    return value.detach().contiguous().view(-1).view(torch.uint8)


def _have_equal_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    # Wide words compare many times faster than bytes.
    extents = len(first) | first.storage_offset() | second.storage_offset()
    word = next(each for each in _WORDS if extents % each.itemsize == 0)
    return torch.equal(first.view(word), second.view(word))


def differ(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    pairs = [(as_bytes(a), as_bytes(b)) for a, b in pairs if a is not None and a.numel()]
    if all(first.is_cpu for first, _ in pairs):
        return [not all(itertools.starmap(_have_equal_bits, pairs))]
    # Bytes wrap round, so their difference is 0 only where they are equal.
    return [torch.stack(torch._foreach_max(torch._foreach_sub(*zip(*pairs, strict=True))))]


def versions(values: Sequence[Any]) -> list[Hashable]:
    """An inference tensor counts no writes, but can be written only in inference mode."""
    return [
        None if each is None else (each.data_ptr(), each.is_inference() or each._version)
        for each in values
    ]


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
