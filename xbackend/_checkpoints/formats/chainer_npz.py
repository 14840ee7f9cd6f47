"""Reads Chainer's `.npz` models and Trainer snapshots, never unpickling."""

import functools
import math
import re
import zipfile
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.lib import format as npy

from xbackend._checkpoints.contents import Checkpoint, Stored, TrainerState, Weights
from xbackend._checkpoints.formats import faults, limits
from xbackend._core.protocols import HostArray
from xbackend.errors import CheckpointError

# Where a TrainerUpdater's snapshot holds the bytes of one of xbackend's own files.
EMBEDDED_KEY = "checkpoint"

_SUFFIX = ".npy"
_SNAPSHOT_KEY = re.compile(r"(updater/)?model:([^/]+)/(.+)")
_RULE_KEY = re.compile(r"(?:updater/)?optimizer:main/(.+)/([^/]+)")
_NUMBER_IN_A_NAME = re.compile(r"(?<=\.)\d+(?=[./]|$)|(?<![^/])\d+(?=\.)")


def looks_like(archive: zipfile.ZipFile) -> bool:
    return all(name.endswith(_SUFFIX) for name in archive.namelist())


def _header(archive: zipfile.ZipFile, key: str, path: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type of a member, which is large enough to hold them."""
    with faults.parsing(path, key), archive.open(key + _SUFFIX) as member:
        old = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)
        size = math.prod(limits.checked_shape(shape, path)) * dtype.itemsize
    if dtype.kind == "V":
        raise CheckpointError(f"{path}: {key} holds records. Save it as an array of numbers.")
    if not dtype.hasobject and size > archive.getinfo(key + _SUFFIX).file_size:
        raise faults.truncated(path, f"{key} lacks some of the {size} bytes that its shape needs")
    return shape, dtype


def _read(archive: zipfile.ZipFile, key: str, path: str) -> HostArray:
    with faults.parsing(path, key), archive.open(key + _SUFFIX) as member:
        values = npy.read_array(member, allow_pickle=False)
        if member.read(1):  # The archive verifies its checksum at the end of a member.
            raise faults.corrupt(path, f"{key} is longer than its shape")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def embedded(archive: zipfile.ZipFile, path: str) -> HostArray | None:
    """The bytes under `EMBEDDED_KEY` in a snapshot of a Trainer, or of its updater alone."""
    members = set(archive.namelist())
    for folder in ("updater/", ""):
        # A model may have a parameter of the same name, so "iteration" must be there too.
        if {f"{folder}{key}{_SUFFIX}" for key in (EMBEDDED_KEY, "iteration")} <= members:
            _header(archive, folder + EMBEDDED_KEY, path)
            return _read(archive, folder + EMBEDDED_KEY, path)
    return None


def _model_keys(keys: list[str]) -> tuple[dict[str, str], bool]:
    """The key of each of the model's paths, and whether the file is a snapshot."""
    matches = [match for key in keys if (match := _SNAPSHOT_KEY.fullmatch(key))]
    if not matches:
        return {key: key for key in keys}, False
    models = {match[2] for match in matches}
    if len(models) > 1 and "main" not in models:
        return {f"{match[2]}/{match[3]}": match[0] for match in matches}, True
    chosen = "main" if "main" in models else models.pop()
    return {match[3]: match[0] for match in matches if match[2] == chosen}, True


def _count(archive: zipfile.ZipFile, keys: Collection[str], name: str, path: str) -> int | None:
    """One of the updater's numbers, in a snapshot of a Trainer or of the updater alone."""
    for key in (f"updater/{name}", name):
        if key in keys:
            shape, dtype = _header(archive, key, path)
            if shape or dtype.kind not in "iu":
                raise faults.corrupt(path, f"{key} is not one whole number")
            return int(_read(archive, key, path))
    return None


def _dotted(link_path: str) -> str:
    return link_path.strip("/").replace("/", ".")


def _named_links(link_paths: Iterable[str]) -> frozenset[str]:
    found = set()
    for link_path in link_paths:
        for number in _NUMBER_IN_A_NAME.finditer(link_path):
            found.add(_dotted(link_path[: number.end()]))
    return frozenset(found)


def _trainer_state(archive: zipfile.ZipFile, keys: list[str], path: str) -> TrainerState | None:
    rules: dict[str, dict[str, Stored]] = {}
    for key in keys:
        if match := _RULE_KEY.fullmatch(key):
            shape, dtype = _header(archive, key, path)
            if dtype.kind in "iuf":
                read = functools.partial(_read, archive, key, path)
                rules.setdefault(_dotted(match[1]), {})[match[2]] = Stored(dtype.name, shape, read)
    count = functools.partial(_count, archive, set(keys), path=path)
    if not rules or (steps := count("optimizer:main/t")) is None:
        return None
    counters = {"t": steps, "epoch": count("optimizer:main/epoch") or 0}
    position = count("iterator:main/current_position") or 0
    return TrainerState(rules, counters, count("iterator:main/epoch"), position)


def read(archive: zipfile.ZipFile, path: str) -> Checkpoint:
    keys = [name.removesuffix(_SUFFIX) for name in archive.namelist()]
    model_keys, is_snapshot = _model_keys(keys)
    tensors, unshaped, objects = {}, [], {}
    budget = limits.Budget(path)
    for link_path, key in model_keys.items():
        name = _dotted(link_path)
        shape, dtype = _header(archive, key, path)
        if dtype.hasobject:  # Chainer pickles None for a parameter that has no shape yet
            unshaped.append(name)
        elif dtype.kind in "biufc":
            tensors[name] = Stored(dtype.name, shape, functools.partial(_read, archive, key, path))
        else:
            budget.spend(limits.extent(shape) * (len(shape) + 1 + dtype.itemsize // 64))
            with faults.parsing(path, key):
                objects[name] = _read(archive, key, path).tolist()
    # A file with no slash in its keys may come from `numpy.savez`, with either framework's names.
    by_chainer = any("/" in key for key in keys)
    backend = "chainer" if by_chainer else None
    weights = Weights(backend, tensors, {}, unshaped, objects, by_chainer, _named_links(model_keys))
    return Checkpoint(
        weights,
        step=_count(archive, keys, "iteration", path) if is_snapshot else None,
        trainer=functools.partial(_trainer_state, archive, keys, path),
        origin="Chainer Trainer snapshot" if is_snapshot else "npz model",
    )
