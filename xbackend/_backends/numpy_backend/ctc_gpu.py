"""CTC for bare CuPy arrays, which have no autograd."""

from typing import Any

from xbackend._core.protocols import Array
from xbackend._kernels.cuda import ctc
from xbackend._kernels.cuda.cupy_memory import CupyMemory
from xbackend._kernels.problem import Problem


def forward(logits: Array, problem: Problem, want_gradient: bool) -> tuple[Array, Any]:
    return ctc.forward(CupyMemory(logits), logits, problem, want_gradient)
