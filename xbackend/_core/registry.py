"""Finds a backend by name or by an object's type, and imports it no sooner than needed."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xbackend._core.backend import ArrayBackend, Backend
from xbackend.errors import (
    ArgumentError,
    BackendBrokenError,
    BackendMissingError,
    UnsupportedTypeError,
)


@dataclass(frozen=True)
class Framework:
    module: str
    title: str
    install: str
    reinstall: str
    process_per_device: bool


_CHAINER_BUILD = (
    "pip install 'setuptools>=77.0.3,<82' && pip install --no-build-isolation{} chainer==7.8.1"
)
FRAMEWORKS = {
    "chainer": Framework(
        "chainer",
        "Chainer",
        _CHAINER_BUILD.format(""),
        _CHAINER_BUILD.format(" --force-reinstall"),
        process_per_device=False,
    ),
    "pytorch": Framework(
        "torch",
        "PyTorch",
        "pip install torch",
        "pip install --force-reinstall torch",
        process_per_device=True,
    ),
}
_ARRAY_BACKENDS: dict[type, str | None] = {}  # A step asks about the same few types many times.


def canonical_name(name: object, source: str = "backend") -> str:
    """The registry's spelling of a framework's name; `source` says where the name came from."""
    for backend, framework in FRAMEWORKS.items():
        if isinstance(name, str) and name.strip().lower() in (backend, framework.module):
            return backend
    raise ArgumentError(f"{source} is {name!r}, which is no backend. Use 'chainer' or 'pytorch'.")


def is_installed(backend: str) -> bool:
    module = FRAMEWORKS[backend].module
    if module in sys.modules:
        return sys.modules[module] is not None
    spec = importlib.util.find_spec(module)
    # A bare folder of that name, common in toolkits, is a namespace package with no origin.
    return spec is not None and spec.origin is not None


def require_installed(backend: str) -> None:
    if not is_installed(backend):
        framework = FRAMEWORKS[backend]
        raise BackendMissingError(
            f"{framework.title} is not installed in {sys.executable}. "
            f"Install it with: {framework.install}",
            name=framework.module,
        )


def import_framework(backend: str) -> None:
    require_installed(backend)
    framework = FRAMEWORKS[backend]
    try:
        importlib.import_module(framework.module)
    except Exception as error:
        raise BackendBrokenError(
            f"{framework.title} is installed in {sys.executable} but fails to import "
            f"({type(error).__name__}: {error}). Repair it with: {framework.reinstall}",
            name=framework.module,
        ) from error


def resolve_backend(name: str | None = None) -> str:
    """Decide which backend to use, without importing it.

    Args:
        name: "chainer", "pytorch" or "torch", in any letter case. By default it is `$XBACKEND`,
            else the only one installed.

    Returns:
        "chainer" or "pytorch".

    Example:
        >>> import xbackend as xb
        >>> xb.resolve_backend("Torch")
        'pytorch'
    """
    if name is not None:
        return canonical_name(name)
    if from_environment := os.environ.get("XBACKEND"):
        return canonical_name(from_environment, "$XBACKEND")
    installed = [backend for backend in FRAMEWORKS if is_installed(backend)]
    if len(installed) == 1:
        return installed[0]
    if installed:
        raise ArgumentError(
            "Both Chainer and PyTorch are installed, and neither was chosen. Pass "
            "--backend chainer or --backend pytorch (backend=... in code), or set $XBACKEND."
        )
    commands = "".join(f"\n  {each.title}: {each.install}" for each in FRAMEWORKS.values())
    raise BackendMissingError(
        f"Neither Chainer nor PyTorch is installed in {sys.executable}. Install one:{commands}"
    )


@functools.cache
def lookup(backend: str) -> Backend:
    """The backend of that name. The first call imports it, and its framework."""
    import_framework(backend)
    if backend == "pytorch":
        from xbackend._backends.torch_backend.backend import BACKEND
    else:
        from xbackend._backends.chainer_backend.backend import BACKEND
    return BACKEND


@functools.cache
def for_arrays(backend: str) -> ArrayBackend:
    """As `lookup`, but also for "numpy" and "cupy", whose bare arrays share one backend."""
    from xbackend._backends.numpy_backend.backend import BACKEND

    return lookup(backend) if backend in FRAMEWORKS else BACKEND


def imported_backends() -> Iterator[str]:
    """An object can only belong to a framework that something has imported already."""
    for backend, framework in FRAMEWORKS.items():
        if getattr(sys.modules.get(framework.module), "__file__", None):
            yield backend


def array_backend(obj: object) -> str | None:
    """The backend whose array `obj` is, if any."""
    try:
        return _ARRAY_BACKENDS[type(obj)]
    except KeyError:
        return _ARRAY_BACKENDS.setdefault(type(obj), _find_array_backend(obj))


def _find_array_backend(obj: object) -> str | None:
    if isinstance(obj, np.ndarray):
        return "numpy"
    for backend in imported_backends():
        if for_arrays(backend).arrays.is_array(obj):
            return backend
    return "cupy" if for_arrays("cupy").arrays.is_array(obj) else None


def model_backend(obj: object) -> str | None:
    """The backend whose model `obj` is, if any."""
    return next((name for name in imported_backends() if lookup(name).models.is_model(obj)), None)


def backend_of(obj: object) -> str:
    """Tell the backend of an object by its type.

    Args:
        obj: An array or a model.

    Returns:
        "pytorch" or "chainer"; for a bare array, "numpy" or "cupy".

    Example:
        >>> import numpy as np
        >>> import torch
        >>> import xbackend as xb
        >>> xb.backend_of(torch.nn.Linear(2, 1)), xb.backend_of(np.zeros(2))
        ('pytorch', 'numpy')
    """
    if isinstance(obj, np.generic):
        return "numpy"
    backend = array_backend(obj) or model_backend(obj)
    if backend is None:
        raise UnsupportedTypeError(
            f"A {type(obj).__qualname__} belongs to no backend. Pass a torch.Tensor, "
            "a torch.nn.Module, a chainer.Variable, a chainer.Link, or a NumPy or CuPy array."
        )
    return backend


def open_model(model: object, operation: str) -> tuple[str, Any]:
    """Return a model's backend and the model without its wrappers."""
    backend = model_backend(model)
    if backend is None:
        raise UnsupportedTypeError(
            f"{operation} got a {type(model).__qualname__} as the model. "
            "Pass a torch.nn.Module or a chainer.Link."
        )
    return backend, lookup(backend).models.unwrap(model)
