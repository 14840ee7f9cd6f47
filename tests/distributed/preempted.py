"""The tutorial's loop, to be stopped from outside. Usage: FOLDER BACKEND DEVICES SOURCE-METHOD"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
from builders import toys

import xbackend as xb

DATA = toys.examples(24, dtype="float32")
LAST_STEP = int(os.environ.get("LAST_STEP", 0))


def loss_fn(model, batch):
    time.sleep(0 if LAST_STEP else 0.01)
    return toys.square_loss(model, batch)


def make_source(world, source):
    if source != "DataLoader":
        batches = xb.Batches(DATA, batch_size=2, shuffle=True)
        return batches, batches, {"workers": int(source == "workers" and not LAST_STEP)}
    from torch.utils.data import DataLoader

    ids = range(world.rank * 14, 14 + world.rank * 10)
    batches = xb.Batches(ids, batch_size=1, shuffle=True, seed=world.rank)
    workers = 0 if LAST_STEP else 1
    loader = DataLoader(DATA, batch_sampler=batches, collate_fn=toys.collate, num_workers=workers)
    return batches, loader, {"collated": True}


def main(world, folder, source):
    model, last = toys.layers(world.backend, "linear", "dropout", "linear"), folder / "last"
    updater = toys.updater(world, "adam", loss_fn, made=model, options={"lr": 1e-3})
    (folder / f"partial{world.rank}").write_text(str(os.getpid()))
    (folder / f"partial{world.rank}").rename(folder / f"pid{world.rank}")
    batches, given, options = make_source(world, source)
    if last.exists():
        xb.load(last, updater, batches=batches)
    while True:
        for step in updater.run(given, **options):
            if step.stop_requested or step.step == LAST_STEP:
                return xb.save(last, updater, batches=batches, extra=step.step)
        result = updater.evaluate([DATA[:2]] * (1 if LAST_STEP else 10))
        assert result.weight == (2 if LAST_STEP else 20) or np.isnan(result.loss)
        if result.stop_requested:
            return xb.save(last, updater, batches=batches, extra=updater.step)


if __name__ == "__main__":
    folder, backend, devices, how = sys.argv[1:]
    source, method = how.split("-")
    multiprocessing.set_start_method(method)
    xb.seed(1)
    xb.launch(main, args=(Path(folder), source), backend=backend, devices=devices)
