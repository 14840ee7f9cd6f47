"""What a backend supplies for training. The policy itself is in `_training`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from xbackend._core.devices import Device
from xbackend._core.protocols import Array, HostArray, Model

# Takes a replica. Returns a scalar to differentiate and its factor, or None for no gradient.
Forward = Callable[[Model], tuple[Array, float] | None]
Pass = tuple[int, Forward]  # with the index of its replica in this process
# Takes the names of the parameters that had no gradient here. Returns a message for all ranks.
Compose = Callable[[Collection[str]], bytes]


@dataclass(frozen=True)
class Job:
    """This process's place among several, and where they meet."""

    launcher: str  # "xbackend", "torchrun", "srun" or "mpiexec"
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: tuple[str, int] | None = None
    folder: str | None = None


class Group(Protocol):
    """Blocking collectives on contiguous host arrays, and a notice board that never blocks."""

    def all_gather(self, row: HostArray) -> HostArray:
        """One row from each rank."""

    def broadcast(self, array: HostArray, root: int) -> None:
        """In place."""

    def sum(self, array: HostArray) -> None:
        """In place."""

    def post(self, notice: bytes) -> None:
        """Replace this rank's notice. Safe while another thread is in a collective."""

    def notices(self) -> list[bytes]:
        """Each rank's latest notice, empty where there is none."""

    def close(self) -> None:
        """Only after a success: it waits for collectives that a failed job never finishes."""

    def abort(self) -> NoReturn:
        """End this process, from any thread."""


class Groups(Protocol):
    """`<backend>/group.py`."""

    def bind(self, device: Device) -> None:
        """Make `device` this process's current one."""

    def limit_threads(self, count: int) -> None: ...

    def connect(self, job: Job, device: Device, timeout: float) -> Group:
        """Wait, without limit, for the other ranks."""

    def abandon(self, job: Job) -> None:
        """This rank has failed and will exit. See that the others do not wait for it."""

    def foreign_size(self) -> int:
        """The size of a process group that the program has made by itself, else 1."""


class Engine(Protocol):
    """Runs passes on this process's replicas, and holds their summed gradient."""

    replicas: Sequence[Model]  # unwrapped; the first is the user's own model
    may_have_buffers: bool  # False saves looking for them

    def refresh(self) -> None:
        """Take in changes to the first replica, and make the others equal to it."""

    @property
    def trained(self) -> Collection[str]:
        """The parameters that had a shape and were not frozen at the last `refresh`."""

    def stamp(self) -> object:
        """A cheap value that changes when a parameter or buffer is written."""

    def digest(self) -> int:
        """Equal on ranks whose parameters and buffers are equal."""

    def gradients(self, passes: Sequence[Pass], compose: Compose) -> list[bytes] | None:
        """Run the passes, call `compose` once, and sum the gradients over all ranks.

        Return every rank's message if they could travel with the gradients.
        """

    def gradient_norm(self, unused: Collection[str]) -> float | None:
        """Drop the gradients of `unused`, and measure the sum. None if no gradient is left."""

    def scale_gradients(self, factor: float) -> None:
        """Leave the sum times `factor` on the user's model."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode, with no graph."""

    def infer(self, replica: int, forward: Forward) -> None: ...


class Engines(Protocol):
    """`<backend>/engine.py`."""

    def make_engine(
        self,
        model: Model,
        optimizer: Any,
        devices: Sequence[Device],
        precision: str,
        group: Any,
        waiting: Callable[[bool], None],
    ) -> Engine:
        """`waiting` is told when the engine starts, and stops, depending on the other ranks."""

    def detach(self, value: Any) -> Any: ...

    def copy_of(self, value: Any) -> Any:
        """Of a buffer, on its device."""

    def differ(self, pairs: Sequence[tuple[Any, Any]]) -> list[bool]:
        """For pairs of buffers of one shape."""


class Optimizers(Protocol):
    """`<backend>/optimizers.py`."""

    def make(self, model: Model, name: str, options: dict[str, Any]) -> Any: ...

    def parameters(self, optimizer: Any) -> list[Array] | None:
        """None unless `optimizer` is one of the framework's, ready for use."""

    def options(self, optimizer: Any) -> list[dict[str, Any]]:
        """The live options of each group of parameters."""

    def learning_rates(self, optimizer: Any) -> list[float]:
        """One for each group of parameters; none if the optimizer has no such setting."""

    def set_learning_rates(self, optimizer: Any, rates: Sequence[float]) -> None: ...

    def step(self, optimizer: Any) -> None:
        """Update, once each, the parameters that have a gradient."""

    def may_draw(self, optimizer: Any) -> bool:
        """False if `step` is known to use no random numbers, which saves seeding them."""

    def start_scheduler(self, schedule: Any, optimizer: Any) -> Callable[[], None] | None:
        """What advances `schedule` by a step; None unless it is the framework's own kind."""


class Generators(Protocol):
    """`<backend>/generators.py`: the random generators that a model draws from."""

    def initial_seed(self) -> int:
        """A seed that follows the framework's own seeding, without drawing."""

    def preserved(self, devices: Sequence[Device]) -> AbstractContextManager[None]:
        """Put the generators back afterwards."""

    def reseed(self, value: int, device: Device) -> None: ...
