"""The safetensors container, one tensor at a time and with checksums.

The `safetensors` package validates every header, read or written. The data is read and written
here, since its NumPy interface has no bfloat16 and needs all arrays in memory at once.
"""

import functools
import json
import math
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from xbackend._checkpoints.contents import Stored
from xbackend._checkpoints.formats import atomic, dtypes, faults, limits, transfer
from xbackend._core.protocols import HostArray
from xbackend.errors import CheckpointError

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def looks_like(start: bytes) -> bool:
    return start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{"


def checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _crc_of_header(entry: Mapping[str, Any]) -> int:
    """A tensor's checksum starts from that of its type and shape."""
    return zlib.crc32(f"{entry['dtype']}[{','.join(map(str, entry['shape']))}]".encode())


def _validate(path: str | Path) -> None:
    with safetensors.safe_open(path, framework="np"):  # type: ignore[no-untyped-call,unused-ignore]
        pass


class Reader:
    """An open safetensors file."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path
        size = os.fstat(file.fileno()).st_size
        self._start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if self._start > size:
            raise faults.truncated(path, f"it has {size} bytes, and its header needs {self._start}")
        limits.check_index(self._start, path)
        with faults.parsing(path, "its header"):
            self._entries = json.loads(file.read(self._start - _LENGTH_BYTES))
            self.metadata: dict[str, str] = dict(self._entries.pop(_METADATA, None) or {})
            ends = [entry["data_offsets"][1] for entry in self._entries.values()]
            self._size, self._needed = size, self._start + max(ends, default=0)

    def tensors(self, checksums: Mapping[str, str] | None = None) -> dict[str, Stored]:
        path = self._path
        if self._needed > self._size:
            raise faults.truncated(path, f"it has {self._size} of its {self._needed} bytes")
        with faults.parsing(path, "its header"):
            _validate(self._file.name)
            for entry in self._entries.values():
                limits.checked_shape(entry["shape"], path)
        if checksums is not None and set(checksums) != set(self._entries):
            raise faults.corrupt(path, "its tensors are not those that its manifest lists")
        return {
            name: Stored(
                _DTYPES.get(entry["dtype"], entry["dtype"]),
                tuple(entry["shape"]),
                functools.partial(self._read, name, checksums[name] if checksums else None),
            )
            for name, entry in self._entries.items()
        }

    def _read(self, name: str, expected: str | None) -> HostArray:
        entry = self._entries[name]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise CheckpointError(
                f"{self._path}: {name} has dtype {entry['dtype']}, which xbackend cannot read. "
                "Save it as float16, bfloat16 or wider."
            )
        with faults.parsing(self._path, name):
            raw = np.empty(math.prod(entry["shape"]), dtypes.on_disk(dtype))
            self._file.seek(self._start + entry["data_offsets"][0])
            if expected is None:
                transfer.fill(self._file, raw.view(np.uint8).data)
            elif f"{transfer.read(self._file, raw, _crc_of_header(entry)):08x}" != expected:
                raise faults.corrupt(self._path, f"{name} fails its checksum")
        return dtypes.from_disk(raw, dtype).reshape(entry["shape"])


def _lay_out(tensors: Mapping[str, Stored]) -> dict[str, dict[str, Any]]:
    for name, stored in tensors.items():
        if stored.dtype not in _CODES:
            raise CheckpointError(
                f"{name} has dtype {stored.dtype}, which a checkpoint cannot hold. "
                "Convert it to a float of 16 to 64 bits, an integer or a bool."
            )
    widths = {name: dtypes.on_disk(stored.dtype).itemsize for name, stored in tensors.items()}
    entries, end = {}, 0
    # With the widest types first, every tensor starts at a multiple of its own width.
    for name in sorted(tensors, key=lambda name: -widths[name]):
        stored = tensors[name]
        start, end = end, end + math.prod(stored.shape) * widths[name]
        entries[name] = {
            "dtype": _CODES[stored.dtype],
            "shape": list(stored.shape),
            "data_offsets": [start, end],
        }
    return entries


def _bytes_of(name: str, stored: Stored) -> HostArray:
    try:
        return dtypes.to_disk(stored.fetch(), stored.dtype)
    except (TypeError, NotImplementedError) as error:
        raise CheckpointError(
            f"{name} cannot be saved ({error}). A checkpoint holds dense arrays that have data."
        ) from error


def write(
    path: Path,
    tensors: Mapping[str, Stored],
    metadata_for: Callable[[dict[str, str]], dict[str, str]],
) -> None:
    """Write atomically. `metadata_for` gets the checksums, whose values must not alter its size."""
    entries = _lay_out(tensors)
    checksums = dict.fromkeys(tensors, checksum(b""))

    def header() -> bytes:
        text = json.dumps({_METADATA: metadata_for(checksums), **entries}, separators=(",", ":"))
        padded = text.encode() + b" " * (-len(text) % _LENGTH_BYTES)
        return len(padded).to_bytes(_LENGTH_BYTES, "little") + padded

    with atomic.replacing(path) as draft:
        with draft.open("xb") as file:
            file.seek(len(header()))
            for name, entry in entries.items():
                crc = transfer.write(file, _bytes_of(name, tensors[name]), _crc_of_header(entry))
                checksums[name] = f"{crc:08x}"
            file.seek(0)
            file.write(header())
        try:
            _validate(draft)
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"Cannot write {path}: safetensors could not open the result ({error}). Any "
                "previous file there is untouched. Keep `extra` and the names under 100 MB."
            ) from error
