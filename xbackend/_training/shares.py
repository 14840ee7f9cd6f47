"""How many shares a batch is cut into, and which replica computes each."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from xbackend._core import arguments
from xbackend._distributed import threads
from xbackend._distributed.world import World
from xbackend.errors import ArgumentError, StateError


class Shares:
    """They are dealt round-robin. Unless their number is `fixed`, each replica has one."""

    def __init__(
        self, world: World, given: int | None = None, sync_batch_norm: bool | None = None
    ) -> None:
        self.world, self._sync_batch_norm = world, sync_batch_norm
        self.given = None if given is None else arguments.at_least(1, "shares", given)
        self._first_replica = world.rank * len(world.devices)
        self.fixed: int | None = None
        self._fix(self.given, ArgumentError)

    def _fix(self, count: int | None, refusal: type[Exception]) -> None:
        replicas = self.world.replicas
        if count and count > replicas and self._sync_batch_norm:
            raise refusal(
                f"sync_batch_norm=True needs all {count} shares to run at once, but the job has "
                f"{replicas} device(s). Leave out sync_batch_norm, or use a device for each share."
            )
        if count and count < replicas and count != self.fixed:
            warnings.warn(
                f"With shares={count}, {replicas - count} of the {replicas} devices are idle. Use "
                "fewer devices, or more shares.",
                stacklevel=arguments.callers_level(),
            )
        self.fixed = count

    @property
    def count(self) -> int:
        return self.fixed or self.world.replicas

    @property
    def is_alone(self) -> bool:
        """Whether the one share has no other to agree with, here or in a job on other devices."""
        return self.world.replicas == 1 and not self.fixed

    def are_batches(self, *, sharded: bool, collated: bool) -> bool:
        """Whether each of a loader's batches is one share."""
        return collated or (sharded and self.fixed is not None)

    @property
    def take_turns(self) -> bool:
        """Whether any replica computes several."""
        return self.count > self.world.replicas

    @property
    def synchronize_batch_norm(self) -> bool:
        wanted = self.fixed is None if self._sync_batch_norm is None else self._sync_batch_norm
        return bool(wanted) and self.count > 1

    def of(self, replica: int) -> range:
        """Those of one of this process's replicas. An idle one has a share that gets no data."""
        replicas = self.world.replicas
        return range(self._first_replica + replica, max(self.count, replicas), replicas)

    def replica_of(self, share: int) -> int | None:
        """None if another process computes it."""
        replica = share % self.world.replicas - self._first_replica
        return replica if 0 <= replica < len(self.world.devices) else None

    def per_process(self) -> int:
        """The batches of a loader that a process takes for one batch of the job."""
        if self.count % self.world.replicas:
            raise ArgumentError(
                f"With collated=True or sharded=True, each of a loader's batches is one share, so "
                f"shares={self.count} must be a multiple of the {self.world.replicas} devices. "
                "Change either, or pass lists of examples that are the same on every rank."
            )
        return self.count // self.world.size

    def threads(self) -> contextlib.AbstractContextManager[None]:
        """A kernel's rounding depends on its threads, so they must not follow the devices."""
        return threads.repeatable(self.world.backend) if self.fixed else contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any]:
        return {"shares": self.fixed}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._fix(self.given or saved.get("shares"), StateError)
