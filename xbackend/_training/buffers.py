"""Buffers in a step: putting them back when it is skipped, and combining those of the replicas.

A buffer is *written* once a forward pass has been seen to change it. Those are copied before every
step and combined after it. The others are only compared with a copy that is kept. When that finds
something new, all ranks *review* the buffers together, which is slow and rare.
"""

import warnings
import zlib
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from xbackend._core import arguments, registry
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import Engine
from xbackend._distributed.world import World, communicator_of
from xbackend._params import names
from xbackend.errors import ArgumentError, UnsupportedTypeError

Rule = Literal["mean", "sum", "local"]
_LABEL = "averaging the buffers"
_ROUNDING = 1e-9  # A mean of equal integers can come out this much too high.


class BufferReport(NamedTuple):
    """It is of one size however many buffers there are."""

    has_news: bool
    checksums: set[int]  # For each replica that had data, of the buffers that must stay alike.

    def merged(self, other: "BufferReport") -> "BufferReport":
        return BufferReport(self.has_news or other.has_news, self.checksums | other.checksums)


class _Finding(NamedTuple):
    """What a review learns of one buffer on one replica."""

    form: Hashable
    is_changed: bool
    is_reshaped: bool
    checksum: int | None  # Only a changed buffer that could earn a warning has one.


@dataclass
class _Snapshot:
    values: dict[str, Any] = field(default_factory=dict)
    forms: dict[str, Hashable] = field(default_factory=dict)
    versions: dict[str, Hashable] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if hasattr(value, "shape") else type(value)


def _checksum(numbers: list[float]) -> int:
    return zlib.crc32(np.array(numbers).tobytes())


def _checked_rules(rules: Any, known: Collection[str]) -> dict[str, Rule]:
    if not isinstance(rules, Mapping):
        raise UnsupportedTypeError(
            f"buffers is {rules!r}. Pass a dict such as {{'quantizer.usage': 'sum'}}."
        )
    for prefix in names.as_prefixes(rules):
        arguments.check_choice(f"buffers[{prefix!r}]", rules[prefix], get_args(Rule))
        if not names.under(known, prefix):
            raise ArgumentError(
                f"buffers: the model has no buffer under {prefix!r}. A prefix matches whole "
                f"components of names such as {names.listing(known)}."
            )
    return {prefix: rules[prefix] for prefix in sorted(rules, key=len, reverse=True)}


class Buffers:
    def __init__(self, engine: Engine, world: World, rules: Mapping[str, Rule] | None) -> None:
        backend = registry.lookup(world.backend)
        self._engine, self._world, self._multi_tensor = engine, world, backend.multi_tensor
        self._dtype_of = backend.models.dtype_of
        known = {**backend.models.buffers(engine.replicas[0]), **engine.buffers(0)}
        self._rules = _checked_rules({} if rules is None else rules, known)
        self._snapshots = [_Snapshot() for _ in world.devices]
        self._normalization = engine.normalization_buffers()
        self.local = {name for name in known if self._rule(name) == "local"}
        self._written: set[str] = set()
        self._warned: set[str] = set()
        self._watched: list[str] = []  # These are written, and would earn a warning by differing.
        self._groups: dict[str, list[str]] = {}
        self._local_versions: dict[str, Hashable] = {}
        self._has_news = False

    def _rule(self, name: str) -> Rule | None:
        """The longest prefix decides."""
        return next((rule for at, rule in self._rules.items() if names.is_under(name, at)), None)

    def _may_warn(self, name: str) -> bool:
        if self._world.replicas == 1 or name in self._warned or name in self._normalization:
            return False
        rule = self._rule(name)
        return rule is None or (rule != "local" and name in self.local)

    def _versions(self, *chosen: Mapping[str, Any]) -> list[dict[str, Hashable]]:
        """They are read in one call, since Chainer has to wait for them."""
        values = [value for each in chosen for value in each.values()]
        versions = iter(self._multi_tensor.versions(values))
        return [{name: next(versions) for name in each} for each in chosen]

    def _local_of(self, live: Mapping[str, Any]) -> dict[str, Any]:
        return {name: live[name] for name in self.local & live.keys()}

    def save(self) -> None:
        """Before the passes: note the buffers, and give the first replica's to the others."""
        first = self._engine.buffers(0)
        if not first and not self._snapshots[0].values:
            return
        others = list(map(self._engine.buffers, range(1, len(self._snapshots))))
        lives = [first, *others]
        unwritten = [{k: v for k, v in live.items() if k not in self._written} for live in lives]
        *versions, local = self._versions(*unwritten, self._local_of(first) if others else {})
        shared = [name for name in self._save(0, first, versions[0]) if name not in self.local]
        # The program can reach only the first replica, to reset its state for one.
        shared += [
            k for k, before in self._local_versions.items() if local.get(k, before) != before
        ]
        self._local_versions = local
        for replica in range(1, len(lives)):
            self._engine.write_buffers(replica, {name: first[name] for name in shared})
            # What was just written has a new version, which differs from any other.
            renewed = {name: object() for name in shared if name not in self._written}
            self._save(replica, self._engine.buffers(replica), versions[replica] | renewed)

    def settle(self) -> None:
        """Take the local buffers as they are now to be the replicas' own work."""
        if self.local and len(self._snapshots) > 1:
            (self._local_versions,) = self._versions(self._local_of(self._engine.buffers(0)))

    def _save(self, replica: int, live: dict[str, Any], versions: dict[str, Hashable]) -> list[str]:
        """Copy the buffers that may differ from their copies, and return their names."""
        snapshot = self._snapshots[replica]
        stale = [
            name
            for name in live
            if name not in versions or snapshot.versions.get(name, name) != versions[name]
        ]
        copies = self._multi_tensor.copies(
            [live[name] for name in stale], [snapshot.values.get(name) for name in stale]
        )
        snapshot.values.update(zip(stale, copies, strict=True))
        forms = {name: _form(value) for name, value in live.items()}
        if forms != snapshot.forms:
            self._normalization = self._engine.normalization_buffers()
            self._has_news |= self._is_reshaped(snapshot.forms, forms)
            snapshot.values = {name: snapshot.values[name] for name in live}
        snapshot.forms, snapshot.versions = forms, versions
        snapshot.attributes = {
            name: vars(self._engine.buffer_owner(replica, name)).copy()
            for name in live.keys() - self._normalization
        }
        return stale

    def _is_reshaped(self, before: Mapping[str, Hashable], now: Mapping[str, Hashable]) -> bool:
        """A buffer that is both local and written may do what it likes."""
        free = self.local & self._written
        return any(before.get(name) != now.get(name) for name in {*before, *now} - free)

    def changed(self, replica: int) -> list[str]:
        """The buffers that differ from their copies. This waits for the device."""
        snapshot, live = self._snapshots[replica], self._engine.buffers(replica)
        flags = {
            name: self._multi_tensor.differ([(saved, live[name])])
            if name in live and _form(live[name]) == snapshot.forms[name]
            else [True]
            for name, saved in snapshot.values.items()
        }
        fetched = iter(self._multi_tensor.fetch([flag for own in flags.values() for flag in own]))
        return [name for name, own in flags.items() if any([any(next(fetched)) for _ in own])]  # noqa: C419

    def restore(self, *replicas: int) -> None:
        """Put back the buffers of `replicas`, or of all."""
        for replica in replicas or range(len(self._snapshots)):
            snapshot, live = self._snapshots[replica], self._engine.buffers(replica)
            changed = self.changed(replica)
            for name in changed:
                # A cache that has grown often keeps its length in an attribute beside it.
                if name in snapshot.attributes and _form(live.get(name)) != snapshot.forms[name]:
                    self._engine.buffer_owner(replica, name).__dict__.update(
                        snapshot.attributes[name]
                    )
            self._engine.write_buffers(replica, {name: snapshot.values[name] for name in changed})

    def probe(self, fed: Collection[int]) -> tuple[list[Any], list[Any]]:
        """After the passes: two lists of values to fetch with the losses, for `report`."""
        flags, watched = [], []
        for replica in fed:
            snapshot, live = self._snapshots[replica], self._engine.buffers(replica)
            if not live and not snapshot.forms:
                continue
            forms = {name: _form(value) for name, value in live.items()}
            if forms != snapshot.forms and self._is_reshaped(snapshot.forms, forms):
                flags.append(True)
                continue
            if pairs := [(snapshot.values[name], live[name]) for name in snapshot.versions]:
                flags += self._multi_tensor.differ(pairs)
            if self._watched and not self._has_news:
                device = self._world.devices[replica]
                watched.append(self._multi_tensor.pack([live[k] for k in self._watched], device))
        return flags, watched

    def report(self, flags: list[list[float]], watched: list[list[float]]) -> BufferReport:
        return BufferReport(self._has_news or any(map(any, flags)), set(map(_checksum, watched)))

    def combine(self, report: BufferReport, fractions: Mapping[int, float]) -> None:
        """`fractions` has, for each replica here that had data, its part of the step's weight."""
        if report.has_news or len(report.checksums) > 1:
            self._review(fractions)
        if not self._groups or self._world.replicas == 1:
            return
        multi_tensor, device = self._multi_tensor, self._world.device
        live = {replica: self._engine.buffers(replica) for replica in {0, *fractions}}

        def packed(values: Mapping[str, Any], group: list[str]) -> Array:
            return multi_tensor.pack([values[name] for name in group], device)

        with multi_tensor.on(device):
            # Counts and sums travel as changes. A mean cannot, as it may start from infinity.
            saved, parts = self._snapshots[0].values, []
            bases = {k: packed(saved, group) for k, group in self._groups.items() if k != "mean"}
            for kind, group in self._groups.items():
                factors = dict.fromkeys(fractions, 1.0) if kind == "sum" else fractions
                terms = []
                for replica, factor in factors.items():
                    if factor:
                        now = packed(live[replica], group)
                        terms.append((now - bases[kind] if kind in bases else now) * factor)
                if not terms:
                    terms = [packed(saved, group)]
                    terms[0][...] = 0
                parts.append(sum(terms[1:], terms[0]))
            total = communicator_of(self._world).sum(multi_tensor.pack(parts, device), _LABEL)
            combined: dict[str, Any] = {}
            end = 0
            for (kind, group), own in zip(self._groups.items(), parts, strict=True):
                part = total[end : (end := end + len(own))]
                if kind == "rounded up":
                    part = -((_ROUNDING - part) // 1)
                if kind in bases:
                    part = part + bases[kind]
                values = multi_tensor.unpack(part, [live[0][name] for name in group])
                combined.update(zip(group, values, strict=True))
            self._engine.write_buffers(0, combined)

    def _examine(self, replica: int) -> dict[str, _Finding]:
        snapshot, live = self._snapshots[replica], self._engine.buffers(replica)
        changed = set(self.changed(replica)) | (live.keys() - snapshot.forms.keys())
        suspects = [k for k in live if k in changed and live[k] is not None and self._may_warn(k)]
        device = self._world.devices[replica]
        packed = [self._multi_tensor.pack([live[name]], device) for name in suspects]
        checksums = dict(
            zip(suspects, map(_checksum, self._multi_tensor.fetch(packed)), strict=True)
        )
        for name in changed:  # Its copy is out of date, even if no write was counted.
            snapshot.versions.pop(name, None)
        return {
            name: _Finding(
                repr(_form(value)),
                name in changed,
                snapshot.forms.get(name) != _form(value),
                checksums.get(name),
            )
            for name, value in live.items()
        }

    def _review(self, fed: Collection[int]) -> None:
        """Every rank sees all the findings, and so draws the same conclusions."""
        own = [(replica in fed, self._examine(replica)) for replica in range(len(self._snapshots))]
        replicas = [
            each for rank in communicator_of(self._world).gather(own, _LABEL) for each in rank
        ]
        differing = []
        for name in sorted({name for _, findings in replicas for name in findings}):
            absent = _Finding(None, False, False, None)
            found = [findings.get(name, absent) for _, findings in replicas]
            if len({each.form for each in found}) > 1 or any(each.is_reshaped for each in found):
                self.local.add(name)
            outcomes = {
                (each.form, each.checksum)
                for (is_fed, _), each in zip(replicas, found, strict=True)
                if is_fed
            }
            if len(outcomes) > 1 and self._may_warn(name):
                differing.append(name)
                self._warned.add(name)
            # A cache that grows alike everywhere is large, and is better compared than copied.
            is_cache = name in self.local and self._may_warn(name)
            if any(each.is_changed for each in found) and not is_cache:
                self._written.add(name)
        self._regroup()
        for name in differing:
            self._warn(name)

    def _regroup(self) -> None:
        live = self._engine.buffers(0)
        combined = [k for k in self._written - self.local if live.get(k) is not None]
        dtypes = {
            name: self._dtype_of(live[name]) or type(live[name]).__name__ for name in combined
        }
        combined.sort(key=lambda name: (dtypes[name], name))
        self._groups, self._has_news = {}, False
        self._watched = list(filter(self._may_warn, combined))
        for name in combined:
            is_whole = dtypes[name].startswith(("int", "uint", "bool"))
            kind = "sum" if self._rule(name) == "sum" else "rounded up" if is_whole else "mean"
            self._groups.setdefault(kind, []).append(name)

    def _warn(self, name: str) -> None:
        outcome = "values, so it becomes their weighted mean"
        if name in self.local:
            outcome = "shapes or values, and since its shape is not fixed, each keeps its own"
        warnings.warn(
            f"The replicas leave the buffer {name} with different {outcome}. Results may then "
            f"depend on the number of devices. Choose with Updater(buffers={{{name!r}: ...}}): "
            "'mean' for a running average, 'sum' to add up each replica's change, as for a count, "
            "or 'local' to leave each its own, as for the state of a stream.",
            stacklevel=1,
        )
