"""The meetings at which replicas pool a BatchNorm layer's statistics, and their gradient.

Every replica announces on the host where it waits, and all choose the same place to serve. Those
that wait there are the meeting's members. The others only update their running statistics, and
announce themselves again. On CPUs the arrays travel with the announcements. On GPUs they are summed
on the device, which the host does not wait for.

Meetings are numbered, and backward serves the latest first, which is the order of autograd.
"""

import collections
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from xbackend._core import registry
from xbackend._core.devices import CPU
from xbackend._core.protocols import Array, Model
from xbackend._core.protocols.training import Moments
from xbackend._distributed.world import World
from xbackend._training.batch_norm import lockstep
from xbackend._training.batch_norm.order import Order, Place, calling_lines
from xbackend._training.forward import Forward
from xbackend.errors import TrainingError

_LABEL = "update, in a BatchNorm layer or at the end of a pass"
# A replica that is at no layer has ended its pass, has no share, or has skipped it after a meeting.
Status = Literal["ended", "idle", "withdrawn"]


class _Call(NamedTuple):
    layer: str
    width: int
    dtype: str
    weight: int  # Forward, this counts the values in a channel. Backward, 0 means no gradient.
    origin: int = 0  # Backward, this is the number of the meeting whose gradient is wanted.
    momentum: float | None = None
    previous: str | None = None
    lines: tuple[tuple[int, int], ...] = ()


class Statistics:
    """The `BatchStatistics` protocol, for one replica in one round."""

    group: lockstep.Group

    def __init__(
        self, world: World, replica: int, layers: Mapping[str, Model], order: Order
    ) -> None:
        self._backend, self._device = registry.lookup(world.backend), world.devices[replica]
        self._layers, self._order = layers, order
        self.roots: list[Array] = []
        self.lacks_a_graph = False
        self._number = 0
        self._previous: str | None = None
        self._served: collections.Counter[str] = collections.Counter()
        self._passed_over: set[tuple[str, str]] = set()  # It waited at the one during the other.
        self._results: dict[str, list[tuple[Array, Moments]]] = collections.defaultdict(list)
        self._members: dict[int, set[int]] = {}
        self._repeated: set[int] = set()

    @property
    def has_met(self) -> bool:
        return self._previous is not None

    def _call(self, layer: str, array: Array, *rest: Any) -> _Call:
        return _Call(layer, len(array), self._backend.models.dtype_of(array) or "", *rest)

    def moments(
        self,
        layer: str,
        own: Array,
        count: int,
        running: tuple[Array, Array] | None,
        momentum: float,
        is_repeat: bool,
    ) -> Moments:
        if is_repeat and self._results[layer]:
            result = self._recall(layer, own)
        else:
            layers_own = self._backend.batch_norm.running_statistics(self._layers[layer])
            is_shared = running is not None and layers_own and running[0] is layers_own[0]
            lines = calling_lines(Forward.call.__code__)
            details = count, 0, momentum if is_shared else None, self._previous, lines
            result = self._merge(*self._attend(self._call(layer, own, *details), own))
            self._warn_if_served_early(layer)
            self._previous = layer
            self._results[layer].append((own, result))
        if running is not None:
            self._update(running, result, momentum)
        return result

    def _recall(self, layer: str, own: Array) -> Moments:
        """A checkpoint runs the layer again, at a time when the other replicas may not."""
        calls, nearest = self._results[layer], 0
        if len(calls) > 1:
            gaps = self._backend.multi_tensor.fetch([abs(x - own).sum() for x, _ in calls])
            nearest = gaps.index(min(gaps))
        self._repeated.add(calls[nearest][1].meeting)
        return calls[nearest][1]

    def total(
        self, layer: str, meeting: int, sums: Array, has_gradient: bool = True
    ) -> tuple[Array, int]:
        members, rows = self._attend(self._call(layer, sums, int(has_gradient), meeting), sums)
        if meeting in self._repeated and (absent := self._members[meeting] - members.keys()):
            raise TrainingError(
                f"Replica {min(absent)} counts in the statistics of {layer}, but its backward pass "
                "does not reach the checkpoint around that layer, as when its weight is 0. Take "
                "the layer out of the checkpoint, or pass sync_batch_norm=False."
            )
        is_needed = any(each.weight for each in members.values())
        return self._on_device(rows.sum(0)) if is_needed else None, self._number

    def follow(self, status: Status) -> list[Status]:
        """Attend the others' meetings until no replica is at a layer. Return each one's status."""
        return self._attend(status, None)[1]

    def _attend(self, own: _Call | Status, array: Array) -> tuple[dict[int, _Call], Any]:
        """Return the members of this replica's meeting, and their arrays as rows."""
        sent = None
        if array is not None and self._device == CPU:
            sent = np.asarray(self._backend.multi_tensor.detach(array)).tobytes()
        while True:
            # Plain tuples and bytes pickle several times faster.
            told = self.group.gather((tuple(own) if array is not None else own, sent), _LABEL)
            calls = {at: _Call(*x) for at, (x, _) in enumerate(told) if not isinstance(x, str)}
            if not calls:
                return {}, [status for status, _ in told]
            members = self._choose(calls)
            self._number += 1
            self._members[self._number] = set(members)
            with self._backend.multi_tensor.on(self._device):
                rows = self._rows(members, told, array)
                if self.group.rank in members:
                    return members, rows
                self._stand_by(members, rows)

    def _choose(self, calls: dict[int, _Call]) -> dict[int, _Call]:
        forward = {at: each for at, each in calls.items() if not each.origin}
        if not forward:
            latest = max((each.origin, each.width) for each in calls.values())
            return {at: each for at, each in calls.items() if (each.origin, each.width) == latest}
        for each in forward.values():
            if each.previous is not None:
                self._order.note(each.previous, each.layer)
        layer, *others = {each.layer for each in forward.values()}
        if others:
            places = [Place(each.layer, each.lines) for each in forward.values()]
            layer = self._order.first(places, list(self._layers), self._served)
            if (own := forward.get(self.group.rank)) and own.layer != layer:
                self._passed_over.add((own.layer, layer))
        self._served[layer] += 1
        return {at: each for at, each in forward.items() if each.layer == layer}

    def _warn_if_served_early(self, layer: str) -> None:
        for waited_at, served in self._passed_over:
            if served == layer and self._order.precedes(waited_at, layer):
                warnings.warn(
                    f"In this batch, {layer} normalised the replicas in two groups, since no pass "
                    f"had yet shown that it runs after {waited_at}. From now on it waits.",
                    stacklevel=1,
                )
                return

    def _upload(self, values: Any, dtype: str) -> Array:
        if self._device == CPU:
            return np.asarray(values, dtype)
        host = self._backend.arrays.convert(np.asarray(values, dtype), CPU)
        return self._backend.loaders.upload(host, self._device)

    def _on_device(self, array: Array) -> Array:
        """On a CPU the arithmetic is NumPy's, which is quicker for so few values."""
        return self._backend.arrays.convert(array, CPU) if self._device == CPU else array

    def _rows(self, members: dict[int, _Call], told: list[Any], array: Array) -> Array:
        call = next(iter(members.values()))
        if self._device == CPU:
            joined = b"".join(told[at][1] for at in members)
            return np.frombuffer(joined, call.dtype).reshape(len(members), call.width)
        # Each member fills a row of its own, so the sum is exact in any order.
        rows = self._upload(np.zeros((len(members), call.width)), call.dtype)
        if self.group.rank in members:
            rows[list(members).index(self.group.rank)] = array
        return self.group.sum(rows, _LABEL)

    def _merge(self, members: dict[int, _Call], rows: Array) -> Moments:
        """Each row has means and variances, since sums of squares would cancel badly."""
        call, counts = next(iter(members.values())), [each.weight for each in members.values()]
        total, channels = sum(counts), call.width // 2
        parts = self._upload([[each / (total or 1)] for each in counts], call.dtype)
        means, variances = rows[:, :channels], rows[:, channels:]
        mean = (parts * means).sum(0)
        variance = (parts * (variances + (means - mean) ** 2)).sum(0)
        return Moments(self._on_device(mean), self._on_device(variance), total, self._number)

    def _update(self, running: tuple[Array, Array], result: Moments, momentum: float) -> None:
        if result.count:
            unbiased = result.variance * (result.count / max(result.count - 1, 1))
            self._backend.batch_norm.update(running, (result.mean, unbiased), momentum)

    def _stand_by(self, members: dict[int, _Call], rows: Array) -> None:
        call, batch_norm = next(iter(members.values())), self._backend.batch_norm
        layer = self._layers[call.layer]
        if call.momentum is not None and (running := batch_norm.running_statistics(layer)):
            self._update(running, self._merge(members, rows), call.momentum)
            batch_norm.count_batch(layer)
