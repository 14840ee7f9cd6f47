"""Compares CTC's CUDA kernels with the CPU's, at their first use on a device."""

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._kernels.ctc import cpu, cuda
from xbackend._kernels.problem import Problem
from xbackend._native.cuda.first_use import Program, require_agreement
from xbackend._native.cuda.module import Module, loss_dtype


def _check_problem() -> tuple[HostArray, Problem]:
    """Small, yet with several warps, two strips, repeats, padding and the float64 path."""
    random = np.random.default_rng(0)
    frame_counts, label_counts = np.array([[600, 37, 9, 12], [520, 11, 0, 3]], np.int32)
    labels = random.integers(1, 131, label_counts.sum(), dtype=np.int32)
    labels[1] = labels[0]
    logits = 2 * random.standard_normal((4, 600, 131))
    logits[3, :, labels[-1]] = -(2.0**21)  # which float16 makes -inf
    return logits, Problem(frame_counts, label_counts, labels, blank=0)


def _check_against_cpu(module: Module, memory: DeviceMemory, dtype: str) -> None:
    host_logits, problem = _check_problem()
    scale = np.array([1.0, -2.0, 0.5, 1.5])
    with np.errstate(over="ignore"):
        logits = memory.from_host(host_logits, dtype)
    kernel = cuda.CudaLoss(module, memory, problem)
    losses = kernel.forward(logits, True)
    gradient = kernel.backward(logits, memory.from_host(scale, loss_dtype(dtype)))
    true_losses, true_gradient = cpu.loss_and_gradient(
        memory.to_host(logits).astype(np.float64), problem
    )
    assert true_gradient is not None
    found = memory.to_host(losses), memory.to_host(gradient)
    require_agreement(found, (true_losses, scale[:, None, None] * true_gradient), dtype)


PROGRAM = Program("CTC", cuda.load, _check_against_cpu)
