"""The place in the data, in a checkpoint.

It is the one after the last step, for each rank. Where it is a rank's own, it resumes on as many
ranks, or on any number between epochs.
"""

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xbackend._core import registry
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.state import Stateful
from xbackend._training.data import places
from xbackend._training.data.cursor import Cursor
from xbackend._training.loops import Loops
from xbackend.errors import StateError

_HIDDEN = (
    "Updater.run had read past its last step, through a wrapper that hides this object. Pass it "
    "to run itself, or as a DataLoader's sampler"
)


def _is_loader(owner: Any) -> bool:
    backends = map(registry.lookup, registry.imported_backends())
    return any(backend.loaders.is_loader(owner) for backend in backends)


def _warn_if_unknown(what: str, why: str | None) -> None:
    """A save is never refused for this, since it may be the last."""
    if why:
        warnings.warn(f"This epoch of {what} cannot be resumed, since {why}.", stacklevel=1)


def _require_resumable(
    what: str, why_unknown: str | None, saved_on: int, size: int, fix: str
) -> None:
    """For a place in the middle of an epoch."""
    if why_unknown:
        raise StateError(f"The place of {what} is unknown, since {why_unknown}. For now, {fix}.")
    if saved_on != size:
        raise StateError(
            f"The place of {what} is in the middle of an epoch, and is each rank's own among the "
            f"{saved_on} that saved it, but this job has {size}. Resume on {saved_on}, or {fix}."
        )


def of_batches(cursor: Cursor) -> dict[str, Any]:
    own, ranks = cursor.after_last_step(), cursor.of_ranks
    saved = dict(own)
    if ranks and ranks[0] == own:
        saved["of_rank"] = ranks
    elif ranks and not own["used"]:  # Their loop has ended since the last step.
        saved["of_rank"] = [{"epoch": own["epoch"], "used": 0, "seed": x["seed"]} for x in ranks]
    if own["used"] and (why := places.trail_of(cursor).why_unknown):
        _warn_if_unknown("the batches", saved.setdefault("unknown", why))
    return saved


def for_batches(saved: dict[str, Any] | None, communicator: Communicator) -> dict[str, Any]:
    """This rank's state of the cursor."""
    if saved is None:
        raise StateError(
            "It holds no position in the batches. Save with batches=..., or load without."
        )
    ranks, size = saved.get("of_rank"), communicator.size
    if any(
        each.get("used") or each.get("epoch") != saved.get("epoch") for each in ranks or [saved]
    ):
        fix = f"leave out batches= and set batches.epoch = {saved.get('epoch')}, to start it anew"
        saved_on = len(ranks) if ranks else size
        _require_resumable("the batches", saved.get("unknown"), saved_on, size, fix)
    if not ranks:
        return saved
    if len(ranks) == size:
        return ranks[communicator.rank]
    is_common = len({each.get("seed") for each in ranks}) == 1
    return {"epoch": saved.get("epoch"), "used": 0} | (saved if is_common else {})


def note_batches_loaded(cursor: Cursor, saved: dict[str, Any], size: int) -> None:
    places.forget(cursor)
    cursor.of_ranks = saved["of_rank"] if len(saved.get("of_rank", ())) == size else None


def state_after_last_step(owner: Stateful, are_equal: Callable[[Any, Any], bool]) -> Any:
    trail = places.known_trail(owner)
    if trail is None or (note := trail.trained or trail.delivered) is None:
        return owner.state_dict()
    if trail.reading is None and trail.read is not None:
        live = owner.state_dict()
        if not are_equal(live, pickle.loads(trail.read)):  # The program has moved it since.
            return live
    return pickle.loads(note)


def describe(owners: Mapping[str, Stateful], loops: Loops | None) -> dict[str, dict[str, Any]]:
    """What this rank knows of the place of each owner that is data."""
    trails = {k: places.known_trail(each) for k, each in owners.items() if places.is_source(each)}
    # A loader's own state covers its sampler and its dataset.
    has_loader = any(_is_loader(owners[k]) and x and not x.why_unknown for k, x in trails.items())
    described = {}
    for name, trail in trails.items():
        is_between = trail is not None and trail.is_between_epochs
        why = None if is_between or trail is None or has_loader else trail.why_unknown
        if loops and loops.has_lost_the_place and not (trail and trail.delivered):
            why, is_between = _HIDDEN, False
        _warn_if_unknown(f"state[{name!r}]", why)
        is_own = bool((loops and loops.is_ranks_own) or (trail and trail.is_ranks_own))
        described[name] = {"is_ranks_own": is_own, "between_epochs": is_between, "unknown": why}
    return described


def combine(ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "is_ranks_own": any(each["is_ranks_own"] for each in ranks),
        "between_epochs": all(each["between_epochs"] for each in ranks),
        "unknown": next((each["unknown"] for each in ranks if each["unknown"]), None),
    }


def starts_afresh(name: str, saved: Mapping[str, Any], owner: Stateful, size: int) -> bool:
    """Refuse a place that cannot be resumed. True if the owner is to begin an epoch by itself."""
    if (place := saved.get("place")) is None:
        return False
    differs = len(saved["values"]) > 1
    saved_on = len(saved["of_rank"]) if differs or place["is_ranks_own"] else size
    if not place["between_epochs"]:
        fix = f"leave {name!r} out of state=, to start the epoch anew"
        _require_resumable(f"state[{name!r}]", place["unknown"], saved_on, size, fix)
    # These keep counts that fit only their old part of the data.
    return saved_on != size and (differs or can_start_afresh(owner))


def start_afresh(owner: Any, state: Any) -> None:
    """Only a sampler's epoch carries over to other ranks."""
    if hasattr(owner, "set_epoch") and isinstance(state, dict) and "epoch" in state:
        owner.set_epoch(state["epoch"])


def can_start_afresh(owner: Any) -> bool:
    return _is_loader(owner) or hasattr(owner, "set_epoch")


def note_loaded(owner: Any, place: Mapping[str, Any] | None, state: Any) -> None:
    """`state` is a copy of what it was given, or None if it has started afresh."""
    trail = places.forget(owner)
    trail.loaded = None if state is None else pickle.dumps(state)
    trail.has_ended = bool(place and place["between_epochs"])
    trail.is_ranks_own = bool(place and place["is_ranks_own"])
