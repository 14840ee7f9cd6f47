"""Reads what `torch.save` wrote, in the zip format and the older one, without PyTorch."""

import collections
import functools
import io
import math
import os
import struct
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, BinaryIO

import numpy as np

from xbackend._checkpoints.contents import Checkpoint, Stored
from xbackend._checkpoints.formats import dtypes, faults, limits, pickles, state_dicts, transfer
from xbackend._core.host import bfloat16_widened
from xbackend._core.protocols import HostArray
from xbackend.errors import CheckpointError

_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_PICKLE = "data.pkl"
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow.


def looks_like_old(start: bytes) -> bool:
    return start.startswith(b"\x80") and _OLD_MAGIC in start


def looks_like_zip(archive: zipfile.ZipFile) -> bool:
    return any(name.partition("/")[2] == _PICKLE for name in archive.namelist())


class _Storages:
    """Makes tensors from a file's storages. Tensors that share a storage read it once."""

    def __init__(
        self,
        read: Callable[[str], HostArray],
        sizes: Mapping[str, int],
        byte_order: dtypes.ByteOrder,
        path: str,
    ) -> None:
        self._read_storage, self._sizes, self._byte_order = read, sizes, byte_order
        self._path = path
        self._bytes_left = limits.VIEW_FACTOR * sum(sizes.values()) + limits.VIEW_ALLOWANCE_BYTES
        self._views: dict[str, dict[pickles.Tensor, Stored]] = collections.defaultdict(dict)
        self._kept: dict[str, tuple[HostArray, set[pickles.Tensor]]] = {}

    def stored(self, tensor: pickles.Tensor) -> Stored:
        """Equal views of one storage give one `Stored`, which ties them."""
        views = self._views[tensor.key]
        if tensor not in views:
            self._check(tensor)
            read = functools.partial(self._read, tensor)
            views[tensor] = Stored(tensor.dtype, tensor.shape, read, native="pytorch")
        return views[tensor]

    def _check(self, tensor: pickles.Tensor) -> None:
        count = math.prod(limits.checked_shape(tensor.shape, self._path))
        width = dtypes.on_disk(tensor.dtype).itemsize
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
        if count and (tensor.offset + last + 1) * width > self._sizes.get(tensor.key, 0):
            raise faults.corrupt(self._path, "a tensor reaches outside its storage")
        self._bytes_left -= count * width
        if self._bytes_left < 0:
            raise limits.exceeded(self._path, "tensors far larger than the data that it holds")

    def _storage(self, tensor: pickles.Tensor) -> HostArray:
        """A storage is kept until each of its views has been read."""
        if tensor.key not in self._kept:
            unread = {view for view in self._views[tensor.key] if 0 not in view.shape}
            self._kept[tensor.key] = self._read_storage(tensor.key), unread
        content, unread = self._kept[tensor.key]
        unread.discard(tensor)
        if not unread:
            del self._kept[tensor.key]
        return content

    def _read(self, tensor: pickles.Tensor) -> HostArray:
        dtype = dtypes.on_disk(tensor.dtype, self._byte_order)
        with faults.parsing(self._path, "a tensor"):
            if 0 in tensor.shape:
                return dtypes.from_disk(np.empty(tensor.shape, dtype), tensor.dtype)
            strides = [step * dtype.itemsize for step in tensor.strides]
            start = tensor.offset * dtype.itemsize
            view = np.ndarray(tensor.shape, dtype, self._storage(tensor), start, strides)
            is_own = len(self._views[tensor.key]) == 1 and view.flags.c_contiguous
            values = dtypes.from_disk(view if is_own else view.copy(), tensor.dtype)
            values = np.conjugate(values) if tensor.conjugated else values
            return np.asarray(-bfloat16_widened(values) if tensor.negated else values)


def _read_member(archive: zipfile.ZipFile, file: BinaryIO, info: zipfile.ZipInfo) -> HostArray:
    content = np.empty(info.file_size, np.uint8)
    with archive.open(info) as member:  # This checks the member's own header.
        source: IO[bytes] = member
        if info.compress_type == zipfile.ZIP_STORED:  # zipfile would copy each byte once more.
            file.seek(info.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
            source = file
        crc = transfer.read(source, content)
    if crc != getattr(info, "CRC", crc):
        raise zipfile.BadZipFile(f"{info.filename} fails its checksum")
    return content


def read_zip(archive: zipfile.ZipFile, file: BinaryIO, path: str) -> Checkpoint:
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in members:
        raise CheckpointError(
            f"{path} is a TorchScript program, not a state dict. {state_dicts.RESAVE}"
        )
    if members[_PICKLE].CRC == 0:  # written after torch.serialization.set_crc32_options(False)
        for info in members.values():
            del info.CRC
    packed = members[_PICKLE].compress_size
    if members[_PICKLE].file_size > limits.PICKLE_RATIO * packed + limits.PICKLE_ALLOWANCE_BYTES:
        raise limits.exceeded(path, f"a pickle that is compressed over {limits.PICKLE_RATIO}-fold")
    sizes = {name.removeprefix("data/"): info.file_size for name, info in members.items()}

    def storage(key: str) -> HostArray:
        return _read_member(archive, file, members[f"data/{key}"])

    with faults.parsing(path, "its index"):
        index = io.BytesIO(archive.read(members[_PICKLE]))
        root = pickles.Unpickler(index, limits.Budget(path)).load()
        big = sizes.get("byteorder") == 3 and archive.read(members["byteorder"]) == b"big"
        storages = _Storages(storage, sizes, ">" if big else "<", path)
        return state_dicts.checkpoint(root, storages.stored, path)


def read_old(file: BinaryIO, path: str) -> Checkpoint:
    starts: dict[str, int] = {}
    sizes: dict[str, int] = {}

    def storage(key: str) -> HostArray:
        content = np.empty(sizes[key], np.uint8)
        file.seek(starts[key])
        transfer.fill(file, content.data)
        return content

    with faults.parsing(path, "its index"):
        budget = limits.Budget(path)
        for _ in ("magic number", "protocol", "system"):
            pickles.Unpickler(file, budget).load()
        unpickler = pickles.Unpickler(file, budget)
        root = unpickler.load()
        size = os.fstat(file.fileno()).st_size
        for key in pickles.Unpickler(file, budget).load():
            starts[key] = file.tell() + 8
            count = int.from_bytes(file.read(8), "little")
            sizes[key] = count * dtypes.on_disk(unpickler.storages[key]).itemsize
            if starts[key] + sizes[key] > size:
                raise faults.truncated(path, f"its {size} bytes end inside a tensor")
            file.seek(starts[key] + sizes[key])
        return state_dicts.checkpoint(root, _Storages(storage, sizes, "<", path).stored, path)
