"""What a step of the Updater costs beside the loop that it replaces, and what each option adds.

    python benchmarks/updater.py [--backend pytorch] [--devices cuda:0] [--only steps]

Both loops use the same model, batches, CTC loss and optimizer arithmetic, with one thread a rank.
They take steps in turn, so that a slow spell of the machine falls on both.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import sys
import time
from importlib.util import find_spec
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "asr"))

import numpy as np

import xbackend as xb

CLIP, RATE, CLASSES, BINS, WIDTH = 5.0, 1e-4, 17, 40, 64
WARM_UP = 10
UNSYNCHRONIZED = {"sync_batch_norm": False}  # So are the peers.
OPTIONS = {
    "counts": {"counts": lambda batch: {"utterances": len(batch["x"])}},
    "sync_batch_norm": {"sync_batch_norm": True},
    "shares": {"shares": 2},
    "buffers": {"buffers": {"blocks": "local"}},
    "ema": {"ema": 0.999},
}


def example_model(backend):
    from recogniser import Alphabet, make_model

    return make_model(backend, Alphabet(["efghinorstuvwxz "]), seed=1)


def deep_model(backend):
    """300 parameters: 24 residual blocks of five linear layers and a BatchNorm, and six more."""
    if backend == "pytorch":
        from torch import nn

        base, sequence, linear, norm = nn.Module, nn.Sequential, nn.Linear, nn.BatchNorm1d
        relu = nn.functional.relu
    else:
        from chainer import Chain, ChainList, functions, links

        # ParallelUpdater's `addgrads` pairs the wrong links of a Sequential.
        class Stack(ChainList):
            def forward(self, x):
                return functools.reduce(lambda hidden, link: link(hidden), self, x)

        base, sequence, linear, norm = Chain, Stack, links.Linear, links.BatchNormalization
        relu = functions.relu

    class Rectified(linear):
        def forward(self, x):
            return relu(super().forward(x))

    def stack(count):
        return [Rectified(WIDTH, WIDTH) for _ in range(count)]

    class Deep(base):
        def forward(self, x, lengths):
            hidden = self.first(x.reshape(-1, BINS))
            for block in self.blocks:
                hidden = hidden + 0.1 * block(hidden)
            return self.last(hidden).reshape(*x.shape[:2], -1), lengths

    model = Deep()
    for name, layer in {
        "first": linear(BINS, WIDTH),
        "blocks": sequence(*(sequence(*stack(5), norm(WIDTH)) for _ in range(24))),
        "last": sequence(*stack(4), linear(WIDTH, CLASSES)),
    }.items():
        (model.add_module if backend == "pytorch" else model.add_link)(name, layer)
    return model


def recurrent_model(backend):
    """On a GPU, cuDNN rebuilds this one's dropout state whenever the Updater seeds a pass."""
    from torch import nn

    class Recurrent(nn.Module):
        def forward(self, x, lengths):
            return self.last(self.lstm(x)[0]), lengths

    model = Recurrent()
    model.lstm = nn.LSTM(BINS, WIDTH, num_layers=2, dropout=0.1, batch_first=True)
    model.last = nn.Linear(WIDTH, CLASSES)
    return model


def conformer_model(backend):
    """ESPnet2's encoder, with 12 blocks of width 144."""
    from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
    from torch import nn

    class Conformer(nn.Module):
        def forward(self, x, lengths):
            hidden, lengths, _ = self.encoder(x, lengths)
            return self.last(hidden), lengths

    model = Conformer()
    model.encoder = ConformerEncoder(
        BINS, 144, linear_units=576, num_blocks=12, macaron_style=True, rel_pos_type="latest"
    )
    model.last = nn.Linear(144, CLASSES)
    return model


def make_batch(size, frames, labels):
    generator = np.random.default_rng(0)
    return [
        (generator.normal(size=(frames - at, BINS)).astype("f"), generator.integers(1, 17, labels))
        for at in range(size)
    ]


MODELS = {
    "example": (example_model, (16, 150, 15)),
    "300 tensors": (deep_model, (4, 40, 5)),
    "Conformer": (conformer_model, (8, 300, 15)),
    "LSTM": (recurrent_model, (16, 150, 15)),
}


def collate(share):
    x, x_len = xb.pad([features for features, _ in share])
    return {"x": x, "x_len": x_len, "y": xb.pad([labels for _, labels in share], value=-1)[0]}


def loss_fn(model, batch):
    logits, lengths = model(batch["x"], batch["x_len"])
    return xb.ctc_loss(logits, batch["y"], lengths)


def ours(world, model, **options):
    optimizer = xb.make_optimizer(model, "adam", lr=RATE)
    options |= {"collate": collate, "clip_norm": CLIP, "keep_on_host": ("x_len", "y")}
    options = UNSYNCHRONIZED | options
    return xb.Updater(model, optimizer, loss_fn, world=world, **options).update


def hand_written_ddp(world, model):
    import torch

    model.to(device := str(world.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world.size > 1 else model

    def step(batch):
        size = len(batch) // world.size
        share = collate(batch[world.rank * size : (world.rank + 1) * size])
        share = {key: torch.from_numpy(value) for key, value in share.items()}
        optimizer.zero_grad()
        loss = loss_fn(wrapped, {**share, "x": share["x"].to(device)})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        return loss.item()

    return step


def stock_parallel_updater(world, model):
    import chainer

    class WithLoss(chainer.Chain):
        def forward(self, **batch):
            return loss_fn(self.encoder.forward, batch)

    class Feed(chainer.dataset.Iterator):
        is_new_epoch = False

        def __next__(self):
            return self.batch

    def convert(share, device):
        batch = collate(share)
        return {**batch, "x": chainer.dataset.to_device(device, batch["x"])}

    model, feed = WithLoss(encoder=model), Feed()
    optimizer = chainer.optimizers.Adam(RATE).setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(CLIP))
    numbers = [-1 if each.index is None else each.index for each in world.devices]
    devices = {str(at) if at else "main": number for at, number in enumerate(numbers)}
    updater = chainer.training.ParallelUpdater(feed, optimizer, convert, devices=devices)

    def step(batch):
        feed.batch = batch
        updater.update()

    return step


def race(world, steps, batch, rounds):
    """The median seconds of each of `steps`, and the median of its ratio to the first."""
    times, probe = [[] for _ in steps], xb.asarray([0], backend=world.backend, device=world.device)
    for index in range(WARM_UP + rounds):
        for which in np.roll(range(len(steps)), index):
            world.barrier()
            start = time.perf_counter()
            steps[which](batch)
            xb.to_numpy(probe)  # This waits for a GPU.
            times[which].append(time.perf_counter() - start)
    times = np.array(times)[:, WARM_UP:]
    return np.median(times, axis=1), np.median(times / times[0], axis=1)


def against_the_peer(world, name, rounds):
    peer = xb.pick(world.backend, chainer=stock_parallel_updater, pytorch=hand_written_ddp)
    make, sizes = MODELS[name]
    steps = [each(world, make(world.backend)) for each in (peer, ours)]
    (theirs, own), (_, ratio) = race(world, steps, make_batch(*sizes), rounds)
    return f"{name} | {theirs * 1e3:.1f} | {own * 1e3:.1f} | {ratio - 1:+.1%}"


def option_costs(world, name, rounds):
    make, sizes = MODELS[name]
    chosen = OPTIONS if name == "300 tensors" else ["sync_batch_norm", "shares"]
    options = [{}, *(OPTIONS[each] for each in chosen)]
    steps = [ours(world, make(world.backend), **each) for each in options]
    times, ratios = race(world, steps, make_batch(*sizes), rounds)
    cells = {each: f"{ratio - 1:+.1%}" for each, ratio in zip(chosen, ratios[1:], strict=True)}
    return " | ".join([name, f"{times[0] * 1e3:.1f}", *(cells.get(each, "") for each in OPTIONS)])


def peak_memory(shares):
    """The MB that a Conformer's steps add to a new process, and those of its gradient."""
    model, (size, *rest) = conformer_model("pytorch"), MODELS["Conformer"][1]
    step = ours(xb.World("pytorch", (xb.device("cpu"),)), model, shares=shares)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(3):
        step(make_batch(size, *rest) * (shares or 1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak - before) * 1024 / 1e6, sum(each.nbytes for each in model.parameters()) / 1e6


def memory_of_shares():
    # glibc then returns what is freed, so that the resident memory is what is in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (one, gradient), (eight, _) = pool.map(peak_memory, [None, 8], chunksize=1)
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    return f"{one:.0f} MB for one share and {eight:.0f} MB for eight; a gradient is {gradient:.0f}"


def bookkeeping(world, rounds):
    """The CPU time in ms that the Updater adds to a step of a bare loop, on 256 tiny tensors.

    The loops take turns of several steps, since training has nothing between its steps either.
    """
    import torch

    def trainable():
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(128)))
        return model, torch.optim.SGD(model.parameters(), lr=0.0)

    def mean_output(model, x):
        return model(x).mean()

    def bare_step(batch):
        optimizer.zero_grad()
        loss = mean_output(model, torch.from_numpy(np.stack(batch[world.rank :: world.size])))
        loss.backward()
        optimizer.step()
        return loss.item()

    def seconds(step):
        batch, start = list(np.ones((4, 4), "f")), time.thread_time()
        step(batch)
        return time.thread_time() - start

    model, optimizer = trainable()
    if world.size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    steps = bare_step, xb.Updater(*trainable(), mean_output, world=world, collate=np.stack).update
    times = [[[seconds(step) for _ in range(4)] for step in steps] for _ in range(1 + rounds)]
    bare, own = 1e3 * np.median(times[1:], axis=2).T
    return f"{np.median(bare):.2f} | {np.median(own):.2f} | {np.median(own - bare):.2f}"


def slow_collate(share):
    time.sleep(0.3)
    return np.ones((len(share), 1), "f")


def with_workers(backend):
    """The mean seconds of a step of 0.1 s whose collate takes 0.3 s."""
    model = xb.pick(backend, chainer="chainer.links:Linear", pytorch="torch.nn:Linear")(1, 1)
    optimizer = xb.make_optimizer(model, "sgd", lr=0.0)
    updater = xb.Updater(
        model, optimizer, lambda m, x: time.sleep(0.1) or m(x), collate=slow_collate
    )
    ends = [time.perf_counter() for _ in updater.run([[0]] * 40, workers=4)]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def memory(world, count):
    """Rank 0's resident memory in MB, after each tenth of the steps."""
    step, batch, sizes = ours(world, example_model(world.backend)), make_batch(2, 20, 2), []
    for _ in range(10):
        for _ in range(count // 10):
            step(batch)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        sizes.append(f"{pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f}")
    return sizes


def print_table(columns, rows):
    print(f"\n| backend | devices | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for backend, devices, function, *args in rows:
        cells = xb.launch(function, args=args, backend=backend, devices=devices)
        print(f"| {backend} | {devices} | {cells} |", flush=True)


def main():
    parts = ["steps", "options", "memory", "bookkeeping", "workers"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", choices=["pytorch", "chainer"], help="default: both")
    parser.add_argument("--devices", nargs="+", default=["cpu", "cpu,cpu"])
    parser.add_argument("--only", nargs="+", choices=parts, help="default: all on CPUs, else steps")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--memory-steps", type=int, default=10_000, help="0 leaves that part out")
    args = parser.parse_args()
    needs = ["jiwer", "kaldi_native_fbank", "soundfile"]
    if "example" in args.models and not all(map(find_spec, needs)):
        print("The example's model is left out, for want of the `examples` extra.")
        args.models.remove("example")
    if "Conformer" in args.models and not find_spec("espnet2"):
        print("The Conformer is left out, for want of ESPnet.")
        args.models.remove("Conformer")
    backends = [args.backend] if args.backend else ["pytorch", "chainer"]
    parts = args.only or (parts if "cpu" in args.devices[0] else ["steps"])
    races = [
        (backend, devices, name, args.rounds // (5 if name == "Conformer" else 1))
        for backend in backends
        for devices in args.devices
        for name in args.models
        if backend == "pytorch" or name in ("example", "300 tensors")
        if name != "LSTM" or "cuda" in devices
    ]
    if "steps" in parts:
        rows = [(*each[:2], against_the_peer, *each[2:]) for each in races]
        print_table(["model", "peer (ms)", "Updater (ms)", "overhead"], rows)
    if "options" in parts:
        chosen = (x for x in races if x[1].count(",") == 1 and x[2] in ("300 tensors", "Conformer"))
        rows = [(*each[:2], option_costs, *each[2:]) for each in chosen]
        print_table(["model", "step (ms)", *OPTIONS], rows)
    if "memory" in parts and "Conformer" in args.models and "pytorch" in backends:
        print(f"\nThe Conformer's peak: {memory_of_shares()}")
    if "bookkeeping" in parts and "pytorch" in backends:
        rows = [("pytorch", devices, bookkeeping, args.rounds) for devices in args.devices]
        print_table(["bare loop (ms)", "Updater (ms)", "bookkeeping (ms)"], rows)
    for backend in backends if "workers" in parts else ():
        print(f"{backend}, a step with four workers: {with_workers(backend):.3f} s")
    for backend in backends if args.memory_steps else ():
        sizes = xb.launch(memory, args=[args.memory_steps], backend=backend, devices="cpu,cpu")
        print(f"{backend}, MB after each tenth of the steps:", *sizes)


if __name__ == "__main__":
    main()
