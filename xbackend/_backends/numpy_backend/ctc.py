"""The `Ctc` protocol for bare NumPy and CuPy arrays, which have no autograd."""

import sys

import numpy as np

from xbackend._core import cupy_arrays, registry
from xbackend._core.protocols import Array
from xbackend._kernels import bare_arrays, cpu
from xbackend._kernels.objective import DeviceLoss, HostLoss, Objective, Request

best_classes = bare_arrays.best_classes
team = cpu.default_team


def takes(kind: type) -> bool:
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", np.ndarray)
    return issubclass(kind, np.ndarray | cupy_array)


def loss(logits: Array, request: Request) -> Array:
    bare_arrays.check_dtype(logits.dtype)
    objective = Objective.of(logits.shape, request)
    if isinstance(logits, np.ndarray):
        return HostLoss(objective).forward(cpu.widened(logits), False)
    with cupy_arrays.on_device_of(logits):
        return DeviceLoss(objective, registry.part("cupy", "ctc_gpu")).forward(logits, False)
