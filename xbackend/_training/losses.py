"""What `loss_fn` and `counts` may return, and the weighted means of it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from xbackend._core import nested, registry
from xbackend._core.devices import CPU
from xbackend._params.names import listing
from xbackend._training.data.microbatches import Microbatch, first_axes
from xbackend.errors import ArgumentError, UnsupportedTypeError

# The one term of a loss that is a mean over the share's weight.
WHOLE = ""


class SkipBatch(Exception):
    """Raise this in `collate`, `counts` or `loss_fn` to drop that share of the batch.

    The share leaves every denominator and every statistic. In `loss_fn` it skips the whole step if
    the share has been through a synchronised BatchNorm, or has been counted in several terms.

    Example:
        >>> import xbackend as xb
        >>> def collate(share):
        ...     if not all(share):
        ...         raise xb.SkipBatch("an empty transcript")
        ...     return xb.pad(share, value=-1)
    """


@dataclass(frozen=True)
class Ratio:
    """A stat that is summed over all devices and batches, and only then divided, as WER is.

    Args:
        numerator: A number or a scalar array, such as this share's word errors.
        denominator: Likewise, such as its reference words. A total of 0 gives NaN.

    Example:
        >>> import xbackend as xb
        >>> xb.Loss(0.5, stats={"wer": xb.Ratio(3, 40)}).stats["wer"]
        Ratio(numerator=3, denominator=40)
    """

    numerator: Any
    denominator: Any


@dataclass(frozen=True)
class Loss:
    """What `loss_fn` returns when a bare scalar will not do.

    Args:
        value: A mean over this share. Or a dict of terms to add up, each a mean over the count of
            the same name, which the Updater's `counts` gives.
        weight: The count that a scalar `value` is a mean over, such as the share's tokens. It also
            weighs the stats and the buffers. By default it is the number of examples.
        stats: Values to log. A scalar is averaged by `weight`, a `Ratio` is summed and then
            divided, and None is left out.

    Example:
        >>> import xbackend as xb
        >>> def loss_fn(model, batch):
        ...     ctc, attention, errors, words = model(batch)
        ...     terms = {"utterances": 0.3 * ctc, "tokens": 0.7 * attention}
        ...     return xb.Loss(terms, stats={"wer": xb.Ratio(errors, words)})
    """

    value: Any
    weight: Any = None
    stats: Mapping[str, Any] | None = None


@dataclass(slots=True)
class ShareLoss:
    """The loss of one microbatch, checked. Its values are still on their device."""

    terms: dict[str, Any]
    counts: Mapping[str, float] | None  # None where the one term is a mean over `weight`.
    weight: Any  # A float, or an array that is not read yet because that would wait for a GPU.
    stats: dict[str, Any]

    @property
    def is_weight_unread(self) -> bool:
        return self.counts is None and not isinstance(self.weight, float)

    def values(self) -> list[Any]:
        """What `WeightedSums.add` needs as plain numbers."""
        values = [self.weight, *self.terms.values()]
        for stat in self.stats.values():
            values += [stat.numerator, stat.denominator] if isinstance(stat, Ratio) else [stat]
        return values

    def mapped(self, function: Callable[[Any], Any]) -> "ShareLoss":
        terms, weight, stats = nested.map_leaves(function, (self.terms, self.weight, self.stats))
        return ShareLoss(terms, self.counts, weight, stats)


def _is_numeric(value: Any) -> bool:
    return registry.array_backend(value) is not None or isinstance(value, Real | np.bool_)


def is_scalar(value: Any) -> bool:
    if type(value) in (int, float):
        return True
    return _is_numeric(value) and math.prod(getattr(value, "shape", ())) == 1


def _require_scalar(value: Any, what: str) -> None:
    if is_scalar(value):
        return
    if not _is_numeric(value):
        raise UnsupportedTypeError(
            f"{what} is a {type(value).__qualname__}. loss_fn must return a scalar, a Loss, or "
            "(loss, stats, weight), with a number or a scalar array for each."
        )
    raise ArgumentError(f"{what} has shape {tuple(value.shape)}. loss_fn must reduce it to a mean.")


def _count(value: Any, what: str) -> float:
    backend = registry.array_backend(value)
    count = float(registry.for_arrays(backend).arrays.to_numpy(value).item() if backend else value)
    if not 0 <= count < math.inf:
        raise ArgumentError(f"{what} is {count}. It must be a count, 0 or more.")
    return count


def _is_on_a_device(value: Any) -> bool:
    backend = registry.array_backend(value)
    return backend is not None and registry.for_arrays(backend).arrays.device_of(value) != CPU


def as_loss(returned: Any) -> Loss:
    if isinstance(returned, tuple) and len(returned) == 3:
        returned = Loss(returned[0], returned[2], returned[1])
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    if loss.stats is not None and not isinstance(loss.stats, Mapping):
        raise UnsupportedTypeError(
            f"The stats are a {type(loss.stats).__qualname__}. Return a dict of scalars, as in "
            "Loss(value, stats={...}) or (loss, stats, weight)."
        )
    return loss


def read_counts(returned: Any) -> dict[str, float]:
    named = isinstance(returned, Mapping) and all(isinstance(name, str) for name in returned)
    if not (named and returned and all(map(is_scalar, returned.values()))):
        raise UnsupportedTypeError(
            f"counts returned {returned!r}. Return a dict with a number for each term of the loss, "
            "such as {'utterances': 8, 'tokens': 310}."
        )
    return {name: _count(value, f"counts[{name!r}]") for name, value in returned.items()}


def _read_terms(loss: Loss, counts: Mapping[str, float] | None, is_bare: bool) -> dict[str, Any]:
    if (is_bare and counts is None) or not isinstance(loss.value, Mapping):
        _require_scalar(loss.value, "The loss")
        if counts is not None and len(counts) > 1:
            raise ArgumentError(
                f"The loss is one scalar, but counts gives {', '.join(counts)}. Return "
                "Loss({name: mean, ...}), with each term under the name of its count."
            )
        return {WHOLE if counts is None else next(iter(counts)): loss.value}
    for name, value in loss.value.items():
        if counts is None or name not in counts:
            given = "the Updater has no counts=" if counts is None else f"counts gives {[*counts]}"
            raise ArgumentError(
                f"The loss has the term {name!r}, but {given}. Each term is a mean, and counts "
                "must give the number that it is a mean over, under the same name."
            )
        if value is not None:
            _require_scalar(value, f"The loss's term {name!r}")
    return {name: value for name, value in loss.value.items() if value is not None}


def _examples_in(microbatch: Microbatch) -> int:
    if (size := microbatch.size()) is None:
        found = [f"{path} has {length}" for length, path in first_axes(microbatch.batch).items()]
        raise ArgumentError(
            "The weight of a collated batch is the first-axis length that its arrays share, but "
            f"{listing(found) if found else 'this one has no array'}. Give the weight: return "
            "Loss(value, weight=the number of examples)."
        )
    return size


def read_loss(returned: Any, microbatch: Microbatch) -> ShareLoss:
    """Nothing here waits for a GPU."""
    loss, counts = as_loss(returned), microbatch.counts
    terms = _read_terms(loss, counts, loss.value is returned)
    weight = _examples_in(microbatch) if loss.weight is None else loss.weight
    _require_scalar(weight, "The loss's weight")
    if not _is_on_a_device(weight):
        weight = _count(weight, "The loss's weight")
    stats = {name: value for name, value in (loss.stats or {}).items() if value is not None}
    for name, stat in stats.items():
        for value in (stat.numerator, stat.denominator) if isinstance(stat, Ratio) else (stat,):
            _require_scalar(value, f"stats[{name!r}]")
    return ShareLoss(terms, counts, weight, stats)


def add_to(totals: dict[str, float], more: Mapping[str, float]) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0.0) + value


@dataclass
class WeightedSums:
    """Numerators and denominators. Each stat has its own, since a share may leave one out."""

    weight: float = 0.0
    terms: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    stats: dict[str, tuple[float, float]] = field(default_factory=dict)
    ratios: set[str] = field(default_factory=set)  # These stats were given as a `Ratio`.

    def add(self, loss: ShareLoss, fetched: Iterator[list[float]]) -> None:
        """Take the numbers of `loss.values()` from `fetched`."""
        weight = _count(next(fetched)[0], "The loss's weight")
        counts = {WHOLE: weight} if loss.counts is None else loss.counts
        self.weight += weight
        add_to(self.counts, counts)
        # A mean over nothing may be NaN, which no factor would get rid of.
        means = {name: next(fetched)[0] for name in loss.terms}
        add_to(self.terms, {k: v * counts[k] if counts[k] else 0.0 for k, v in means.items()})
        for name, stat in loss.stats.items():
            value = next(fetched)[0]
            if isinstance(stat, Ratio):
                self.ratios.add(name)
                self._add_stat(name, value, next(fetched)[0])
            elif weight:
                self._add_stat(name, value * weight, weight)

    def _add_stat(self, name: str, numerator: float, denominator: float) -> None:
        before = self.stats.get(name, (0.0, 0.0))
        self.stats[name] = before[0] + numerator, before[1] + denominator

    @classmethod
    def total(cls, parts: Iterable["WeightedSums"]) -> "WeightedSums":
        total = cls()
        for part in parts:
            total.weight += part.weight
            total.ratios |= part.ratios
            add_to(total.terms, part.terms)
            add_to(total.counts, part.counts)
            for name, stat in part.stats.items():
                total._add_stat(name, *stat)
        return total

    def counted_terms(self) -> list[str]:
        """The terms that are a mean over anything."""
        return [name for name in self.terms if self.counts[name]]

    @property
    def loss(self) -> float:
        means = [self.terms[name] / self.counts[name] for name in self.counted_terms()]
        return sum(means) if means else math.nan

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.terms.values()))

    @property
    def mean_terms(self) -> dict[str, float]:
        named = (name for name in self.terms if name != WHOLE)
        return {name: _quotient(self.terms[name], self.counts[name]) for name in named}

    @property
    def mean_stats(self) -> dict[str, float]:
        return {name: _quotient(*stat) for name, stat in self.stats.items()}


def _quotient(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
