"""Forced alignment on every build, with no framework. These also run under the sanitizers."""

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
from ctc.references import best_score, collapse, log_probability, log_softmax, path_scores
from hypothesis import given

import xbackend as xb
from xbackend._kernels.alignment import cpu


def align_one(logits, target, blank=0):
    return xb.ctc_align(logits[None], [target], blank=blank)[0]


@examples(200)
@given(tiny_utterances() | tiny_utterances(masks=True))
def test_finds_the_best_of_all_paths(kernel, case):
    scores = path_scores(*case)
    if not scores:
        with pytest.raises(ValueError, match="utterance 0 has no alignment"):
            align_one(*case)
        return
    alignment, best = align_one(*case), max(scores.values())
    assert best - scores[tuple(alignment.path)] < 1e-7
    assert alignment.score == pytest.approx(log_probability(case[0], best), rel=1e-6, abs=1e-5)


@examples(40)
@given(utterances())
def test_path_spans_and_score_agree_with_plain_viterbi(kernel, case):
    logits, target, blank = case
    alignment = align_one(*case)
    scores = log_softmax(logits)[np.arange(len(logits)), alignment.path]
    assert collapse(alignment.path, blank) == target
    assert scores.sum() == pytest.approx(best_score(*case), rel=1e-12, abs=1e-10)
    assert alignment.score == pytest.approx(scores.sum(), rel=1e-6, abs=1e-4)
    assert [span.label for span in alignment.spans] == target
    path = np.full(len(logits), blank)
    for span in alignment.spans:
        path[span.start : span.end] = span.label
        assert abs(span.confidence - np.exp(scores[span.start : span.end]).mean()) < 1e-5
    assert path.tolist() == alignment.path


def test_ties_go_to_the_earliest_start(kernel):
    assert align_one(np.zeros((7, 4), np.float32), [1, 1, 2]).path == [1, 0, 1, 2, 0, 0, 0]


def test_recovers_a_long_planted_path(build):
    target = random_targets(1, 1500, 32)[0]
    logits, path = spoken_logits(target, 6000, 32, 12)
    assert align_one(logits, target).path == path.tolist()


def test_a_ragged_batch_equals_its_utterances(kernel):
    logits, lengths = random_logits(4, 400, 6), [400, 0, 9, 250]
    targets = [[1, 2, 3] * 30, [], [], [5, 5]]
    alone = [align_one(logits[b, :count], targets[b]) for b, count in enumerate(lengths)]
    logits[3, 250:] = np.nan
    assert xb.ctc_align(logits.swapaxes(0, 1), targets, lengths, layout="TBV") == alone
    assert alone[1] == xb.Alignment([], [], 0.0)


def test_refuses_what_has_no_alignment(kernel):
    logits = random_logits(2, 6, 5)
    with pytest.raises(ValueError, match="utterance 1 needs 7 frames and has 6"):
        xb.ctc_align(logits, [[1], [1, 1, 1, 1]])
    logits[1, 4, 3] = np.nan
    with pytest.raises(ValueError, match=r"Frame 4 of utterance 1 .* nan"):
        xb.ctc_align(logits, [[1], [2]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masks_of_several_sizes_on_needed_labels_need_no_numpy(build, monkeypatch, dtype):
    monkeypatch.delattr(cpu, "_NumpyViterbi")
    target, logits = random_targets(1, 100, 12)[0], random_logits(600, 12, dtype=dtype)
    logits[:, 1:4] = -100
    expected = align_one(logits, target).path
    logits[:, 1:4] = -1e9, -1e30, np.finfo(dtype).min
    assert align_one(logits, target).path == expected
