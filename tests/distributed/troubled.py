"""Functions for ranks whose surroundings go wrong: troubled.py FOLDER BACKEND DEVICES FUNCTION."""

import json
import os
import resource
import sys
import time
from pathlib import Path

from builders import toys

import xbackend as xb
from xbackend._distributed.world import communicator_of

if __name__ != "__main__" or "RANK" in os.environ:  # A launcher has no use for PyTorch.
    import torch
    import torch.distributed as dist

    from xbackend._backends.torch_backend import distributed

    # So that a short suspension outlasts the default group's own limit too.
    distributed._BACKSTOP_MARGIN = 0


def announce(world, folder):
    (folder / f"partial{world.rank}").write_text(str(os.getpid()))
    (folder / f"partial{world.rank}").rename(folder / f"pid{world.rank}")


def waits_for_a_file(world, folder):
    updater = toys.updater(world)
    for _ in range(2):
        updater.update(toys.examples(8))
    announce(world, folder)
    while world.rank == 1 and not (folder / "go").exists():
        time.sleep(0.02)
    updater.update(toys.examples(8))
    return communicator_of(world).sum(torch.ones(1), "a sum").item()


def fills_the_disk(world):
    world.barrier()
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    time.sleep(1.5 * world.rank)
    return world.all_gather(world.rank)


def starts_lazily(world, folder):
    """In its first collective, NCCL waits in the default store for a key from another rank."""
    store = dist.distributed_c10d._get_default_store()
    assert store.timeout.total_seconds() > 1e6
    announce(world, folder)
    if world.rank == 1:
        time.sleep(600)
    with communicator_of(world).waiting("update"):
        store.get("the id of the NCCL communicator")


def runs_out_of_memory(world):
    def refuse(*args, **options):
        raise torch.OutOfMemoryError("Tried to allocate 25.00 MiB")

    def allocate(*args, **options):
        torch.empty(2**60, dtype=torch.uint8)

    caught = []
    for make_buckets in (refuse, allocate):
        dist.Reducer = make_buckets
        try:
            toys.updater(world).update(toys.examples(8))
        except RuntimeError as error:
            caught.append(type(error).__name__)
    return caught


def runs_out_of_memory_and_disk(world, folder):
    return json.dumps({"memory": runs_out_of_memory(world), "disk": fills_the_disk(world)})


if __name__ == "__main__":
    folder, backend, devices, function = sys.argv[1:]
    options = {"backend": backend, "devices": devices, "timeout": float(os.environ["TIMEOUT"])}
    try:
        print(xb.launch(globals()[function], args=(Path(folder),), **options))
    except xb.XBackendError as error:
        sys.exit(f"caught: {error}")
