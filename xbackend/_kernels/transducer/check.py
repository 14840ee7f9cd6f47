"""Compares the transducer's CUDA kernels with the CPU's, at their first use on a device."""

import numpy as np

from xbackend._core.protocols import Array
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._kernels.problem import Problem
from xbackend._kernels.transducer import cuda
from xbackend._kernels.transducer.cpu import HostSteps
from xbackend._kernels.transducer.problem import Steps, TransducerProblem
from xbackend._native import extension
from xbackend._native.bare_memory import HOST
from xbackend._native.cuda.first_use import Program, require_agreement
from xbackend._native.cuda.module import Module, loss_dtype


def _run(steps: Steps, logits: Array, incoming: Array) -> tuple[Array, Array]:
    steps.start(True)
    steps.reduce(logits)
    return steps.lattice(True), steps.expand(logits, incoming, 1.0)


def _check_against_cpu(module: Module, memory: DeviceMemory, dtype: str) -> None:
    """Small, yet with diagonals of two warps, durations and padding."""
    random, scale = np.random.default_rng(0), np.array([1.0, -0.5])
    frame_counts, label_counts = np.array([[34, 5], [33, 2]], np.int32)
    targets = Problem(frame_counts, label_counts, random.integers(1, 3, 35, dtype=np.int32), 0)
    problem = TransducerProblem(targets, (2, 34, 34), 4, (0, 1, 2), fastemit=0.25)
    logits = memory.from_host(2 * random.standard_normal((2, 34, 34, 7)), dtype)
    steps = cuda.CudaSteps(problem, memory, dtype, module)
    losses, gradient = map(
        memory.to_host, _run(steps, logits, memory.from_host(scale, loss_dtype(dtype)))
    )
    exact = memory.to_host(logits).astype(np.float64)
    true = _run(HostSteps(problem, HOST, "float64"), exact, scale)
    require_agreement((losses, gradient), true, dtype)


PROGRAM = Program("The transducer loss", cuda.load, _check_against_cpu)


def steps_for(problem: TransducerProblem, memory: DeviceMemory, dtype: str) -> Steps:
    """For logits of `dtype`, on the memory's device."""
    extension.native_build("A transducer loss")  # A GPU's kernel is checked against it.
    if module := PROGRAM.module_for(memory, dtype):
        return cuda.CudaSteps(problem, memory, dtype, module)
    return HostSteps(problem, memory, loss_dtype(dtype))
