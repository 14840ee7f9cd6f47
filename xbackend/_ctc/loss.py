"""What `ctc_loss` means, for every framework and device. The backends add only autograd."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from xbackend._core import cupy_arrays
from xbackend._core.arguments import check_choice
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.ctc import DeviceMemory, LossArguments, Threads
from xbackend._ctc import arguments, feasibility
from xbackend._ctc.arguments import Layout, Logits, batch_major
from xbackend._kernels.loss import cpu, cuda, device
from xbackend._kernels.problem import Problem, widened
from xbackend._native.cuda.cupy_memory import CupyMemory
from xbackend._native.cuda.module import Module
from xbackend.errors import ArgumentError, KernelError

Reduction = Literal["none", "sum", "batch_mean", "token_mean"]
Infeasible = Literal["zero", "inf", "raise"]
_REDUCTIONS, _POLICIES = get_args(Reduction), get_args(Infeasible)
_LARGEST_FLOAT32 = 3.4e38


def ctc_loss(
    logits: Logits,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    blank: int = 0,
    layout: Layout = "BTV",
    reduction: Reduction = "batch_mean",
    infeasible: Infeasible = "zero",
    ignore_id: int = -1,
    normalize: bool = True,
) -> Logits:
    """Return the CTC loss: minus the log-probability of all the ways to spell each target.

    Args:
        logits: Unnormalised scores: a torch tensor, a Chainer variable, or a NumPy or CuPy array.
        targets: Padded (B, L), a list of B sequences, or flat with `target_lengths`. Like the
            lengths, they may be of any integer type, framework or device.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.
        reduction: "none" gives (B,). "sum", "batch_mean" (the sum divided by B) and "token_mean"
            (the sum divided by the number of labels) give a scalar.
        infeasible: For a target that needs more frames than it has: "zero" (loss 0 and a warning),
            "inf" (loss inf) or "raise". Its gradient is 0, and it still counts in a mean.
        ignore_id: The value that pads `targets`.
        normalize: If false, there is no softmax: a path's weight is the exponential of its summed
            scores, as label priors and blank penalties need. The loss may then be negative.

    Returns:
        The loss, in the logits' framework and on their device, and differentiable once. It is
        float64 for float64 logits, and float32 for the others.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> logits = torch.zeros(1, 2, 2, requires_grad=True)
        >>> loss = xb.ctc_loss(logits, [[1]])  # three of the four paths spell the target
        >>> print(f"{(-loss).exp():.2f}")
        0.75
        >>> loss.backward()
    """
    options = blank, layout, reduction, infeasible, ignore_id, normalize
    call = LossArguments(targets, input_lengths, target_lengths, *options)
    return arguments.backend_for(logits).loss(logits, call)


def ctc_posteriors(
    logits: Logits,
    targets: Any,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *,
    blank: int = 0,
    layout: Layout = "BTV",
    ignore_id: int = -1,
    normalize: bool = True,
) -> Logits:
    """Return each frame's occupancy of each class: its probability, given the target.

    Args:
        logits: Unnormalised scores: a torch tensor, a Chainer variable, or a NumPy or CuPy array.
        targets: Padded (B, L), a list of B sequences, or flat with `target_lengths`.
        input_lengths: (B,) frames of each utterance; all T by default.
        target_lengths: (B,) labels of each target. By default, trailing `ignore_id` is padding.
        blank: The blank's class. A negative one counts from the end.
        layout: The logits' axes: B utterances, T frames and V classes.
        ignore_id: The value that pads `targets`.
        normalize: As in `ctc_loss`. A softmax scales all paths alike, so this decides only whether
            NaN or +inf in a class outside the target makes the utterance NaN.

    Returns:
        An array with the logits' type, shape, dtype and device, outside autograd. A real frame sums
        to 1. Padding is 0, as is an utterance that has no alignment.

    Example:
        >>> import numpy as np
        >>> import xbackend as xb
        >>> xb.ctc_posteriors(np.zeros((1, 2, 2)), [[1]]).round(2)  # the paths 01, 10 and 11
        array([[[0.33, 0.67],
                [0.33, 0.67]]])
    """
    options = blank, layout, "none", "zero", ignore_id, normalize
    call = LossArguments(targets, input_lengths, target_lengths, *options, posteriors=True)
    return arguments.backend_for(logits).posteriors(logits, call)


def _check_options(reduction: object, policy: object, normalize: object) -> None:
    if isinstance(reduction, str) and reduction == "mean":
        raise ArgumentError(
            "reduction='mean' is ambiguous: PyTorch and Chainer divide by different things. Use "
            "'batch_mean' (the sum over the number of utterances, as in Chainer and ESPnet), "
            "'token_mean' (the sum over the number of labels), 'sum' or 'none'."
        )
    check_choice("reduction", reduction, _REDUCTIONS)
    check_choice("infeasible", policy, _POLICIES)
    if not isinstance(normalize, (bool, np.bool_)):
        raise ArgumentError(f"normalize is {normalize!r}. Pass True or False.")


def second_derivative_error() -> KernelError:
    return KernelError(
        "ctc_loss has no second derivative, but its gradient is being differentiated. "
        "Detach that gradient, or leave the CTC term out of the second backward pass."
    )


@dataclass(slots=True)
class Objective:
    problem: Problem
    layout: str
    reduces: bool
    divisor: int  # of each utterance's loss in the result
    weight: float  # 1 / divisor, or 0 if there is nothing to divide by
    infinite: list[int]  # infeasible utterances that report inf

    @classmethod
    def of(cls, logits_shape: Sequence[int], call: LossArguments) -> "Objective":
        reduction, policy, normalize = call.reduction, call.infeasible, call.normalize
        # The usual options are valid at a glance, which is much quicker than the full check.
        usual = type(reduction) is type(policy) is str and type(normalize) is bool
        if not (usual and reduction in _REDUCTIONS and policy in _POLICIES):
            _check_options(reduction, policy, normalize)
            normalize = bool(normalize)
        shape = arguments.Shape.of(logits_shape, call.layout)
        problem, too_long = arguments.read_problem(
            shape, call.targets, call.input_lengths, call.target_lengths, call.blank, call.ignore_id
        )
        problem.normalize, problem.posteriors = normalize, call.posteriors
        divisor = 1
        if reduction == "batch_mean":
            divisor = shape.batch
        elif reduction == "token_mean":
            divisor = len(problem.labels)
        infinite = []
        if too_long:
            if policy == "raise":
                raise feasibility.refusal(too_long)
            if policy == "zero":
                feasibility.warn(too_long)
            else:
                infinite = [each.utterance for each in too_long]
            problem = feasibility.without(problem, too_long)
        weight = 1 / divisor if divisor else 0.0
        return cls(problem, call.layout, reduction != "none", divisor, weight, infinite)

    def reduce(self, losses: Array) -> Array:
        """The result, from the kernel's losses on any device."""
        if self.infinite:
            losses = losses * 1
            for utterance in self.infinite:
                losses[utterance] = math.inf
        if not self.weight:  # nothing to divide by gives 0, where inf * 0 would be NaN
            losses = losses.clip(0, 1)
        return losses.sum() * self.weight if self.reduces else losses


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

    @property
    def needs_logits(self) -> bool:
        """Whether `backward` must compute again: autograd took the first gradient for its own."""
        return self._gradient is None

    def backward(self, logits: Array, incoming: Array | float) -> HostArray:
        if self._gradient is None:
            self.forward(logits, True)
        gradient, self._gradient = self._gradient, None
        assert gradient is not None
        problem = self._objective.problem
        is_one = (isinstance(incoming, float) or not incoming.ndim) and float(incoming) == 1
        if not problem.posteriors and not is_one:
            cpu.rescale(gradient, problem, self._losses, incoming, self._threads)
        return batch_major(gradient, self._objective.layout)


class GpuLoss:
    """The loss by the CUDA kernel."""

    def __init__(self, objective: Objective, module: Module, memory: DeviceMemory) -> None:
        self._objective = objective
        self._kernel = cuda.CudaLoss(module, memory, objective.problem, objective.layout == "TBV")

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


Kernel = HostLoss | GpuLoss | CopiedLoss


def for_device(objective: Objective, memory: DeviceMemory, logits: Array) -> Kernel:
    """For logits that are not on the CPU."""
    module = device.module_for(memory, memory.dtype(logits))
    return GpuLoss(objective, module, memory) if module else CopiedLoss(objective, memory)


def for_bare_array(objective: Objective, logits: Array) -> Kernel:
    """For a NumPy array, or a CuPy array whose GPU is the current one."""
    if isinstance(logits, np.ndarray):
        return HostLoss(objective)
    return for_device(objective, CupyMemory(logits), logits)


def posteriors_of_bare_array(logits: Array, call: LossArguments) -> Array:
    """`Ctc.posteriors` for a NumPy or CuPy array."""
    arguments.check_dtype(logits.dtype)
    objective = Objective.of(logits.shape, call)
    with cupy_arrays.on_device_of(logits):
        kernel = for_bare_array(objective, logits)
        # The loss stands in for the incoming gradient, which posteriors do not use.
        found = kernel.backward(logits, kernel.forward(logits, True))
        return found.astype(logits.dtype, copy=False)
