"""Times the transducer losses on one thread, beside whichever peers are installed, in Markdown.

The peers are warp-transducer (`warprnnt_pytorch`), torchaudio, and k2's pruned recipe
(`fast_rnnt`). Each call's memory is measured in a process of its own, on Linux.
"""

import argparse
import importlib
import multiprocessing
import resource
import time
from pathlib import Path

import torch

import xbackend as xb

SHAPES = [(16, 150, 40, 28), (8, 200, 50, 500), (8, 150, 20, 5000)]  # B, T, U, V
JOINER = 8, 200, 50, 512, 500  # B, T, U, H, V
MEMORY_LIMIT = 12 << 30


def installed(name):
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        return None


def lengths_of(targets, frames):
    return [torch.full(targets.shape[:1], n, dtype=torch.int32) for n in (frames, targets.shape[1])]


def ours(logits, targets):
    return xb.transducer_loss(logits, targets)


def warp(logits, targets):
    return installed("warprnnt_pytorch").RNNTLoss()(
        logits, targets, *lengths_of(targets, logits.shape[1])
    )


def torchaudio(logits, targets):
    given = logits, targets, *lengths_of(targets, logits.shape[1])
    return installed("torchaudio.functional").rnnt_loss(*given, blank=0)


def logits_of(encoder, predictor, weight, bias):
    return torch.nn.functional.linear(
        torch.tanh(encoder[:, :, None] + predictor[:, None]), weight, bias
    )


def fused(*given):
    return xb.joint_transducer_loss(*given)


def joiner_and_ours(*given):
    return ours(logits_of(*given[:4]), given[4])


def joiner_and_warp(*given):
    return warp(logits_of(*given[:4]), given[4])


def pruned(encoder, predictor, weight, bias, targets):
    """As in icefall, with five states a frame. Its two more projections reuse `weight`."""
    k2, linear = installed("fast_rnnt"), torch.nn.functional.linear
    frames, labels = lengths_of(targets, encoder.shape[1])
    boundary = torch.stack([0 * labels, 0 * labels, labels, frames], 1).long()
    common = {"symbols": targets.long(), "termination_symbol": 0, "boundary": boundary}
    simple, gradients = k2.rnnt_loss_smoothed(
        linear(predictor, weight), linear(encoder, weight), **common, return_grad=True
    )
    ranges = k2.get_rnnt_prune_ranges(*gradients, boundary, s_range=5)
    logits = linear(torch.tanh(sum(k2.do_rnnt_pruning(encoder, predictor, ranges))), weight, bias)
    return simple + k2.rnnt_loss_pruned(logits, ranges=ranges, **common)


def available(contenders):
    needs = {warp: "warprnnt_pytorch", torchaudio: "torchaudio.functional", pruned: "fast_rnnt"}
    needs[joiner_and_warp] = needs[warp]
    return {
        name: each
        for name, each in contenders.items()
        if each not in needs or installed(needs[each])
    }


def call(loss, given):
    leaves = [each.detach().requires_grad_() for each in given[:-1]]
    return torch.autograd.grad(loss(*leaves, given[-1]).sum(), leaves)


def prepare():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Without this, the peers' gradients slow a joiner fourfold.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))


def race(contenders, given, rounds):
    """Each one's best time in ms. They take turns, and a quick one gets several calls in a turn."""
    times = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, loss in contenders.items():
            deadline = time.perf_counter() + 0.2
            while (start := time.perf_counter()) < deadline:
                call(loss, given)
                times[name] = min(times[name], 1000 * (time.perf_counter() - start))
    return times


def _added_mebibytes(loss, arrays):
    def field(name):
        return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0]) / 1024

    prepare()
    given = list(map(torch.from_numpy, arrays))
    *floats, targets = given
    if len(floats) == 1:
        call(loss, [floats[0][:1, :8, :3].contiguous(), targets[:1, :2].contiguous()])
    else:
        call(
            loss, [floats[0][:1, :8], floats[1][:1, :7], *floats[2:], targets[:1, :6].contiguous()]
        )
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = field("VmRSS:")
    call(loss, given)
    return field("VmHWM:") - before


def added_mebibytes(loss, given):
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(_added_mebibytes, (loss, [each.numpy() for each in given]))


def print_table(title, contenders, cases, options):
    print(f"\n| {title} | {' | '.join(contenders)} |\n|---|{'--:|' * len(contenders)}")
    for label, given in cases:
        times, cells = race(contenders, given, options.rounds), []
        for name, loss in contenders.items():
            memory = f" ({added_mebibytes(loss, given):.0f})" if options.memory else ""
            ratio = times[name] / next(iter(times.values()))
            cells.append(f"{times[name]:.4g}{memory}" + (f", {ratio:.1f}x" if cells else ""))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def alone(options):
    def case(batch, frames, labels, classes):
        targets = torch.randint(1, classes, (batch, labels), dtype=torch.int32)
        logits = torch.randn(batch, frames, labels + 1, classes)
        return f"{batch}, {frames}, {labels}, {classes} ({logits.nbytes / 2**20:.0f})", (
            logits,
            targets,
        )

    contenders = available({"xbackend": ours, "warp-transducer": warp, "torchaudio": torchaudio})
    print_table("B, T, U, V: ms (MiB)", contenders, (case(*each) for each in SHAPES), options)


class Toy(torch.nn.Module):
    """Each label is some frames of its own noisy pattern. The predictor knows the last one."""

    def __init__(self, units, classes):
        super().__init__()
        self.patterns = torch.randn(classes, 64)
        self.encoder, self.out = torch.nn.Linear(64, units), torch.nn.Linear(units, classes)
        self.predictor = torch.nn.Linear(64, units)

    def forward(self, batch, frames, labels):
        classes = len(self.patterns)
        targets = 1 + torch.randint(1, classes - 1, (batch, labels)).cumsum(1) % (classes - 1)
        heard = self.patterns[targets.repeat_interleave(frames // labels, 1)]
        encoder = self.encoder(heard + 0.3 * torch.randn_like(heard))
        predictor = self.predictor(self.patterns[torch.nn.functional.pad(targets, (1, 0))])
        return encoder, predictor, self.out.weight, self.out.bias, targets.int()

    def learn(self, steps):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        for _ in range(steps):
            optimizer.zero_grad()
            fused(*self(12, 12, 3)).backward()
            optimizer.step()
            schedule.step()


def with_joiner(options):
    def cases():
        toy = Toy(*JOINER[3:])
        for name, steps in ("Untrained", 0), ("Trained", options.steps):
            if steps:
                toy.learn(steps)
            given = [each.detach().clone() for each in toy(*JOINER[:3])]
            exact = call(joiner_and_ours, [*(each.double() for each in given[:4]), given[4]])
            pairs = zip(call(fused, given), exact, strict=True)
            error = max((found - true).norm() / true.norm() for found, true in pairs)
            yield f"{name}: a loss of {fused(*given):.3g}, a gradient within {error:.0e}", given

    contenders = {"fused": fused, "joiner and xbackend": joiner_and_ours}
    contenders |= {"joiner and warp-transducer": joiner_and_warp, "k2's pruned recipe": pruned}
    print_table(f"B, T, U, H, V = {JOINER}: ms (MiB)", available(contenders), cases(), options)


def on_a_gpu(options):
    def milliseconds(loss, given):
        times = []
        for _ in range(2 + options.rounds):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call(loss, given)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
        return f"{min(times):.3g}"

    contenders = {"fused": fused, "joiner and xbackend": joiner_and_ours}
    print(f"\n| B, T, U, H, V, untrained: ms | {' | '.join(contenders)} |\n|---|--:|--:|")
    for shape in JOINER, (16, 400, 100, 640, 1024):
        *floats, targets = Toy(*shape[3:])(*shape[:3])
        given = [*(each.detach().cuda() for each in floats), targets]
        print(
            f"| {shape} | {' | '.join(milliseconds(each, given) for each in contenders.values())} |"
        )


def main():
    parts = {"alone": alone, "joiner": with_joiner, "gpu": on_a_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=["alone", "joiner"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1200, help="of the toy's training")
    parser.add_argument("--no-memory", dest="memory", action="store_false")
    options = parser.parse_args()
    torch.manual_seed(0)
    if "gpu" not in options.only:
        prepare()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
