"""BatchNorm over the whole batch: the replicas meet at each such layer, in both directions.

At a meeting they first announce where they are, on the host, so that a difference is an error and
no hang. Then they sum one array on their GPUs; on CPUs it travels with the announcement. A replica
that has no share follows the announcements, and adds zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xbackend._core import registry
from xbackend._core.devices import CPU
from xbackend._core.host import to_numpy
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.training import Engine
from xbackend._distributed.world import World, communicator_of
from xbackend._training import lockstep
from xbackend._training.passes import Passes
from xbackend.errors import TrainingError

_LABEL = "a BatchNorm layer, or the end of the batch (sync_batch_norm)"
# What a replica that is at no layer announces.
_ENDED, _NO_SHARE = "ended", "no share"


class _Meeting(NamedTuple):
    layer: str
    is_forward: bool
    width: int  # The length of each replica's array.
    dtype: str
    momentum: float | None = None
    elements: int = 0  # The number of values that this replica has in each channel.

    def __str__(self) -> str:
        direction = "forward" if self.is_forward else "backward"
        return f"at {self.layer or 'the model itself'}, going {direction}"


class _Statistics:
    """The `BatchStatistics` protocol, for one replica."""

    def __init__(self, world: World, engine: Engine, replica: int, group: lockstep.Group) -> None:
        self._backend, self.group = registry.lookup(world.backend), group
        self._model, self._device = engine.replicas[replica], world.devices[replica]
        self._replicas = world.replicas
        self._received: list[HostArray] = []

    def _announce(self, own: _Meeting | str, array: Array = None) -> list[Any]:
        sent = to_numpy(array) if self._device == CPU else None
        everyone, arrays = map(list, zip(*self.group.gather((own, sent), _LABEL), strict=True))
        self._received = [each for each in arrays if each is not None]
        active = {at: each for at, each in enumerate(everyone) if each != _NO_SHARE}
        if len({each if each == _ENDED else each[:4] for each in active.values()}) > 1:
            places = "".join(
                f"\n  replica {at}: {'at the end of its share' if each == _ENDED else each}"
                for at, each in active.items()
            )
            raise TrainingError(
                "With sync_batch_norm=True, the replicas must reach the same BatchNorm layers in "
                f"the same order, but they are apart:{places}\nMake a branch or a layer drop the "
                "same choice on every replica, such as from the step's number; or put those layers "
                "in evaluation mode."
            )
        return everyone

    def _upload(self, values: Any, dtype: str) -> Array:
        host = self._backend.arrays.convert(np.asarray(values, dtype), CPU)
        return self._backend.loaders.upload(host, self._device)

    def _total(self, array: Array) -> Array:
        """The sum of the replicas' arrays at the meeting that was just announced."""
        if self._device == CPU:
            return self._backend.arrays.convert(np.sum(self._received, axis=0), CPU)
        return self.group.sum(array, _LABEL)

    def _no_rows(self, meeting: _Meeting) -> Array:
        return self._upload(np.zeros((2, self._replicas, meeting.width)), meeting.dtype)

    def _meeting(self, layer: str, array: Array, is_forward: bool, *rest: Any) -> _Meeting:
        dtype = self._backend.models.dtype_of(array) or ""
        return _Meeting(layer, is_forward, len(array), dtype, *rest)

    def moments(
        self, layer: str, mean: Array, variance: Array, count: int, momentum: float | None
    ) -> tuple[Array, Array, int]:
        meeting = self._meeting(layer, mean, True, momentum, count)
        # Each replica fills its own row, since sums of squares would cancel badly.
        rows = self._no_rows(meeting)
        rows[0, self.group.rank], rows[1, self.group.rank] = mean, variance
        return self._merge(meeting, self._announce(meeting, rows), rows)

    def _merge(
        self, meeting: _Meeting, everyone: list[Any], rows: Array
    ) -> tuple[Array, Array, int]:
        counts = [each.elements if isinstance(each, _Meeting) else 0 for each in everyone]
        total = sum(counts)
        rows = self._total(rows)
        shares = self._upload(np.divide(counts, total or 1)[:, None], meeting.dtype)
        mean = (shares * rows[0]).sum(0)
        variance = (shares * (rows[1] + (rows[0] - mean) ** 2)).sum(0)
        if meeting.momentum is not None and total:
            running = self._backend.batch_norm.running_statistics(self._model, meeting.layer)
            unbiased = variance * (total / max(total - 1, 1))
            for average, value in zip(running or (), (mean, unbiased), strict=False):
                average *= 1 - meeting.momentum
                average += meeting.momentum * value.reshape(average.shape)
        return mean, variance, total or 1

    def gradient_sums(self, layer: str, sums: Array) -> Array:
        self._announce(self._meeting(layer, sums, False), sums)
        return self._total(sums)

    def follow(self, status: str) -> None:
        """Attend the others' meetings to the end of their passes."""
        while True:
            everyone = self._announce(status)
            meeting = next((each for each in everyone if isinstance(each, _Meeting)), None)
            if meeting is None:
                return
            with self._backend.multi_tensor.on(self._device):
                if not meeting.is_forward:
                    self._total(self._upload(np.zeros(meeting.width), meeting.dtype))
                    continue
                self._merge(meeting, everyone, self._no_rows(meeting))
                if meeting.momentum is not None:
                    self._backend.batch_norm.count_batch(self._model, meeting.layer)


class Synchronized:
    """The `Round` protocol. A process's replicas all run when the first of them is asked to."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self._world, self._engine = passes, passes.runner.world, passes.runner.engine
        self._statistics: dict[int, _Statistics] = {}
        self._outputs: dict[int, list[Array]] = {}

    def _together(self, task: Callable[[int, list[Array]], None]) -> None:
        batch_norm = registry.lookup(self._world.backend).batch_norm

        def run(replica: int, group: lockstep.Group) -> None:
            new = _Statistics(self._world, self._engine, replica, group)
            statistics = self._statistics.setdefault(replica, new)
            statistics.group = group
            with batch_norm.synchronized(self._engine.replicas[replica], statistics) as outputs:
                task(replica, outputs)
            statistics.follow(_NO_SHARE if self._passes.loss_of(replica) is None else _ENDED)

        if len(self._world.devices) == 1:
            run(0, communicator_of(self._world))
        else:
            lockstep.run(self._world, run)

    def _forward(self, replica: int, outputs: list[Array]) -> None:
        self._passes.forward(replica)
        self._outputs[replica] = outputs
        self._passes.is_tainted |= bool(outputs) and self._passes.loss_of(replica) is None

    def forward(self, replica: int) -> None:
        if replica == 0:
            self._together(self._forward)

    def backward(self, replica: int) -> None:
        if replica == 0:
            self._together(lambda each, _: self._passes.backward(each, self._outputs.pop(each)))
