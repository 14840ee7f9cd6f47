"""Memory for large problems. One that cannot fit is refused before the system kills for it."""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from xbackend._core.protocols import HostArray
from xbackend.errors import TooLargeError

Result = TypeVar("Result")

UNCHECKED_BYTES = 256 << 20  # below this, asking the system costs more than it protects

# malloc returns a block this large to the system, and clearing new pages for the next gradient
# takes half as long as computing it. So the last such block is kept.
RECYCLED_BYTES = 32 << 20
_spare: list[mmap.mmap] = []

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _field(path: Path, name: str) -> int:
    rows = map(str.split, path.read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == name)


def _container_room() -> Iterator[int]:
    """What each control group above this process has left, counting file cache as free."""
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit, used, cache = "", "max", "current", ""
        elif "memory" in controllers.split(","):
            root, limit, used, cache = "memory", "limit_in_bytes", "usage_in_bytes", "total_"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / root / each for each in (own, *own.parents)):
            try:
                yield (
                    int((folder / f"memory.{limit}").read_text())
                    - int((folder / f"memory.{used}").read_text())
                    + _field(folder / "memory.stat", f"{cache}inactive_file")
                    + _field(folder / "memory.stat", f"{cache}active_file")
                )
            except (OSError, ValueError, StopIteration):
                continue  # no limit at this level


def available_bytes() -> int:
    try:
        return min([_field(Path("/proc/meminfo"), "MemAvailable:") * 1024, *_container_room()])
    except (OSError, ValueError, StopIteration):
        pass  # not Linux
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sys.maxsize


@contextlib.contextmanager
def claim(needed: int, purpose: str) -> Iterator[None]:
    """For a block that takes `needed` bytes. Linux would grant them, then kill on first use."""
    try:
        if needed > UNCHECKED_BYTES and needed > available_bytes():
            raise MemoryError
        yield
    except MemoryError:
        raise TooLargeError(
            f"The call needs {needed / 1e9:,.2f} GB for {purpose}, which this process cannot get "
            f"({available_bytes() / 1e9:,.2f} GB are free, before any ulimit). "
            "Use a smaller batch, or cut the recording into parts."
        ) from None


def within_memory(run: Callable[[int], Result], describe: Callable[[], tuple[str, int]]) -> Result:
    """Call a function of the extension with a limit on its workspace, raised as far as it can be.

    `describe` gives the problem's sizes, and the bytes of the outputs that are not yet written.
    """
    limit = UNCHECKED_BYTES
    while True:  # each kernel that is tried may ask once
        try:
            return run(limit)
        except MemoryError as error:  # it holds the size of the workspace
            needed, (sizes, untouched) = error.args[0] if error.args else 0, describe()
            with claim(needed + untouched, sizes):
                if needed <= limit:  # it was allowed, and the system refused
                    raise
            limit = needed


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """An array with arbitrary contents, which may change until they are written."""
    count = math.prod(shape)
    needed = count * dtype.itemsize
    if needed < RECYCLED_BYTES:
        return np.empty(shape, dtype)
    block = _take_spare(needed)
    if block is None:
        with claim(needed, f"an array of shape {shape}"):
            if sys.platform != "linux":
                return np.empty(shape, dtype)
            block = _new_block(needed)
    flat = np.frombuffer(block, dtype, count)  # every view of it keeps it alive
    weakref.finalize(flat, _keep_spare, block).atexit = False
    return flat.reshape(shape)


def _new_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    _advise(block, "MADV_HUGEPAGE")
    return block


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # a hint that some systems lack
        block.madvise(getattr(mmap, advice))


def _take_spare(size: int) -> mmap.mmap | None:
    with contextlib.suppress(IndexError):
        if len(block := _spare.pop()) >= size:
            return block
    return None


def _keep_spare(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")  # the system takes the pages back if it needs them
    _spare[:] = [block]
