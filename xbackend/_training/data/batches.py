"""Batches of examples whose order depends on a seed and the epoch alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xbackend._core import arguments
from xbackend._core.protocols import HostArray
from xbackend._training.data import places
from xbackend._training.data.cursor import Cursor, HasCursor, Selection
from xbackend._training.data.following import watch_loaders
from xbackend.errors import ArgumentError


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


class Batches(HasCursor):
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
        self.__setstate__({"_cursor": Cursor(order, len(bounds) - 1, arguments.seed("seed", seed))})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process that only unpickles it must follow its loaders too."""
        vars(self).update(state)
        watch_loaders()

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
        made.__setstate__({"_cursor": Cursor(order, len(bounds) - 1, arguments.seed("seed", seed))})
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
            places.forget(cursor)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return self._cursor.length

    def __iter__(self) -> Iterator[list[Any]]:
        cursor = self._cursor
        if cursor.is_read_ahead:  # The loader's loop moves the position, as it delivers.
            return map(_examples, cursor.batches()[cursor.used :])
        cursor.begin()
        return _rest_of_the_epoch(cursor)


def _examples(selection: Selection) -> list[Any]:
    return [selection[position] for position in range(len(selection))]


def _rest_of_the_epoch(cursor: Cursor) -> Iterator[list[Any]]:
    while cursor.used < cursor.length:
        batch = _examples(cursor.batches()[cursor.used])
        cursor.deliver()
        yield batch
    cursor.end()
