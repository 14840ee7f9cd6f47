"""What a step of the Updater costs beside the loop that it replaces, on the example's model.

    python benchmarks/updater.py [--backend pytorch] [--rounds 400] [--memory-steps 10000]

Both loops use the same model, batches, CTC loss and optimizer arithmetic, with one thread a rank.
They take steps in turn, so that a slow spell of the machine falls on both.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "asr"))

import numpy as np
from features import BINS
from recogniser import Alphabet, make_model

import xbackend as xb

BATCH_SIZE, FRAMES, LABELS, CLIP, RATE = 16, 150, 15, 5.0, 1e-4
ALPHABET = Alphabet(["efghinorstuvwxz "])
WARM_UP = 10


def make_batch(size=BATCH_SIZE, frames=FRAMES, labels=LABELS):
    generator = np.random.default_rng(0)
    return [
        (
            generator.normal(size=(frames - index, BINS)).astype("f"),
            generator.integers(1, 17, labels),
        )
        for index in range(size)
    ]


def collate(share):
    x, x_len = xb.pad([features for features, _ in share])
    return {"x": x, "x_len": x_len, "y": xb.pad([labels for _, labels in share], value=-1)[0]}


def loss_fn(model, batch):
    logits, lengths = model(batch["x"], batch["x_len"])
    return xb.ctc_loss(logits, batch["y"], lengths)


def ours(world):
    model = make_model(world.backend, ALPHABET, seed=1)
    optimizer = xb.make_optimizer(model, "adam", lr=RATE)
    return xb.Updater(
        model, optimizer, loss_fn, world=world, collate=collate, clip_norm=CLIP
    ).update


def hand_written_ddp(world):
    import torch

    model = make_model("pytorch", ALPHABET, seed=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world.size > 1 else model

    def step(batch):
        size = len(batch) // world.size
        share = collate(batch[world.rank * size : (world.rank + 1) * size])
        optimizer.zero_grad()
        loss = loss_fn(wrapped, {key: torch.from_numpy(value) for key, value in share.items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        return loss.item()

    return step


def stock_parallel_updater(world):
    import chainer

    class WithLoss(chainer.Chain):
        def forward(self, **batch):
            return loss_fn(self.encoder.forward, batch)

    model = WithLoss(encoder=make_model("chainer", ALPHABET, seed=1))
    optimizer = chainer.optimizers.Adam(RATE).setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(CLIP))
    updater = chainer.training.ParallelUpdater(
        chainer.iterators.SerialIterator(make_batch(), BATCH_SIZE, shuffle=False),
        optimizer,
        lambda share, device: collate(share),
        devices={"main" if index == 0 else str(index): -1 for index in range(world.replicas)},
    )
    return lambda batch: updater.update()


def race(world, rounds):
    """The median seconds of the peer's step and of ours, and the median of their ratio."""
    peer = xb.pick(world.backend, chainer=stock_parallel_updater, pytorch=hand_written_ddp)
    steps, batch = (peer(world), ours(world)), make_batch()
    times = [], []
    for index in range(WARM_UP + rounds):
        for which in (index % 2, 1 - index % 2):
            world.barrier()
            start = time.perf_counter()
            steps[which](batch)
            times[which].append(time.perf_counter() - start)
    theirs, mine = (each[WARM_UP:] for each in times)
    ratios = [b / a for a, b in zip(theirs, mine, strict=True)]
    return statistics.median(theirs), statistics.median(mine), statistics.median(ratios)


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory(world, count):
    """Rank 0's resident memory after each tenth of the steps."""
    step, batch, sizes = ours(world), make_batch(2, 20, 2), []
    for _ in range(10):
        for _ in range(count // 10):
            step(batch)
        sizes.append(resident_megabytes())
    return sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=["pytorch", "chainer"], help="default: both")
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--memory-steps", type=int, default=10_000, help="0 leaves that part out")
    args = parser.parse_args()
    backends = [args.backend] if args.backend else ["pytorch", "chainer"]
    print("| backend | devices | peer (ms) | Updater (ms) | overhead |\n|---|---|---|---|---|")
    for backend in backends:
        for devices in ("cpu", "cpu,cpu"):
            peer, own, ratio = xb.launch(race, args=[args.rounds], backend=backend, devices=devices)
            print(
                f"| {backend} | {devices} | {peer * 1e3:.1f} | {own * 1e3:.1f} | {ratio - 1:+.1%} |"
            )
    for backend in backends if args.memory_steps else ():
        sizes = xb.launch(memory, args=[args.memory_steps], backend=backend, devices="cpu,cpu")
        print(f"{backend}, MB after each tenth of the steps:", *(f"{size:.1f}" for size in sizes))
