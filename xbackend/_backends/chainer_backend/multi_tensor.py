"""The `MultiTensor` protocol for Chainer. A persistent value may also be a plain number."""

import itertools
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from xbackend._backends.chainer_backend import arrays
from xbackend._core import cupy_arrays
from xbackend._core.devices import Device
from xbackend._core.host import host_array
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import CHECKSUM_MODULUS


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or cupy_arrays.is_cupy_array(value)


def on(device: Device) -> AbstractContextManager[Any]:
    return chainer.using_device(arrays.native_device(device))


def detach(value: Any) -> Any:
    return value.array if isinstance(value, chainer.Variable) else value


def without_graph(value: Any) -> Any:
    has_graph = isinstance(value, chainer.Variable) and value.creator_node is not None
    return chainer.Variable(value.array) if has_graph else value


def clone(value: Any) -> Any:
    return value.copy() if is_array(value) else value


def _kind(value: Array) -> tuple[Any, Device]:
    return value.dtype, cupy_arrays.device_of(value)


def _on_gpus(values: Sequence[Any]) -> dict[tuple[Any, Device], list[int]]:
    """The indices of the CuPy arrays, by dtype and device."""
    groups: dict[tuple[Any, Device], list[int]] = {}
    for index, value in enumerate(values):
        if cupy_arrays.is_cupy_array(value):
            groups.setdefault(_kind(value), []).append(index)
    return groups


def _joined(values: Sequence[Array], indices: Sequence[int]) -> Array:
    with cupy_arrays.on_device_of(values[indices[0]]):
        # NumPy hands this to CuPy.
        return np.concatenate([values[index].ravel() for index in indices])


def fetch(values: Sequence[Any]) -> list[list[float]]:
    values = list(map(detach, values))
    fetched = [
        [] if cupy_arrays.is_cupy_array(each) else host_array(each).ravel().tolist()
        for each in values
    ]
    if indices := list(itertools.chain.from_iterable(_on_gpus(values).values())):
        first = cupy_arrays.device_of(values[indices[0]])
        numbers = iter(pack([values[index] for index in indices], first).get().tolist())
        for index in indices:
            fetched[index] = list(itertools.islice(numbers, values[index].size))
    return fetched


def _as_arrays(values: Sequence[Any]) -> list[Array]:
    return [each if is_array(each) else np.asarray(each) for each in values]


def pack(values: Sequence[Any], device: Device) -> Array:
    runs = []
    for (dtype, source), run in itertools.groupby(_as_arrays(values), _kind):
        with on(source):
            flat = np.concatenate([each.ravel() for each in run])  # NumPy hands this to CuPy.
            flat = flat.view(flat.real.dtype) if dtype.kind == "c" else flat
        runs.append(cupy_arrays.convert(flat, device, np.float64))
    with on(device):
        return runs[0] if len(runs) == 1 else np.concatenate(runs)


def unpack(vector: Array, like: Sequence[Any]) -> list[Any]:
    values, start = [], 0
    for (dtype, device), run in itertools.groupby(_as_arrays(like), _kind):
        shapes = list(run)
        size = sum(each.size for each in shapes) * (1 + (dtype.kind == "c"))
        flat, start = vector[start : start + size], start + size
        if dtype.kind == "c":
            flat = flat[::2] + 1j * flat[1::2]
        elif dtype.kind != "f":
            flat = np.rint(flat)
        flat, end = cupy_arrays.convert(flat, device, dtype), 0
        for each in shapes:
            values.append(flat[end : (end := end + each.size)].reshape(each.shape))
    return [
        value if is_array(old) else type(old)(value.item())
        for value, old in zip(values, like, strict=True)
    ]


def fits(target: Any, value: Any) -> bool:
    """Whether `value` can be copied into `target` as it is."""
    both = is_array(target) and is_array(value)
    return both and (target.shape, target.dtype) == (value.shape, value.dtype)


def copies(values: Sequence[Any]) -> list[Any]:
    results = [each.copy() if isinstance(each, np.ndarray) else each for each in values]
    for indices in _on_gpus(values).values():
        flat, end = _joined(values, indices), 0
        for index in indices:
            value = values[index]
            results[index] = flat[end : (end := end + value.size)].reshape(value.shape)
    return results


def _words(value: Array) -> Array:
    return value.ravel().view(f"u{min(value.dtype.itemsize, 8)}")


def _differs(first: Any, second: Any) -> Any:
    if not is_array(first):
        return repr(first) != repr(second)  # NaN is unequal to itself.
    with cupy_arrays.on_device_of(first):
        return (_words(first) != _words(second)).any()


def differ(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    return list(itertools.starmap(_differs, pairs))


def _checksum(value: Any) -> Any:
    if not cupy_arrays.is_cupy_array(value):
        data: Any = np.ascontiguousarray(value) if is_array(value) else repr(value).encode()
        return zlib.crc32(data)
    with cupy_arrays.on_device_of(value):
        # This is Fletcher's sum, whose integers no order of adding changes.
        total = _words(value).cumsum(dtype=np.uint64).sum() + np.uint64(value.size)
        return total % np.uint64(CHECKSUM_MODULUS)


def checksums(values: Sequence[Any]) -> list[Any]:
    return [_checksum(detach(each)) for each in values]


def stamps(values: Sequence[Any]) -> list[Any]:
    """Chainer counts no writes."""
    return checksums(values)


def start_averages(parameters: Sequence[chainer.Parameter]) -> list[Array]:
    return [each.array.astype(np.promote_types(each.dtype, np.float32)) for each in parameters]


def blend(averages: Sequence[Array], parameters: Sequence[chainer.Parameter], decay: float) -> None:
    for average, parameter in zip(averages, parameters, strict=True):
        if isinstance(average, np.ndarray):
            average += (1 - decay) * (parameter.array - average)
        else:
            kernel = cuda.elementwise(
                "U weight, T rate", "T mean", "mean += rate * ((T)weight - mean)", "xb_blend"
            )
            kernel(parameter.array, 1 - decay, average)


def assign(parameters: Sequence[chainer.Parameter], values: Sequence[Array]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.array[...] = value
