"""Keeps the ranks' models equal: rank 0's changes are followed, and any other is an error."""

import zlib
from collections.abc import Collection, Sequence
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
from xbackend._training.buffers import rewritten
from xbackend.errors import ArgumentError, TrainingError, UnsupportedTypeError

_COMPARING, _SHARING = "comparing the weights", "sharing the weights"
# No stamp shows a write through `.data` or by a pass, so all values are compared this often.
_STEPS_BETWEEN_AUDITS = 50


class Edits(NamedTuple):
    """What the program has done to one rank's model since the last step."""

    written: list[str]
    trained: int  # This is a checksum of the trained parameters' names.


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
    def __init__(self, engine: Engine, world: World, local: set[str]) -> None:
        """`local` is the live set of the buffers that each replica keeps for itself."""
        self._engine, self._world, self._local = engine, world, local
        self._backend, self._gather = registry.lookup(world.backend), communicator_of(world).gather
        self._stamps: dict[str, Any] = {}
        self._steps = 0
        self._unshaped = [k for k, each in self._state(0).items() if self._shape(each) is None]
        self.awaits_first_input = bool(self._unshaped)

    def _shape(self, value: Any) -> tuple[int, ...] | None:
        return None if value is None else self._backend.models.shape_of(value)

    def _state(self, replica: int) -> dict[str, Any]:
        """Every name of every parameter and buffer, with or without a shape. It walks the model."""
        buffers = {k: each for k, each in self._engine.buffers(replica).items() if each is not None}
        return saved_arrays(self._backend.models, self._engine.replicas[replica]) | buffers

    def _shared(self) -> dict[str, Any]:
        """What must be equal on all ranks."""
        values = {**self._engine.parameters, **self._engine.buffers(0)}
        for name in (
            *self._local,
            *(k for k in self._unshaped if self._shape(values.get(k)) is None),
        ):
            values.pop(name, None)
        return values

    def _current_stamps(self) -> dict[str, Any]:
        values = self._shared() if self._world.size > 1 else {}
        return dict(zip(values, self._backend.multi_tensor.stamps([*values.values()]), strict=True))

    def settle(self) -> None:
        """Whatever changes from here to the next step is the program's doing."""
        self._stamps = self._current_stamps()
        self._engine.settle()

    def edits(self) -> Edits:
        self._engine.refresh()
        written = rewritten(self._world, self._stamps, self._current_stamps())
        return Edits(written, zlib.crc32("|".join(self._engine.trained).encode()))

    def reconcile(self, edits: Sequence[Edits], *, is_step: bool = True) -> None:
        """Before the passes. `edits` has those of each rank."""
        self._steps += is_step
        suspects = {name for each in edits for name in each.written}
        if self._world.size > 1 and self._steps % _STEPS_BETWEEN_AUDITS == 2:
            self._compare(self._shared(), set(edits[0].written))
        elif suspects:
            self._compare(suspects, set(edits[0].written))
        if is_step and len({each.trained for each in edits}) > 1:
            first, *others = map(set, self._gather(list(self._engine.trained), _COMPARING))
            differing = set().union(*(first ^ each for each in others))
            raise TrainingError(
                f"The ranks differ in whether they train {listing(sorted(differing))}. Freeze on "
                "every rank alike."
            )

    def align(self, label: str) -> None:
        """`reconcile`, for passes that are no step."""
        self.reconcile(self._gather(self.edits(), label), is_step=False)

    def sync(self, label: str, *, weights_first: bool = False) -> None:
        """Give every rank rank 0's values. With `weights_first`, only if a parameter differs."""
        self._engine.refresh()
        if self._world.size > 1:
            differing = self._differing(self._shared().keys() | set(self._unshaped), label)
            if not weights_first or differing.keys() & self._engine.parameters.keys():
                self._share(differing, 0)
        self.settle()

    def _differing(self, names: Collection[str], label: str) -> dict[str, int]:
        """Those of `names` whose values differ, each with a rank that differs from rank 0."""
        state, multi_tensor = self._state(0), self._backend.multi_tensor
        shapes = {name: self._shape(state[name]) for name in state if name in names}
        shaped = [name for name, shape in shapes.items() if shape is not None]
        checksums = multi_tensor.fetch(multi_tensor.checksums([state[name] for name in shaped]))
        own = shapes, dict(zip(shaped, checksums, strict=True)), set(self._engine.parameters)
        (shapes, sums, parameters), *others = self._gather(own, label)
        differing: dict[str, int] = {}
        for rank, (their_shapes, their_sums, theirs) in enumerate(others, 1):
            mismatched = []
            for name in {**shapes, **their_shapes}:
                pair = shapes.get(name, "absent"), their_shapes.get(name, "absent")
                # What only rank 0 has shaped, as by a load, can be sent. The reverse cannot.
                if pair[0] == pair[1] or (pair[1] is None and pair[0] != "absent"):
                    if sums.get(name) != their_sums.get(name):
                        differing.setdefault(name, rank)
                elif name in parameters or name in theirs:
                    shown = ("unshaped" if each is None else each for each in pair)
                    mismatched.append("{} is {} and {}".format(name, *shown))
                else:
                    self._local.add(name)
            if mismatched:
                raise TrainingError(
                    f"The models of rank 0 and rank {rank} differ: {listing(mismatched)}. "
                    "Build the same model on every rank."
                )
        return {name: rank for name, rank in differing.items() if name not in self._local}

    def _compare(self, names: Collection[str], from_rank_0: Collection[str]) -> None:
        differing = self._differing(names, _COMPARING)
        if strays := [name for name in differing if name not in from_rank_0]:
            raise TrainingError(
                f"Rank {differing[strays[0]]} differs from rank 0 in {listing(strays)}. Only what "
                "rank 0 changes between steps reaches the others, and not through `.data`. Make "
                "the change on every rank, or call updater.sync() to give all ranks rank 0's "
                "values. A layer that writes to its weights as it runs, as Embedding(max_norm=) "
                "does, has this effect too: constrain them between steps instead."
            )
        self._share(differing, 0)

    def _newly_shaped(self) -> dict[str, Any]:
        """From the first replica of this process that has each."""
        found: dict[str, Any] = {}
        for replica in reversed(range(len(self._engine.replicas))) if self._unshaped else ():
            state = self._state(replica)
            found |= {k: state[k] for k in self._unshaped if self._shape(state.get(k)) is not None}
        return found

    def has_shaped(self) -> bool:
        """Whether a pass has given a lazy layer its shape, and so weights of its own."""
        return bool(self._newly_shaped())

    def share_shaped(self) -> None:
        """Each lazy layer takes the weights of the lowest rank that has shaped it."""
        self.awaits_first_input = False
        for rank, shaped in enumerate(self._gather(list(self._newly_shaped()), _SHARING)):
            if set(shaped) & set(self._unshaped):
                # It sends all that it has, since shaping a layer can reset its other weights.
                self._share(self._state(0).keys() - self._local, rank)
                self._unshaped = [name for name in self._unshaped if name not in shaped]
        self._engine.refresh()
        self.settle()

    def _share(self, names: Collection[str], root: int) -> None:
        """Through the host, an array at a time, into each rank's own model."""
        if not names:
            return
        world, models, state = self._world, self._backend.models, self._state(0)
        own = state | self._newly_shaped() if world.rank == root else {}
        sent = [name for name in own if name in names and self._shape(own[name]) is not None]
        values = {name: np.array(to_numpy(own[name]), order="C") for name in sent}
        forms = {name: (value.shape, value.dtype) for name, value in values.items()}
        for name, form in self._gather(forms, _SHARING)[root].items():
            value = values.setdefault(name, np.empty(*form))
            communicator_of(world).broadcast(value, root, _SHARING)
            if name not in state or self._shape(state[name]) not in (None, value.shape):
                del values[name]  # It is a cache of another size.
        unsaved = values.keys() - saved_arrays(models, self._engine.replicas[0]).keys()
        convert = self._backend.arrays.convert
        buffers = {
            k: convert(values.pop(k), world.device, models.dtype_of(state[k])) for k in unsaved
        }
        self._engine.write_buffers(0, buffers)
        models.assign(self._engine.replicas[0], values)
        self._engine.refresh()
