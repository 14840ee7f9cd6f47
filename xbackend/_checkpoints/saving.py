"""Saving and loading models and Updaters."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xbackend._checkpoints import capture, resuming, user_state
from xbackend._checkpoints.contents import Checkpoint
from xbackend._checkpoints.formats import own_format
from xbackend._checkpoints.formats.opening import FilePath, as_path, open_checkpoint
from xbackend._checkpoints.loading import WeightsPlan
from xbackend._checkpoints.transaction import Transaction
from xbackend._core import registry
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.state import Stateful
from xbackend._distributed.communicator import SingleProcess
from xbackend._distributed.world import communicator_of, current_world
from xbackend._params.names import listing
from xbackend._params.staging import LoadReport
from xbackend._training.data.batches import Batches, cursor_of
from xbackend._training.updater import Updater, stepper_of
from xbackend.errors import ArgumentError, SettingsWarning, StateError, UnsupportedTypeError

_DIFFERENCES_SHOWN = 12

_Part = tuple[str, Stateful, Any]  # what errors call an object, the object, and its saved state


def _open(subject: Any, batches: Any, operation: str) -> tuple[Updater[Any] | None, str, Any]:
    """Return the Updater if there is one, the backend, and the bare model."""
    if batches is not None and not isinstance(batches, Batches):
        raise UnsupportedTypeError(
            f"{operation} got a {type(batches).__qualname__} as batches. Pass an "
            "xbackend.Batches, or pass your own loader as state={'loader': loader}."
        )
    updater = subject if isinstance(subject, Updater) else None
    return updater, *registry.open_model(updater.model if updater else subject, operation)


def _communicator(subject: Any) -> Communicator:
    world = subject.world if isinstance(subject, Updater) else current_world()
    return SingleProcess() if world is None else communicator_of(world)


def save(
    path: FilePath,
    model_or_updater: Any,
    *,
    batches: Batches | None = None,
    extra: Any = None,
    state: Mapping[str, Stateful] | None = None,
) -> None:
    """Write a model, or all that an Updater needs to resume, to one safetensors file.

    The previous file at `path` stays whole until the new one is on disk. Inside `launch`, rank 0
    writes and the others return at once, so call `world.barrier()` before they read the file.
    With `state`, every rank must call it, and all return once the file is written.

    Args:
        path: The file to write. Missing folders are made.
        model_or_updater: A model of either backend, or an `Updater`, which adds its optimizer,
            scheduler and progress.
        batches: A `Batches` whose position is saved too.
        extra: What `load` gives back as `.extra`: None, numbers, strings, bytes and arrays, in
            lists, tuples, sets and dicts. Rank 0's is kept.
        state: Objects with `state_dict` and `load_state_dict`, by name, such as a data loader.
            Their states may hold what `extra` may. Each rank's is kept.

    Raises:
        CheckpointError: The file cannot be written.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.save("model.safetensors", torch.nn.Linear(2, 1), extra={"wer": 3.1})
        >>> xb.load("model.safetensors", torch.nn.Linear(2, 1)).extra
        {'wer': 3.1}
    """
    communicator = _communicator(model_or_updater)
    saved = user_state.gather(state, communicator) if state else {}
    with user_state.on_all_ranks(communicator if state else SingleProcess(), "save"):
        target = as_path(path, "save")
        _open(model_or_updater, batches, "save")
        if communicator.rank == 0:
            write(target, model_or_updater, batches, extra, saved)


def write(
    path: Path,
    model_or_updater: Any,
    batches: Batches | None,
    extra: Any,
    state: dict[str, Any] | None = None,
) -> None:
    """`save`, on whichever rank calls it."""
    updater, backend, model = _open(model_or_updater, batches, "save")
    checkpoint = Checkpoint(
        capture.weights_to_save(backend, model),
        updater=None if updater is None else resuming.state_of(stepper_of(updater)),
        batches=None if batches is None else cursor_of(batches).state_dict(),
        extra=capture.stored_tree(extra),
        state=state or {},
        step=None if updater is None else updater.step,
    )
    own_format.write(path, checkpoint)


def load(
    path: FilePath,
    model_or_updater: Any,
    *,
    batches: Batches | None = None,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    state: Mapping[str, Stateful] | None = None,
) -> LoadReport:
    """Load a file into a model, or resume an Updater from it, converting between backends.

    No code from the file runs; a PyTorch model's own load hooks do. A load that fails changes
    nothing. Settings that differ raise a `SettingsWarning`. Inside `launch`, call it on every rank.

    Args:
        path: A file of `save` or `torch.save`, a Chainer `.npz`, plain safetensors, or a Hugging
            Face folder or index of shards.
        model_or_updater: A model of either backend, or an `Updater` to resume.
        batches: A `Batches` to move to the file's position.
        state: Objects to restore, under the names that `save` got. If any rank fails, all do,
            and none changes. A state that differed among the ranks needs as many ranks again.
        strict: Whether a missing or unexpected name is an error.
        only: Prefixes of the model's names, to which the load is limited.
        rename: Maps the file's prefixes to the model's. The longest wins, and "" is the root. A
            dotted path also reaches a state dict that is nested in a file of `torch.save`.

    Returns:
        A `LoadReport`.

    Raises:
        CheckpointError: The file is missing, damaged or of an unknown format.
        StateError: The file does not fit.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> torch.save(torch.nn.Linear(2, 1).state_dict(), "encoder.pt")
        >>> model = torch.nn.ModuleDict({"enc": torch.nn.Linear(2, 1), "out": torch.nn.PReLU()})
        >>> xb.load("encoder.pt", model, rename={"": "enc"}, only="enc").loaded
        ['enc.weight', 'enc.bias']
    """
    return restore(path, model_or_updater, batches, strict, only, rename, state)


def restore(
    path: FilePath,
    model_or_updater: Any,
    batches: Batches | None,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    state: Mapping[str, Stateful] | None = None,
    *,
    is_snapshot: bool = False,
) -> LoadReport:
    """`load`. In a Trainer's snapshot, the optimizer's options differ as a matter of course."""
    # Without `state`, a rank may load by itself.
    communicator = _communicator(model_or_updater) if state else SingleProcess()
    with contextlib.ExitStack() as files:
        with user_state.on_all_ranks(communicator, "load"):
            source, owners = as_path(path, "load"), user_state.checked(state, "load")
            updater, backend, model = _open(model_or_updater, batches, "load")
            if updater is not None and only is not None:
                raise ArgumentError(
                    "An Updater resumes whole, so load takes no only= with it. To load part of the "
                    "weights, call load(path, updater.model, only=...)."
                )
            saved = files.enter_context(open_checkpoint(source))
            with _naming(source):
                weights = WeightsPlan(
                    saved, backend, model, strict=strict, only=only, rename=rename
                )
            extra, differences = capture.live_tree(saved.extra), list(weights.differences)
        # The weights are too large to keep for a rollback, so they change last, when nothing else
        # can fail. Only the optimizer of a lazily shaped model has to wait for them.
        resume, shapes_layers = None, weights.shapes_layers
        with Transaction(source) as transaction, user_state.on_all_ranks(communicator, "load"):
            report = weights.load_layers(transaction)  # This shows what the load hooks rename.
            if updater is not None:
                resume = resuming.ResumePlan(saved.updater, weights, stepper_of(updater))
                differences += [*(() if is_snapshot else resume.overridden), *resume.differences]
                differences += _left_behind(saved, batches, owners)
            parts = list(_further_parts(saved, batches, owners, communicator))
            # The warning comes inside the transaction, since a filter may turn it into an error.
            if differences:
                _warn_of("The snapshot" if is_snapshot else source, differences)
            for what, owner, its_state in parts:
                transaction.load(what, owner, its_state, in_place=True)
            if resume is not None:
                resume.load_progress(transaction)
            if resume is not None and not shapes_layers:
                resume.load_optimizer(transaction)
        weights.apply_arrays()
        if resume is not None and shapes_layers:
            with Transaction(source) as transaction, user_state.on_all_ranks(communicator, "load"):
                resume.load_optimizer(transaction)
    return dataclasses.replace(report, extra=extra, differences=differences)


def _further_parts(
    saved: Checkpoint,
    batches: Batches | None,
    owners: Mapping[str, Stateful],
    communicator: Communicator,
) -> Iterator[_Part]:
    for name, owner in owners.items():
        yield f"state[{name!r}]", owner, user_state.for_rank(saved, name, communicator)
    if batches is not None:
        if saved.batches is None:
            raise StateError(
                "It holds no position in the batches. Save with batches=..., or load without."
            )
        yield "the position", cursor_of(batches), saved.batches


@contextlib.contextmanager
def _naming(source: Path) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        raise StateError(f"{source}: {error}") from error.__cause__


def _left_behind(
    checkpoint: Checkpoint, batches: Batches | None, owners: Collection[str]
) -> Iterator[str]:
    """The parts of the saved run that a resume was not asked to restore."""
    if batches is None and checkpoint.batches is not None:
        yield "batches: the file has a position in them, but load got no batches="
    if unused := [name for name in checkpoint.state if name not in owners]:
        yield f"state: the file has {listing(unused)}, which load did not get in state="


def _warn_of(path: Path | str, differences: list[str]) -> None:
    lines = differences[:_DIFFERENCES_SHOWN]
    if len(differences) > len(lines):
        lines.append(f"and {len(differences) - len(lines)} more, in the report's .differences")
    warnings.warn(
        "\n  ".join([f"{path} was saved with other settings, so results may differ:", *lines])
        + "\nWhere that is not intended, use the file's settings.",
        SettingsWarning,
        stacklevel=4,
    )
