"""Stages the values of a load, so that all are checked against the model before any is written."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xbackend._core import registry
from xbackend._core.backend import saved_arrays
from xbackend._core.protocols import BFLOAT16_BITS, HostArray, Model
from xbackend._params import names, overlaps
from xbackend.errors import StateError

_PROBLEMS_SHOWN = 20


@dataclass(frozen=True)
class LoadReport:
    """What `load` or `set_state` did.

    Attributes:
        loaded: The model's names that were written.
        missing: The model's names that the state lacks. Empty unless `strict=False`.
        unexpected: The state's names that the model lacks. Empty unless `strict=False`.
        extra: What was passed to `save` as `extra`.
        differences: A line for each setting that differs between the file and what it was loaded
            into, such as an `eps` or a learning rate.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> report = xb.set_state(torch.nn.Linear(1, 1), {"bias": [0.5], "gain": 2}, strict=False)
        >>> report.loaded, report.missing, report.unexpected
        (['bias'], ['weight'], ['gain'])
    """

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    extra: Any = None
    differences: list[str] = field(default_factory=list)


def select(known: Collection[str], prefixes: str | Iterable[str], argument: str) -> list[str]:
    """The names under `prefixes`, each of which must select something."""
    chosen: set[str] = set()
    for prefix in names.as_prefixes(prefixes):
        if not (found := names.under(known, prefix)):
            raise StateError(
                f"{argument}: nothing in the model is under {prefix!r}. A prefix matches whole "
                f"components of names such as {names.listing(known)}."
            )
        chosen.update(found)
    return [name for name in known if name in chosen]


def _why_not_dtype(value: HostArray, dtype: str) -> str | None:
    if value.dtype == BFLOAT16_BITS:  # It is staged only for an array of that type.
        return None
    # NumPy lacks bfloat16 and the like, which are checked as float32.
    target = np.dtype(dtype if dtype in np.sctypeDict else "float32")
    if np.can_cast(value.dtype, target):
        return None
    if value.dtype.kind == "c" and target.kind != "c":
        return f"{dtype} in the model, {value.dtype} in the state"
    with np.errstate(all="ignore"):
        cast = value.astype(target)
    kept = np.isfinite(cast) == np.isfinite(value) if target.kind in "fc" else cast == value
    return None if kept.all() else f"the state has {value[~kept][0]}, which {dtype} cannot hold"


class _Arrays(Mapping[str, HostArray]):
    """Arrays by name, each of which is either kept or made again when it is asked for."""

    def __init__(self) -> None:
        self.makers: dict[str, Callable[[], HostArray]] = {}

    def __getitem__(self, name: str) -> HostArray:
        return self.makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.makers

    def __iter__(self) -> Iterator[str]:
        return iter(self.makers)

    def __len__(self) -> int:
        return len(self.makers)


class StagedLoad:
    """The values that a load will write into a model, and everything that is wrong with them."""

    def __init__(
        self,
        backend: str,
        model: Model,
        only: str | Iterable[str] | None,
        objects: Collection[str] = (),
    ) -> None:
        self._models, layers = registry.lookup(backend).models, registry.lookup(backend).layers
        self._targets = saved_arrays(self._models, model)
        self.names = [*self._targets, *objects]
        self._prefixes = [""] if only is None else names.as_prefixes(only)
        chosen = self.names if only is None else select(self.names, self._prefixes, "only")
        self.wanted = dict.fromkeys(chosen)
        self.unshaped = {name for name in self._targets if self.shape(name) is None}
        self._declared = layers.declared_shapes(model) if self.unshaped else {}
        self.arrays = _Arrays()
        self._expected: dict[str, None] = {}
        self.objects: dict[str, Any] = {}
        self._problems: dict[str, tuple[str, str]] = {}  # the kind and the line, by name
        self.differences: list[str] = []  # They stop no load, but an error tells them too.
        self._first_name: dict[Hashable, str] = {}

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._models.shape_of(self._targets[name])

    def selects(self, name: str) -> bool:
        """Whether `only` covers this name, which need not be one of the model's."""
        return any(names.is_under(name, prefix) for prefix in self._prefixes)

    def dtype(self, name: str) -> str | None:
        return self._models.dtype_of(self._targets[name])

    def takes_anything(self, name: str) -> bool:
        """Whether it is a persistent value that is still None."""
        return self._targets[name] is None

    def why_not_shape(self, name: str, given: tuple[int, ...]) -> str | None:
        shape = self._declared.get(name) if name in self.unshaped else self.shape(name)
        if shape is None or (
            len(shape) == len(given)
            and all(size in (None, other) for size, other in zip(shape, given, strict=True))
        ):
            return None
        return f"{str(shape).replace('None', 'any')} in the model, {given} in the state"

    def _identity(self, name: str) -> Hashable:
        """A key that is equal for tied names: those of one object, or of one piece of memory."""
        target = self._targets.get(name)
        if not registry.array_backend(target):
            return name  # Python shares equal small numbers, which does not tie Chainer's buffers.
        place = self._models.place_of(target)
        return overlaps.Place(*place) if place else id(target)

    def refuse_clashes(self) -> None:
        places = {
            name: place
            for place, name in self._first_name.items()
            if isinstance(place, overlaps.Place)
            and name in self.arrays
            and name not in self.unshaped
        }
        for name, other in overlaps.clashes(places, self.arrays):
            why = f"shares memory with {other} in the model, but their values differ"
            self.refuse(name, f"{name}: {why}")

    def refuse(self, name: str, problem: str, kind: str = "values") -> None:
        """Rule out the load, strict or not. `problem` says where, and may cover several names."""
        self._problems[name] = kind, problem

    def expect(self, name: str, shape: tuple[int, ...] | None) -> bool:
        """Count `name` as loaded if a value of this shape, where that is known, can be written."""
        if shape is not None and (
            problem := self.why_not_shape(name, shape)
            or self._models.why_unwritable(self._targets[name])
        ):
            self.refuse(name, f"{name}: {problem}", "shapes")
            return False
        self._expected[name] = None
        self._first_name.setdefault(self._identity(name), name)
        return True

    def add(
        self, name: str, value: HostArray, again: Callable[[], HostArray] | None = None
    ) -> None:
        """If `again` can make the value once more, the value is checked but not kept."""
        if not self.expect(name, value.shape):
            return
        dtype, first = self.dtype(name), self._first_name[self._identity(name)]
        if problem := dtype and _why_not_dtype(value, dtype):
            self.refuse(name, f"{name}: {problem}")
        elif first in self.arrays and not overlaps.equal(self.arrays[first], value):
            self.refuse(name, f"{name}: tied to {first} in the model, but their values differ")
        else:
            self.arrays.makers[name] = again or (lambda: value)

    def raise_problems(self, of_names: Collection[str] = (), fix: str = "") -> None:
        """Raise if a value was refused, or if there are problems `of_names`, which `fix` solves."""
        if self._problems or of_names:
            by_kind: dict[str, list[str]] = {}
            settings = (("settings", f"{line} (a setting)") for line in self.differences)
            for kind, line in dict.fromkeys([*self._problems.values(), *settings]):
                by_kind.setdefault(kind, []).append(line)
            lines = ["The state does not fit the model, which is unchanged:"]
            for kind, found in by_kind.items():  # Many of one kind must not hide another kind.
                more = len(found) - _PROBLEMS_SHOWN
                lines += found[:_PROBLEMS_SHOWN] + [f"and {more} more {kind}"] * (more > 0)
            lines += of_names
            raise StateError(
                "\n  ".join(lines)
                + "\nUse only=[...] to load part of the model."
                + (f" {fix}" if of_names else "")
            )

    def report(
        self,
        offered: Collection[str],
        unmatched: Mapping[str, str],
        *,
        optional: Collection[str],
        strict: bool,
        renaming: str,
        lacking: Iterable[str] = (),
    ) -> LoadReport:
        """Return what the load will do, or raise if it may not go ahead.

        `unmatched` gives each unused key with its name without wrappers. The state may lack the
        `optional` names, and `renaming` says how to make names match. `lacking` are further names
        that the model's own load code reports as missing.
        """
        self.refuse_clashes()
        loaded = [*self._expected, *self.objects]
        if not loaded and not self._problems and (self.names or offered):
            raise StateError(
                "No name in the state matches the model, so nothing would be loaded. The state "
                f"has {names.listing(offered)}; the model wants {names.listing(self.wanted)}. "
                f"To make them match, {renaming}."
            )
        settled = {*loaded, *self._problems, *optional}
        missing = [
            name
            for name in self.wanted
            if name not in settled and self._identity(name) not in self._first_name
        ]
        missing += filter(self.selects, lacking)
        unexpected = [key for key, name in unmatched.items() if self.selects(name)]
        faults = {"missing from the state": missing, "not in the model": unexpected}
        self.raise_problems(
            [
                f"{fault}: {names.listing(each)}"
                for fault, each in faults.items()
                if strict and each
            ],
            f"Where names differ, {renaming}, or pass over them with strict=False.",
        )
        return LoadReport(loaded, missing, unexpected)
