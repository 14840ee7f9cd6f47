"""Wildcards and free ends on every build. These also run under the sanitizers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from ctc.cases import (
    examples,
    random_logits,
    random_targets,
    spoken_logits,
    tiny_utterances,
    utterances,
)
from ctc.references import collapse, log_probability, log_softmax, path_scores
from hypothesis import given
from hypothesis import strategies as st

import xbackend as xb
from xbackend._native.extension import native

STAR = 1000


def align_one(logits, target, blank=0, **options):
    return xb.ctc_align(logits[None], [target], blank=blank, wildcard=STAR, **options)[0]


@st.composite
def with_gaps(draw, cases, penalties):
    """(logits, labels, blank), the target with its wildcards, the gaps' places, and the options."""
    case = _, labels, _ = draw(cases)
    places = draw(st.lists(st.integers(0, len(labels)), max_size=len(labels) // 2 + 2))
    target = list(labels)
    for place in sorted(places, reverse=True):
        target.insert(place, STAR)
    options = {
        "free_ends": draw(st.booleans()),
        "wildcard_penalty": draw(st.sampled_from(penalties)),
    }
    return case, target, {*places, *((0, len(labels)) if options["free_ends"] else ())}, options


def exact_scores(logits, labels, blank, gaps, penalty):
    """Every path that spells the labels, with the best choice for each of its frames in a gap."""
    scores = {}
    for path in path_scores(np.zeros(logits.shape), labels, blank):
        terms = []
        for t, (row, label) in enumerate(zip(logits.tolist(), path, strict=True)):
            choices = [Fraction(row[label])] if row[label] > -math.inf else []
            if label == blank and len(collapse(path[:t], blank)) in gaps and penalty < math.inf:
                choices.append(Fraction(max(row)) - Fraction(penalty))
            terms.append(max(choices, default=None))
        if None not in terms:
            scores[path] = sum(terms)
    return scores


def without_wildcards(path, blank):
    return tuple(blank if label == STAR else label for label in path)


PENALTIES = [0, 0.3, 1, 1, 7, 1e9 + 0.1, 1e30, math.inf]


@examples(150)
@given(with_gaps(tiny_utterances() | tiny_utterances(masks=True), PENALTIES))
def test_finds_the_best_of_all_paths(kernel, drawn):
    (logits, labels, blank), target, gaps, options = drawn
    scores = exact_scores(logits, labels, blank, gaps, options["wildcard_penalty"])
    if not scores:
        with pytest.raises(ValueError, match="utterance 0 has no alignment"):
            align_one(logits, target, blank, **options)
        return
    alignment, best = align_one(logits, target, blank, **options), max(scores.values())
    assert best - scores[without_wildcards(alignment.path, blank)] < 1e-7
    assert alignment.score == pytest.approx(log_probability(logits, best), rel=1e-6, abs=1e-5)


def textbook_viterbi(emissions, states):
    best = np.r_[0, np.full(len(states) - 1, -np.inf)]
    skips = np.where(states[2:] != states[:-2], 0, -np.inf)
    for row in emissions:
        moved, skipped = np.r_[-np.inf, best[:-1]], np.r_[-np.inf, -np.inf, best[:-2] + skips]
        best = np.max([best, moved, skipped[: len(best)]], axis=0) + row
    return best[-2:].max()


@examples(20)
@given(with_gaps(utterances(), [0, 0.5, 3]))
def test_path_spans_and_score_agree_with_textbook_viterbi(kernel, drawn):
    (logits, labels, blank), target, gaps, options = drawn
    alignment = align_one(logits, target, blank, **options)
    scores = log_softmax(logits)
    states = np.array([blank, *itertools.chain(*((label, blank) for label in labels))])
    emissions, as_speech = scores[:, states], scores.max(axis=1) - options["wildcard_penalty"]
    for gap in gaps:
        emissions[:, 2 * gap] = np.maximum(scores[:, blank], as_speech)
    best = textbook_viterbi(emissions, states)
    assert alignment.score == pytest.approx(best, rel=1e-6, abs=1e-4)

    assert [span.label for span in alignment.spans] == target
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(alignment.spans))
    path, visited, done = np.full(len(logits), blank), np.zeros(len(logits), int), 0
    for span in alignment.spans:
        path[span.start : span.end] = span.label
        if span.label != STAR:
            visited[span.start :], visited[span.end :], done = 2 * done + 1, 2 * done + 2, done + 1
            probabilities = np.exp(scores[span.start : span.end, span.label])
            assert abs(span.confidence - probabilities.mean()) < 1e-5
    assert path.tolist() == alignment.path
    assert emissions[range(len(logits)), visited].sum() == pytest.approx(best, abs=1e-9)


def test_a_wildcard_spans_the_speech_that_it_takes_or_nothing(kernel):
    logits = 9 * np.eye(4)[[3, 0, 1, 1, 0, 3, 0, 3, 0, 2, 0, 2, 3]]
    alignment = align_one(logits, [1, STAR, STAR, 2, STAR, 2], free_ends=True)
    assert alignment.path == [0, 0, 1, 1, 0, STAR, STAR, STAR, 0, 2, 0, 2, 0]
    spans = [(span.start, span.end, round(span.confidence)) for span in alignment.spans]
    assert spans == [(2, 4, 1), (5, 8, 0), (8, 8, 0), (9, 10, 1), (10, 10, 0), (11, 12, 1)]
    assert alignment.score == pytest.approx(log_softmax(logits).max(axis=1).sum() - 4)


def test_finds_planted_labels_among_speech_that_is_left_out(build):
    spoken = random_targets(1, 1500, 32)[0].tolist()
    logits, path = spoken_logits(spoken, 6000, 32, 12)
    target = [*spoken[200:600], STAR, *spoken[1000:1400]]
    spans = align_one(logits, target, free_ends=True).spans
    frames = np.flatnonzero(path).tolist()
    assert [span.start for span in spans] == [*frames[200:601], *frames[1000:1400]]
    assert spans[400].end == frames[999] + 1
    whole = align_one(logits, spoken).spans
    assert spans[:400] + spans[401:] == whole[200:600] + whole[1000:1400]


def test_a_ragged_batch_equals_its_utterances(kernel):
    logits, lengths = random_logits(5, 90, 6), [90, 0, 9, 50, 2]
    targets = [[1, 2, STAR, 3] * 9, [STAR], [], [5, 5], [STAR, 1, STAR, 2, STAR]]
    for free_ends in (False, True):
        alone = [
            align_one(logits[b, :count], targets[b], free_ends=free_ends)
            for b, count in enumerate(lengths)
        ]
        padded, _ = xb.pad(targets, -1)
        assert xb.ctc_align(logits, padded, lengths, wildcard=STAR, free_ends=free_ends) == alone
        assert alone[1] == xb.Alignment([], [xb.Span(STAR, 0, 0, 0.0)], 0.0)


@pytest.mark.parametrize("wildcard", [4, 5, -2, -1])
def test_any_id_that_the_target_does_not_need_will_do(wildcard):
    logits = 9 * np.eye(5)[[[1, 3, 3, 2]]]
    targets, lengths = np.array([[1, wildcard, 2]]), [3]
    (alignment,) = xb.ctc_align(logits, targets, None, lengths, wildcard=wildcard)
    assert alignment.path == [1, wildcard, wildcard, 2]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([1], {"wildcard": 0}, "wildcard is 0, and that is the blank"),
        ([1], {"wildcard": 4, "blank": -1}, "wildcard is 4, and that is the blank"),
        ([1], {"wildcard": -1}, "that is ignore_id"),
        ([1], {"wildcard": 2**31}, "too large"),
        ([1], {"wildcard": "*"}, r"wildcard is '\*'. Pass an integer"),
        ([1], {"wildcard_penalty": -1}, "wildcard_penalty is -1"),
        ([1], {"wildcard_penalty": math.nan}, "wildcard_penalty is nan"),
        ([1], {"wildcard_penalty": None}, "wildcard_penalty is None"),
        ([1, 5], {}, "label 5 at position 1"),
        ([5, 1, 6], {"wildcard": 5}, "label 6 at position 2"),
        ([1, 5, 1, 2], {"wildcard": 5}, "needs 4 frames and has 3"),
    ],
)
def test_refuses_bad_arguments(target, options, message):
    with pytest.raises(ValueError, match=message):
        xb.ctc_align(random_logits(1, 3, 5), [target], **options)


def test_nan_in_a_free_end_is_an_error(kernel):
    logits = random_logits(6, 5)
    logits[0, 3] = np.nan
    with pytest.raises(ValueError, match=r"Frame 0 of utterance 0 .* nan"):
        align_one(logits, [1], free_ends=True)


def test_the_entry_point_checks_the_gaps():
    counts = [np.array(each, np.int32) for each in ([6], [2], [1, 2])]
    outputs = np.empty(1), np.empty((1, 6), np.int32), np.empty((1, 6))
    start = "portable", 1, False, 1 << 30, random_logits(1, 6, 5), *counts, 0, *outputs
    flags, left_out = np.ones(3, bool), np.empty((1, 6), bool)
    assert native.align(*start, flags, 1.0, left_out) is None
    for rest in [(flags[:2], 1.0, left_out), (flags, math.nan, left_out), (flags, 1.0, left_out.T)]:
        with pytest.raises(ValueError):
            native.align(*start, *rest)
    with pytest.raises(ValueError, match="left_out"):
        native.align(*start, flags)
