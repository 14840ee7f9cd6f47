"""The objects that users pass as `state=`, whose state may differ from rank to rank.

A checkpoint holds, for each name, the distinct `values` and the index of each rank's, `of_rank`. A
source of data also has a `place`, which is positions.py's.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from xbackend._checkpoints import capture, positions
from xbackend._checkpoints.contents import Checkpoint, Stored
from xbackend._checkpoints.formats import dtypes, trees
from xbackend._checkpoints.transaction import Transaction
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.state import Stateful
from xbackend._params.names import listing
from xbackend._training.data import places
from xbackend._training.loops import Loops
from xbackend.errors import ArgumentError, StateError, UnsupportedTypeError


def _label(operation: str) -> str:
    """The error for ranks that are out of step shows this, so it carries the fix."""
    return f"{operation}(state=...), which every rank must call"


@contextlib.contextmanager
def on_all_ranks(communicator: Communicator, operation: str) -> Iterator[None]:
    """Wait until every rank has run the block. If it failed on any, raise on all."""
    try:
        yield
    except Exception as error:
        communicator.gather(f"{type(error).__name__}: {error}", _label(operation))
        raise
    for rank, failure in enumerate(communicator.gather(None, _label(operation))):
        if failure:
            raise StateError(f"{operation} failed on rank {rank}, and so on all ranks. {failure}")


def checked(state: Any, operation: str) -> Mapping[str, Stateful]:
    if state is None:
        return {}
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise UnsupportedTypeError(
            f"{operation} got a {type(state).__qualname__} as state. Pass a dict from names to "
            "objects, such as state={'loader': loader}."
        )
    for name, owner in state.items():
        if not places.has_state(owner):
            raise UnsupportedTypeError(
                f"{operation}: state[{name!r}] is a {type(owner).__qualname__}, which lacks "
                "state_dict or load_state_dict. Pass the object itself; plain values go in `extra`."
            )
    return state


class _Snapshot:
    """One object's state on one rank, as the file will hold it."""

    def __init__(self, name: str, state: Any) -> None:
        self._arrays: dict[str, Stored] = {}
        tree = capture.stored_tree(state)
        self._node = trees.encode(tree, f"state/{name}", self._keep)

    def _keep(self, where: str, stored: Stored) -> str:
        self._arrays[key := str(len(self._arrays))] = stored
        return key

    def digest(self) -> bytes:
        layout = [(each.dtype, each.shape) for each in self._arrays.values()]
        digest = hashlib.sha256(json.dumps([self._node, layout]).encode())
        for stored in self._arrays.values():
            digest.update(dtypes.to_disk(stored.fetch(), stored.dtype).data)
        return digest.digest()

    def fetch(self) -> None:
        """Bring the arrays to the host, so that the snapshot can be sent to another rank."""
        for key, stored in self._arrays.items():
            self._arrays[key] = dataclasses.replace(stored, fetch=stored.fetch().view)

    def tree(self) -> Any:
        return trees.decode(self._node, self._arrays)


def _snapshot(name: str, owner: Stateful) -> _Snapshot:
    def are_equal(first: Any, second: Any) -> bool:
        return _Snapshot(name, first).digest() == _Snapshot(name, second).digest()

    return _Snapshot(name, positions.state_after_last_step(owner, are_equal))


def gather(state: Any, communicator: Communicator, loops: Loops | None) -> dict[str, Any]:
    """Every rank calls this. The result, which is for the checkpoint, is whole on rank 0 only."""
    with on_all_ranks(communicator, "save"):
        snapshots = {name: _snapshot(name, each) for name, each in checked(state, "save").items()}
        described = positions.describe(state, loops)
        own = {name: snapshot.digest() for name, snapshot in snapshots.items()}
    ranks, all_described = zip(*communicator.gather((own, described), _label("save")), strict=True)
    for rank, theirs in enumerate(ranks):
        if theirs.keys() != ranks[0].keys():
            raise ArgumentError(
                f"save got the state {listing(ranks[0])} on rank 0, but {listing(theirs)} on rank "
                f"{rank}. Pass the same names on every rank."
            )
    # A state that several ranks share is sent by the first of them, and rank 0 sends nothing.
    digests = {name: [theirs[name] for theirs in ranks] for name in own}
    firsts = {name: [each.index(digest) for digest in each] for name, each in digests.items()}
    rank = communicator.rank
    outgoing = {name: snapshots[name] for name in own if rank and rank in firsts[name]}
    for snapshot in outgoing.values():
        snapshot.fetch()
    received = [snapshots, *communicator.gather(outgoing, _label("save"))[1:]]
    saved: dict[str, Any] = {}
    for name, first_ranks in firsts.items():
        senders = sorted(set(first_ranks))
        saved[name] = {
            "values": [received[sender][name].tree() for sender in senders],
            "of_rank": [senders.index(first) for first in first_ranks],
        }
        if known := [each[name] for each in all_described if name in each]:
            saved[name]["place"] = positions.combine(known)
    return saved


class StatePlan:
    """This rank's part of the saved states, checked and read. Making the plan changes nothing."""

    def __init__(
        self, checkpoint: Checkpoint, owners: Mapping[str, Stateful], communicator: Communicator
    ) -> None:
        self._saved, self._owners = checkpoint.state, owners
        self._chosen: dict[str, Any] = {}  # An owner that starts afresh has none.
        self.differences: list[str] = []
        for name, owner in owners.items():
            if name not in self._saved:
                raise StateError(
                    f"It holds no state {name!r}; it has {listing(self._saved)}. Save with "
                    f"state={{{name!r}: ...}}, or leave that out of load's."
                )
            if not positions.starts_afresh(name, self._saved[name], owner, communicator.size):
                self._chosen[name] = self._for_rank(name, communicator)
            elif not positions.can_start_afresh(owner):
                self.differences.append(
                    f"state: {name!r} was saved between epochs by other ranks, and is left as it is"
                )

    def _for_rank(self, name: str, communicator: Communicator) -> Any:
        values, of_rank = self._saved[name]["values"], self._saved[name]["of_rank"]
        if len(values) > 1 and len(of_rank) != communicator.size:
            raise StateError(
                f"The state {name!r} differs among the {len(of_rank)} ranks that saved it, and "
                f"this job has {communicator.size}. Resume on {len(of_rank)} ranks, or leave "
                f"{name!r} out of state= to start it afresh."
            )
        return values[of_rank[communicator.rank] if len(values) > 1 else 0]

    def load(self, transaction: Transaction) -> None:
        for name, tree in self._chosen.items():
            state = capture.live_tree(tree)
            transaction.load(f"state[{name!r}]", self._owners[name], state, in_place=True)

    def finish(self) -> None:
        """After the transaction."""
        for name, owner in self._owners.items():
            saved = self._saved[name]
            if name not in self._chosen:
                positions.start_afresh(owner, capture.live_tree(saved["values"][0]))
            if places.is_source(owner):
                state = capture.live_tree(self._chosen.get(name))
                positions.note_loaded(owner, saved.get("place"), state)
