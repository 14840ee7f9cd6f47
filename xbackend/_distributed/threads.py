"""How many of the machine's cores a rank computes on."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from xbackend._core import registry
from xbackend._native.extension import requested_threads, usable_cores

_THREADS = "OMP_NUM_THREADS"
_DIVIDED = "XBACKEND_DIVIDED_CORES"  # This says that `launch` has set the other, and not the user.


def per_rank(local_size: int, *, bound: bool) -> int:
    """$OMP_NUM_THREADS, else an equal part of the cores.

    `bound` says that a launcher may have given this rank its own cores already.
    """
    usable = usable_cores()
    shared = (os.cpu_count() or 1) if bound else usable
    return requested_threads() or max(1, min(usable, shared // local_size))


def variables(count: int) -> dict[str, str]:
    """What a rank's environment needs for that many threads."""
    return {} if requested_threads() else {_THREADS: str(count), _DIVIDED: "1"}


@functools.lru_cache(maxsize=1)
def _blas(modules: int) -> Any:
    """Finding the libraries takes milliseconds, and only an import brings a new one."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def limit(count: int, backend: str) -> contextlib.ExitStack:
    """It acts at once. Closing the result undoes it."""
    undo, distributed = contextlib.ExitStack(), registry.lookup(backend).distributed
    undo.callback(distributed.set_threads, distributed.set_threads(count))
    undo.enter_context(_blas(len(sys.modules)).limit(limits=count))
    return undo


def repeatable_count() -> int:
    """A number that does not depend on the devices: the user's, or else 1."""
    return 1 if _DIVIDED in os.environ else requested_threads() or 1


@contextlib.contextmanager
def repeatable(backend: str) -> Iterator[None]:
    with limit(repeatable_count(), backend):
        yield
