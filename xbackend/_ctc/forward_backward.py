"""The loss's forward and backward pass on each kind of device, for a backend's autograd to call."""

import itertools
from typing import Any

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.ctc import DeviceMemory, LossArguments, Threads
from xbackend._ctc import arguments
from xbackend._ctc.arguments import batch_major
from xbackend._ctc.loss import POLICIES, Objective, options_of
from xbackend._kernels.loss import cpu, cuda, device
from xbackend._kernels.problem import Problem, mode_of, widened
from xbackend._native.cuda.cupy_memory import CupyMemory
from xbackend._native.cuda.module import Module
from xbackend._native.extension import default_threads, kernel_name, native
from xbackend._native.memory import RECYCLED_BYTES, UNCHECKED_BYTES

_LARGEST_FLOAT32 = 3.4e38
_PLAIN_OPTIONS = set(itertools.product(arguments.LAYOUTS, ("sum", "batch_mean"), POLICIES))


def _is_one(incoming: Array | float) -> bool:
    return (isinstance(incoming, float) or not incoming.ndim) and float(incoming) == 1


class HostLoss:
    """The loss of logits on the CPU.

    The gradient is made together with the loss, while each utterance is in the cache, for an
    incoming gradient of 1. Any other costs one more pass over it.
    """

    __slots__ = ("_gradient", "_losses", "_objective", "_threads")

    def __init__(self, objective: Objective, threads: Threads | None = None) -> None:
        self._objective, self._threads = objective, threads

    def forward(self, logits: HostArray, want_gradient: bool) -> HostArray:
        objective, scores = self._objective, widened(logits)
        self._losses, self._gradient = cpu.loss_and_gradient(
            batch_major(scores, objective.layout),
            objective.problem,
            objective.weight if want_gradient else None,
            self._threads,
        )
        total = sum(self._losses.tolist())  # the usual case needs none of NumPy's slower calls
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
        return batch_major(gradient, self._objective.layout)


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
        general = HostLoss(Objective.checked(problem, [], call), self._threads)
        general.adopt(losses, gradient)
        return general.backward(logits, incoming)


class GpuLoss:
    """The loss by the CUDA kernel."""

    def __init__(self, objective: Objective, module: Module, memory: DeviceMemory) -> None:
        self._objective = objective
        self._kernel = cuda.CudaLoss(module, memory, objective.problem, objective.layout == "TBV")

    def exchange_workspace(self, workspace: Array) -> Array:
        """An autograd that takes it, and returns it for each backward pass, can free it early."""
        before, self._kernel.workspace = self._kernel.workspace, workspace
        return before

    def forward(self, logits: Array, want_gradient: bool) -> Array:
        objective = self._objective
        plain = objective.divisor and len(objective.problem.frame_counts) and not objective.infinite
        if objective.reduces and plain:
            return self._kernel.forward(logits, want_gradient, objective.divisor)
        return objective.reduce(self._kernel.forward(logits, want_gradient))

    def backward(self, logits: Array, incoming: Array) -> Array:
        return self._kernel.backward(logits, incoming, self._objective.divisor)


class CopiedLoss:
    """The loss on a device that has no kernel: the logits go to the CPU, and the results back."""

    def __init__(self, objective: Objective, memory: DeviceMemory) -> None:
        self._kernel, self._memory = HostLoss(objective), memory

    def forward(self, logits: Array, want_gradient: bool) -> Array:
        self._logits = self._memory.to_host(logits)
        loss = self._kernel.forward(self._logits, want_gradient)
        return self._memory.from_host(loss, loss.dtype.name)

    def backward(self, logits: Array, incoming: Array) -> Array:
        gradient = self._kernel.backward(self._logits, self._memory.to_host(incoming))
        return self._memory.from_host(gradient, self._memory.dtype(logits))


Kernel = HostLoss | PlainLoss | GpuLoss | CopiedLoss


def for_device(objective: Objective, memory: DeviceMemory, logits: Array) -> GpuLoss | CopiedLoss:
    """For logits that are not on the CPU."""
    module = device.module_for(memory, memory.dtype(logits))
    return GpuLoss(objective, module, memory) if module else CopiedLoss(objective, memory)


def on_host(
    logits: HostArray, call: LossArguments, want_gradient: bool, threads: Threads
) -> tuple[HostArray, Kernel]:
    """The loss of floats on the CPU, and the kernel for its backward pass."""
    plain, integers = PlainLoss(), arguments.on_host([*call[:3]])
    if (value := plain.attempt(logits, integers, call, want_gradient, threads)) is not None:
        return value, plain
    targets, input_lengths, target_lengths = integers  # so that none comes from a GPU twice
    call = call._replace(
        targets=targets, input_lengths=input_lengths, target_lengths=target_lengths
    )
    kernel = HostLoss(Objective.of(logits.shape, call), threads)
    return kernel.forward(logits, want_gradient), kernel


def of_bare_array(logits: Array, call: LossArguments, want_gradient: bool) -> tuple[Array, Kernel]:
    """As `on_host`, for a NumPy or CuPy array."""
    arguments.check_dtype(logits.dtype)
    if isinstance(logits, np.ndarray):
        return on_host(logits, call, want_gradient, default_threads())
    objective = Objective.of(logits.shape, call)
    with cupy_arrays.on_device_of(logits):
        kernel = for_device(objective, CupyMemory(logits), logits)
        return kernel.forward(logits, want_gradient), kernel


def posteriors_of_bare_array(logits: Array, call: LossArguments) -> Array:
    """`Ctc.posteriors` for a NumPy or CuPy array."""
    loss, kernel = of_bare_array(logits, call, True)
    with cupy_arrays.on_device_of(logits):
        # The loss stands in for the incoming gradient, which posteriors do not use.
        return kernel.backward(logits, loss).astype(logits.dtype, copy=False)
