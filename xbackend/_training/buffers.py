"""Buffers in a step: putting them back when it is skipped, and combining those of the replicas."""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from xbackend._core import arguments, registry
from xbackend._core.host import to_numpy
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.training import Engine
from xbackend._distributed.total import Total
from xbackend._distributed.world import World, communicator_of
from xbackend._params import names
from xbackend._training.attributes import Attributes
from xbackend._training.shares import Shares
from xbackend.errors import ArgumentError, TrainingError, UnsupportedTypeError

Rule = Literal["mean", "sum", "local"]
_Result = TypeVar("_Result")
# A probe has values to fetch from the device, and what reads them once they are.
_Probe = tuple[list[Any], Callable[[Iterator[list[float]]], _Result]]
_ROUNDING = 1e-9  # A mean of equal integers can come out this much too high.
_CHOICES = (
    "'mean' for a running average, 'sum' to add up each replica's change, as for a count, or "
    "'local' to leave each its own, as for the state of a stream."
)


class Changes(NamedTuple):
    """What the passes of one share did to its buffers."""

    written: dict[str, float | None]  # One that has no rule comes with its checksum.
    reshaped: list[str]


class Snapshot(NamedTuple):
    values: dict[str, Any]
    # A cache that grows often keeps its length beside it, so these are its layer's attributes.
    attributes: dict[str, dict[str, Any]]


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if hasattr(value, "shape") else type(value)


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
    """Each share has its own. Those of a share that is not on its replica are parked.

    `local` names those that each share keeps from step to step, by their rule or for their shapes.
    """

    def __init__(self, engine: Engine, shares: Shares, rules: Mapping[str, Rule] | None) -> None:
        self._engine, self._shares, self._world = engine, shares, shares.world
        self._backend = registry.lookup(self._world.backend)
        self._multi_tensor, self._attributes = (
            self._backend.multi_tensor,
            Attributes(engine, shares),
        )
        known = {**self._backend.models.buffers(engine.replicas[0]), **engine.buffers(0)}
        self._given = _checked_rules({} if rules is None else rules, known)
        self._rules: dict[str, Rule | None] = {}
        self.local = {name for name in known if self._rule(name) == "local"}
        self._streams = sorted(self.local)  # A checkpoint holds each share's values of these.
        self._offer = communicator_of(self._world).offer(self._own_streams) if self.local else None
        self._watched: list[str] = []  # These have no rule, and the last step wrote to them.
        self._checksums: dict[str, Any] = {}
        self._saved: dict[int, Snapshot] = {}  # This has each share's start in this step.
        self._holders: dict[int, int] = {}  # This has the share that is on each replica.
        # These are the values in which a share differs from the start of its replica's first.
        self._parked: dict[int, dict[str, Any]] = {}
        self._arrays: dict[int, dict[str, Any]] = {}  # These are each replica's to write into.

    def _layer(self, replica: int, name: str) -> Any:
        return self._engine.layers[replica][name[: name.rfind(".") + 1]]

    def _rule(self, name: str) -> Rule | None:
        """The longest prefix decides."""
        if name not in self._rules:
            given = (rule for at, rule in self._given.items() if names.is_under(name, at))
            is_statistic = self._backend.batch_norm.is_normalization(self._layer(0, name))
            self._rules[name] = next(given, "mean" if is_statistic else None)
        return self._rules[name]

    def _cache_attributes(self, replica: int, live: Collection[str]) -> dict[str, dict[str, Any]]:
        caches = (name for name in live if self._rule(name) is None or name in self.local)
        return {name: vars(self._layer(replica, name)).copy() for name in caches}

    def _copies(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(values, self._multi_tensor.copies([*values.values()]), strict=True))

    def snapshot(self, replica: int) -> Snapshot:
        live = self._engine.buffers(replica)
        return Snapshot(self._copies(live), self._cache_attributes(replica, live))

    def _write(self, replica: int, values: Mapping[str, Any]) -> None:
        """An array that a pass has assigned may be part of the data, so it is not written into."""
        live, own = self._engine.buffers(replica), self._arrays.setdefault(replica, {})
        borrowed = [name for name in values if live.get(name) is not own.get(name)]
        self._engine.write_buffers(replica, values, borrowed)
        if borrowed:
            live = self._engine.buffers(replica)
            own.update((name, live[name]) for name in borrowed)

    def _local_checksums(self) -> dict[str, Any]:
        has_others = len(self._world.devices) > 1 or self._shares.take_turns
        live = self._engine.buffers(0) if has_others else {}
        local = [name for name in live if name in self.local]
        return dict(zip(local, self._multi_tensor.checksums([live[k] for k in local]), strict=True))

    def _unedited(self) -> set[str]:
        """The program can reach only the first share, so its reset of a stream stands for all."""
        return self.local - {*rewritten(self._world, self._checksums, self._local_checksums())}

    def save(self) -> None:
        """Before the passes: give the first share's buffers to the others, and copy them."""
        kept = self._unedited()
        for share, values in self._parked.items():
            self._parked[share] = {name: each for name, each in values.items() if name in kept}
        self._arrays[0] = self._engine.buffers(0)
        for replica in range(len(self._world.devices)):
            if replica:
                first = self._saved[self._holders[0]].values
                self._write(replica, {name: x for name, x in first.items() if name not in kept})
            self._holders[replica] = share = self._shares.of(replica)[0]
            if self._shares.take_turns:
                self._attributes.hand_over(replica, share)
            self._saved[share] = self.snapshot(replica)

    def _start_of(self, replica: int) -> dict[str, Any]:
        return self._saved[self._shares.of(replica)[0]].values

    def _compare(
        self, before: Mapping[str, Any], now: Mapping[str, Any]
    ) -> _Probe[dict[str, bool]]:
        """Find the buffers that differ, and for each whether its shape does."""
        others = [name for name in now if name not in before or now[name] is not before[name]]
        reshaped = {name: True for name in others if _form(before.get(name)) != _form(now[name])}
        compared = [name for name in others if name not in reshaped and now[name] is not None]
        flags = self._multi_tensor.differ([(before[name], now[name]) for name in compared])

        def read(fetched: Iterator[list[float]]) -> dict[str, bool]:
            differs = [flag for _ in flags for flag in next(fetched)]
            return dict.fromkeys(itertools.compress(compared, differs), False) | reshaped

        return flags, read

    def hand_over(self, replica: int, share: int) -> None:
        """Put that share's buffers on the replica. To copy only what was written takes a wait."""
        if (holder := self._holders[replica]) == share:
            return
        start, live = self._start_of(replica), self._engine.buffers(replica)
        flags, read = self._compare(start, live)
        written = read(iter(self._multi_tensor.fetch(flags)))
        self._parked[holder] = self._copies({name: live[name] for name in written})
        own, self._holders[replica] = self._parked.pop(share, {}), share
        self._attributes.hand_over(replica, share)
        self._write(replica, {name: start.get(name) for name in written} | own)
        if share not in self._saved:
            self._saved[share] = Snapshot(start | own, self._cache_attributes(replica, live))

    def settle(self) -> None:
        """After the passes: the program sees the first share, and the others keep what is local."""
        for replica in self._holders if self._shares.take_turns else ():
            first, *others = self._shares.of(replica)
            self.hand_over(replica, first)
            self._attributes.hand_over(replica, None)
            for share in others:
                values = self._start_of(replica) | self._parked.get(share, {})
                self._parked[share] = {name: values[name] for name in values.keys() & self.local}
        self._checksums, self._saved = self._local_checksums(), {}

    def restore(self, replica: int, snapshot: Snapshot | None = None) -> None:
        """Put back a snapshot, by default the start of the share that is on the replica."""
        values, attributes = snapshot or self._saved[self._holders[replica]]
        live = self._engine.buffers(replica)
        for name in attributes:
            if _form(live.get(name)) != _form(values.get(name)):
                vars(self._layer(replica, name)).update(attributes[name])
        self._write(replica, values)

    def restore_all(self) -> None:
        for replica in self._holders:
            for share in (
                each for each in reversed(self._shares.of(replica)) if each in self._saved
            ):
                self.hand_over(replica, share)
                self.restore(replica)

    def _own_streams(self) -> dict[int, dict[str, HostArray]]:
        found, kept = {}, self._unedited()
        for replica in range(len(self._world.devices)):
            for share in (each for each in self._shares.of(replica) if each < self._shares.count):
                own = self._engine.buffers(replica) | self._parked.get(share, {})
                values = self._engine.buffers(0) | {k: x for k, x in own.items() if k in kept}
                present = (name for name in self._streams if values.get(name) is not None)
                found[share] = {name: np.array(to_numpy(values[name])) for name in present}
        return found

    def streams(self) -> list[dict[str, HostArray]]:
        """Between steps: each share's buffers whose rule is "local". See `Communicator.collect`."""
        ranks = () if self._offer is None else communicator_of(self._world).collect(self._offer)
        return [values for _, values in sorted(item for each in ranks for item in each.items())]

    def load_streams(self, streams: Sequence[Mapping[str, HostArray]]) -> None:
        """Unless there is one for each share, all begin from the model's present values."""
        if not self._streams:
            return
        self._engine.refresh()
        models, convert = self._backend.models, self._backend.arrays.convert
        live, kept = self._engine.buffers(0), self._unedited() | set(self._streams)
        first = self._copies({name: live[name] for name in self._streams if name in live})
        for replica, device in enumerate(self._world.devices):
            for share in self._shares.of(replica):
                saved = streams[share] if share < len(streams) == self._shares.count else {}
                values = dict(first)
                for name in first.keys() & saved.keys():
                    dtype = None if first[name] is None else models.dtype_of(first[name])
                    values[name] = convert(saved[name], device, dtype)
                self._parked[share] = self._parked.get(share, {}) | values
            self._write(replica, self._parked.pop(self._shares.of(replica)[0]))
        self._checksums = {k: each for k, each in self._local_checksums().items() if k in kept}
        self._engine.settle()

    def _values_of(self, share: int) -> dict[str, Any]:
        replica = self._shares.replica_of(share) or 0
        if self._holders[replica] == share:
            return self._engine.buffers(replica)
        return self._start_of(replica) | self._parked[share]

    def changes(self, share: int) -> _Probe[Changes]:
        """What the share's passes have done."""
        if self._shares.is_alone:
            return [], lambda fetched: Changes({}, [])
        saved, live = self._saved[share].values, self._values_of(share)
        flags, read_written = self._compare(saved, live)
        watched = [name for name in self._watched if name in live]

        def read(fetched: Iterator[list[float]]) -> Changes:
            written = read_written(fetched)
            checksums = {name: next(fetched)[0] for name in watched}
            # Only the first write to a buffer costs another wait.
            others = [k for k in written if self._rule(k) is None and k not in checksums]
            more = self._multi_tensor.fetch(self._multi_tensor.checksums([live[k] for k in others]))
            checksums |= {name: value for name, (value,) in zip(others, more, strict=True)}
            reshaped = [name for name, is_reshaped in written.items() if is_reshaped]
            return Changes({name: checksums.get(name) for name in written}, reshaped)

        return flags + self._multi_tensor.checksums([live[name] for name in watched]), read

    def combine(self, changes: Mapping[int, Changes], weights: Mapping[int, float]) -> None:
        """Both are by share. `weights` has all that had data, and `changes` those that compare."""
        self.local.update(name for each in changes.values() for name in each.reshaped)
        written = sorted({name for each in changes.values() for name in each.written})
        self._watched = [name for name in written if self._rule(name) is None]
        for name in self._watched:
            if len({each.written.get(name) for each in changes.values()}) > 1:
                self._refuse_difference(name)
        self.hand_over(0, self._shares.of(0)[0])
        live, kinds = self._engine.buffers(0), dict[str, list[str]]()
        slots = max(self._shares.count, self._world.replicas)
        for name in written:
            kind: str | None = None if name in self.local else self._rule(name) or "copy"
            dtype = self._backend.models.dtype_of(live.get(name)) if kind == "mean" else "float"
            if (dtype or type(live[name]).__name__).startswith(("int", "uint", "bool")):
                kind = "rounded up"
            # Shares that agree have nothing to combine, unless another was idle.
            if kind and (kind != "copy" or len(changes) < slots):
                kinds.setdefault(kind, []).append(name)
        if kinds:
            with self._multi_tensor.on(self._world.device):
                self._write(0, self._combined(kinds, weights, min(changes)))

    def _refuse_difference(self, name: str) -> None:
        choose = f"Choose with Updater(buffers={{{name!r}: ...}}): {_CHOICES}"
        if name not in self.local:
            raise TrainingError(
                f"The replicas leave the buffer {name} with different values, and it has no rule "
                f"to combine them. The model is as it was before. {choose}"
            )
        self._rules[name] = "local"
        warnings.warn(
            f"The replicas leave the buffer {name} different, and since its shape is not fixed, "
            f"each keeps its own. That is right for a cache. Say so with buffers={{{name!r}: "
            "'local'}, and this warning goes.",
            stacklevel=1,
        )

    def _combined(
        self, kinds: Mapping[str, list[str]], weights: Mapping[int, float], first: int
    ) -> dict[str, Any]:
        multi_tensor, device = self._multi_tensor, self._world.device
        saved, total_weight = self._start_of(0), sum(weights.values()) or 1

        def packed(values: Mapping[str, Any], kind: str) -> Array:
            return multi_tensor.pack([values[name] for name in kinds[kind]], device)

        # Counts and sums travel as changes. A mean cannot, as it may start from infinity.
        origins = {kind: packed(saved, kind) for kind in kinds.keys() - {"mean", "copy"}}

        def part(share: int, kind: str) -> Array:
            mean = weights.get(share, 0) / total_weight
            factor = {"sum": share in weights, "copy": share == first}.get(kind, mean)
            values = packed(self._values_of(share) if factor else saved, kind)
            if not factor:
                values[...] = 0
                return values
            return (values - origins[kind] if kind in origins else values) * float(factor)

        in_order, replicas = self._shares.fixed is not None, self._world.replicas
        parts = Total(communicator_of(self._world), "combining the buffers", in_order=in_order)
        for turn in range(0, self._shares.count, replicas):
            for replica in range(len(self._world.devices)):
                own = [part(turn + self._shares.of(replica)[0], kind) for kind in kinds]
                parts.add(multi_tensor.pack(own, device))
        total, combined = parts.result(), dict[str, Any]()
        for kind, length in zip(kinds, map(len, own), strict=True):
            value, total = total[:length], total[length:]
            value = -((_ROUNDING - value) // 1) if kind == "rounded up" else value
            value = origins[kind] + value if kind in origins else value
            values = multi_tensor.unpack(value, [saved[name] for name in kinds[kind]])
            combined.update(zip(kinds[kind], values, strict=True))
        return combined


def rewritten(world: World, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names in `now` whose stamps are new or have changed. On Chainer this waits."""
    multi_tensor = registry.lookup(world.backend).multi_tensor
    with multi_tensor.on(world.device):
        differences = {name: name not in before or now[name] != before[name] for name in now}
    unread = {name: each for name, each in differences.items() if each is not False}
    fetched = multi_tensor.fetch([*unread.values()])
    return [name for name, (differs,) in zip(unread, fetched, strict=True) if differs]
