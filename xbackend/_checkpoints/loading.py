"""`load`: restoring a model, or all the parts of a run, from a file."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xbackend._checkpoints import capture, positions, resuming, taking_over, user_state
from xbackend._checkpoints.contents import Checkpoint
from xbackend._checkpoints.formats.opening import FilePath, as_path, open_checkpoint
from xbackend._checkpoints.saving import communicator_for, open_subject
from xbackend._checkpoints.transaction import Transaction
from xbackend._checkpoints.weights_plan import WeightsPlan
from xbackend._core.state import Stateful
from xbackend._distributed.communicator import SingleProcess
from xbackend._params.names import listing
from xbackend._params.staging import LoadReport
from xbackend._training.data.batches import Batches
from xbackend._training.data.cursor import cursor_of
from xbackend._training.updater import stepper_of
from xbackend.errors import ArgumentError, SettingsWarning, StateError

_DIFFERENCES_SHOWN = 12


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
        model_or_updater: A model of either backend, or an `Updater` to resume. That can also take
            over the run in a snapshot of Chainer's own updaters.
        batches: A `Batches` to move to the file's position.
        state: Objects to restore, under the names that `save` got. If any rank fails, all do,
            and none changes. A state that differed among the ranks needs as many ranks again, and
            so does a place in the middle of an epoch of a rank's own data.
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
    everyone = communicator_for(model_or_updater)
    communicator = everyone if state else SingleProcess()
    with contextlib.ExitStack() as files:
        with user_state.on_all_ranks(communicator, "load"):
            source, owners = as_path(path, "load"), user_state.checked(state, "load")
            updater, backend, model = open_subject(model_or_updater, batches, "load")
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
                notes: list[str] = []
                if updater is not None and saved.updater is None:
                    saved, notes = taking_over.as_checkpoint(
                        saved, weights, stepper_of(updater), batches is not None
                    )
                states = user_state.StatePlan(saved, owners, everyone)
                position = (
                    None if batches is None else positions.for_batches(saved.batches, everyone)
                )
            extra = capture.live_tree(saved.extra)
            differences = [*weights.differences, *notes, *states.differences]
        # The weights are too large to keep for a rollback, so they change last, when nothing else
        # can fail. Only the optimizer of a lazily shaped model has to wait for them.
        resume, shapes_layers = None, weights.shapes_layers
        with Transaction(source) as transaction, user_state.on_all_ranks(communicator, "load"):
            report = weights.load_layers(transaction)  # This shows what the load hooks rename.
            if updater is not None and saved.updater is not None:
                resume = resuming.ResumePlan(saved.updater, weights, stepper_of(updater), owners)
                differences += [*(() if is_snapshot else resume.overridden), *resume.differences]
                differences += _left_behind(saved, batches, owners)
            # The warning comes inside the transaction, since a filter may turn it into an error.
            if differences:
                _warn_of("The snapshot" if is_snapshot else source, differences)
            states.load(transaction)
            if batches is not None:
                transaction.load("the position", cursor_of(batches), position)
            if resume is not None:
                resume.load_progress(transaction)
            if resume is not None and not shapes_layers:
                resume.load_optimizer(transaction)
        weights.apply_arrays()
        if resume is not None and shapes_layers:
            with Transaction(source) as transaction, user_state.on_all_ranks(communicator, "load"):
                resume.load_optimizer(transaction)
        states.finish()
        if batches is not None:
            positions.note_batches_loaded(cursor_of(batches), saved.batches or {}, everyone.size)
        if resume is not None:
            resume.load_buffers()
    return dataclasses.replace(report, extra=extra, differences=differences)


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
