"""The loss's forward and backward pass on each kind of device, for a backend's autograd to call."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import Backward, DeviceMemory, Operation, Threads
from xbackend._ctc.objective import LossArguments, objective_of, options_of, read_objective
from xbackend._kernels.ctc import cpu, cuda
from xbackend._kernels.ctc.check import PROGRAM
from xbackend._kernels.problem import Problem, mode_of, widened
from xbackend._native.extension import kernel_name, native
from xbackend._native.memory import RECYCLED_BYTES, UNCHECKED_BYTES
from xbackend._operations import arguments
from xbackend._operations.arguments import batch_major
from xbackend._operations.objective import POLICIES, Objective

_LARGEST_FLOAT32 = 3.4e38
_PLAIN_OPTIONS = set(itertools.product(arguments.LAYOUTS, ("sum", "batch_mean"), POLICIES))


def _is_one(incoming: Array | float) -> bool:
    return (isinstance(incoming, float) or not incoming.ndim) and float(incoming) == 1


class HostLoss:
    """The loss of logits on the CPU.

    The gradient is made together with the loss, while each utterance is in the cache, for an
    incoming gradient of 1. Any other costs one more pass over it.
    """

    __slots__ = ("_gradient", "_layout", "_losses", "_objective", "_threads")

    def __init__(self, objective: Objective, layout: str, threads: Threads) -> None:
        self._objective, self._layout, self._threads = objective, layout, threads

    def forward(self, logits: HostArray, want_gradient: bool) -> HostArray:
        objective, scores = self._objective, widened(logits)
        self._losses, self._gradient = cpu.loss_and_gradient(
            batch_major(scores, self._layout),
            objective.problem,
            objective.weight if want_gradient else None,
            self._threads,
        )
        # This adds as the extension does. NumPy is slower, and `sum` compensates from Python 3.12.
        total = functools.reduce(operator.add, self._losses.tolist(), 0.0)
        if objective.reduces and abs(total) < _LARGEST_FLOAT32 and not objective.infinite:
            return np.array(total * objective.weight, scores.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(objective.reduce(self._losses), scores.dtype)

    def adopt(self, losses: HostArray, gradient: HostArray | None) -> None:
        """Take these as the results of `forward`."""
        self._losses, self._gradient = losses, gradient

    def backward(self, logits: Array, incoming: Array | float) -> HostArray:
        """Autograd takes the gradient for its own, so a second pass computes it again."""
        if self._gradient is None:
            self.forward(arguments.host_logits(logits), True)
        gradient, self._gradient = self._gradient, None
        assert gradient is not None
        problem = self._objective.problem
        if not problem.posteriors and not _is_one(incoming):
            cpu.rescale(gradient, problem, self._losses, incoming, self._threads)
        return batch_major(gradient, self._layout)


class PlainLoss:
    """A shortcut past `Objective` and `HostLoss`, whose Python costs more than a small batch does.

    The extension checks the usual arguments and computes their loss in one call. It declines
    anything else, so the general way alone knows the rare cases and words the errors.
    """

    __slots__ = ("_call", "_gradient", "_losses", "_packed", "_threads")

    def attempt(
        self,
        logits: HostArray,
        integers: list[Any],
        call: LossArguments,
        want_gradient: bool,
        threads: Threads,
    ) -> HostArray | None:
        """The forward pass, or None if the call is not plain. `integers` are on the host."""
        blank, layout, reduction, policy, ignore_id, normalize = call[3:9]
        is_plain = (
            type(blank) is type(ignore_id) is int
            and type(layout) is type(reduction) is type(policy) is str
            and type(normalize) is bool
            and (layout, reduction, policy) in _PLAIN_OPTIONS
            and logits.ndim == 3
            and 0 < logits.nbytes < RECYCLED_BYTES
        )
        if not is_plain or (build := kernel_name()) == "numpy":
            return None
        if layout == "TBV":
            logits = logits.swapaxes(0, 1)
        gradient = np.empty_like(logits, subok=False) if want_gradient else None
        weight = 1.0 if reduction == "sum" else 1 / len(logits)
        inputs = logits, *integers, blank, ignore_id
        results = native.plain_loss(
            build, threads, UNCHECKED_BYTES, *inputs, gradient, weight, mode_of(*options_of(call))
        )
        if results is None:
            return None
        value, self._packed, self._losses = results
        self._call, self._gradient, self._threads = call, gradient, threads
        return np.array(value, logits.dtype)

    def backward(self, logits: Array, incoming: Array | float) -> HostArray:
        call, gradient, self._gradient = self._call, self._gradient, None
        if gradient is not None and _is_one(incoming):
            return batch_major(gradient, call.layout)
        losses = np.frombuffer(self._losses)
        problem = Problem.unpacked(self._packed, len(losses), call.blank)
        general = HostLoss(objective_of(problem, call), call.layout, self._threads)
        general.adopt(losses, gradient)
        return general.backward(logits, incoming)


class _OnHost:
    """The loss by the CPU's kernel, also for logits on a device that has none of its own."""

    __slots__ = ("_kernel", "_memory", "saved")

    def __init__(self, kernel: HostLoss | PlainLoss, memory: DeviceMemory) -> None:
        self._kernel, self._memory = kernel, memory
        self.saved: Array | None = None

    def backward(self, inputs: Sequence[Array], incoming: Array) -> tuple[Array]:
        memory = self._memory
        scale = memory.to_host(incoming) if incoming.ndim else incoming.item()
        return (memory.from_host(self._kernel.backward(inputs[0], scale), memory.dtype(inputs[0])),)


class _OnGpu:
    """The loss by the CUDA kernel, whose workspace is what it saves."""

    def __init__(self, objective: Objective, kernel: cuda.CudaLoss) -> None:
        self._objective, self._kernel = objective, kernel
        self.saved: Array | None = None

    def forward(self, logits: Array, want_gradient: bool) -> Array:
        objective, kernel = self._objective, self._kernel
        plain = objective.divisor and len(objective.problem.frame_counts) and not objective.infinite
        if objective.reduces and plain:
            value = kernel.forward(logits, want_gradient, objective.divisor)
        else:
            value = objective.reduce(kernel.forward(logits, want_gradient))
        self.saved, kernel.workspace = kernel.workspace, None
        return value

    def backward(self, inputs: Sequence[Array], incoming: Array) -> tuple[Array]:
        self._kernel.workspace = self.saved
        gradient = self._kernel.backward(inputs[0], incoming, self._objective.divisor)
        self._kernel.workspace = None
        return (gradient,)


def on_host(
    logits: HostArray, call: LossArguments, want_gradient: bool, threads: Threads
) -> tuple[HostArray, HostLoss | PlainLoss]:
    """The loss of floats on the CPU, and the kernel for its backward pass."""
    plain, integers = PlainLoss(), arguments.on_host([*call[:3]])
    if (value := plain.attempt(logits, integers, call, want_gradient, threads)) is not None:
        return value, plain
    targets, input_lengths, target_lengths = integers  # so that none comes from a GPU twice
    call = call._replace(
        targets=targets, input_lengths=input_lengths, target_lengths=target_lengths
    )
    kernel = HostLoss(read_objective(logits.shape, call), call.layout, threads)
    return kernel.forward(logits, want_gradient), kernel


def _forward(
    inputs: Sequence[Array], call: LossArguments, want_gradient: bool, memory: DeviceMemory
) -> tuple[Array, Backward]:
    (logits,) = inputs
    if memory.platform != "cpu" and (module := PROGRAM.module_for(memory, memory.dtype(logits))):
        objective = read_objective(logits.shape, call)
        later = _OnGpu(
            objective, cuda.CudaLoss(module, memory, objective.problem, call.layout == "TBV")
        )
        return later.forward(logits, want_gradient), later
    value, kernel = on_host(widened(memory.to_host(logits)), call, want_gradient, memory.threads())
    return memory.from_host(value), _OnHost(kernel, memory)


def _batch_axis(call: LossArguments) -> int:
    return int(call.layout == "TBV")


def _shapes(
    shapes: Sequence[Sequence[int]], call: LossArguments
) -> tuple[Sequence[int], Sequence[int]]:
    per_utterance = call.reduction == "none" and len(shapes[0]) == 3
    return [shapes[0][_batch_axis(call)]] if per_utterance else [], shapes[0]


CTC_LOSS = Operation("ctc_loss", ("logits",), LossArguments, _forward, _shapes, None, _batch_axis)
