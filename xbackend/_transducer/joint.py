"""The two passes of `joint_transducer_loss`, which makes the logits a few cells at a time.

The first pass keeps four numbers of each cell. The second makes the logits again, but only for the
cells that have a gradient. On a CPU, the first also leaves out the cells that cannot matter.
"""

from collections.abc import Iterator, Sequence

from xbackend._core.arguments import check_choice, is_within
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import DeviceMemory, Operation
from xbackend._kernels.transducer.cpu import HostSteps
from xbackend._native.cuda.module import loss_dtype
from xbackend._operations import arguments
from xbackend._transducer.forward_backward import Passes
from xbackend._transducer.objective import TransducerArguments, result_shapes
from xbackend.errors import ArgumentError

# A chunk's hidden units and logits have about this many numbers. A CPU wants them in its cache,
# and a GPU wants few launches.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**19, 2**26
_FEWEST_CELLS_IN_A_CHUNK = 256
# With fewer weights than this, a cell's logits cost less than finding out whether it matters.
_WEIGHTS_WORTH_SKIPPING = 2**15


def _check_shapes(inputs: Sequence[Array]) -> None:
    shapes = [tuple(each.shape) for each in inputs]
    encoder, predictor, weight, *bias = shapes
    if not (
        list(map(len, shapes[:3])) == [3, 3, 2]
        and encoder[::2] == predictor[::2] == (encoder[0], weight[1])
        and bias in ([], [weight[:1]])
    ):
        named = ", ".join(f"{name} {shape}" for name, shape in zip(_NAMES, shapes, strict=False))
        raise ArgumentError(
            f"The shapes are {named}. Pass encoder (B, T, H), predictor (B, U + 1, H), weight "
            "(V, H) and bias (V,) or None."
        )


class _Joiner:
    """The inputs as matrices, in the dtypes of the hidden units and of the product."""

    def __init__(self, inputs: Sequence[Array], dtype: str, memory: DeviceMemory) -> None:
        cast, units = memory.algebra.cast, inputs[0].shape[2]
        self.encoder, self.predictor = (
            cast(each, loss_dtype(dtype)).reshape(each.shape[0] * each.shape[1], units)
            for each in inputs[:2]
        )
        self.weight = cast(inputs[2], dtype)
        self.bias = cast(inputs[3], dtype) if inputs[3:] else None


class _OfJoiner(Passes):
    def __init__(
        self, inputs: Sequence[Array], call: TransducerArguments, memory: DeviceMemory
    ) -> None:
        _check_shapes(inputs)
        check_choice("activation", call.activation, ("tanh", "relu"))
        if not is_within(call.dropout, 0, 1) or call.dropout == 1:
            raise ArgumentError(f"dropout is {call.dropout!r}. Pass a number from 0 to below 1.")
        self._classes, self._units = inputs[2].shape
        sizes = *inputs[0].shape[:2], inputs[1].shape[1], self._classes
        super().__init__(sizes, "joiner's arrays have", call.product_dtype, call, memory)
        self._call, self._memory, self._algebra = call, memory, memory.algebra
        self._seed = int(arguments.read_integers("seed", call.seed)[0]) if call.dropout else 0

    def _chunks(self, cells: HostArray) -> Iterator[tuple[Array, Array, Array]]:
        """On the device: the cells, and their rows of the encoder and of the predictor."""
        numbers = _CHUNK_ON_CPU if self._memory.platform == "cpu" else _CHUNK_ON_GPU
        size = max(numbers // (self._units + self._classes), _FEWEST_CELLS_IN_A_CHUNK)
        count, (_, frames, states) = -(-len(cells) // size), self.problem.cells
        places = self._memory.from_host(cells)
        lines = places // states
        predictions = lines // max(frames, 1) * states + places % states
        for index in range(count):
            part = slice(index * len(cells) // count, (index + 1) * len(cells) // count)
            yield places[part], lines[part], predictions[part]

    def _join(
        self, joiner: _Joiner, cells: Array, frames: Array, predictions: Array
    ) -> tuple[Array, Array | None, Array, Array]:
        """The activation's outputs, dropout's mask, what is left of them, and the logits."""
        algebra, call = self._algebra, self._call
        hidden = algebra.take(joiner.encoder, frames)
        hidden += algebra.take(joiner.predictor, predictions)
        hidden, mask = algebra.activate(hidden, call.activation), None
        if call.dropout:
            mask = self.steps.mask(cells, self._units, self._seed, call.dropout)
        kept = algebra.cast(hidden if mask is None else hidden * mask, call.product_dtype)
        return hidden, mask, kept, algebra.linear(kept, joiner.weight, joiner.bias)

    def _needed_cells(self) -> Iterator[HostArray]:
        """Each list must have its rows reduced before the next is asked for."""
        steps, problem = self.steps, self.problem
        # The bound needs arcs whose weights add up to 1 at most.
        is_bounded = problem.normalize and not problem.delay_penalty
        is_worth_it = self._units * self._classes >= _WEIGHTS_WORTH_SKIPPING
        if isinstance(steps, HostSteps) and is_bounded and is_worth_it:
            while len(cells := steps.frontier()):
                yield cells
        else:
            yield problem.real_cells()

    def forward(self, inputs: Sequence[Array], want_gradient: bool) -> Array:
        joiner = _Joiner(inputs, self._call.product_dtype, self._memory)
        self.steps.start(False)
        for cells in self._needed_cells():
            for chunk in self._chunks(cells):
                self.steps.reduce(self._join(joiner, *chunk)[-1], chunk[0])
        return self.finish_forward(want_gradient)

    def backward(self, inputs: Sequence[Array], incoming: Array) -> list[Array]:
        algebra, call, real = self._algebra, self._call, loss_dtype(self._call.product_dtype)
        joiner = _Joiner(inputs, call.product_dtype, self._memory)
        totals = [
            algebra.zeros(each, real) for each in (joiner.encoder, joiner.predictor, *inputs[2:])
        ]
        self.steps.records = self.saved
        for cells, *rows in self._chunks(self.steps.cells_with_gradient()):
            hidden, mask, kept, logits = self._join(joiner, cells, *rows)
            gradient = self.steps.expand(logits, incoming, self.objective.weight, cells)
            algebra.add_product(totals[2], gradient.T, kept)
            if joiner.bias is not None:
                totals[3] += algebra.cast(gradient, real).sum(0)
            gradient = algebra.cast(gradient @ joiner.weight, real)
            if mask is not None:
                gradient *= mask
            gradient = algebra.through_activation(gradient, hidden, call.activation)
            for total, own in zip(totals[:2], rows, strict=True):
                algebra.add_rows(total, own, gradient)
        self.steps.records = None
        return [
            algebra.cast(total, self._memory.dtype(each)).reshape(each.shape)
            for total, each in zip(totals, inputs, strict=True)
        ]


def _forward(
    inputs: Sequence[Array], call: TransducerArguments, want_gradient: bool, memory: DeviceMemory
) -> tuple[Array, _OfJoiner]:
    passes = _OfJoiner(inputs, call, memory)
    return passes.forward(inputs, want_gradient), passes


def _shapes(
    shapes: Sequence[Sequence[int]], call: TransducerArguments
) -> tuple[list[int], list[int]]:
    return result_shapes([*shapes[0][:2], *shapes[1][1:2]], call)


_NAMES = ("encoder", "predictor", "weight", "bias")
WITH_BIAS, WITHOUT_BIAS = (
    Operation(name, inputs, TransducerArguments, _forward, _shapes, _OfJoiner)
    for name, inputs in [
        ("joint_transducer_loss", _NAMES),
        ("joint_transducer_loss_without_bias", _NAMES[:3]),
    ]
)
