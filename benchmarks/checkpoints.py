"""Writing and reading a checkpoint of 1 GB, beside `torch.save` and `torch.load`.

    python benchmarks/checkpoints.py [--only float32] [--megabytes 1000] [--rounds 5] [--folder .]

The contenders take turns, in an order that reverses each round, and the median counts. `save`'s
sync to disk is left out, since `torch.save` has none. Files are read from the page cache.
"""

import argparse
import collections
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import xbackend as xb

WIDTH = 1024
# A Transformer layer's matrices, as in wav2vec 2.0 large.
SHAPES = [(WIDTH, WIDTH)] * 4 + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
CASES = ("float32", "bfloat16", "weight_norm", "adam")


def make_model(size, dtype):
    count = max(1, round(size / (sum(a * b for a, b in SHAPES) * dtype.itemsize)))
    layers = [torch.nn.Linear(*shape, device="meta", dtype=dtype) for shape in SHAPES * count]
    model = torch.nn.ModuleList(layers).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    return model


def make_subject(case, size):
    """Return what `save` takes, and by name the objects whose state dicts `torch.save` takes."""
    if case != "adam":
        model = make_model(size, torch.bfloat16 if case == "bfloat16" else torch.float32)
        if case == "weight_norm":  # As in wav2vec 2.0, one layer then has a load hook.
            torch.nn.utils.parametrizations.weight_norm(model[0])
        return model, {"model": model}
    model = make_model(size / 3, torch.float32)  # Adam has two moments for each weight.
    optimizer = xb.make_optimizer(model, "adam", lr=0.1)
    updater = xb.Updater(
        model, optimizer, lambda m, x: sum(p.sum() for p in m.parameters()), collate=np.stack
    )
    updater.update([np.ones(1)])
    return updater, {"model": model, "optimizer": optimizer}


def measure(case, size, rounds, folder):
    """Return the median seconds of each contender."""
    subject, owners = make_subject(case, size)
    theirs, ours = folder / "state.pt", folder / "state.safetensors"

    def torch_save():
        torch.save({name: owner.state_dict() for name, owner in owners.items()}, theirs)

    def torch_load():
        for name, state in torch.load(theirs).items():
            owners[name].load_state_dict(state)

    writers = [("torch.save", torch_save), ("save", lambda: xb.save(ours, subject))]
    readers = [("torch.load", torch_load), ("load", lambda: xb.load(ours, subject))]
    if case != "adam":  # Only weights are read from PyTorch's files.
        readers.append(("load of torch.save's", lambda: xb.load(theirs, subject)))
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, run in (*writers, *readers):
            # A virtual machine may hand free memory back to its host within seconds. Getting it
            # again can take longer than the work, so each contender finds it freshly used.
            np.ones(size * 5 // 4, np.uint8)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
        theirs.unlink()
        ours.unlink()
        writers.reverse()
        readers.reverse()
    return {name: statistics.median(each) for name, each in seconds.items()}


def row(case, seconds):
    cells = [case]
    for peer, *names in (("torch.save", "save"), ("torch.load", "load", "load of torch.save's")):
        cells.append(f"{seconds[peer]:.2f}")
        cells += [
            f"{seconds[name]:.2f} ({seconds[name] / seconds[peer]:.2f}x)" if name in seconds else ""
            for name in names
        ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where the files go (default: the temporary folder)")
    options = parser.parse_args()
    print(
        "| Seconds | `torch.save` | `save` | `torch.load` and `load_state_dict` | `load` "
        "| `load` of PyTorch's file |\n|---|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, mock.patch("os.fsync"):
        for case in [options.only] if options.only else CASES:
            seconds = measure(case, options.megabytes * 10**6, options.rounds, Path(folder))
            print(row(case, seconds), flush=True)


if __name__ == "__main__":
    main()
