"""One rank of a job: bind the device, connect, call the function, and disconnect."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xbackend._core import registry
from xbackend._core.devices import Device
from xbackend._core.protocols.distributed import Board, Job
from xbackend._distributed import exiting, signals
from xbackend._distributed.communicator import MultiProcess, PeerError
from xbackend._distributed.watchdog import CONNECTING, FINISHING, Watchdog
from xbackend._distributed.world import World, entered


@dataclass(frozen=True)
class Task:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    backend: str
    timeout: float
    grace: float


@dataclass(frozen=True)
class Supervisor:
    """What a spawned rank has of its launcher. `report` takes the reason for an abort."""

    board: Board
    report: Callable[[str], None]


def describe_failure(rank: int, error: BaseException) -> str:
    if isinstance(error, PeerError):
        return str(error)
    return f"Training failed on rank {rank}:\n{''.join(traceback.format_exception(error))}".strip()


def call(task: Task, world: World) -> Any:
    with entered(world):
        return task.fn(world, *task.args)


def run_rank(task: Task, job: Job, device: Device, supervisor: Supervisor | None = None) -> Any:
    """Run one rank. Without a supervisor, the ranks share failures and rank 0's result."""
    distributed = registry.lookup(task.backend).distributed
    distributed.bind(device)
    transport = distributed.connect(job, device, task.timeout)

    def abort(reason: str) -> None:
        tell: list[exiting.Action] = [
            lambda: exiting.print_error(f"xbackend.errors.TrainingError: {reason}"),
            lambda: watchdog.stop(reason),
        ]
        if supervisor:
            tell = [lambda: supervisor.report(reason)]
        exiting.exit_after(*tell, signals.kill_children, last=transport.abort, status=1)

    watchdog = Watchdog(supervisor.board if supervisor else transport, job, task.timeout, abort)
    communicator = MultiProcess(transport, watchdog, job)
    world = World(task.backend, (device,), job.rank, job.size, communicator)
    watchdog.start()
    try:
        with communicator.waiting(CONNECTING):
            transport.start()
        # A rank that has finished must outlast a signal, since the others may still be saving.
        with signals.accepting(task.grace, is_last=supervisor is not None):
            try:
                result = call(task, world)
            except SystemExit as request:
                if request.code:
                    raise
                result = None
            shared = result if world.is_main and not supervisor else None
            results = communicator.gather(shared, FINISHING)
    except BaseException as error:
        is_news = not supervisor and not isinstance(error, PeerError)
        watchdog.stop(describe_failure(job.rank, error) if is_news else None)
        raise
    watchdog.stop()
    transport.close()
    return result if world.is_main else results[0]
