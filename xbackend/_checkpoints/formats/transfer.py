"""Moves an array's bytes to or from a file, and computes their CRC-32 on the way."""

import functools
from collections.abc import Callable
from typing import IO

import numpy as np

from xbackend._core.protocols import HostArray

# zlib's checksum takes twice as long as a read from the page cache. libdeflate's gives the same
# value five times as fast, and is a dependency on the processors for which it has wheels.
try:
    from deflate import crc32
except ImportError:
    from zlib import crc32

_PIECE_BYTES = 2**20


def _in_pieces(flat: HostArray, move: Callable[[memoryview], object], crc: int) -> int:
    """The checksum finds each piece still in the processor's cache."""
    content = flat.view(np.uint8).data
    for start in range(0, len(content), _PIECE_BYTES):
        move(piece := content[start : start + _PIECE_BYTES])
        crc = crc32(piece, crc)
    return crc


def fill(file: IO[bytes], content: memoryview) -> None:
    if file.readinto(content) != len(content):  # type: ignore[attr-defined]
        raise EOFError("the data ends early")


def read(file: IO[bytes], flat: HostArray, crc: int = 0) -> int:
    """Fill `flat`, and return the checksum of its bytes, continued from `crc`."""
    return _in_pieces(flat, functools.partial(fill, file), crc)


def write(file: IO[bytes], flat: HostArray, crc: int = 0) -> int:
    """Write `flat`, and return the checksum of its bytes, continued from `crc`."""
    return _in_pieces(flat, file.write, crc)
