"""SIGTERM as a request to stop, with a limit on how long it can be ignored."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from xbackend._distributed import exiting
from xbackend.errors import TrainingError

_STOP_WITHIN = 5.0


@contextlib.contextmanager
def handling(number: signal.Signals, callback: Callable[[], None]) -> Iterator[None]:
    """Call back on a signal, after any handler of the program's own. Main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    owner, previous = os.getpid(), signal.getsignal(number)

    def handle(_: int, frame: FrameType | None) -> None:
        if callable(previous):
            previous(number, frame)
        if os.getpid() == owner:
            callback()
        elif not callable(previous):  # A forked worker has inherited this handler.
            _die_of(number)

    signal.signal(number, handle)
    try:
        yield
    finally:
        if signal.getsignal(number) is handle:
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def kill_children() -> None:
    """Call this before an exit that runs no clean-up, so that a pool's workers do not live on."""
    for child in multiprocessing.active_children():
        child.kill()


def _die_of(number: signal.Signals) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


class _StopRequest:
    def __init__(self, grace: float) -> None:
        self.has_listener = callable(signal.getsignal(signal.SIGTERM))
        self.made = False
        self.workers_flag: Any = None
        self.announced_at: float | None = None
        self.deadline = threading.Timer(grace, self._expire, (grace,))
        self.deadline.daemon = True

    def make(self) -> None:
        if not self.has_listener:
            _die_of(signal.SIGTERM)
        was_made, self.made = self.made, True
        if not was_made:
            self.deadline.start()

    @staticmethod
    def _expire(grace: float) -> None:
        tell = functools.partial(exiting.print_error, describe_expiry(grace))
        exiting.exit_after(tell, kill_children, status=128 + signal.SIGTERM)


def describe_expiry(grace: float) -> str:
    return (
        f"The job had not ended {grace:g} s after SIGTERM. Save and return when "
        "Step.stop_requested is true; if that takes longer, give launch a longer grace."
    )


_request: _StopRequest | None = None


@contextlib.contextmanager
def accepting(grace: float, *, is_last: bool = False) -> Iterator[None]:
    """`is_last` says that the process will exit after this, and so may ignore the signal."""
    global _request
    _request = request = _StopRequest(grace)
    try:
        with handling(signal.SIGTERM, request.make):
            yield
            if is_last:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
    finally:
        request.deadline.cancel()
        _request = None


def listen() -> None:
    """Note that an Updater exists to pass a request on. Until then, SIGTERM ends the process."""
    if _request:
        _request.has_listener = True


def are_accepted() -> bool:
    """Whether SIGTERM is now a request, and not the end of the process."""
    return _request is not None and _request.has_listener


def workers_flag() -> Any:
    """Shared memory, whose value a worker sets if it gets the signal."""
    if _request and _request.workers_flag is None:
        _request.workers_flag = multiprocessing.get_context("spawn").RawValue(ctypes.c_bool)
    return _request and _request.workers_flag


def requested() -> bool:
    if _request and _request.workers_flag is not None and _request.workers_flag.value:
        _request.make()
    return _request is not None and _request.made


def announce() -> None:
    """Note that a step has told the program, on whichever rank the signal came."""
    if _request and _request.announced_at is None:
        _request.announced_at = time.monotonic()


def refuse_if_ignored() -> None:
    since = _request and _request.announced_at
    if since and time.monotonic() - since > _STOP_WITHIN:
        raise TrainingError(
            f"Stopped by SIGTERM: the program was still training {_STOP_WITHIN:g} s after "
            "Step.stop_requested turned true. Save and return when it does."
        )
