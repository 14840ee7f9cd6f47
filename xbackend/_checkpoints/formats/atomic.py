"""Replacing a file so that a crash or a full disk leaves the previous one whole."""

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from xbackend.errors import CheckpointError, XBackendError

_ABANDONED_AFTER_SECONDS = 3600
_NAME_CHARACTERS_KEPT = 50  # This leaves room for the suffix in a file name's 255 bytes.


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path to write to; then sync the draft and move it over `path`.

    If `path` is a symbolic link, the file that it points to is replaced.
    """
    if os.path.islink(path):
        path = Path(os.path.realpath(path))
    if os.path.exists(path) and not path.is_file():
        raise CheckpointError(f"Cannot write {path}: it is no regular file. Pass a file's name.")
    draft = path.with_name(f".{path.name[:_NAME_CHARACTERS_KEPT]}.{secrets.token_hex(6)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(path.parent)
        yield draft
        _sync(draft, os.O_RDWR)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except XBackendError:
        raise
    except OSError as error:
        fix = "Check the folder's free space and permissions."
        if error.errno == errno.ENAMETOOLONG:
            fix = "Use a shorter name."
        raise CheckpointError(
            f"Cannot write {path}: {error}. Any previous file there is untouched. {fix}"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    _sync_folder(path)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(path: Path) -> None:
    try:
        _sync(path.parent, os.O_RDONLY)
    except OSError as error:
        # Windows and some network file systems cannot sync a folder at all.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise CheckpointError(
                f"{path} is written, but may not survive a power cut: its folder cannot be "
                f"synced ({error}). Check the disk, and save again."
            ) from error


def _remove_abandoned_drafts(folder: Path) -> None:
    """A killed writer leaves its draft behind. A live one keeps its draft's time fresh."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 12}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()
