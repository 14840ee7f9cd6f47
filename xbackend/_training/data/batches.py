"""Batches of examples whose order depends on a seed and the epoch alone."""

import contextlib
import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xbackend._core import arguments, registry, seeding
from xbackend._core.import_hooks import when_imported
from xbackend._core.protocols import HostArray
from xbackend.errors import ArgumentError, StateError


def is_indexed(obj: object) -> bool:
    """Whether `obj` is a list of examples, or can stand for one."""
    if type(obj) is list:
        return True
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
        self.corpus, self.indices = examples, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Any:
        return self.corpus[int(self.indices[position])]

    def if_in_memory(self) -> list[Any] | None:
        if type(self.corpus) not in (list, tuple):
            return None
        return [self.corpus[index] for index in self.indices.tolist()]


def _cut(
    count: int, lengths: HostArray | None, batch_size: int | None, max_frames: int | None
) -> list[int]:
    """Where the batches begin and end, in the examples sorted by length."""
    most = batch_size or count
    if max_frames is None or lengths is None:
        return [*range(0, count, most), count]
    starts = [0]
    for index, length in enumerate(np.sort(lengths).tolist()):
        size = index - starts[-1] + 1
        if size > 1 and (size > most or size * length > max_frames):
            starts.append(index)
    return [*starts, count]


def _order(
    examples: Sequence[Any],
    lengths: HostArray | None,
    bounds: list[int],
    shuffle: bool,
    generator: np.random.RandomState,
) -> list[Selection]:
    order = np.arange(len(examples), dtype="<i8")
    if shuffle:
        generator.shuffle(order)
    if lengths is not None:
        order = order[np.argsort(lengths[order], kind="stable")]
    batches = [Selection(examples, order[start:end]) for start, end in itertools.pairwise(bounds)]
    if shuffle and lengths is not None:
        return [batches[index] for index in generator.permutation(len(batches))]
    return batches


def _given_order(
    examples: Sequence[Any], bounds: list[int], shuffle: bool, generator: np.random.RandomState
) -> list[Selection]:
    batches = _order(examples, None, bounds, False, generator)
    return [batches[index] for index in generator.permutation(len(batches))] if shuffle else batches


def _checksum(batches: list[Selection]) -> int:
    return zlib.crc32(b"|".join(selection.indices.tobytes() for selection in batches))


class Cursor:
    """A position in the data: the epoch, and how many of its `length` batches are used."""

    def __init__(
        self, order: Callable[[np.random.RandomState], list[Selection]], length: int, seed: int
    ) -> None:
        self._order, self.length, self._seed = order, length, seed
        self.epoch = self.used = 0
        self.is_sharded = False
        self.is_read_ahead = False  # A loader that is starting its loop sets this.
        self._cached: tuple[tuple[int, int], list[Selection]] | None = None
        _watch_loaders()

    def _batches_of(self, seed: int, epoch: int) -> list[Selection]:
        return self._order(seeding.for_epoch(seed, epoch))

    def batches(self) -> list[Selection]:
        """All the batches of this epoch."""
        key = (self._seed, self.epoch)
        if self._cached is None or self._cached[0] != key:
            self._cached = key, self._batches_of(*key)
        return self._cached[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watch_loaders()

    def finish_epoch(self) -> None:
        self.epoch, self.used = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """Sharded ranks count alike, but each has examples and perhaps a seed of its own."""
        own = {} if self.is_sharded else {"seed": self._seed, "order": _checksum(self.batches())}
        return {"epoch": int(self.epoch), "used": self.used, **own}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        epoch, used, seed = saved.get("epoch"), saved.get("used"), saved.get("seed", self._seed)
        if not (isinstance(epoch, int) and isinstance(used, int) and isinstance(seed, int)):
            raise StateError(f"The saved position, {dict(saved)}, is damaged. Leave out batches=.")
        if used and "order" in saved and saved["order"] != _checksum(self._batches_of(seed, epoch)):
            raise StateError(
                f"The checkpoint is {used} batches into epoch {epoch} of other batches than these. "
                "Use the same examples, sizes, lengths and shuffle; or leave out batches= and set "
                "batches.epoch, to start an epoch afresh."
            )
        self.epoch, self.used, self._seed = epoch, used, seed
        self.is_sharded = "order" not in saved


class Batches:
    """Lists of examples, by count or by a budget of frames, in an order that a resume repeats.

    Iterating finishes the current epoch. A loop that breaks off goes on from there next time.

    Args:
        examples: A list, or anything with a length and an index, the same in every process.
        batch_size: The most examples in a batch, over all devices.
        max_frames: The most that a batch's size times its longest length may be. An example that
            is longer gets a batch to itself.
        length: A function of an example, or a number for each. Examples of like length then share
            a batch.
        shuffle: Whether to reorder in each epoch, from `seed` and the epoch alone.
        seed: An integer from 0 to 2**64 - 1.

    Example:
        >>> import xbackend as xb
        >>> batches = xb.Batches(["a", "speech", "of", "to"], max_frames=6, length=len)
        >>> list(batches), batches.epoch
        ([['a', 'of', 'to'], ['speech']], 1)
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
        examples = examples if is_indexed(examples) else list(examples)
        if not len(examples):
            raise ArgumentError("Batches got no examples. Check the corpus.")
        if batch_size is None and max_frames is None:
            raise ArgumentError("Batches needs a size. Pass batch_size, max_frames or both.")
        if max_frames is not None and length is None:
            raise ArgumentError("max_frames needs lengths. Pass length=, such as length=len.")
        lengths = None if length is None else _measure(examples, length)
        bounds = _cut(
            len(examples),
            lengths,
            None if batch_size is None else arguments.at_least(1, "batch_size", batch_size),
            None if max_frames is None else arguments.at_least(1, "max_frames", max_frames),
        )
        order = functools.partial(_order, examples, lengths, bounds, bool(shuffle))
        self._cursor = Cursor(order, len(bounds) - 1, arguments.seed("seed", seed))

    @classmethod
    def of(
        cls, batches: Iterable[Sequence[Any]], *, shuffle: bool = False, seed: int = 0
    ) -> "Batches":
        """Give ready-made batches, such as those of ESPnet's `make_batchset`, a position.

        Args:
            batches: Lists of examples, the same in every process. Each stays as it is.
            shuffle: Whether to reorder the batches in each epoch.
            seed: An integer from 0 to 2**64 - 1.

        Returns:
            A `Batches`, whose examples are those of `batches` end to end.

        Example:
            >>> import xbackend as xb
            >>> list(xb.Batches.of([["a", "b"], ["c"]]))
            [['a', 'b'], ['c']]
        """
        examples: list[Any] = []
        bounds = [0]
        for index, batch in enumerate(batches):
            if not is_indexed(batch) or not len(batch):
                raise ArgumentError(
                    f"Batches.of: batch {index} is empty or no list ({type(batch).__qualname__}). "
                    "Pass a list of lists of examples, with at least one example in each."
                )
            examples += [batch[position] for position in range(len(batch))]
            bounds.append(len(examples))
        if not examples:
            raise ArgumentError("Batches.of got no batches. Check the corpus.")
        made = cls.__new__(cls)
        order = functools.partial(_given_order, examples, bounds, bool(shuffle))
        made._cursor = Cursor(order, len(bounds) - 1, arguments.seed("seed", seed))  # noqa: SLF001
        return made

    @property
    def epoch(self) -> int:
        """The number of epochs that have been used up. Set it to start at another."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        cursor = self._cursor
        if value != cursor.epoch:  # A loop that sets the epoch after a resume keeps its position.
            cursor.epoch, cursor.used = value, 0

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return self._cursor.length

    def __iter__(self) -> Iterator[list[Any]]:
        cursor = self._cursor
        return _rest_of_the_epoch(copy.copy(cursor) if cursor.is_read_ahead else cursor)


def _rest_of_the_epoch(cursor: Cursor) -> Iterator[list[Any]]:
    while cursor.used < cursor.length:
        selection = cursor.batches()[cursor.used]
        batch = [selection[position] for position in range(len(selection))]
        cursor.used += 1
        yield batch
    cursor.finish_epoch()


def cursor_of(batches: Batches) -> Cursor:
    return batches._cursor  # noqa: SLF001


@contextlib.contextmanager
def _follow(sampler: Any) -> Iterator[Callable[[bool], None] | None]:
    """A loader reads ahead in a copy of the position, which itself moves with each delivery."""
    if not isinstance(sampler, Batches):
        yield None
        return
    cursor, epoch = cursor_of(sampler), sampler.epoch

    def deliver(is_end: bool) -> None:
        if cursor.epoch == epoch:
            cursor.used += 1
            if is_end or cursor.used >= cursor.length:
                cursor.finish_epoch()

    cursor.is_read_ahead = True
    try:
        yield deliver
    finally:
        cursor.is_read_ahead = False


def _watch_loaders() -> None:
    def watch(backend: str) -> None:
        registry.lookup(backend).loaders.watch(_follow)

    for backend, framework in registry.FRAMEWORKS.items():
        when_imported(framework.module, functools.partial(watch, backend), "loaders")
