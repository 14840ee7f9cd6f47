"""Workers that outlast SIGTERM, which schedulers send to every process of a job.

Their rank still needs batches until it has saved. So a worker is born with the signal blocked, and
a thread in it takes the signal as a request to stop the job. `Process.terminate` sends another.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import forkserver, resource_tracker
from typing import Any

from xbackend._distributed import signals

IS_POSSIBLE = hasattr(signal, "sigwait")  # Windows has no signal that can be caught.


def start_method(context: Any = None) -> str:
    """Asking for the default context would fix the method, which the program may still set."""
    chosen = (context or multiprocessing).get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Python drops an exception that is raised in one of its handlers for a fork."""
    handler, pending = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    owner = os.getpid()

    def defer(*arguments: Any) -> None:
        pending.append(arguments) if os.getpid() == owner else handler(*arguments)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in pending[:1]:
            handler(*arguments)


@functools.cache
def _own_server(pid: int) -> Any:
    """The program's fork server may be running already, and its children must stay killable."""
    server: Any = forkserver.ForkServer()
    server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)  # noqa: SLF001
    return server


def _redirect_terminate(older: set[Any]) -> None:
    """At its exit, multiprocessing terminates the workers that are left, and waits for them."""
    for child in set(multiprocessing.active_children()) - older:
        handle = vars(child)["_popen"]
        handle.terminate = functools.partial(_end, weakref.proxy(handle))


def _end(handle: Any) -> None:
    if handle.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(handle.pid, signal.SIGUSR2)


@contextlib.contextmanager
def starting(method: str) -> Iterator[None]:
    """Each process that is started in this block must call a `Guard`."""
    with _deferring_ctrl_c(), contextlib.ExitStack() as undo:
        if IS_POSSIBLE:
            if method != "fork":
                resource_tracker.ensure_running()  # Starting it would unblock the signal.
            if method == "forkserver":
                name = "connect_to_new_process"
                undo.callback(setattr, forkserver, name, getattr(forkserver, name))
                setattr(forkserver, name, getattr(_own_server(os.getpid()), name))
            undo.callback(_redirect_terminate, set(multiprocessing.active_children()))
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR2})
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


class Guard:
    """It is made in the rank, and called in the worker. `then` gets the call's arguments."""

    def __init__(self, then: Callable[..., Any] | None) -> None:
        self._flag, self._then = signals.workers_flag(), then

    def __call__(self, *arguments: Any) -> None:
        if IS_POSSIBLE:
            threading.Thread(target=self._watch, daemon=True).start()
        if self._then is not None:
            self._then(*arguments)

    def _watch(self) -> None:
        while signal.sigwait({signal.SIGTERM, signal.SIGUSR2}) == signal.SIGTERM:
            if self._flag is not None:
                self._flag.value = True
        os._exit(0)
