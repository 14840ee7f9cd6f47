"""A round whose passes meet at their BatchNorm layers, and the test of whether a step needs one."""

import contextlib
from collections.abc import Callable, Iterator

from xbackend._core import registry
from xbackend._core.protocols.training import Engine
from xbackend._distributed.world import communicator_of
from xbackend._training.batch_norm import lockstep
from xbackend._training.batch_norm.meetings import Statistics, Status
from xbackend._training.batch_norm.order import Order
from xbackend._training.passes import Passes
from xbackend._training.shares import Shares
from xbackend.errors import ArgumentError


def is_needed(engine: Engine, shares: Shares) -> bool:
    """Whether the model, in its present mode, has a layer to synchronise."""
    if shares.world.replicas == 1 or not (shares.synchronize_batch_norm or shares.fixed):
        return False
    batch_norm = registry.lookup(shares.world.backend).batch_norm
    active = {at[:-1]: each for at, each in engine.layers[0].items() if batch_norm.is_active(each)}
    for path, layer in active.items():
        if shares.synchronize_batch_norm and (why := batch_norm.why_unreachable(layer)):
            raise ArgumentError(
                f"BatchNorm is synchronised, so that the step is one device's, but "
                f"{path or 'the model'} {why}. Pass shares=N, for the same result on any devices; "
                "or sync_batch_norm=False, to normalise each device's share by itself."
            )
        if not shares.synchronize_batch_norm and batch_norm.synchronizes_itself(layer):
            raise ArgumentError(
                f"{path or 'the model'} normalises over the ranks, so with shares= its result "
                "would depend on the devices. Use a plain BatchNorm layer there."
            )
    return shares.synchronize_batch_norm and bool(active)


class Synchronized:
    """The `Round` protocol. A process's replicas all run when the first of them is asked to."""

    def __init__(self, passes: Passes, order: Order) -> None:
        self._passes, self._world = passes, passes.runner.world
        self._backend = registry.lookup(self._world.backend)
        self._layers = [
            {at[:-1]: x for at, x in layers.items() if self._backend.probing.is_batch_norm(x)}
            for layers in passes.runner.engine.layers
        ]
        self._statistics = [
            Statistics(self._world, replica, layers, order)
            for replica, layers in enumerate(self._layers)
        ]
        self._statuses: list[Status] = []

    @contextlib.contextmanager
    def _intercepted(self, replica: int) -> Iterator[None]:
        """The layers keep their classes and names, and run their own `forward`."""
        batch_norm, layers = self._backend.batch_norm, self._layers[replica]
        before = {path: vars(layer).get("forward") for path, layer in layers.items()}
        try:
            for path, layer in layers.items():
                forward = batch_norm.synchronized(layer, path, self._statistics[replica])
                vars(layer)["forward"] = forward
            yield
        except Exception as error:
            if why := batch_norm.explain(error):
                raise ArgumentError(
                    f"BatchNorm is synchronised, so that the step is one device's, but {why}. Or "
                    "pass shares=N, for the same result on any devices; or sync_batch_norm=False."
                ) from error
            raise
        finally:
            for path, layer in layers.items():
                vars(layer).pop("forward", None)
                if before[path] is not None:
                    vars(layer)["forward"] = before[path]

    def _together(self, task: Callable[[int], None]) -> None:
        def run(replica: int, group: lockstep.Group) -> None:
            statistics = self._statistics[replica]
            statistics.group = group
            with self._intercepted(replica):
                task(replica)
            skipped: Status = "withdrawn" if statistics.has_met else "idle"
            has_loss = self._passes.loss_of(replica) is not None
            self._statuses = statistics.follow("ended" if has_loss else skipped)

        if len(self._world.devices) == 1:
            run(0, communicator_of(self._world))
        else:
            lockstep.run(self._world, run)

    def forward(self, replica: int) -> None:
        if replica:
            return
        self._together(self._passes.forward)
        if "withdrawn" in self._statuses and "ended" in self._statuses:
            self._passes.is_tainted = True
        elif "withdrawn" in self._statuses:  # The whole batch is skipped, which can be undone.
            for each in range(len(self._statistics)):
                self._passes.undo(each)
        self._passes.read_weights()

    def _backward(self, replica: int) -> None:
        """A share's input counts in the others' losses, even where its own loss does not."""
        statistics, loss = self._statistics[replica], self._passes.loss_of(replica)
        roots = statistics.roots
        if loss is not None and statistics.lacks_a_graph:
            roots = roots + self._backend.batch_norm.reaching([*loss.terms.values()])
        self._passes.backward(replica, [*roots])

    def backward(self, replica: int) -> None:
        if replica == 0:
            self._together(self._backward)
