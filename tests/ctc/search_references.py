"""Beam search from its definition, sharing no code with the library. Each takes (T, V) logits."""

import itertools
import math
from collections import defaultdict

import numpy as np
from ctc.references import collapse, log_softmax


def all_sequences(logits, blank=0):
    """For each label sequence that is possible, its log-probability and its best path."""
    frames, sums, best = log_softmax(logits).tolist(), defaultdict(lambda: -math.inf), {}
    for path in itertools.product(range(logits.shape[1]), repeat=len(frames)):
        score = sum(frame[label] for frame, label in zip(frames, path, strict=True))
        if score > -math.inf:
            labels = tuple(collapse(path, blank))
            sums[labels] = np.logaddexp(sums[labels], score)
            best[labels] = max(best.get(labels, (score, path)), (score, path))
    return {labels: (total, best[labels][1]) for labels, total in sums.items()}


def spans_along(path, logits, blank=0):
    probabilities, spans, start = np.exp(log_softmax(logits)), [], 0
    for label, run in itertools.groupby(path):
        end = start + len(list(run))
        if label != blank:
            spans.append((label, start, end, probabilities[start:end, label].mean()))
        start = end
    return spans


def textbook_search(logits, beam, prune=None, estimate=lambda labels: 0, secure=None):
    """The beam at the end, as {labels: log-probability}. It tries every extension, with blank 0.

    With `secure`, the best prefix by that estimate survives too, if it stays or is the last such
    one with the frame's best label.
    """
    prefixes = {(): (0.0, -math.inf)}
    for frame in log_softmax(logits):
        grown = defaultdict(lambda: [-math.inf, -math.inf])
        for prefix, (in_blank, in_label) in prefixes.items():
            total = np.logaddexp(in_blank, in_label)
            terms = [(prefix, 0, total + frame[0])]
            for label in range(1, len(frame)):
                longer, repeats = (*prefix, label), prefix[-1:] == (label,)
                if repeats:
                    terms.append((prefix, 1, in_label + frame[label]))
                if prune is None or frame[label] >= frame.max() - prune or longer in prefixes:
                    terms.append((longer, 1, (in_blank if repeats else total) + frame[label]))
            for labels, end, term in terms:
                grown[labels][end] = np.logaddexp(grown[labels][end], term)
        ranked = sorted(grown, key=lambda each: -np.logaddexp(*grown[each]) - estimate(each))
        if secure:
            anchor = max(prefixes, key=lambda each: np.logaddexp(*prefixes[each]) + secure(each))
            rivals = [*prefixes, (*anchor, int(frame.argmax()))] if frame.argmax() else prefixes
            anchor = max(rivals, key=lambda each: np.logaddexp(*grown[each]) + secure(each))
            ranked.sort(key=lambda each: each != anchor)
        prefixes = {
            each: grown[each]
            for each in ranked[: beam + bool(secure)]
            if max(grown[each]) > -math.inf
        }
    return {labels: np.logaddexp(*ends) for labels, ends in prefixes.items()}


def spoken(labels, classes, margin=30.0):
    """Logits (1, T, V) that say the labels, each on one frame with a blank after it."""
    return margin * np.eye(classes)[[[each for label in labels for each in (label, 0)]]]


def write_arpa(folder, ngrams):
    """From a bigram, as {words: (log10 probability, back-off)}."""
    orders = [[key for key in ngrams if key.count(" ") == spaces] for spaces in (0, 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(keys)}" for n, keys in enumerate(orders, 1) if keys)]
    lines += ["\\1-grams:", *(f"{ngrams[key][0]} {key} {ngrams[key][1]}" for key in orders[0])]
    lines += ["\\2-grams:"] * bool(orders[1]) + [f"{ngrams[key][0]} {key}" for key in orders[1]]
    (folder / "lm.arpa").write_text("\n".join([*lines, "\\end\\"]), encoding="utf-8")
    return folder / "lm.arpa"


def unigrams(folder, *words):
    return write_arpa(folder, dict.fromkeys(["<s>", "</s>", *words], (-1, 0)) | {"<unk>": (-7, 0)})


def bigram_log_probability(ngrams, words, end=True):
    words = ["<s>", *(word if word in ngrams else "<unk>" for word in words), *["</s>"] * end]
    return math.log(10) * sum(
        ngrams[f"{a} {b}"][0] if f"{a} {b}" in ngrams else ngrams[a][1] + ngrams[b][0]
        for a, b in itertools.pairwise(words)
    )
