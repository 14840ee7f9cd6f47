"""What a backend supplies for checkpoints."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from xbackend._core.protocols import Array, HostArray, Model
from xbackend._core.state import Stateful

# A layer's description. "type" is its class's name, and "built_in" whether the framework defines
# that. "kind" is what it computes, or None if the other framework has no such layer. "settings" go
# by PyTorch's names. "bases" and "hooks", if present, name its base classes and its link hooks.
Layer = dict[str, Any]
# It takes the numbers that a file has in one list, and gives each order of members they may mean.
LinkOrders = Callable[[list[int]], list[list[str]]]


@dataclass
class HookedLoad:
    """What a load through the model's own code did, by the model's names."""

    arrays: dict[str, HostArray] = field(default_factory=dict)  # as the hooks passed them on
    renamed: dict[str, str] = field(default_factory=dict)  # the name that an array came in under
    absent: set[str] = field(default_factory=set)  # names for which the hooks passed on nothing
    missing: set[str] = field(default_factory=set)  # as the framework reports them
    unexpected: list[str] = field(default_factory=list)
    error: Exception | None = None


class LoadHooks(Stateful, Protocol):
    """A model's own code for loading. Its state is all that such code is likely to change."""

    paths: list[str]  # of the layers that have such code
    out_of_reach: set[str]  # the arrays that it can neither read nor change

    def load(
        self,
        state: Mapping[str, Any],
        *,
        as_held: bool,
        metadata: Mapping[str, Any] | None,
        spellings: Mapping[str, str],
    ) -> HookedLoad:
        """Load `state` as the framework would. This changes the model, even if it fails.

        `as_held` says that the arrays are as a model held them, not as its state dict gave them.
        `spellings` has the file's last component for each name that the file spells otherwise.
        """


class Layers(Protocol):
    """`<backend>/layers.py`. Models are unwrapped, and the root's path is empty."""

    def describe(self, model: Model) -> dict[str, Layer]:
        """Each layer by its path, parents first."""

    def object_owners(self, model: Model) -> dict[str, Stateful]:
        """By name, the state that the framework saves with the model beside its arrays."""

    def added_state(self, model: Model) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """What the model's own code adds to its state dict, and that dict's metadata by layer."""

    def load_hooks(self, model: Model) -> LoadHooks | None:
        """None unless code of the model's own takes part in a load."""

    def declared_shapes(self, model: Model) -> dict[str, tuple[int | None, ...]]:
        """The sizes that layers fix for arrays with no shape yet. None waits for the input."""

    def link_orders(self, model: Model) -> dict[str, LinkOrders]:
        """For each list, parents first, how Chainer's own files may number it, likeliest first."""

    def observing(
        self, model: Model, record: Callable[[str, Any], None]
    ) -> AbstractContextManager[None]:
        """Evaluation mode, in which each layer's path and output go to `record`.

        Of a recurrent layer that is the last hidden state, which both frameworks shape alike.
        """

    def gradients(self, loss: Array, parameters: list[Array]) -> list[Array | None]:
        """Leaves the gradients that the parameters hold as they are."""


class OptimizerState(Protocol):
    """`<backend>/optimizer_state.py`. docs/checkpoint_format.md specifies the exported dicts."""

    GROUPS_SHARE_OPTIONS: bool  # False where each parameter can be given options of its own

    def export(self, model: Model, optimizer: Any, *, whole: bool) -> dict[str, Any]:
        """The live state, with each parameter under its first name.

        Of an optimizer that is sharded over the ranks it has only this rank's, unless `whole`.
        """

    def restore(self, model: Model, optimizer: Any, saved: dict[str, Any]) -> None:
        """Take a dict of the form that `export` gives. A parameter that it leaves out stays as is.

        Arrays are on the host, in their final dtype. "own" is None across backends.
        """

    def export_scheduler(self, scheduler: Any) -> dict[str, Any]: ...

    def restore_scheduler(self, scheduler: Any, state: dict[str, Any]) -> None: ...
