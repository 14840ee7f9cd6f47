"""`save`: writing a model, or all the parts of a run, to a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xbackend._checkpoints import capture, positions, resuming, user_state
from xbackend._checkpoints.contents import Checkpoint
from xbackend._checkpoints.formats import own_format
from xbackend._checkpoints.formats.opening import FilePath, as_path
from xbackend._core import registry
from xbackend._core.protocols.distributed import Communicator
from xbackend._core.state import Stateful
from xbackend._distributed.communicator import SingleProcess
from xbackend._distributed.world import communicator_of, current_world
from xbackend._training.data.batches import Batches
from xbackend._training.data.cursor import cursor_of
from xbackend._training.updater import Updater, loops_of, stepper_of
from xbackend.errors import UnsupportedTypeError


def open_subject(
    subject: Any, batches: Any, operation: str
) -> tuple[Updater[Any] | None, str, Any]:
    """Return the Updater if there is one, the backend, and the bare model."""
    if batches is not None and not isinstance(batches, Batches):
        raise UnsupportedTypeError(
            f"{operation} got a {type(batches).__qualname__} as batches. Pass an "
            "xbackend.Batches, or pass your own loader as state={'loader': loader}."
        )
    updater = subject if isinstance(subject, Updater) else None
    return updater, *registry.open_model(updater.model if updater else subject, operation)


def communicator_for(subject: Any) -> Communicator:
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
        batches: A `Batches` whose position is saved too. If each rank has its own, all are.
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
    communicator = communicator_for(model_or_updater)
    updater = model_or_updater if isinstance(model_or_updater, Updater) else None
    loops = loops_of(updater) if updater else None
    saved = user_state.gather(state, communicator, loops) if state else {}
    streams = stepper_of(updater).buffers.streams() if updater else []
    with user_state.on_all_ranks(communicator if state else SingleProcess(), "save"):
        target = as_path(path, "save")
        open_subject(model_or_updater, batches, "save")
        if communicator.rank == 0:
            write(target, model_or_updater, batches, streams, extra, saved)


def write(
    path: Path,
    model_or_updater: Any,
    batches: Batches | None,
    streams: list[Any],
    extra: Any = None,
    state: dict[str, Any] | None = None,
) -> None:
    """`save`, on whichever rank calls it."""
    updater, backend, model = open_subject(model_or_updater, batches, "save")
    checkpoint = Checkpoint(
        capture.weights_to_save(backend, model),
        updater=None if updater is None else resuming.state_of(stepper_of(updater), streams),
        batches=None if batches is None else positions.of_batches(cursor_of(batches)),
        extra=capture.stored_tree(extra),
        state=state or {},
        step=None if updater is None else updater.step,
    )
    own_format.write(path, checkpoint)
