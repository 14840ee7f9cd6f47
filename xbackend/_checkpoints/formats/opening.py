"""Opens a checkpoint of any known format, recognised by its content."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xbackend._checkpoints.contents import Checkpoint, Weights
from xbackend._checkpoints.formats import (
    chainer_npz,
    container,
    faults,
    limits,
    own_format,
    shards,
    torch_save,
)
from xbackend._core.protocols import HostArray
from xbackend.errors import CheckpointError, CheckpointMissingError, UnsupportedTypeError

FilePath = str | os.PathLike[str]

_BYTES_SNIFFED = 32
_BUFFER_BYTES = 8192  # Each shard stays open, and Python 3.14 would give each 128 KiB.
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257
_DEFLATE_RATIO = 1032  # the most by which deflate can shrink anything
_SHORTEST_FILE = 10
_NEAR_MISSES = {
    b"\x89HDF": "It is HDF5: load it with chainer.serializers.load_hdf5, then use xbackend.save.",
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull`.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
}


def as_path(path: object, operation: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UnsupportedTypeError(
            f"{operation} got a {type(path).__qualname__} as the path. Pass a str or a Path there."
        )
    if "\0" in str(Path(path)):
        raise CheckpointError(f"{operation} got {path!r}, which holds a null byte. Check the path.")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """`path` is a file, an index of shards, or a folder with either.

    The arrays can be read until the block ends.
    """
    with contextlib.ExitStack() as cleanup:

        def open_shard(shard: Path) -> Checkpoint:
            return _recognise(_open(shard, cleanup), str(shard), cleanup)

        path = shards.file_in(path) if os.path.isdir(path) else path
        file = _open(path, cleanup)
        if shards.looks_like_index(_peek(file)):
            checkpoint = shards.read(file, path, open_shard)
        else:
            checkpoint = _recognise(file, str(path), cleanup)
        limits.check_names([*checkpoint.weights.names, *checkpoint.weights.layers], str(path))
        yield checkpoint


def _open(path: Path, cleanup: contextlib.ExitStack) -> BinaryIO:
    try:
        file = cleanup.enter_context(path.open("rb", buffering=_BUFFER_BYTES))
    except FileNotFoundError:
        raise CheckpointMissingError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not file.seekable():
        raise CheckpointError(f"Cannot read {path}: it is a pipe. Copy it to a file first.")
    return file


def _peek(file: BinaryIO, offset: int = 0) -> bytes:
    file.seek(offset)
    content = file.read(_BYTES_SNIFFED)
    file.seek(0)
    return content


def _open_zip(file: BinaryIO, path: str) -> zipfile.ZipFile:
    """The sizes of its members are checked, so that a reader may allocate by them."""
    with faults.parsing(path, "its zip directory"):
        archive = zipfile.ZipFile(file)
    members = archive.infolist()
    ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_RATIO}
    if any(each.compress_type not in ratios for each in members):
        raise limits.exceeded(path, "a compression other than deflate")
    if sum(each.compress_size for each in members) > os.fstat(file.fileno()).st_size or any(
        each.file_size > each.compress_size * ratios[each.compress_type] for each in members
    ):
        raise faults.corrupt(path, "its zip directory lists more bytes than the file can hold")
    return archive


def _spooled(content: HostArray, path: str, cleanup: contextlib.ExitStack) -> BinaryIO:
    """`content` as a file on disk, which is where safetensors checks a header."""
    try:
        copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
        copy.write_bytes(content.data)
        return cleanup.enter_context(copy.open("rb"))
    except OSError as error:
        raise CheckpointError(
            f"Cannot unpack {path}: {error}. Set $TMPDIR to a folder with room for it."
        ) from error


def _recognise(file: BinaryIO, path: str, cleanup: contextlib.ExitStack) -> Checkpoint:
    start = _peek(file)
    if start.startswith(b"PK\x03\x04"):
        archive = _open_zip(file, path)
        if torch_save.looks_like_zip(archive):
            return torch_save.read_zip(archive, file, path)
        if chainer_npz.looks_like(archive):
            if (content := chainer_npz.embedded(archive, path)) is None:
                return chainer_npz.read(archive, path)
            return own_format.read(container.Reader(_spooled(content, path, cleanup), path), path)
    elif torch_save.looks_like_old(start):
        return torch_save.read_old(file, path)
    elif container.looks_like(start):
        reader = container.Reader(file, path)
        if own_format.wrote(reader):
            return own_format.read(reader, path)
        return Checkpoint(Weights(None, reader.tensors()), origin="plain safetensors")
    elif len(start) < _SHORTEST_FILE:
        raise faults.truncated(path, f"it has {len(start)} bytes")
    elif _peek(file, _TAR_MAGIC_OFFSET).startswith(_TAR_MAGIC):
        raise CheckpointError(
            f"{path} is a tar archive. Unpack it with `tar xf`, and load the weights inside: in a "
            ".nemo file, they are model_weights.ckpt."
        )
    hint = next((hint for magic, hint in _NEAR_MISSES.items() if start.startswith(magic)), None)
    raise CheckpointError(
        f"{path} is corrupt, or is no checkpoint that xbackend reads. "
        + (hint or "Pass a safetensors file, a Chainer .npz file or a file of torch.save.")
    )
