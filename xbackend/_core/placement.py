"""Where arrays and models are, and moving them."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, Protocol, TypeVar, overload

import numpy as np

from xbackend._core import cupy_arrays, nested, registry
from xbackend._core.backend import saved_arrays
from xbackend._core.devices import CPU, Device, is_auto, parse_device
from xbackend._core.host import host_array, is_numeric
from xbackend._core.protocols import Array, HostArray
from xbackend.errors import DeviceError

_PATHS_SHOWN = 5

T = TypeVar("T")
AnyModel = TypeVar("AnyModel", bound=Callable[..., Any])
Tensor = TypeVar("Tensor", covariant=True)
_BareArrays = HostArray | Sequence[HostArray] | Mapping[Any, HostArray]


class _TensorLike(Protocol[Tensor]):
    """Lets a type checker find `torch.Tensor` without our importing PyTorch."""

    def detach(self) -> Tensor: ...


def _is_model(obj: object) -> bool:
    return registry.model_backend(obj) is not None


def _owner(obj: object) -> str | None:
    return registry.array_backend(obj) or registry.model_backend(obj)


def _resolve(spec: Any, backend: str | None) -> Device:
    """Read `spec`; `backend` decides what "auto" can see."""
    if isinstance(spec, Device):
        return spec
    if is_auto(spec):
        backends = [backend] if backend else filter(registry.is_installed, registry.FRAMEWORKS)
        has_gpu = any(registry.for_arrays(each).arrays.gpu_count() for each in backends)
        return Device("cuda", 0) if has_gpu else CPU
    if isinstance(spec, str | Integral) and not isinstance(spec, bool):
        return parse_device(str(spec))
    for each in (*registry.imported_backends(), "cupy"):
        if (native := registry.for_arrays(each).arrays.from_native_device(spec)) is not None:
            return native
    if _owner(spec):
        return device_of(spec)
    raise DeviceError(
        f"{spec!r} is not a device. Pass a name such as 'cpu' or 'cuda:1', a GPU's number, "
        "or a framework's device object."
    )


def device(spec: Any) -> Device:
    """Read any spelling of a device, without checking that the device is present.

    Args:
        spec: -1, "cpu" or "@numpy"; 1, "1", "cuda:1", "gpu:1" or "@cupy:1"; a framework's device
            object; an array or model, for its device; or "auto" for the first GPU, else the CPU.

    Returns:
        The `Device`.

    Example:
        >>> import xbackend as xb
        >>> xb.device(-1), xb.device("gpu:1")
        (Device('cpu'), Device('cuda:1'))
    """
    return _resolve(spec, None)


def require_device(wanted: Device, backend: str) -> Device:
    """Return `wanted`, after checking that `backend` can use it."""
    if wanted.type != "cuda":
        return wanted
    arrays = registry.for_arrays(backend).arrays
    count = arrays.gpu_count()
    if (wanted.index or 0) < count:
        return wanted
    visible = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    masked = "" if mask is None else f" (CUDA_VISIBLE_DEVICES={mask!r})"
    fix = "Use one of those." if count else f"{arrays.why_no_gpu()} Or use 'cpu'."
    raise DeviceError(f"{wanted} was asked for, but {backend} sees only {visible}{masked}. {fix}")


def locate(obj: Any, path: str = "") -> Iterator[tuple[str, Device]]:
    """Yield the path and device of each array in an array, a model or a container."""
    for where, leaf in nested.leaves(obj, path, is_leaf=_is_model):
        if not is_numeric(leaf):
            continue
        if backend := registry.array_backend(leaf):
            yield where, registry.for_arrays(backend).arrays.device_of(leaf)
        elif backend := registry.model_backend(leaf):
            models = registry.lookup(backend).models
            bare = models.unwrap(leaf)
            for name, value in saved_arrays(models, bare).items():
                yield from locate(value, f"{where}.{name}" if where else name)


def describe_placement(located: Iterable[tuple[str, Device]]) -> str:
    """One indented line per device, with the first few paths on it."""
    paths: dict[Device, list[str]] = {}
    for path, place in located:
        paths.setdefault(place, []).append(path)
    return "".join(
        f"\n  on {place}: {', '.join(names[:_PATHS_SHOWN])}"
        + (f" and {len(names) - _PATHS_SHOWN} more" if len(names) > _PATHS_SHOWN else "")
        for place, names in paths.items()
    )


def device_of(obj: Any) -> Device:
    """Find the one device that an object is on.

    Args:
        obj: An array, a model, or mappings, lists, tuples and dataclasses that hold them.

    Returns:
        The `Device`.

    Raises:
        DeviceError: `obj` holds no array, or is on several devices. The message says what is where.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.device_of({"model": torch.nn.Linear(2, 1), "x": torch.ones(2)})
        Device('cpu')
    """
    located = list(locate(obj))
    places = {place for _, place in located}
    if len(places) == 1:
        return places.pop()
    if not places:
        raise DeviceError(
            f"This {type(obj).__qualname__} holds no array or parameter, so it has no device. "
            "Name the device instead."
        )
    raise DeviceError(
        f"This {type(obj).__qualname__} is on several devices:{describe_placement(located)}\n"
        "Move it to one with to_device(obj, device)."
    )


@overload
def to_device(obj: AnyModel, device: object) -> AnyModel: ...
@overload
def to_device(obj: T, device: Literal["cpu", -1]) -> T: ...
@overload
def to_device(obj: _BareArrays, device: object) -> Any: ...  # They may become CuPy's or PyTorch's.
@overload
def to_device(obj: T, device: object) -> T: ...
def to_device(obj: Any, device: Any) -> Any:
    """Move arrays and models to a device.

    Args:
        obj: An array, a model, or mappings, lists, tuples and dataclasses that hold them.
        device: Anything that `device()` reads, or an array or model to follow.

    Returns:
        `obj` on the device. Models move in place, containers are rebuilt with their types, and
        other values are kept. Only bare arrays change type: NumPy's become CuPy's on a GPU, and
        both become tensors when they follow a PyTorch tensor or model.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> import xbackend as xb
        >>> model = xb.to_device(torch.nn.Linear(2, 1), "cpu")
        >>> xb.to_device({"id": "a", "x": np.ones(2, np.float32)}, model)
        {'id': 'a', 'x': tensor([1., 1.])}
    """
    followed = _owner(device)
    fixed = None if is_auto(device) else _resolve(device, None)

    def move(leaf: Any) -> Any:
        backend = _owner(leaf)
        if backend is None or not is_numeric(leaf):
            return leaf
        if followed and fixed and backend not in registry.FRAMEWORKS:
            return adopt(leaf, followed, fixed)
        target = require_device(fixed or _resolve(device, backend), backend)
        if not _is_model(leaf):
            return registry.for_arrays(backend).arrays.move(leaf, target)
        registry.lookup(backend).models.move(leaf, target)
        return leaf

    return nested.map_leaves(move, obj, is_leaf=_is_model)


def adopt(data: Any, backend: str, target: Device, dtype: Any = None) -> Array:
    """`data`, of any framework, as the input type of `backend` on `target`."""
    source, arrays = registry.array_backend(data), registry.for_arrays(backend).arrays
    if source == "cupy" and target != CPU:
        # A backend whose inputs are CuPy arrays needs no detour through the host.
        sample = arrays.convert(np.empty(0, data.dtype), target, dtype)
        if cupy_arrays.is_cupy_array(sample):
            return cupy_arrays.convert(data, target, sample.dtype)
    return arrays.convert(data if source == backend else host_array(data), target, dtype)


@overload
def asarray(data: Any, *, like: _TensorLike[T], device: Any = None, dtype: Any = None) -> T: ...
@overload
def asarray(data: Any, *, like: HostArray, dtype: Any = None) -> HostArray: ...
@overload
def asarray(
    data: Any, *, like: Any = ..., backend: str | None = ..., device: Any = ..., dtype: Any = ...
) -> Array: ...
def asarray(
    data: Any,
    *,
    like: Any = None,
    backend: str | None = None,
    device: Any = None,
    dtype: Any = None,
) -> Array:
    """Make the kind of array that a backend's models take.

    Args:
        data: Numbers, nested lists of them, or an array of any framework.
        like: An array or model, whose backend and device are the defaults.
        backend: "chainer", "pytorch", "numpy" or "cupy". Without this and `like`, it is that of
            `data` if that is a framework's array, else what `resolve_backend` gives.
        device: Anything that `device()` reads. Without this and `like`, it is that of `data`.
        dtype: By default arrays keep theirs, and Python floats become float32 on every backend.

    Returns:
        A tensor for PyTorch, and a NumPy or CuPy array for the others. It may share its memory
        with `data`. A `chainer.Variable` stays one on Chainer.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.asarray([0.5], like=torch.zeros(3))
        tensor([0.5000])
        >>> xb.asarray([0.5], backend="chainer")
        array([0.5], dtype=float32)
    """
    source = registry.array_backend(data)
    if backend is not None:
        chosen = backend if backend in ("numpy", "cupy") else registry.canonical_name(backend)
    elif like is not None:
        chosen = registry.backend_of(like)
    else:
        chosen = source if source in registry.FRAMEWORKS else registry.resolve_backend()
    if device is not None:
        target = _resolve(device, chosen)
    elif like is not None:
        target = device_of(like)
    else:
        target = device_of(data) if source else CPU
    if source is None:
        typed = any(hasattr(leaf, "dtype") for _, leaf in nested.leaves(data))
        data = host_array(data)
        if dtype is None and not typed and data.dtype == np.float64:
            dtype = np.float32
    return adopt(data, chosen, require_device(target, chosen), dtype)


def place_batch(batch: Any, backend: str, device: Device, keep_on_host: Collection[Any]) -> Any:
    """Turn each array of a collated batch into the backend's own, on `device` or the host."""

    def send(target: Device, leaf: Any) -> Any:
        source = registry.array_backend(leaf)
        if source is None or not is_numeric(leaf):
            return leaf
        if target == CPU or registry.for_arrays(source).arrays.device_of(leaf) != CPU:
            return adopt(leaf, backend, target)
        return registry.lookup(backend).loaders.upload(adopt(leaf, backend, CPU), target)

    to_target, to_host = functools.partial(send, device), functools.partial(send, CPU)
    return nested.map_leaves(to_target, batch, under_keys=(keep_on_host, to_host))
