"""Batches of examples whose order depends on a seed and the epoch alone."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from xbackend._core import seeding
from xbackend._core.protocols import HostArray
from xbackend.errors import ArgumentError, StateError


def positive_integer(value: object, argument: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ArgumentError(f"{argument} is {value!r}. Pass a whole number, 1 or more.")
    return int(value)


def is_indexed(obj: object) -> bool:
    """Whether `obj` is a list of examples, or can stand for one."""
    has_items = hasattr(obj, "__getitem__") and hasattr(obj, "__len__")
    return has_items and not isinstance(obj, Mapping | str | bytes)


def _measure(examples: Sequence[Any], length: Any) -> HostArray:
    given = (
        [length(examples[index]) for index in range(len(examples))] if callable(length) else length
    )
    lengths = np.asarray(given)
    if lengths.shape != (len(examples),) or lengths.dtype.kind not in "iuf":
        raise ArgumentError(
            f"length gives {lengths.dtype} values of shape {lengths.shape} for {len(examples)} "
            "examples. Pass a function from an example to a number, or a number for each example."
        )
    if (bad := np.flatnonzero(~(np.isfinite(lengths) & (lengths >= 0)))).size:
        raise ArgumentError(
            f"The length of example {bad[0]} is {lengths[bad[0]]}. Lengths must be 0 or more."
        )
    return lengths


class Selection:
    """Some examples of a corpus, fetched only when asked for."""

    def __init__(self, examples: Sequence[Any], indices: HostArray) -> None:
        self._examples, self.indices = examples, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        return self._examples[int(self.indices[position])]

    def if_in_memory(self) -> list[Any] | None:
        if type(self._examples) not in (list, tuple):
            return None
        return [self._examples[index] for index in self.indices.tolist()]


class Batches:
    """Lists of examples, by count or by a budget of frames. Iterating finishes the current epoch.

    `length` is a function of an example, or a number for each; with it, examples of like length
    share a batch. `max_frames` bounds a batch's size times its longest length, and an example
    longer than that gets a batch to itself. `epoch` counts the epochs that have been used up.
    """

    def __init__(
        self,
        examples: Sequence[Any],
        *,
        batch_size: int | None = None,
        max_frames: int | None = None,
        length: Callable[[Any], float] | Sequence[float] | None = None,
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        if isinstance(examples, Mapping | set | frozenset | str | bytes):
            raise ArgumentError(
                f"Batches got a {type(examples).__qualname__}. Pass a list, in the same order in "
                "every process, such as sorted(ids)."
            )
        self._examples = examples if is_indexed(examples) else list(examples)
        if not len(self._examples):
            raise ArgumentError("Batches got no examples. Check the corpus.")
        if batch_size is None and max_frames is None:
            raise ArgumentError("Batches needs a size. Pass batch_size, max_frames or both.")
        if max_frames is not None and length is None:
            raise ArgumentError("max_frames needs lengths. Pass length=, such as length=len.")
        self._lengths = None if length is None else _measure(self._examples, length)
        self._bounds = self._cut(
            None if batch_size is None else positive_integer(batch_size, "batch_size"),
            None if max_frames is None else positive_integer(max_frames, "max_frames"),
        )
        self._shuffle = bool(shuffle)
        self._seed = seeding.checked_seed(seed, "seed")
        self.epoch = 0
        self._used = 0
        self._sharded = False
        self._planned: tuple[tuple[int, int], list[Selection]] | None = None

    def _cut(self, batch_size: int | None, max_frames: int | None) -> list[int]:
        count = len(self._examples)
        most = batch_size or count
        if max_frames is None or self._lengths is None:
            return [*range(0, count, most), count]
        starts = [0]
        for index, length in enumerate(np.sort(self._lengths).tolist()):
            size = index - starts[-1] + 1
            if size > 1 and (size > most or size * length > max_frames):
                starts.append(index)
        return [*starts, count]

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[list[Any]]:
        while self._used < len(self):
            selection = self._epoch_plan()[self._used]
            batch = [selection[position] for position in range(len(selection))]
            self._used += 1
            yield batch
        self._finish_epoch()

    def _finish_epoch(self) -> None:
        self.epoch += 1
        self._used = 0

    def _plan(self, seed: int, epoch: int) -> list[Selection]:
        # RandomState's stream is frozen, so a checkpoint's order outlives a NumPy upgrade.
        generator = np.random.RandomState(seeding.numpy_seed(seeding.derive(seed, int(epoch))))
        order = np.arange(len(self._examples), dtype="<i8")
        if self._shuffle:
            generator.shuffle(order)
        if self._lengths is not None:
            order = order[np.argsort(self._lengths[order], kind="stable")]
        plan = [Selection(self._examples, order[a:b]) for a, b in itertools.pairwise(self._bounds)]
        if self._shuffle and self._lengths is not None:
            return [plan[index] for index in generator.permutation(len(plan))]
        return plan

    def _epoch_plan(self) -> list[Selection]:
        key = (self._seed, self.epoch)
        if self._planned is None or self._planned[0] != key:
            self._planned = key, self._plan(*key)
        return self._planned[1]

    @staticmethod
    def _checksum(plan: list[Selection]) -> int:
        return zlib.crc32(b"|".join(selection.indices.tobytes() for selection in plan))

    def _position(self) -> dict[str, Any]:
        """Sharded ranks count alike, but each has examples and perhaps a seed of its own."""
        position: dict[str, Any] = {"epoch": int(self.epoch), "used": self._used}
        if not self._sharded:
            position |= {"seed": self._seed, "order": self._checksum(self._epoch_plan())}
        return position

    def _plan_position(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        epoch, used, seed = saved.get("epoch"), saved.get("used"), saved.get("seed", self._seed)
        if not (isinstance(epoch, int) and isinstance(used, int) and isinstance(seed, int)):
            raise StateError(f"The saved position, {dict(saved)}, is damaged. Leave out batches=.")
        if used and "order" in saved and saved["order"] != self._checksum(self._plan(seed, epoch)):
            raise StateError(
                f"The checkpoint is {used} batches into epoch {epoch} of other batches than these. "
                "Use the same examples, sizes, lengths and shuffle; or leave out batches= and set "
                "batches.epoch, to start an epoch afresh."
            )

        def apply() -> None:
            self.epoch, self._used, self._seed = epoch, used, seed
            self._sharded = "order" not in saved

        return apply
