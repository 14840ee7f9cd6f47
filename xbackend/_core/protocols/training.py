"""What a backend supplies for training. The policy itself is in `_training`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from xbackend._core.devices import Device
from xbackend._core.protocols import Array, Model
from xbackend._core.protocols.distributed import Communicator

UPDATE = "update, summing the gradients"  # This labels the collectives that end a step.
CHECKSUM_MODULUS = 2**53 - 111  # This is the largest prime that survives `fetch`.


class Round(Protocol):
    """At most one pass for each of a process's replicas. One that has none does nothing."""

    def forward(self, replica: int) -> None:
        """Call `loss_fn`, inside the engine's `running`."""

    def backward(self, replica: int) -> None:
        """Hand the loss to the engine's `backward`."""


class Engine(Protocol):
    """`<backend>/engine.py`: runs this process's replicas, and holds their gradient.

    A step calls `refresh`, `start_step`, and `run` for each of its rounds.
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
    def layers(self) -> Sequence[Mapping[str, Model]]:
        """Those of each replica at the last `refresh`, by the prefix of their names."""

    @property
    def parameters(self) -> Mapping[str, Array]:
        """The first replica's at the last `refresh`. A tied one has its first name only."""

    @property
    def trained(self) -> Mapping[str, Array]:
        """Those of `parameters` that have a shape and are not frozen."""

    def refresh(self) -> None:
        """Take in what the program has changed in its model, and pass that to the copies."""

    def settle(self) -> None:
        """Note that what the passes have changed so far is each replica's own work."""

    def buffers(self, replica: int) -> dict[str, Any]:
        """The live buffers, saved or not, less those that wait for their first input."""

    def write_buffers(
        self, replica: int, values: Mapping[str, Any], borrowed: Collection[str] = ()
    ) -> None:
        """Copy in place. A buffer that is `borrowed`, or does not fit, is replaced by a copy."""

    def start_step(self, stepped: Collection[int], in_order: bool = False) -> None:
        """Clear the gradients. `stepped` has the `id` of each parameter that an optimizer steps.

        With `in_order`, the passes' gradients are added by round, and within one by replica.
        """

    def run(self, passes: Round, conclude: Callable[[], None] | None) -> None:
        """Run forward and backward on every replica.

        The step's last round has `conclude`, which is called when the gradient has been summed
        over all the job's replicas. Summing may begin during that round's backward pass.
        """

    def running(self, replica: int) -> AbstractContextManager[Model]:
        """Give the model to call, with its device, precision and autograd switched on."""

    def gradient_stamp(self, replica: int) -> object:
        """Something that changes when a gradient does."""

    def backward(
        self, replica: int, terms: Sequence[tuple[Array, Any]], only_if: Array = None
    ) -> None:
        """Add the gradient of each array's sum times its factor, a number or a 1-element array.

        If the number in the array `only_if` is 0, nothing is added, not even NaN.
        """

    def norm(self) -> Any:
        """For `fetch`: the norm of the summed gradient, over the stepped parameters."""

    def unused(self) -> int:
        """Bit i is set if the i-th trained parameter got no gradient in this process."""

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

    def without_graph(self, value: Any) -> Any:
        """The same kind of value, cut from its graph. One that has none is returned as it is."""

    def clone(self, value: Any) -> Any:
        """A copy of an input array. Anything else is returned as it is."""

    def fetch(self, values: Sequence[Any]) -> list[list[float]]:
        """The numbers in each array or number, with one wait."""

    def pack(self, values: Sequence[Any], device: Device) -> Array:
        """A new float64 vector of all the values. Neighbours of one dtype are copied together."""

    def unpack(self, vector: Array, like: Sequence[Any]) -> list[Any]:
        """The reverse of `pack`. Integers are rounded to the nearest."""

    def copies(self, values: Sequence[Any]) -> list[Any]: ...

    def differ(self, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
        """For `fetch`: end to end, a number for each pair, which is 0 if the two are equal."""

    def checksums(self, values: Sequence[Any]) -> list[Any]:
        """For `fetch`: a number for each value, which depends on all its bits and their order."""

    def stamps(self, values: Sequence[Any]) -> list[Any]:
        """A number for each value, perhaps on the device, which changes when it is written to."""

    def start_averages(self, parameters: Sequence[Array]) -> list[Array]:
        """Copies of their values, in float32 at least."""

    def blend(self, averages: Sequence[Array], parameters: Sequence[Array], decay: float) -> None:
        """Set each average to `decay * average + (1 - decay) * parameter`."""

    def assign(self, parameters: Sequence[Array], values: Sequence[Array]) -> None:
        """Write the values into the parameters, in place."""


class Moments(NamedTuple):
    """A BatchNorm layer's statistics over the replicas that reached it, and their meeting."""

    mean: Array
    variance: Array  # It is the biased one.
    count: int  # type: ignore[assignment]
    meeting: int


class BatchStatistics(Protocol):
    """What a synchronised BatchNorm layer asks of the other replicas. Arrays are flat."""

    roots: list[Array]  # From these scalars, backward reaches each call, with no gradient.
    lacks_a_graph: bool  # A call has recorded none, as inside a reentrant checkpoint.

    def moments(
        self,
        layer: str,
        own: Array,
        count: int,
        running: tuple[Array, Array] | None,
        momentum: float,
        is_repeat: bool,
    ) -> Moments:
        """`own` has this share's means and then its variances. `running` is updated.

        `is_repeat` says that a checkpoint is running the layer again.
        """

    def total(
        self, layer: str, meeting: int, sums: Array, has_gradient: bool = True
    ) -> tuple[Array, int]:
        """Add up over the members of an earlier meeting, and give the number of this one too.

        The total is None if no member has a gradient.
        """


class BatchNorm(Protocol):
    """`<backend>/batch_norm.py`."""

    def is_normalization(self, layer: Model) -> bool:
        """Whether it is one of the framework's layers that keep running statistics."""

    def is_active(self, layer: Model) -> bool:
        """Whether it is a kind of BatchNorm that now takes the statistics of its batch."""

    def why_unreachable(self, layer: Model) -> str | None:
        """For an active layer that cannot be synchronised, what follows its path in the error."""

    def synchronizes_itself(self, layer: Model) -> bool: ...

    def synchronized(
        self, layer: Model, path: str, statistics: BatchStatistics
    ) -> Callable[..., Any]:
        """The layer's `forward`, made to use `statistics`."""

    def explain(self, error: Exception) -> str | None:
        """The cause and a fix, if the framework has refused such a `forward`."""

    def reaching(self, terms: Sequence[Any]) -> list[Array]:
        """Roots from which backward runs through the terms' graphs, with no gradient."""

    def running_statistics(self, layer: Model) -> tuple[Array, Array] | None:
        """The live mean and variance, if the layer has them."""

    def update(self, running: Sequence[Array], values: Sequence[Array], momentum: float) -> None:
        """Move each running statistic towards its value."""

    def count_batch(self, layer: Model) -> None:
        """Count a batch in which this replica did not reach the layer."""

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


class LoaderLoop(Protocol):
    """One loop over a framework's loader, for those of its parts that have a state."""

    @property
    def is_wanted(self) -> bool:
        """Whether any has."""

    def start(self, exact: Sequence[Any]) -> None:
        """The iterator is made. The state of the `exact` parts is always that of its deliveries."""

    def read(self, is_end: bool) -> None:
        """The loader has taken the next batch from its sampler, or found the end."""

    def deliver(self, is_end: bool) -> None:
        """It has handed the next batch on, or the end."""


# This takes the parts that the loader reads ahead, and with a reason those whose place it hides.
Follow = Callable[[Sequence[Any], Sequence[tuple[Any, str]]], AbstractContextManager[LoaderLoop]]


class Loaders(Protocol):
    """`<backend>/loaders.py`: the framework's side of loading data."""

    def upload(self, array: Array, device: Device) -> Array:
        """One of the backend's input arrays on `device`, without waiting for the device."""

    def is_loader(self, obj: object) -> bool: ...

    def watch(self, follow: Follow) -> None:
        """Have each loader make its iterator inside `follow`, and shield its workers."""
