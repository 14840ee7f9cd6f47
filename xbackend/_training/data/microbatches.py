"""Splitting a step's batches into microbatches: one share of one batch."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from xbackend._core import nested, registry
from xbackend._training.data.batches import is_indexed
from xbackend._training.data.cursor import Selection
from xbackend._training.data.places import Note, Trail
from xbackend._training.shares import Shares
from xbackend.errors import UnsupportedTypeError

Collate = Callable[[list[Any]], Any]
_IDS = (int, str, PurePath)


@dataclass(eq=False, slots=True)
class Microbatch:
    replica: int  # It counts within this process.
    share: int  # It counts over the whole job.
    order: int  # This is the batch's place within its step.
    batch: Any
    positions: range | None  # None where the batch is collated already, and taken whole.
    # This holds the collated share until its pass takes it, so that it does not outlive that.
    ready: list[Any] = field(default_factory=list)
    counts: dict[str, float] | None = None
    is_skipped: bool = False

    def size(self) -> int | None:
        """The number of examples, if that is known."""
        if self.positions is not None:
            return len(self.positions)
        lengths = first_axes(self.batch)
        return next(iter(lengths)) if len(lengths) == 1 else None

    def examples(self) -> list[Any]:
        return [self.batch[position] for position in self.positions or ()]


@dataclass(slots=True)
class StepInput:
    """This process's part of one step."""

    microbatches: list[Microbatch]
    batches: int = 0
    # Where the ranks share their batches, this has the size and a checksum of each.
    signature: tuple[tuple[int, int], ...] | None = None
    notes: dict[Trail, Note] = field(default_factory=dict)  # They give the place after this step.


def _signature(batch: Any) -> tuple[int, int]:
    """The size, and a checksum of what identifies the examples without loading them."""
    checksum, examples = 0, batch
    if isinstance(batch, Selection):
        checksum, examples = zlib.crc32(batch.indices.tobytes()), batch.if_in_memory()
    if isinstance(examples, list | tuple) and all(isinstance(each, _IDS) for each in examples):
        checksum = zlib.crc32(repr(list(examples)).encode(), checksum)
    return len(batch), checksum


def _not_a_batch(what: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"A batch is a list of examples, but this one is {what}. For batches that are collated "
        "already, pass collated=True. Otherwise let the Updater's collate= make the arrays."
    )


def _holds_fields(loader: Any, batch: Any) -> bool:
    """Whether a DataLoader's batch is `[inputs, targets]`, and no list of examples."""
    if not isinstance(batch, list | tuple) or loader.collate_fn in (list, tuple):
        return False
    arrays = [each for each in batch if registry.array_backend(each)]
    if not arrays:
        return False
    if isinstance(batch, tuple) or getattr(loader.collate_fn, "__name__", "") == "default_collate":
        return True
    # The examples of one corpus are all of one kind, and the fields of a batch are of one length.
    is_mixed = len(arrays) < len(batch) or len({(each.ndim, each.dtype) for each in arrays}) > 1
    size = getattr(loader, "batch_size", None)
    return is_mixed or (len(batch) != size and all(each.shape[:1] == (size,) for each in arrays))


def uncollated(source: Iterable[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """A loader's `[inputs, targets]` would pass for a list of two examples."""
    is_loader = hasattr(source, "collate_fn")
    for index, batch in enumerate(batches):
        if is_loader and index == 0 and _holds_fields(source, batch):
            raise _not_a_batch("a DataLoader's list of fields")
        yield batch


def first_axes(batch: Any) -> dict[int, str]:
    """Each length that an array of a collated batch has, with the path of one such array."""
    lengths: dict[int, str] = {}
    for path, leaf in nested.leaves(batch, "batch"):
        if registry.array_backend(leaf) and leaf.ndim:
            lengths.setdefault(leaf.shape[0], path)
    return lengths


def cut(size: int, shares: int) -> list[range]:
    """Runs of positions that differ in length by at most one, the longer ones first."""
    length, longer = divmod(size, shares)
    starts = (share * length + min(share, longer) for share in range(shares + 1))
    return list(itertools.starmap(range, itertools.pairwise(starts)))


def split(batches: Sequence[Any], shares: Shares, *, sharded: bool, collated: bool) -> StepInput:
    world, microbatches = shares.world, []
    for index, batch in enumerate(batches):
        if not (collated or is_indexed(batch)):
            raise _not_a_batch(f"a {type(batch).__qualname__}")
        runs: Iterable[tuple[int, range | None]]
        if shares.are_batches(sharded=sharded, collated=collated):
            # The batch is a share. The ranks' loaders have dealt them round-robin.
            order, own = divmod(index, shares.per_process())
            runs = [(own * world.size + world.rank, None if collated else range(len(batch)))]
        elif sharded:
            order, runs = index, enumerate(cut(len(batch), len(world.devices)), shares.of(0)[0])
        else:
            order, runs = index, enumerate(cut(len(batch), shares.count))
        for share, positions in runs:
            if (replica := shares.replica_of(share)) is not None and positions != range(0):
                microbatches.append(Microbatch(replica, share, order, batch, positions))
    is_shared = world.size > 1 and not (sharded or collated)
    signature = tuple(map(_signature, batches)) if is_shared else None
    return StepInput(microbatches, len(batches), signature)
