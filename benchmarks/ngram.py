"""Times the loading of ARPA files, and measures their memory, beside KenLM's if it is installed.

It writes 4-gram models whose lines are not sorted, so that no line shares its context with the
last. Linux only.
"""

import argparse
import importlib.util
import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from xbackend._kernels.ngram.model import read_arpa

ORDER = 4


def write_model(path, total):
    """About `total` n-grams: a fiftieth are words, and the rest are those of a random text."""
    random = np.random.default_rng(0)
    size = total // 50
    words = np.array(["<unk>", "<s>", "</s>", *(f"word{i}" for i in range(3, size))], object)
    text = random.integers(3, size, (total - size) // (ORDER - 1))
    sections = [np.arange(size)[:, None]]
    for length in range(2, ORDER + 1):
        windows = np.lib.stride_tricks.sliding_window_view(text, length)
        _, distinct = np.unique(np.ascontiguousarray(windows).view(f"V{8 * length}"), True)
        sections.append(windows[random.permutation(distinct)])
    with open(path, "w") as file:
        print("\\data\\", file=file)
        for length, section in enumerate(sections, 1):
            print(f"ngram {length}={len(section)}", file=file)
        for length, section in enumerate(sections, 1):
            print(f"\n\\{length}-grams:", file=file)
            end = "\t-0.3010300\n" if length < ORDER else "\n"
            spellings = map(" ".join, zip(*words[section.T], strict=True))
            file.writelines(f"-2.718282\t{spelling}{end}" for spelling in spellings)
        print("\n\\end\\", file=file)


def load_with_kenlm(path):
    import kenlm

    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    return kenlm.Model(str(path), config)


def resident_bytes():
    """The peak and the present."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return np.array([1024 * int(fields[name].split()[0]) for name in ("VmHWM", "VmRSS")])


def measure(call):
    """The seconds, and the bytes that it adds: at the peak, and while its result lives."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_bytes(), time.perf_counter()
    _result = call()
    return time.perf_counter() - start, *(resident_bytes() - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ngrams", type=int, nargs="+", default=[1_000_000, 10_000_000])
    loaders = {"xbackend": read_arpa}
    if importlib.util.find_spec("kenlm"):
        loaders["KenLM"] = load_with_kenlm
    totals = parser.parse_args().ngrams
    print("| N-grams | Reader | Seconds | Peak bytes each | Bytes kept |")
    print("|--:|---|--:|--:|--:|")
    for total in totals:
        with tempfile.NamedTemporaryFile() as file:
            write_model(file.name, total)
            for name, load in loaders.items():
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    seconds, *added = process.apply(measure, (partial(load, file.name),))
                peak, kept = np.divide(added, total)
                print(
                    f"| {total:,} | {name} | {seconds:.2f} | {peak:.1f} | {kept:.1f} |", flush=True
                )


if __name__ == "__main__":
    main()
