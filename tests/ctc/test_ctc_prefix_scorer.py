"""The prefix scorer's arguments and results. tests/kernels has its numbers."""

import numpy as np
import pytest
from builders.speech import leaf
from ctc.prefixes import by_lattice
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python

import xbackend as xb
from xbackend._native import memory

LOGITS = 2 * np.random.default_rng(0).standard_normal((2, 6, 5), "f")


def after_one_label(logits, *arguments, **options):
    scorer = xb.CTCPrefixScorer(logits, *arguments, **options)
    return scorer.score(scorer.advance(scorer.start(), [1, 2]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_scores_follow_the_logits(backend, dtype):
    logits = leaf(LOGITS, backend, "cpu", dtype)
    lengths, labels, candidates = (
        xb.asarray(np.int32(each), backend=backend) for each in ([6, 4], [1, 2], [[3, 1], [0, 2]])
    )
    scorer = xb.CTCPrefixScorer(logits, lengths)
    scores = scorer.score(scorer.advance(scorer.start(), labels), candidates)
    assert type(scores) is type(logits) and not scores.requires_grad
    assert xb.to_numpy(scores).dtype == ("float64" if dtype == "float64" else "float32")
    host = xb.to_numpy(logits)
    wanted = by_lattice(host[0], [1])[[3, 1]], by_lattice(host[1, :4], [2])[[0, 2]]
    assert_allclose(xb.to_numpy(scores), wanted, rtol=5e-7)


def test_any_layout_and_strides():
    wanted = after_one_label(LOGITS, [6, 3])
    for logits in (np.asfortranarray(LOGITS), LOGITS.repeat(2, 2)[..., ::2], LOGITS.astype(">f4")):
        assert_array_equal(after_one_label(logits, [6, 3]), wanted)
    assert_array_equal(after_one_label(LOGITS.swapaxes(0, 1).copy(), [6, 3], layout="TBV"), wanted)


def test_the_caller_may_reuse_the_buffer_of_the_logits():
    buffer = LOGITS[:, :3].swapaxes(0, 1).copy()
    scorer = xb.CTCPrefixScorer(buffer, layout="TBV")
    buffer[...] = LOGITS[:, 3:].swapaxes(0, 1)
    scorer.extend(buffer)
    buffer[...] = np.nan
    scores = scorer.score(scorer.advance(scorer.start(), [1, 2]))
    assert_allclose(scores, after_one_label(LOGITS), rtol=5e-7)


def test_eos_takes_the_end_from_the_blank():
    plain, scores = after_one_label(LOGITS), after_one_label(LOGITS, eos=-1)
    assert_array_equal(scores[:, 1:], plain[:, [1, 2, 3, 0]])
    assert_array_equal(scores[:, 0], -np.inf)


def test_nothing_follows_eos_or_a_blank():
    scorer = xb.CTCPrefixScorer(LOGITS, eos=4)
    ended = scorer.advance(scorer.start(), [4, 0])
    scorer.extend(LOGITS)
    assert_array_equal(
        scorer.score(ended + scorer.advance(ended, [1, 1])), np.full((4, 5), -np.inf)
    )


def test_no_states_and_no_utterances():
    for scorer in (xb.CTCPrefixScorer(LOGITS), xb.CTCPrefixScorer(LOGITS[:0])):
        assert scorer.advance([], []) == []
        assert scorer.score([]).shape == (0, 5) and scorer.score([], []).shape == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": LOGITS.tolist()}, "logits is a list"),
        ({"logits": LOGITS[0]}, "Give a single utterance a batch axis"),
        ({"logits": LOGITS.astype(int)}, "logits have dtype int64"),
        ({"input_lengths": [6, 7]}, r"input_lengths\[1\] is 7"),
        ({"input_lengths": [2] * 6}, "pass layout='TBV'"),
        ({"blank": 5}, "blank is 5"),
        ({"eos": 5}, "eos is 5.*leave eos out"),
        ({"eos": 1.0}, "eos is 1.0"),
        ({"layout": "VTB"}, "layout is 'VTB'"),
    ],
)
def test_bad_logits_and_options(arguments, message):
    with pytest.raises(xb.XBackendError, match=message):
        xb.CTCPrefixScorer(**{"logits": LOGITS, **arguments})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, states: s.score(states, [[1], [5]]), r"candidates\[1, 0\] is 5.*0 to 4"),
        (lambda s, states: s.score(states, [1, 2]), r"shape \(2,\). Pass shape \(2, K\)"),
        (lambda s, states: s.score(states, [[1.0], [2.0]]), "Pass integers"),
        (lambda s, states: s.score(states, [[1], [2, 3]]), "no array of integers"),
        (lambda s, states: s.score(states[0]), "Pass a list of states"),
        (lambda s, states: s.score([[1, 2]]), "no state of this scorer"),
        (lambda s, states: s.advance(states, [-1, 1]), r"labels\[0\] is -1"),
        (lambda s, states: s.advance(states, [1]), r"Pass shape \(2,\)"),
        (lambda s, states: s.advance([None], [1]), "no state of this scorer"),
        (lambda s, states: s.extend(LOGITS[:1]), "B and V must stay the same"),
        (lambda s, states: s.extend(LOGITS[..., :4]), "B and V must stay the same"),
        (lambda s, states: s.extend(LOGITS.astype(float)), "float64, but .* float32"),
    ],
)
def test_bad_calls(call, message):
    scorer = xb.CTCPrefixScorer(LOGITS)
    with pytest.raises(xb.XBackendError, match=message):
        call(scorer, scorer.start())


def test_what_cannot_fit_is_refused_before_the_work(monkeypatch):
    scorer = xb.CTCPrefixScorer(np.zeros((1, 10_000, 2), "f"))
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**8)
    with pytest.raises(MemoryError, match=r"3\.20 GB for the new prefixes"):
        scorer.advance(scorer.start() * 10_000, [1] * 10_000)
    with pytest.raises(MemoryError, match=r"4\.00 GB for the prefix scorer's copy"):
        xb.CTCPrefixScorer(np.broadcast_to(np.zeros(10_000, "f"), (1, 100_000, 10_000)))


def test_without_the_extension_it_says_how_to_get_it(monkeypatch):
    script = """
        import sys
        sys.modules["xbackend._native._extension"] = None
        import numpy as np, xbackend as xb
        print(xb._native.extension.kernel_path().reason)
        xb.CTCPrefixScorer(np.zeros((1, 2, 3)))
    """
    done = run_python(script, check=False)
    last = done.stderr.splitlines()[-1]
    assert "KernelError: CTCPrefixScorer needs the C++ kernel" in last
    assert "install" in done.stdout and last.endswith(done.stdout.strip())
    monkeypatch.setenv("XBACKEND_CTC_KERNEL", "numpy")
    with pytest.raises(RuntimeError, match=r"needs the C\+\+ kernel.*XBACKEND_CTC_KERNEL"):
        xb.CTCPrefixScorer(LOGITS)
