"""Moves an array's bytes to or from a file, while another thread computes their CRC-32.

The checksum takes about as long as the transfer, so doing one after the other would double it.
"""

import contextlib
import functools
import queue
import threading
import zlib
from collections.abc import Callable
from typing import IO

import numpy as np

from xbackend._core.protocols import HostArray

_PIECE_BYTES = 2**19
_WORTH_A_THREAD_BYTES = 2**20


def _in_pieces(flat: HostArray, move: Callable[[memoryview], object], crc: int) -> int:
    content = flat.view(np.uint8).data
    if len(content) <= _WORTH_A_THREAD_BYTES:
        move(content)
        return zlib.crc32(content, crc)
    moved: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
    results = []

    def add_up(crc: int) -> None:
        while (piece := moved.get()) is not None:
            crc = zlib.crc32(piece, crc)
        results.append(crc)

    thread = threading.Thread(target=add_up, args=[crc], name="xbackend checksum", daemon=True)
    try:
        # No thread can start in an `atexit` handler, which may well save a last checkpoint.
        with contextlib.suppress(RuntimeError):
            thread.start()
        for start in range(0, len(content), _PIECE_BYTES):
            move(piece := content[start : start + _PIECE_BYTES])
            moved.put(piece)
    finally:
        moved.put(None)
    if thread.ident is None:
        add_up(crc)
    else:
        thread.join()
    return results[0]


def fill(file: IO[bytes], content: memoryview) -> None:
    if file.readinto(content) != len(content):  # type: ignore[attr-defined]
        raise EOFError("the data ends early")


def read(file: IO[bytes], flat: HostArray, crc: int = 0) -> int:
    """Fill `flat`, and return the checksum of its bytes, continued from `crc`."""
    return _in_pieces(flat, functools.partial(fill, file), crc)


def write(file: IO[bytes], flat: HostArray, crc: int = 0) -> int:
    """Write `flat`, and return the checksum of its bytes, continued from `crc`."""
    return _in_pieces(flat, file.write, crc)
