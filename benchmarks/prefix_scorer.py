"""Times the prefix scorer against ESPnet's CTCPrefixScoreTH over a whole decode.

It needs PyTorch and ESPnet's search modules: `pip install six && pip install --no-deps
espnet==0.10.6`. One search is recorded, and each scorer then makes all of that search's calls, from
its construction to the last selection of survivors. Their scores are checked against each other.
"""

import argparse
import functools
import time
import types
from typing import NamedTuple

import numpy as np
import torch
from espnet.nets.scorers.ctc import CTCPrefixScorer

import xbackend as xb

FRAMES, LABELS = 300, 40
CTC_WEIGHT = 0.3
# Classes, the beam, and whether the decoder picks 1.5 beams of candidates, as ESPnet does.
CASES = [(500, 10, True), (500, 20, True), (5000, 10, True), (5000, 20, True), (500, 10, False)]
IDENTITY = types.SimpleNamespace(log_softmax=lambda log_probs: log_probs)


class Step(NamedTuple):
    prefixes: torch.Tensor  # (N, length), starting with sos
    candidates: torch.Tensor | None
    parents: torch.Tensor  # of the survivors
    labels: torch.Tensor


def speech(classes, lead, generator):
    """Log-probabilities of noise in which a blank or a label leads, and those labels."""
    target = generator.integers(1, classes - 1, LABELS)
    path = np.zeros(FRAMES, int)
    path[2 * np.sort(generator.choice(FRAMES // 2, LABELS, replace=False))] = target
    logits = generator.standard_normal((FRAMES, classes), np.float32)
    logits[np.arange(FRAMES), path] += lead
    return torch.from_numpy(logits).log_softmax(1), target


def record(log_probs, target, beam, pre_beam, generator):
    """The steps of a joint search, whose decoder prefers the target among noise."""
    classes = log_probs.shape[1]
    scorer = xb.CTCPrefixScorer(log_probs[None], eos=classes - 1)
    states, prefixes, attention = scorer.start(), torch.tensor([[classes - 1]]), torch.zeros(1, 1)
    steps = []
    for label in target:
        logits = generator.standard_normal((len(states), classes), np.float32)
        logits[:, label] += np.log(classes) + 3
        logits[:, [0, -1]] = -np.inf
        totals = attention + torch.from_numpy(logits).log_softmax(1)
        totals, candidates = totals.topk(int(1.5 * beam) if pre_beam else classes)
        joint = (1 - CTC_WEIGHT) * totals + CTC_WEIGHT * scorer.score(states, candidates)
        best = joint.flatten().topk(beam).indices
        parents, labels = best // joint.shape[1], candidates.flatten()[best]
        steps.append(Step(prefixes, candidates if pre_beam else None, parents, labels))
        states = scorer.advance([states[i] for i in parents], labels)
        prefixes = torch.cat([prefixes[parents], labels[:, None]], 1)
        attention = totals.flatten()[best, None]
    return steps


# Each of these yields the scores of each step.


def ours(log_probs, steps):
    scorer = xb.CTCPrefixScorer(log_probs[None], eos=log_probs.shape[1] - 1)
    states = scorer.start()
    for step in steps:
        yield scorer.score(states, step.candidates)
        states = scorer.advance([states[i] for i in step.parents.tolist()], step.labels)


def as_in_batch_beam_search(kind, log_probs, steps):
    scorer = kind(IDENTITY, log_probs.shape[1] - 1)
    states = [scorer.batch_init_state(log_probs)]
    for step, survivors in steps:
        scores, scored = scorer.batch_score_partial(step.prefixes, step.candidates, states, None)
        states = [scorer.select_state(scored, parent, label) for parent, label in survivors]
        yield scores


def best_time(run, seconds):
    """The shortest whole decode in ms, of as many as fit in `seconds`, and at least two."""
    times = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        for _ in run():
            pass
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def measure(classes, beam, pre_beam, lead):
    generator = np.random.default_rng(0)
    log_probs, target = speech(classes, np.log(classes) + lead, generator)
    steps = record(log_probs, target, beam, pre_beam, generator)
    # The search hands over each survivor's indices as tensors, which it has made for other uses.
    calls = [(step, list(zip(step.parents, step.labels, strict=True))) for step in steps]
    espnets, drop_in = (
        functools.partial(as_in_batch_beam_search, kind, log_probs, calls)
        for kind in (CTCPrefixScorer, xb.dropin.espnet.CTCPrefixScorer)
    )
    for wanted, found in zip(espnets(), drop_in(), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-3)
    theirs = best_time(espnets, 0)
    public, dropped = best_time(lambda: ours(log_probs, steps), 0.2), best_time(drop_in, 0.2)
    cells = classes, beam, int(1.5 * beam) if pre_beam else "all", f"{theirs:.0f}"
    return *cells, *(f"{each:.2f} ({theirs / each:.0f}x)" for each in (public, dropped))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--lead", type=float, default=6, help="each frame's winner is raised by ln V plus this"
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print("| V | beam | candidates | ESPnet, ms | xbackend, ms | the drop-in, ms |")
    print("|--:" * 6 + "|")
    for case in CASES:
        print("|", " | ".join(map(str, measure(*case, args.lead))), "|", flush=True)


if __name__ == "__main__":
    main()
