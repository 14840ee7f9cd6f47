"""Buffers in a step: putting them back when it is skipped, and combining those of the replicas."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from xbackend._core import arguments, registry
from xbackend._core.protocols import Array
from xbackend._core.protocols.training import Engine
from xbackend._distributed.world import World, communicator_of
from xbackend._params import names
from xbackend.errors import ArgumentError, TrainingError, UnsupportedTypeError

Rule = Literal["mean", "sum", "local"]
_ROUNDING = 1e-9  # A mean of equal integers can come out this much too high.
_CHOICES = (
    "'mean' for a running average, 'sum' to add up each replica's change, as for a count, or "
    "'local' to leave each its own, as for the state of a stream."
)


class Changes(NamedTuple):
    """What the passes of one replica did to its buffers."""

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
    """`local` names those that each replica keeps for itself, by its rule or for their shapes."""

    def __init__(self, engine: Engine, world: World, rules: Mapping[str, Rule] | None) -> None:
        self._engine, self._world, self._backend = engine, world, registry.lookup(world.backend)
        self._multi_tensor = self._backend.multi_tensor
        known = {**self._backend.models.buffers(engine.replicas[0]), **engine.buffers(0)}
        self._given = _checked_rules({} if rules is None else rules, known)
        self._rules: dict[str, Rule | None] = {}
        self.local = {name for name in known if self._rule(name) == "local"}
        self._watched: list[str] = []  # These have no rule, and the last step wrote to them.
        self._stamps: dict[str, Any] = {}
        self._saved: list[Snapshot] = []

    def _layer(self, replica: int, name: str) -> Any:
        return self._engine.layers[replica][name[: name.rfind(".") + 1]]

    def _rule(self, name: str) -> Rule | None:
        """The longest prefix decides."""
        if name not in self._rules:
            given = (rule for at, rule in self._given.items() if names.is_under(name, at))
            is_statistic = self._backend.batch_norm.is_normalization(self._layer(0, name))
            self._rules[name] = next(given, "mean" if is_statistic else None)
        return self._rules[name]

    def snapshot(self, replica: int) -> Snapshot:
        live = self._engine.buffers(replica)
        values = dict(zip(live, self._multi_tensor.copies([*live.values()]), strict=True))
        caches = (name for name in live if self._rule(name) is None or name in self.local)
        return Snapshot(values, {name: vars(self._layer(replica, name)).copy() for name in caches})

    def _local_stamps(self) -> dict[str, Any]:
        live = self._engine.buffers(0) if len(self._world.devices) > 1 else {}
        local = [name for name in live if name in self.local]
        return dict(zip(local, self._multi_tensor.stamps([live[k] for k in local]), strict=True))

    def save(self) -> None:
        """Before the passes: give the first replica's buffers to the others, and copy them all."""
        self._saved = [self.snapshot(0)]
        # The program can reach only the first replica, to reset the state of a stream for one.
        kept = self.local - {*rewritten(self._world, self._stamps, self._local_stamps())}
        shared = {name: each for name, each in self._saved[0].values.items() if name not in kept}
        for replica in range(1, len(self._world.devices)):
            self._engine.write_buffers(replica, shared)
            self._saved.append(self.snapshot(replica))

    def settle(self) -> None:
        self._stamps, self._saved = self._local_stamps(), []

    def restore(self, replica: int, snapshot: Snapshot | None = None) -> None:
        """Put back a snapshot, by default that of `save`."""
        values, attributes = snapshot or self._saved[replica]
        live = self._engine.buffers(replica)
        for name in attributes:
            if _form(live.get(name)) != _form(values[name]):
                vars(self._layer(replica, name)).update(attributes[name])
        self._engine.write_buffers(replica, values)

    def restore_all(self) -> None:
        for replica in range(len(self._saved)):
            self.restore(replica)

    def changes(self, replica: int) -> tuple[list[Any], Callable[[Iterator[list[float]]], Changes]]:
        """After the passes: values to fetch with the losses, and what reads them once they are."""
        if self._world.replicas == 1:
            return [], lambda fetched: Changes({}, [])
        saved, live = self._saved[replica].values, self._engine.buffers(replica)
        reshaped = [name for name in live if _form(saved.get(name)) != _form(live[name])]
        compared = [k for k in live if live[k] is not None and k not in reshaped]
        flags = self._multi_tensor.differ([(saved[name], live[name]) for name in compared])
        watched = [name for name in self._watched if name in live]

        def read(fetched: Iterator[list[float]]) -> Changes:
            differs = [flag for _ in flags for flag in next(fetched)]
            written = [k for k, flag in zip(compared, differs, strict=True) if flag] + reshaped
            checksums = {name: next(fetched)[0] for name in watched}
            # Only the first write to a buffer costs another wait.
            others = [k for k in written if self._rule(k) is None and k not in checksums]
            more = self._multi_tensor.fetch(self._multi_tensor.checksums([live[k] for k in others]))
            checksums |= {name: value for name, (value,) in zip(others, more, strict=True)}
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
        live, kinds = self._engine.buffers(0), dict[str, list[str]]()
        for name in written:
            kind: str | None = None if name in self.local else self._rule(name) or "copy"
            dtype = self._backend.models.dtype_of(live.get(name)) if kind == "mean" else "float"
            if (dtype or type(live[name]).__name__).startswith(("int", "uint", "bool")):
                kind = "rounded up"
            # Replicas that agree have nothing to combine, unless another was idle.
            if kind and (kind != "copy" or len(changes) < self._world.replicas):
                kinds.setdefault(kind, []).append(name)
        if kinds:
            with self._multi_tensor.on(self._world.device):
                self._engine.write_buffers(0, self._combined(kinds, weights, min(changes)))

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
        saved, total_weight = self._saved[0].values, sum(weights.values()) or 1

        def packed(values: Mapping[str, Any], kind: str) -> Array:
            return multi_tensor.pack([values[name] for name in kinds[kind]], device)

        # Counts and sums travel as changes. A mean cannot, as it may start from infinity.
        origins = {kind: packed(saved, kind) for kind in kinds}
        for kind in kinds.keys() & {"mean", "copy"}:
            origins[kind][...] = 0

        def part(replica: int, kind: str) -> Array:
            share = self._world.rank * len(self._world.devices) + replica
            mean = weights.get(share, 0) / total_weight
            factor = {"sum": share in weights, "copy": share == first}.get(kind, mean)
            now = packed(self._engine.buffers(replica), kind) if factor else origins[kind]
            return (now - origins[kind]) * float(factor)

        own = [
            multi_tensor.pack([part(replica, kind) for kind in kinds], device)
            for replica in range(len(self._world.devices))
        ]
        total = communicator_of(self._world).sum(sum(own[1:], own[0]), "combining the buffers")
        combined: dict[str, Any] = {}
        for kind, origin in origins.items():
            change, total = total[: len(origin)], total[len(origin) :]
            change = -((_ROUNDING - change) // 1) if kind == "rounded up" else change
            values = multi_tensor.unpack(origin + change, [saved[name] for name in kinds[kind]])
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
