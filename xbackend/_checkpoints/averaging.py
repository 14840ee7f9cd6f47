"""The mean of several checkpoints' weights."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterable

import numpy as np

from xbackend._checkpoints import differences
from xbackend._checkpoints.contents import Checkpoint, Stored, Weights
from xbackend._checkpoints.convert.conversion import translate
from xbackend._checkpoints.convert.layouts import Transform
from xbackend._checkpoints.formats import own_format
from xbackend._checkpoints.formats.opening import FilePath, as_path, open_checkpoint
from xbackend._core.protocols import HostArray
from xbackend._params import names
from xbackend.errors import ArgumentError, SettingsWarning, StateError


def average_checkpoints(paths: Iterable[FilePath], out: FilePath) -> None:
    """Write a model's file whose floating-point arrays are the means over several files.

    Integers, such as BatchNorm's count of batches, are those of the last file. One array at a time
    is in memory, summed in float64.

    Args:
        paths: Checkpoints of one model, in any format that `load` reads. Files of `save` may be of
            both backends, and are then converted to the last one's.
        out: The file to write, which may be one of `paths`.

    Raises:
        StateError: The files are not of one model.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> for epoch in (1, 2):
        ...     _ = xb.set_state(model, {"weight": [[epoch]]})
        ...     xb.save(f"epoch{epoch}.safetensors", model)
        >>> xb.average_checkpoints(["epoch1.safetensors", "epoch2.safetensors"], "mean.safetensors")
        >>> _ = xb.load("mean.safetensors", model)
        >>> model.weight.item()
        1.5
    """
    if isinstance(paths, str | os.PathLike):
        raise ArgumentError(f"average_checkpoints got the one path {paths}. Pass a list of paths.")
    files = [as_path(path, "average_checkpoints") for path in paths]
    target = as_path(out, "average_checkpoints")
    if not files:
        raise ArgumentError("average_checkpoints got no paths. Pass at least one.")
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(open_checkpoint(path)).weights for path in files]
        models = [_unwrapped(model) for model in models]
        last = models[-1]
        columns: dict[str, list[Stored]] = {name: [] for name in last.tensors}
        for path, model in zip(files, models, strict=True):
            for name, stored in _matching_arrays(model, last, f"{path} and {files[-1]}").items():
                columns[name].append(stored)
        # Names stay tied where they are tied in every file.
        mean_of = functools.cache(_mean)
        tensors = {name: mean_of(*column) for name, column in columns.items()}
        own_format.write(target, Checkpoint(dataclasses.replace(last, tensors=tensors)))


def _unwrapped(model: Weights) -> Weights:
    """Drop the wrappers around the whole model. A deeper `module` may be a child's real name."""
    if model.layers:  # Only `save` records layers, and it has dropped the wrappers.
        return model
    *_, outer = names.outer_wrappers(model.names)

    def bare(name: str) -> str:
        return ".".join(part for part in name.removeprefix(outer).split(".") if part != "_orig_mod")

    if len(set(map(bare, model.names))) < len(model.names):
        return model
    renamed = model.renamed({name: bare(name) for name in model.names}, {})
    if model.metadata is None:
        return renamed
    metadata = {bare(f"{path}.").rstrip("."): entry for path, entry in model.metadata.items()}
    return dataclasses.replace(renamed, metadata=metadata)


def _converted(model: Weights, last: Weights, which: str) -> Weights:
    """`model` in the names and layouts of `last`. An array with no counterpart keeps its name."""
    source, target = (dataclasses.replace(each, unshaped=[], objects={}) for each in (model, last))
    translation = translate(source, target, target.tensors)
    problems = list(dict.fromkeys(translation.refusals.values()))
    tensors = {key: each for key, each in source.tensors.items() if key not in translation.used}
    for name, transform in translation.transforms.items():
        parts = [source.tensors[key] for key in transform.sources]
        shapes = {key: source.tensors[key].shape for key in transform.sources}
        if (shape := transform.shape_from(shapes)) is None:
            problems.append(f"{name}: it cannot be made from {shapes}")
        elif transform.build is np.asarray:
            (tensors[name],) = parts  # The same `Stored` keeps a tied array tied.
        else:
            read = functools.partial(_built, transform, parts)
            tensors[name] = Stored(last.tensors[name].dtype, shape, read)
    if problems:
        raise _misfit(which, problems)
    return dataclasses.replace(model, tensors=tensors)


def _built(transform: Transform, parts: list[Stored]) -> HostArray:
    return transform.build(*(part.read() for part in parts))


def _misfit(which: str, problems: list[str]) -> StateError:
    lines = [f"Cannot average {which}:", *problems]
    return StateError("\n  ".join(lines) + "\nPass files of one model.")


def _unlike_layers(model: Weights, last: Weights) -> tuple[list[str], list[str]]:
    """The layers with state that are of different kinds, and the settings that differ."""
    kinds, settings, with_state = [], [], names.by_layer(last.tensors)
    for path, layer in model.layers.items():
        if (other := last.layers.get(path)) is None:
            continue
        where = path or "the model"
        keys = ("kind",) if layer["kind"] else ("kind", "type")
        # Across backends, the conversion has already decided which layers pair up.
        is_unlike = model.backend == last.backend and any(layer[key] != other[key] for key in keys)
        if is_unlike and path in with_state:
            kinds.append("{}: a {} and a {}".format(where, *differences.titles(layer, other)))
        ours, theirs = ({**each["settings"], "hooks": each.get("hooks")} for each in (layer, other))
        settings += [
            f"{where}: {key} is {value} and {theirs[key]}"
            for key, value in ours.items()
            if theirs.get(key, value) != value
        ]
    return kinds, settings


def _is_inexact(stored: Stored) -> bool:
    return not stored.dtype.startswith(("int", "uint", "bool"))


def _mean(*column: Stored) -> Stored:
    last = column[-1]

    def read() -> HostArray:
        total = np.zeros(last.shape, np.complex128 if "complex" in last.dtype else np.float64)
        for stored in column:
            total += stored.read()
        total /= len(column)
        return total

    return Stored(last.dtype, last.shape, read) if _is_inexact(last) else last


def _by_bare_name(model: Weights) -> dict[str, str]:
    bare = {names.without_any_wrapper(name): name for name in model.tensors}
    return bare if len(bare) == len(model.tensors) else {name: name for name in model.tensors}


def _matching_arrays(model: Weights, last: Weights, which: str) -> dict[str, Stored]:
    """The arrays of `model` under the names that they have in `last`."""
    crosses = len({model.backend, last.backend} - {None}) > 1
    if crosses and model.layers and last.layers:
        model = _converted(model, last, which)
    elif crosses or model.links_only != last.links_only:
        raise StateError(
            f"Cannot average {which}: they are of different backends or formats, and only files "
            "of xbackend.save record the layers that a conversion needs. Rewrite the others first, "
            "with load(path, model) and then save(new_path, model)."
        )
    ours, theirs = _by_bare_name(model), _by_bare_name(last)
    problems, settings = _unlike_layers(model, last)
    if unshared := sorted(set(ours) ^ set(theirs)):
        problems.append(f"in only one of them: {names.listing(unshared)}")
    pairs = {name: model.tensors[ours[bare]] for bare, name in theirs.items() if bare in ours}
    for name, first in pairs.items():
        second = last.tensors[name]
        if first.shape != second.shape or _is_inexact(first) != _is_inexact(second):
            problems.append(
                f"{name}: {first.dtype} {first.shape} and {second.dtype} {second.shape}"
            )
    if problems:
        raise _misfit(which, problems)
    if settings:
        warnings.warn(
            f"{which} were saved with other settings ({names.listing(settings)}). The average "
            "records the last file's; check that they are files of one model.",
            SettingsWarning,
            stacklevel=3,
        )
    return pairs
