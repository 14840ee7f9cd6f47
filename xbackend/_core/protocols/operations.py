"""What a backend supplies for the losses and searches, and for checking its GPUs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from xbackend._core.cuda_support import Build
from xbackend._core.devices import Device
from xbackend._core.protocols import Array, HostArray, Model
from xbackend.errors import KernelError


class Threads(NamedTuple):
    limit: int
    shares_openmp: bool = False  # run on the OpenMP workers that the caller's framework keeps


class Algebra(Protocol):
    """A framework's own arithmetic on matrices, outside autograd, beyond Python's operators."""

    def cast(self, array: Array, dtype: str) -> Array: ...

    def zeros(self, like: Array, dtype: str) -> Array: ...

    def take(self, table: Array, rows: Array) -> Array: ...

    def add_rows(self, table: Array, rows: Array, values: Array) -> None:
        """`rows` may repeat."""

    def activate(self, values: Array, activation: str) -> Array:
        """By "tanh" or "relu". It may overwrite `values`."""

    def through_activation(self, gradient: Array, outputs: Array, activation: str) -> Array:
        """The gradient of an activation's inputs. It may overwrite both."""

    def linear(self, inputs: Array, weight: Array, bias: Array | None) -> Array: ...

    def add_product(self, total: Array, left: Array, right: Array) -> None:
        """Add `left @ right`, which may be in a narrower dtype."""


class DeviceMemory(Protocol):
    """A framework's arrays on one device. Dtypes go by NumPy's names, plus "bfloat16"."""

    device: Device
    platform: str  # "cpu", or "cuda" for NVIDIA's GPUs; else "ROCm", "mps", ...
    out_of_memory: type[BaseException]

    @property
    def algebra(self) -> Algebra: ...

    def threads(self) -> Threads:
        """The threads that the framework wants used on the host."""

    def stream(self) -> int:
        """The handle of the framework's current stream on this device."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def empty_like(self, array: Array) -> Array: ...

    def from_host(self, data: HostArray, dtype: str | None = None) -> Array:
        """On the CPU, this and `to_host` share the memory where they can."""

    def to_host(self, array: Array) -> HostArray: ...

    def dtype(self, array: Array) -> str: ...

    def address(self, array: Array) -> int: ...

    def strides(self, array: Array) -> tuple[int, ...]:
        """In elements."""


class Backward(Protocol):
    """What an operation's forward pass leaves for its backward pass."""

    # Its one large array, if it has one. An autograd may take that, so as to free it with the
    # graph, and put it back for each call.
    saved: Array | None

    def backward(self, inputs: Sequence[Array], incoming: Array) -> Sequence[Array]:
        """Each input's gradient, in its dtype. It may be called again."""


@dataclass(frozen=True, eq=False)
class Operation:
    """A loss of one or more arrays, which each backend ties into its autograd.

    Attributes:
        name: Also that of its operator in a compiled graph, which saved programs rely on.
        inputs: The names of the arrays that get gradients.
        call: A NamedTuple of its other arguments. The first is `targets`, and those of type Any are
            arrays of integers in any form.
        forward: It takes the inputs, a call, whether a gradient is wanted, and the inputs' memory.
        shapes: Those of the result and of `saved`, from the inputs' shapes and a call.
        resume: It makes the `Backward` again from the inputs, the call and the memory, for a graph
            that has kept only `saved`. Without it, a graph keeps the one input's gradient.
        batch_axis: That of the first input for a call, if it is the only one.
    """

    name: str
    inputs: tuple[str, ...]
    call: Any
    forward: Callable[[Sequence[Array], Any, bool, DeviceMemory], tuple[Array, Backward]]
    shapes: Callable[[Sequence[Sequence[int]], Any], tuple[Sequence[int], Sequence[int]]]
    resume: Callable[[Sequence[Array], Any, DeviceMemory], Backward] | None = None
    batch_axis: Callable[[Any], int] = lambda call: 0

    def __post_init__(self) -> None:
        OPERATIONS.append(self)

    def second_derivative_error(self) -> KernelError:
        return KernelError(
            f"{self.name} has no second derivative, but its gradient is being differentiated. "
            "Detach that gradient, or leave that loss out of the second backward pass."
        )


OPERATIONS: list[Operation] = []


class Operations(Protocol):
    """`<backend>/operations.py`."""

    def takes(self, kind: type) -> bool: ...

    def apply(self, operation: Operation, inputs: Sequence[Array], call: Any) -> Array:
        """The operation's result, in the framework's autograd."""

    def gradient(self, operation: Operation, logits: Array, call: Any) -> Array:
        """That of an operation of one input, outside autograd, for whatever incoming gradient."""

    def product_dtype(self, inputs: Sequence[Array]) -> str:
        """The one in which the framework would now multiply these matrices."""

    def draw_seed(self) -> Any:
        """An integer, as any array of one, from the generator that the framework's dropout uses."""

    def memory(self, array: Array) -> DeviceMemory:
        """That of an array which `unwrap` has given."""

    def unwrap(self, array: Array) -> Array:
        """The array outside autograd, in the form that its memory's algebra takes."""

    def wrap(self, array: Array) -> Array:
        """The inverse of `unwrap`."""

    def inference(self) -> AbstractContextManager[Any]:
        """For the many small calls that a search makes of a model. They build no graph."""

    def fetch(self, objects: list[Any]) -> list[Any]:
        """With NumPy arrays in place of this backend's. Integers on one GPU come in one copy."""

    def constant(self, data: HostArray, device: Device) -> Array:
        """`data` as this backend's logits are, outside autograd. It may share the memory."""

    def best_classes(self, logits: Array) -> tuple[HostArray, HostArray]:
        """Along the last axis, the first index of the largest logit, and that logit or NaN."""

    def threads(self) -> Threads:
        """The threads that the framework wants used."""


class Gpu(Protocol):
    """`<backend>/gpu.py`. Nothing here creates a CUDA context."""

    def build(self) -> Build: ...

    def trial_model(self, values: HostArray) -> Model:
        """A model for the doctor to train, whose one parameter is `logits`."""
