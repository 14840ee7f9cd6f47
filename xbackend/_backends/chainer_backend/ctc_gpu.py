"""CTC for Chainer's arrays on a GPU, with CuPy's allocator and current stream."""

from typing import Any

from xbackend._core.protocols import Array
from xbackend._kernels.cuda import ctc
from xbackend._kernels.cuda.cupy_memory import CupyMemory as Memory
from xbackend._kernels.problem import Problem


def forward(logits: Array, problem: Problem, want_gradient: bool) -> tuple[Array, Any]:
    return ctc.forward(Memory(logits), logits, problem, want_gradient)


def backward(logits: Array, problem: Problem, saved: Any, scale: Array) -> Array:
    return ctc.backward(Memory(logits), logits, problem, saved, scale)
