"""What a backend supplies for training. The policy itself is in `_training`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from xbackend._core.devices import Device
from xbackend._core.protocols import Array, Model
from xbackend._core.protocols.distributed import Communicator

UPDATE = "update, summing the gradients"  # This labels the collectives that end a step.
CHECKSUM_MODULUS = 2**53 - 111  # This is the largest prime that survives `fetch`.
Follow = Callable[[Any], AbstractContextManager[Callable[[bool], None] | None]]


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

    def write_buffers(self, replica: int, values: Mapping[str, Any]) -> None:
        """Copy in place where the shape allows it, and otherwise replace the buffer by a copy."""

    def start_step(self, stepped: Collection[int]) -> None:
        """Clear the gradients. `stepped` has the `id` of each parameter that an optimizer steps."""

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
        """For `fetch`: a number for each value, which changes when the program writes to it."""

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

    def is_normalization(self, layer: Model) -> bool:
        """Whether it is one of the framework's layers that keep running statistics."""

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

    def watch(self, follow: Follow) -> None:
        """Have each loop over a loader that reads ahead begin inside `follow(sampler)`.

        If that gives a function, it gets False after each batch is delivered, and True at the end.
        """
