"""What a checkpoint holds, whichever file or live model it comes from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xbackend._core import nested
from xbackend._core.host import bfloat16_widened
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.checkpoints import Layer


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that is fetched only when needed. What `fetch` gives may be `BFLOAT16_BITS`."""

    dtype: str
    shape: tuple[int, ...]
    fetch: Callable[[], HostArray]
    native: str | None = None  # the backend whose tensor it was; None for a bare array

    def read(self) -> HostArray:
        """The values, with bfloat16 widened to float32."""
        return bfloat16_widened(self.fetch())

    def read_for(self, backend: str) -> HostArray:
        """As `read`, but the backend whose tensor it was gets bfloat16 as it is."""
        return self.fetch() if backend == self.native else self.read()


def is_stored(value: object) -> bool:
    return isinstance(value, Stored)


@dataclass(frozen=True)
class Weights:
    """A model's state. Tied names share one `Stored`."""

    backend: str | None
    tensors: dict[str, Stored]
    layers: dict[str, Layer] = field(default_factory=dict)  # parents first; empty when unknown
    unshaped: list[str] = field(default_factory=list)  # waiting for their first input
    objects: dict[str, Any] = field(default_factory=dict)  # state that is no array
    links_only: bool = False  # a Sequential's members are numbered as in Chainer's own files
    # Paths that end in a number which is part of a link's name, as in "encoders.3", and no place.
    named_links: frozenset[str] = frozenset()
    # What PyTorch's state dict records for each layer, such as its version. None if not recorded.
    metadata: dict[str, Any] | None = None

    @property
    def array_names(self) -> list[str]:
        return [*self.tensors, *self.unshaped]

    @property
    def names(self) -> list[str]:
        return [*self.array_names, *self.objects]

    def renamed(self, new: Mapping[str, str], layers: dict[str, Layer]) -> "Weights":
        """The entries that `new` lists, under the names that it gives them."""
        return replace(
            self,
            tensors={new[name]: self.tensors[name] for name in new if name in self.tensors},
            layers=layers,
            unshaped=[new[name] for name in self.unshaped if name in new],
            objects={new[name]: self.objects[name] for name in new if name in self.objects},
        )

    @property
    def ties(self) -> dict[str, str]:
        """Each further name of a tied array, with its first name."""
        first: dict[Stored, str] = {}
        return {
            name: first[stored]
            for name, stored in self.tensors.items()
            if first.setdefault(stored, name) != name
        }


@dataclass(frozen=True)
class TrainerState:
    """What a snapshot of Chainer's own updaters has beside the model. It records no options."""

    # The arrays of each parameter's update rule, "t" among them, by the parameter's name.
    rules: dict[str, dict[str, Stored]]
    counters: dict[str, int]  # the optimizer's "t" and "epoch"
    epoch: int | None
    position: int  # within the epoch


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    updater: dict[str, Any] | None = None
    batches: dict[str, Any] | None = None
    extra: Any = None
    state: dict[str, Any] = field(default_factory=dict)  # as `user_state.gather` gives it
    step: int | None = None
    origin: str = ""
    # A file may hold state dicts that `weights` leaves out. This finds them by `rename`'s prefixes.
    pick: Callable[[Collection[str]], Weights | None] = lambda prefixes: None
    state_dict_paths: list[str] = field(default_factory=list)  # where `pick` can find them
    is_sharded: bool = False
    trainer: Callable[[], TrainerState | None] = lambda: None

    def verify(self) -> None:
        """Read every array, which checks it against the file's checksums."""
        parts = [self.weights.tensors, self.weights.objects, self.updater, self.batches]
        leaves = nested.leaves([parts, self.extra, self.state], is_leaf=is_stored)
        for stored in dict.fromkeys(leaf for _, leaf in leaves if is_stored(leaf)):
            stored.fetch()
