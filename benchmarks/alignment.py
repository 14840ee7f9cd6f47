"""Times `ctc_align` with gaps against the same call without them, and prints Markdown."""

import functools
import multiprocessing

import numpy as np
from ctc import label, print_table, race
from ngram import measure

import xbackend as xb

SHAPES = [(1, 50, 10, 32), (16, 400, 60, 32), (1, 2000, 20, 5000), (1, 20_000, 5000, 32)]
AN_HOUR = (1, 180_000, 50_000, 32)


def calls(shape):
    batch, frames, count, classes = shape
    random = np.random.default_rng(0)
    logits = random.standard_normal((batch, frames, classes), np.float32)
    targets = random.integers(1, classes, (batch, count))
    starred = np.insert(targets, np.arange(6, count, 6), classes, axis=1)
    align = functools.partial(xb.ctc_align, logits)
    return {
        "plain": functools.partial(align, targets),
        "free ends": functools.partial(align, targets, free_ends=True),
        "a wildcard every 6 labels": functools.partial(align, starred, wildcard=classes),
    }


def main():
    print_table("Time, ms.", {label(shape): race(calls(shape), rounds=3) for shape in SHAPES})
    cells = {}
    for name, call in calls(AN_HOUR).items():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            seconds, peak, _ = process.apply(measure, (call,))
        cells[name] = f"{seconds:.1f} s, {peak / 1e6:.0f} MB"
    print_table("One call, and what it adds to the peak memory.", {label(AN_HOUR): cells})


if __name__ == "__main__":
    main()
