"""`launch`: run a function on some devices, however its processes come to exist."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xbackend._core import arguments, registry
from xbackend._core.devices import Device
from xbackend._core.protocols.distributed import Job
from xbackend._distributed import (
    assignment,
    environment,
    preflight,
    running,
    signals,
    threads,
    worker,
)
from xbackend._distributed.supervisor import supervise
from xbackend._distributed.world import World, current_world
from xbackend.errors import TrainingError, UnsupportedTypeError

Result = TypeVar("Result")


def _seconds(name: str, value: object) -> float:
    # Timers overflow on infinity.
    return min(arguments.positive_number(name, value, "a positive number of seconds"), 1e7)


def _run_in_this_process(task: running.Task, job: Job | None, devices: list[Device]) -> Any:
    """Run as one rank of `job`, or else alone. A failure reads as that of a spawned rank."""
    distributed = registry.lookup(task.backend).distributed
    if job:
        local_size = assignment.ranks_on_this_machine(job, task.backend, devices[0])
        count = threads.per_rank(local_size, bound=True)
        os.environ.update(threads.variables(count))
        threads.limit(count, task.backend)
    else:
        distributed.bind(devices[0])
    try:
        if job:
            return running.run_rank(task, job, devices[0])
        with signals.accepting(task.grace):
            return running.call(task, World(task.backend, tuple(devices)))
    except Exception as error:
        raise TrainingError(running.describe_failure(job.rank if job else 0, error)) from None


def _run(task: running.Task, job: Job | None, devices: Any) -> Any:
    backend = task.backend
    if job:
        chosen = [assignment.for_rank(devices, backend, job)]
    else:
        chosen = assignment.for_one_machine(devices, backend)
    preflight.check(backend, chosen)
    try:
        if len(chosen) > 1 and registry.FRAMEWORKS[backend].process_per_device:
            return supervise(task, chosen)
        return _run_in_this_process(task, job, chosen)
    except TrainingError as error:
        if findings := preflight.explain(backend, chosen):
            error.args = (f"{error}\n\n{findings}",)
        raise


def launch(
    fn: Callable[..., Result],
    *,
    args: Sequence[Any] = (),
    backend: str | None = None,
    devices: Any = "auto",
    timeout: float = 600.0,
    grace: float = 25.0,
) -> Result:
    """Call `fn(world, *args)` on some devices, and return rank 0's result.

    PyTorch runs `fn` in a new process for each of several devices, and Chainer runs it once for
    all. Under torchrun, srun or mpiexec, this process joins that job as one rank.

    Args:
        fn: Takes a `World`. New processes import it, so define it at the top level of a file,
            and call `launch` under `if __name__ == "__main__":`.
        args: More arguments for `fn`. With several processes, they and the result are pickled.
        backend: "chainer" or "pytorch"; by default, what `resolve_backend` gives.
        devices: This machine's devices, as a list or a comma-separated string. "auto" takes
            every visible GPU, else one CPU.
        timeout: The longest wait for another rank in one collective, in seconds.
        grace: The time that the job has to end after SIGTERM, in seconds.

    Returns:
        What `fn` returned on rank 0.

    Raises:
        TrainingError: A rank raised, died or was stuck. The message has the cause.

    Example:
        >>> import xbackend as xb
        >>> def main(world, name):
        ...     return f"{name} on {world.device}"
        >>> xb.launch(main, args=("training",), backend="pytorch", devices="cpu")
        'training on cpu'
    """
    worker.exit_if_importing_main()
    if not callable(fn):
        raise UnsupportedTypeError(f"launch got {fn!r}. Pass the function itself, uncalled.")
    if not isinstance(args, tuple | list):
        raise UnsupportedTypeError(
            f"args is a {type(args).__qualname__}. Pass a tuple, such as args=(value,)."
        )
    if current_world() is not None:
        raise TrainingError(
            "launch was called inside launch, or beside it on another thread. Use the world that "
            "fn was given, or another process."
        )
    backend = registry.resolve_backend(backend)
    registry.require_installed(backend)
    timeout, grace = _seconds("timeout", timeout), _seconds("grace", grace)
    task = running.Task(fn, tuple(args), backend, timeout, grace)
    job = environment.find_job()
    try:
        return _run(task, job, devices)
    except BaseException:
        if job:
            registry.lookup(backend).distributed.abandon(job)
        raise
