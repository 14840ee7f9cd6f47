"""Bare NumPy and CuPy arrays as a backend."""

from xbackend._backends.numpy_backend import arrays, operations
from xbackend._core.backend import ArrayBackend

BACKEND = ArrayBackend(arrays=arrays, operations=operations)
