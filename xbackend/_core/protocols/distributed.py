"""What a backend supplies for a job of several processes, and what it gets in return."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from xbackend._core.devices import Device
from xbackend._core.protocols import Array, HostArray


@dataclass(frozen=True)
class Job:
    """This process's place among several, and where they meet.

    The local numbers count the ranks on this machine, and are None if the launcher leaves them out.
    Ranks that `launch` has spawned meet in a `folder`, and others at an `address` or through MPI.
    """

    launcher: str  # "xbackend", "torchrun", "srun" or "mpiexec"
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    address: tuple[str, int] | None = None
    folder: str | None = None
    shares_gpu: bool = False  # Only tests set this: `launch` refuses a GPU that is named twice.


class Board(Protocol):
    """A notice from each rank. It takes no lock or connection that a collective uses."""

    @property
    def host(self) -> str:
        """Who keeps the notices, such as "rank 0". Calls block while that process is frozen."""

    def post(self, notice: bytes) -> None:
        """Replace this rank's notice."""

    def notices(self) -> list[bytes]:
        """Each rank's latest notice, empty where there is none."""


class Transport(Board, Protocol):
    """A framework's blocking collectives."""

    def start(self) -> None:
        """Finish connecting. It comes before any collective, and the watchdog times it."""

    def all_gather(self, row: HostArray) -> HostArray:
        """One row from each rank."""

    def broadcast(self, array: HostArray, root: int) -> None:
        """In place."""

    def sum(self, array: Array) -> Array:
        """Of the backend's own array, on this rank's device. It may write to `array`."""

    def all_to_all(self, vector: Array) -> Array:
        """A row from each rank, with this rank's slice of its vector.

        The slices are of one length, for which the vector is padded with zeros.
        """

    def share_rows(self, rows: Array) -> None:
        """Write the row of each rank's number to the other ranks, in place."""

    def is_connection_error(self, error: RuntimeError) -> bool:
        """Whether it comes from the link to another rank, and not from this rank's own work."""

    def close(self) -> None:
        """Only after a success: it waits for collectives that a failed job never finishes."""

    def abort(self) -> None:
        """This process is about to exit. End the others, if the exit alone would not."""


class Distributed(Protocol):
    """`<backend>/distributed.py`."""

    def bind(self, device: Device) -> None:
        """Make `device` this process's current one."""

    def set_threads(self, count: int) -> int:
        """Limit the framework's own threads, and return the former limit."""

    def other_accelerator(self) -> str | None:
        """The name of a device that the framework sees and xbackend cannot use, such as "mps"."""

    def connect(self, job: Job, device: Device, timeout: float) -> Transport:
        """Wait, without limit, for the other ranks."""

    def abandon(self, job: Job) -> None:
        """This rank has failed and will exit. See that the others do not wait for it."""

    def foreign_size(self) -> int:
        """The size of a process group that the program has made by itself, else 1."""


class Communicator(Protocol):
    """Collectives over the ranks of a job, of which there may be just one.

    Every rank makes the same calls in the same order. `label` names the call in errors.
    """

    rank: int
    size: int

    def gather(self, obj: Any, label: str) -> list[Any]:
        """Each rank's `obj`, which must be picklable, in the order of the ranks."""

    def offer(self, provide: Callable[[], Any]) -> int:
        """Return the key under which `collect` gets what `provide` gives. Every rank calls this."""

    def collect(self, key: int) -> list[Any]:
        """Each rank's offer. Rank 0 may call it alone: the others answer at their next `gather`."""

    def broadcast(self, array: HostArray, root: int, label: str) -> None:
        """In place."""

    def sum(self, array: Array, label: str) -> Array:
        """As `Transport.sum`."""

    def all_to_all(self, vector: Array, label: str) -> Array:
        """As `Transport.all_to_all`."""

    def share_rows(self, rows: Array, label: str) -> None:
        """As `Transport.share_rows`."""

    def waiting(self, label: str, *, final: bool = True) -> AbstractContextManager[None]:
        """Watch a collective that the framework makes by itself.

        One that is not `final` counts as the beginning of the next, since it seldom blocks.
        Other collectives may be made inside one, also from another thread while this one waits.
        """
