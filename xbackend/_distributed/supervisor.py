"""Spawns one process for each device, and sees that all of them end."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from xbackend._core.devices import Device
from xbackend._core.protocols.distributed import Job
from xbackend._core.seeding import chosen_seed
from xbackend._distributed import assignment, shared_board, signals, threads, worker
from xbackend._distributed.running import Task
from xbackend.errors import TrainingError

_POLL = 0.1
_WAIT_FOR_CAUSE = 3.0
_WAIT_AFTER_FAILURE = 2.0
_WAIT_AFTER_CTRL_C = 5.0
_WAIT_BEFORE_KILL = 1.0
_WAIT_FOR_EXIT = 60.0


@dataclass
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    outcome: str | None = None
    content: Any = None

    def poll(self) -> None:
        """Receive the rank's outcome or, if it died without sending one, say how it died."""
        code = self.process.exitcode  # Read it first, so as to miss nothing sent before the exit.
        with contextlib.suppress(EOFError, OSError):
            if self.outcome is None and self.pipe.poll():
                self.outcome, self.content = self.pipe.recv()
        if self.outcome is None and code is not None:
            self.outcome, self.content = worker.FAILED, _describe_exit(self.number, code)

    def signal(self, number: int) -> None:
        if self.process.is_alive() and self.process.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


def _describe_exit(rank: int, code: int) -> str:
    if code == worker.NO_MAIN_GUARD:
        return (
            "Each rank imports the script, which then called launch again. Put the call under "
            '`if __name__ == "__main__":`.'
        )
    if code >= 0:
        return f"Training failed: rank {rank} exited with code {code}. See its output above."
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    hint = " That often means that memory ran out: see `dmesg`." if name == "SIGKILL" else ""
    return f"Training failed: rank {rank} was killed by {name}.{hint}"


def _pickled_task(task: Task) -> bytes:
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", None)
    if script and getattr(main, "__spec__", None) is None and not os.path.exists(script):
        raise TrainingError(
            f"The ranks cannot import the script, {script}. Save it as a file and run that."
        )
    try:
        return pickle.dumps((task, chosen_seed()))
    except Exception as error:
        raise TrainingError(
            f"launch cannot pickle the function or its args ({error}). {worker.PICKLING_ADVICE}"
        ) from error


def _describe_unwritable(folder: str, error: OSError) -> str:
    return (
        f"The ranks meet through a file in {folder}, which cannot be written ({error}). Free some "
        "space there, or set TMPDIR to another folder."
    )


@contextlib.contextmanager
def _meeting_place(pickled_task: bytes, size: int) -> Iterator[tuple[str, Any]]:
    """A private folder that holds the task, and the memory of the ranks' board."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="xbackend-"))
            # `Process.start` would block on so large an argument if the child died early.
            Path(folder, worker.TASK_FILE).write_bytes(pickled_task)
            board = shared_board.allocate(size)
        except OSError as error:
            parent = tempfile.tempdir or "the temporary folder"
            raise TrainingError(_describe_unwritable(str(parent), error)) from error
        try:
            yield folder, board
        except TrainingError as failure:
            # A new group, and NCCL's first collective, write here, and their errors omit where.
            try:
                Path(folder, "probe").write_bytes(bytes(1 << 16))
            except OSError as error:
                failure.args = (f"{failure}\n\n{_describe_unwritable(folder, error)}",)
            raise


def _start(ranks: list[_Rank], devices: Sequence[Device], folder: str, board: Any) -> None:
    context = multiprocessing.get_context("spawn")
    size, method = len(devices), multiprocessing.get_start_method(allow_none=True)
    shares_gpu = assignment.shares_a_gpu(devices)
    # Libraries read these as they load, which is before a worker's own code runs.
    variables = threads.variables(threads.per_rank(size, bound=False))
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        for number, device in enumerate(devices):
            ours, theirs = context.Pipe()
            job = Job("xbackend", number, size, number, size, folder=folder, shares_gpu=shares_gpu)
            name, args = f"{worker.NAME}{number}", (job, device, theirs, board, method)
            process = context.Process(target=worker.main, name=name, args=args)
            process.start()
            ranks.append(_Rank(number, process, ours))
            theirs.close()
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _watch(ranks: list[_Rank], stop_times: list[float], grace: float) -> None:
    """Return when every rank has; raise the first cause of anything else."""
    lost_since = None
    while True:
        wait([rank.pipe for rank in ranks if rank.outcome is None], _POLL)
        for rank in ranks:
            rank.poll()
        failures = [rank.content for rank in ranks if rank.outcome == worker.FAILED]
        if failures:
            raise TrainingError(failures[0])
        running = any(rank.outcome is None for rank in ranks)
        if losses := [rank.content for rank in ranks if rank.outcome == worker.LOST_A_PEER]:
            # The other ranks may report a death before the dying rank reports its cause.
            lost_since = lost_since or time.monotonic()
            if not running or time.monotonic() - lost_since > _WAIT_FOR_CAUSE:
                raise TrainingError(losses[0])
        if not running:
            return
        if stop_times and time.monotonic() - stop_times[0] > grace:
            raise TrainingError(signals.describe_expiry(grace))


def _end(ranks: list[_Rank], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    try:
        for rank in ranks:
            while rank.process.is_alive() and time.monotonic() < deadline:
                rank.poll()  # A rank cannot exit while its pipe is full.
                rank.process.join(_POLL)
    finally:
        for rank in ranks:
            with contextlib.suppress(OSError):
                rank.pipe.send_bytes(b"exit")  # Unlike a kill, this ends its children too.
        deadline = time.monotonic() + _WAIT_BEFORE_KILL
        for rank in ranks:
            rank.process.join(max(0, deadline - time.monotonic()))
            rank.process.kill()
            rank.process.join()
            rank.pipe.close()


def supervise(task: Task, devices: Sequence[Device]) -> Any:
    """Run `task` once for each device, and return rank 0's result."""
    pickled = _pickled_task(task)
    ranks: list[_Rank] = []
    stop_times: list[float] = []

    def pass_on_stop() -> None:
        stop_times.append(time.monotonic())
        for rank in ranks:
            rank.signal(signal.SIGTERM)

    with (
        _meeting_place(pickled, len(devices)) as (folder, board),
        signals.handling(signal.SIGTERM, pass_on_stop),
    ):
        try:
            _start(ranks, devices, folder, board)
            if stop_times:
                pass_on_stop()
            _watch(ranks, stop_times, task.grace)
        except BaseException as error:
            for rank in ranks:
                if rank.outcome is None:
                    rank.signal(signal.SIGINT)  # This lets `finally` blocks run and files flush.
            interrupted = isinstance(error, KeyboardInterrupt)
            _end(ranks, _WAIT_AFTER_CTRL_C if interrupted else _WAIT_AFTER_FAILURE)
            raise
        _end(ranks, _WAIT_FOR_EXIT)
    return pickle.loads(ranks[0].content)
