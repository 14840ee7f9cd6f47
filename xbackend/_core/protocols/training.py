"""What a backend supplies for training. The policy itself is in `_training`."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from xbackend._core.devices import Device
from xbackend._core.protocols import Array, Model
from xbackend._core.protocols.distributed import Communicator

Report = TypeVar("Report")
UPDATE = "update"  # The label of the collectives of a step.


class Engine(Protocol):
    """`<backend>/engine.py`: runs this process's replicas, and holds their gradient.

    A step calls `refresh` and `clear_gradients`; `running` and `backward` for each microbatch; and
    then `end_backward`, `exchange` and `finish_gradients`.
    """

    def __init__(
        self,
        model: Model,
        optimizers: Sequence[Any],
        devices: Sequence[Device],
        precision: str,
        communicator: Communicator,
    ) -> None:
        """Move the model to the first device, and make a replica for each of the others."""

    @property
    def replicas(self) -> Sequence[Model]:
        """Without their wrappers. The first is the user's own model."""

    @property
    def trained(self) -> Mapping[str, Array]:
        """The parameters that had a shape and were not frozen at the last `refresh`."""

    def refresh(self) -> None:
        """Take in changes to the first replica, and give the others its weights."""

    def buffers(self, replica: int) -> dict[str, Any]:
        """The live buffers, saved or not, less those that wait for their first input."""

    def write_buffers(self, replica: int, values: Mapping[str, Any]) -> None:
        """Copy in place where the shape allows it, and otherwise replace the buffer by a copy."""

    def buffer_owner(self, replica: int, name: str) -> Model:
        """The layer that holds a buffer."""

    def normalization_buffers(self) -> set[str]:
        """The buffers that belong to the framework's normalisation layers."""

    def stamp(self, ignored: Collection[str]) -> Any:
        """A record of the parameters and buffers as they are, for `edits`. It does not wait."""

    def edits(self, stamp: Any, ignored: Collection[str]) -> list[Any]:
        """For `fetch`: whether anything has been written since `stamp`, and if so the `digest`."""

    def digest(self, ignored: Collection[str]) -> Any:
        """For `fetch`: equal where the parameters and buffers are, the `ignored` buffers aside."""

    def clear_gradients(self, stepped: Collection[int]) -> None:
        """`stepped` holds the `id` of each parameter that an optimizer steps."""

    def running(self, replica: int) -> AbstractContextManager[Model]:
        """Give the model to call, with its device, precision and autograd switched on."""

    def has_stray_gradient(self, replica: int) -> bool:
        """Whether something other than `backward` has changed a gradient in this step."""

    def backward(self, replica: int, terms: Sequence[tuple[Array, Any]], *, last: bool) -> None:
        """Add the gradient of each array's sum times its factor, a number or a 1-element array.

        The step's `last` call may start the exchange while it runs.
        """

    def end_backward(self) -> None:
        """Queue whatever work on the gradient needs no report, so that `fetch` waits for it too."""

    def fetch(self, values: Sequence[Any]) -> list[list[float]]:
        """As `MultiTensor.fetch`."""

    def unused(self) -> int:
        """Bit i is set if the i-th trained parameter has no gradient in this process."""

    def exchange(self, report: Report) -> tuple[list[Report], float]:
        """Sum the gradients over all replicas.

        Return every rank's report, and the norm of the sum over the stepped parameters.
        """

    def finish_gradients(self, unused: int, factor: float, clip: float) -> None:
        """Leave the sum times `factor` on the user's model, and times `clip` where it is stepped.

        The parameters whose bits are set in `unused` get no gradient.
        """

    def abandon(self) -> None:
        """Forget a step that an error has cut short."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode, in which `running` records no graph."""


class MultiTensor(Protocol):
    """`<backend>/multi_tensor.py`: operations on many arrays, with few launches and waits."""

    def on(self, device: Device) -> AbstractContextManager[Any]:
        """Arithmetic on the arrays of `device` belongs inside this."""

    def detach(self, value: Any) -> Any: ...

    def clone(self, value: Any) -> Any:
        """A copy of an input array. Anything else is returned as it is."""

    def fetch(self, values: Sequence[Any]) -> list[list[float]]:
        """The numbers in each array or number, with one wait."""

    def pack(self, values: Sequence[Any], device: Device) -> Array:
        """A new float64 vector of all the values. Neighbours of one dtype are copied together."""

    def unpack(self, vector: Array, like: Sequence[Any]) -> list[Any]:
        """The reverse of `pack`. Integers are rounded to the nearest."""

    def copies(self, values: Sequence[Any], reusing: Sequence[Any]) -> list[Any]:
        """A copy of each value. It is written into its counterpart in `reusing`, if that fits."""

    def differ(self, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
        """For `fetch`: numbers that are all 0 if the two of each pair have the same bits."""

    def versions(self, values: Sequence[Any]) -> list[Hashable]:
        """For each value, something that changes when the program writes to it."""

    def start_averages(self, parameters: Sequence[Array]) -> list[Array]:
        """Copies of their values, in float32 at least."""

    def blend(self, averages: Sequence[Array], parameters: Sequence[Array], decay: float) -> None:
        """Set each average to `decay * average + (1 - decay) * parameter`."""

    def assign(self, parameters: Sequence[Array], values: Sequence[Array]) -> None:
        """Write the values into the parameters, in place."""


class BatchStatistics(Protocol):
    """What a synchronised BatchNorm layer asks of the other replicas. Arrays are flat."""

    def moments(
        self, layer: str, mean: Array, variance: Array, count: int, momentum: float | None
    ) -> tuple[Array, Array, int]:
        """The whole batch's mean, biased variance and count, from those of this share.

        Unless `momentum` is None, this also updates the layer's running statistics.
        """

    def gradient_sums(self, layer: str, sums: Array) -> Array:
        """Their total over the whole batch."""


class BatchNorm(Protocol):
    """`<backend>/batch_norm.py`. Layers go by their paths."""

    def synchronized(
        self, model: Model, statistics: BatchStatistics
    ) -> AbstractContextManager[list[Array]]:
        """Make the layers use `statistics` on this thread. The list collects their outputs."""

    def running_statistics(self, model: Model, layer: str) -> tuple[Array, Array] | None:
        """The live mean and variance, if the layer has them."""

    def count_batch(self, model: Model, layer: str) -> None:
        """Count a batch that this replica had no share of."""

    def thread_settings(self) -> Callable[[], None]:
        """Return what gives a new thread the framework's settings of this one."""


class Optimizers(Protocol):
    """`<backend>/optimizers.py`."""

    def make(
        self,
        model: Model,
        name: str,
        options: dict[str, Any],
        groups: Sequence[tuple[dict[str, Any], list[Array]]],
    ) -> Any:
        """Each of `groups` has the options that differ for its parameters.

        The optimizer's first group is that of all the other parameters, even if there are none.
        """

    def parameters(self, optimizer: Any) -> list[Array] | None:
        """None unless `optimizer` is one of the framework's, ready for use."""

    def check(self, optimizer: Any) -> None:
        """Refuse a kind that the Updater cannot step."""

    def options(self, optimizer: Any) -> list[dict[str, Any]]:
        """The live options of each group of parameters."""

    def set_option(self, optimizer: Any, name: str, value: Any) -> None:
        """For all parameters."""

    def learning_rates(self, optimizer: Any) -> list[float]:
        """One for each group of parameters; none if the optimizer has no such setting."""

    def set_learning_rates(self, optimizer: Any, rates: Sequence[float]) -> None: ...

    def step(self, optimizer: Any) -> None:
        """Update, once each, the parameters that have a gradient."""

    def may_draw(self, optimizer: Any) -> bool:
        """False if `step` is known to use no random numbers, which saves seeding them."""

    def start_scheduler(
        self, schedule: Any, optimizers: Sequence[Any]
    ) -> Callable[[], None] | None:
        """What advances `schedule` by a step; None unless it is the framework's own kind."""


class Generators(Protocol):
    """`<backend>/generators.py`: the random generators that a model draws from."""

    def initial_seed(self) -> int:
        """A seed that follows the framework's own seeding, without drawing."""

    def get_state(self, devices: Sequence[Device]) -> Any:
        """What `set_state` needs to undo a `reseed` and the draws that follow it."""

    def set_state(self, state: Any) -> None: ...

    def reseed(self, value: int, device: Device) -> None: ...


class Loaders(Protocol):
    """`<backend>/loaders.py`: the framework's side of loading data."""

    def upload(self, array: Array, device: Device) -> Array:
        """One of the backend's input arrays on `device`, without waiting for the device."""

    def start_worker(self) -> None:
        """Make the framework safe to use in a process that was forked to collate."""

    def delivery_counter(self) -> Callable[[], int] | None:
        """If the caller is being iterated by a loader that reads ahead, count what that yields."""
