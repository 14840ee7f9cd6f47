"""Keeps the replicas equal, and finds out when the ranks have parted."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xbackend._core import placement, registry
from xbackend._core.backend import saved_arrays
from xbackend._core.host import to_numpy
from xbackend._core.protocols import Model
from xbackend._core.protocols.training import Engine
from xbackend._distributed import environment
from xbackend._distributed.world import World, communicator_of, current_world
from xbackend._params.names import listing
from xbackend.errors import ArgumentError, TrainingError, UnsupportedTypeError

_SHARING = "sharing the weights"


class Drift(NamedTuple):
    """How one rank's model has changed other than by a step."""

    digest: int | None  # None unless something has written to it
    newly_shaped: tuple[str, ...]


def world_for(given: World | None, backend: str, model: Model) -> World:
    """The world that was given, else that of the running `launch`, else the model's device."""
    world = current_world() if given is None else given
    if world is None:
        job = environment.find_job()
        if (size := job.size if job else registry.lookup(backend).distributed.foreign_size()) > 1:
            raise TrainingError(
                f"This process is one of {size}, and would train without the others. Make the "
                "Updater inside the function that launch calls."
            )
        return World(backend, (placement.device_of(model),))
    if not isinstance(world, World):
        raise UnsupportedTypeError(f"world is {world!r}. Pass the World that launch gives to fn.")
    if world.backend != backend:
        raise ArgumentError(
            f"The model is {backend}'s, but launch was given backend={world.backend!r}. "
            "Choose the model with pick(world.backend, ...)."
        )
    return world


class Replicas:
    def __init__(self, engine: Engine, world: World, local: Collection[str]) -> None:
        """`local` is the live set of the buffers that each replica keeps for itself."""
        self._engine, self._world, self._local = engine, world, local
        self._models = registry.lookup(world.backend).models
        self._fetch = registry.lookup(world.backend).multi_tensor.fetch
        self._communicator = communicator_of(world)
        self._stamp: object = None
        self.is_probed = False
        self._trained: list[str] | None = None
        self.unshaped = [
            name for name, value in self._state(0).items() if self._models.shape_of(value) is None
        ]

    def _saved_state(self, replica: int) -> dict[str, Any]:
        return saved_arrays(self._models, self._engine.replicas[replica])

    def _state(self, replica: int) -> dict[str, Any]:
        buffers = {k: each for k, each in self._engine.buffers(replica).items() if each is not None}
        return {**self._saved_state(replica), **buffers}

    def start(self) -> None:
        """Check that the ranks have one architecture, and give them rank 0's weights."""
        if self._world.size > 1:
            # A buffer whose shape differs between the ranks stays local.
            buffers = self._engine.buffers(0)
            own = {
                name: "a buffer" if name in buffers else self._models.shape_of(value)
                for name, value in self._saved_state(0).items()
            }
            shapes = self._communicator.gather(own, "Updater()")
            for rank, theirs in enumerate(shapes):
                if differing := _differences(shapes[0], theirs):
                    raise TrainingError(
                        f"The models of rank 0 and rank {rank} differ: {listing(differing)}. "
                        "Build the same model on every rank."
                    )
            self._share(0)
        self.settle()

    def share_if_different(self, label: str) -> None:
        """As `start`, but replicas whose parameters are equal already keep their own buffers."""
        self._engine.refresh()
        buffers = self._engine.buffers(0)
        digest = self._engine.digest(buffers) if self._world.size > 1 else 0
        ((digest,),) = self._fetch([digest])
        if len(set(self._communicator.gather(digest, label))) > 1:
            self.start()

    def agree_on_trained(self) -> None:
        """The ranks cannot sum their gradients unless they train the same parameters."""
        if self._world.size == 1 or (trained := list(self._engine.trained)) == self._trained:
            return
        everyone = self._communicator.gather(trained, "a fresh start, after freezing or an error")
        for rank, theirs in enumerate(everyone):
            if differing := sorted(set(theirs) ^ set(everyone[0])):
                raise TrainingError(
                    f"Rank 0 and rank {rank} differ in whether they train {listing(differing)}. "
                    "Freeze on every rank alike."
                )
        self._trained = trained

    def start_afresh(self) -> None:
        """After an error, so that a rank that alone has caught one is seen to be out of step."""
        self._trained = None

    def settle(self) -> None:
        """Take the model as it is now to be the same on every rank."""
        if self._world.size > 1:
            self._stamp = self._engine.stamp(self._local)

    def edits(self) -> list[Any]:
        """Before the passes: values to fetch, for `drift`."""
        return self._engine.edits(self._stamp, self._local) if self._world.size > 1 else []

    def _shaped_values(self, names: Collection[str]) -> dict[str, Any]:
        """From the first replica of this process that has each."""
        found: dict[str, Any] = {}
        for replica in range(len(self._engine.replicas)) if names else ():
            state = self._state(replica)
            for name in names:
                if self._models.shape_of(state.get(name)) is not None:
                    found.setdefault(name, state[name])
        return found

    def drift(self, edits: Sequence[list[float]]) -> Drift:
        """`edits` is what `edits` returned, fetched."""
        (is_edited,), (digest,) = edits or ([False], [0])
        shaped = tuple(self._shaped_values(self.unshaped)) if self.unshaped else ()
        return Drift(int(digest) if is_edited else None, shaped)

    @staticmethod
    def have_drifted(drifts: Sequence[Drift]) -> bool:
        """Whether the replicas may have been unequal, which makes their passes void."""
        return bool(drifts[0].newly_shaped) or len(set(drifts)) > 1

    def reconcile(self, drifts: Sequence[Drift]) -> None:
        """Make the replicas equal. The lowest rank that has written a value is followed."""
        if len({drift.digest for drift in drifts}) > 1:
            editor = next(rank for rank, drift in enumerate(drifts) if drift.digest is not None)
            self._share(editor)
        for rank, drift in enumerate(drifts):
            if any(name in self.unshaped for name in drift.newly_shaped):
                self.unshaped = [name for name in self.unshaped if name not in drift.newly_shaped]
                self._share(rank)  # all of it: shaping a layer can reset its other weights
        self._engine.refresh()
        self.settle()

    def _share(self, root: int) -> None:
        """Through the host, an array at a time, into each rank's own model."""
        world, state = self._world, self._state(0)
        names = [name for name in state if name not in self.unshaped and name not in self._local]
        own = self._shaped_values(names) if world.rank == root else {}
        values = {name: np.array(to_numpy(value), order="C") for name, value in own.items()}
        if world.size > 1:
            forms = {name: (value.shape, value.dtype) for name, value in values.items()}
            for name, form in self._communicator.gather(forms, _SHARING)[root].items():
                self._communicator.broadcast(
                    values.setdefault(name, np.empty(*form)), root, _SHARING
                )
        fitting = {  # Any other is a buffer of another shape, which stays local.
            name: value
            for name, value in values.items()
            if name in state and self._models.shape_of(state[name]) in (None, value.shape)
        }
        saved, convert = self._saved_state(0), registry.lookup(world.backend).arrays.convert
        unsaved = {
            name: convert(fitting.pop(name), world.device, self._models.dtype_of(state[name]))
            for name in fitting.keys() - saved.keys()
        }
        self._models.assign(self._engine.replicas[0], fitting)
        self._engine.write_buffers(0, unsaved)


def _differences(first: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    def show(shapes: Mapping[str, Any], name: str) -> str:
        return (
            "absent"
            if name not in shapes
            else "unshaped"
            if shapes[name] is None
            else str(shapes[name])
        )

    return [
        f"{name} is {show(first, name)} and {show(other, name)}"
        for name in {**first, **other}
        if show(first, name) != show(other, name)
    ]


def require_equal(values: Sequence[Any], what: str, fix: str) -> None:
    """`values` has one for each rank. None stands for a rank that has no say."""
    said = [(rank, value) for rank, value in enumerate(values) if value is not None]
    for rank, value in said:
        if value != said[0][1]:
            raise TrainingError(
                f"The ranks differ in {what}: {said[0][1]} on rank {said[0][0]}, "
                f"{value} on rank {rank}. {fix}"
            )


def require_same_batches(signatures: Sequence[Any]) -> None:
    require_equal([each is None for each in signatures], "sharded", "Pass it on every rank alike.")
    require_equal(
        signatures,
        "their batches' sizes and checksums",
        "Every rank must be given the same batches, which the Updater splits. If each brings its "
        "own, pass sharded=True.",
    )
