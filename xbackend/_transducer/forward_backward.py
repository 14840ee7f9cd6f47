"""The two passes of `transducer_loss`, whose logits all exist."""

from collections.abc import Sequence

import numpy as np

from xbackend._core.protocols import Array
from xbackend._core.protocols.operations import DeviceMemory, Operation
from xbackend._kernels.transducer.check import steps_for
from xbackend._transducer.objective import TransducerArguments, read_objective, result_shapes
from xbackend.errors import ArgumentError


class Passes:
    """What both losses do around their rows. They save only the cells' records."""

    def __init__(
        self,
        sizes: Sequence[int],
        source: str,
        dtype: str,
        call: TransducerArguments,
        memory: DeviceMemory,
    ) -> None:
        self.objective, self.problem = read_objective(sizes, source, call)
        self.steps = steps_for(self.problem, memory, dtype)
        self.saved: Array | None = None

    def finish_forward(self, want_gradient: bool) -> Array:
        losses = self.steps.lattice(want_gradient)
        self.saved, self.steps.records = self.steps.records, None
        value = self.objective.reduce(losses)
        return np.asarray(value, losses.dtype) if isinstance(value, np.generic) else value


class _OfLogits(Passes):
    def __init__(
        self, inputs: Sequence[Array], call: TransducerArguments, memory: DeviceMemory
    ) -> None:
        shape = tuple(inputs[0].shape)
        if len(shape) != 4:
            raise ArgumentError(
                f"logits have shape {shape}, but a transducer needs four axes, (B, T, U + 1, V)."
            )
        super().__init__(
            shape, f"logits of shape {shape} have", memory.dtype(inputs[0]), call, memory
        )

    def backward(self, inputs: Sequence[Array], incoming: Array) -> tuple[Array]:
        self.steps.records = self.saved
        gradient = self.steps.expand(inputs[0], incoming, self.objective.weight)
        self.steps.records = None
        return (gradient,)


def _forward(
    inputs: Sequence[Array], call: TransducerArguments, want_gradient: bool, memory: DeviceMemory
) -> tuple[Array, _OfLogits]:
    passes = _OfLogits(inputs, call, memory)
    passes.steps.start(True)
    passes.steps.reduce(inputs[0])
    return passes.finish_forward(want_gradient), passes


TRANSDUCER_LOSS = Operation(
    "transducer_loss",
    ("logits",),
    TransducerArguments,
    _forward,
    lambda shapes, call: result_shapes(shapes[0][:3], call),
    _OfLogits,
)
