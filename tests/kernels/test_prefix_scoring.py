"""The prefix scorer on each build. These also run under the sanitizers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ctc.prefixes import by_lattice, over_all_paths, speech, state_of
from numpy.testing import assert_allclose, assert_array_equal

import xbackend as xb
from xbackend._native.extension import native

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_exact(found, wanted):
    """To a few of the last bits of the score, or of 1 where the score is smaller."""
    error = {"float32": 5e-7, "float64": 1e-13}[found.dtype.name]
    with np.errstate(over="ignore"):
        wanted = np.where(np.isinf(np.asarray(wanted, found.dtype)), -np.inf, wanted)
    assert_allclose(found, wanted, rtol=error, atol=error)


def noise(*shape, dtype=np.float64, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def test_the_two_references_agree():
    logits = noise(5, 3)
    row_of = over_all_paths(logits, blank=1)
    for prefix in [(), (0,), (2, 2), (0, 2, 0), (2, 2, 2), (2, 2, 2, 2)]:
        assert_allclose(by_lattice(logits, prefix, blank=1), row_of(prefix), rtol=1e-14)


@DTYPES
@pytest.mark.parametrize("blank", [0, 2])
def test_every_prefix_scores_the_sum_over_all_paths(build, dtype, blank):
    logits, lengths = noise(4, 5, 3, dtype=dtype), [5, 0, 1, 4]
    logits[0, 2, 1] = -np.inf
    logits[3, 4] = np.nan  # padding
    references = [over_all_paths(logits[b, :length], blank) for b, length in enumerate(lengths)]
    scorer = xb.CTCPrefixScorer(logits, lengths, blank=blank)
    states, names = scorer.start(), [(b, ()) for b in range(4)]
    labels = [each for each in range(3) if each != blank]
    for _ in range(7):
        assert_exact(scorer.score(states), [references[b](prefix) for b, prefix in names])
        names = [(b, (*prefix, label)) for label in labels for b, prefix in names]
        states = scorer.advance(states * 2, np.repeat(labels, len(states)))


@DTYPES
@pytest.mark.parametrize("count", [0, 1, 7, 16, 37])
def test_candidates_in_any_order_and_number(build, dtype, count):
    logits, target = speech(50, 19, 6, dtype=dtype)
    scorer = xb.CTCPrefixScorer(logits[None])
    prefixes = [target[:length] for length in range(5)]
    candidates = np.random.default_rng(0).integers(0, 19, (5, count))
    wanted = np.array([by_lattice(logits, each) for each in prefixes])
    found = scorer.score([state_of(scorer, each) for each in prefixes], candidates)
    assert_exact(found, np.take_along_axis(wanted, candidates, axis=1))


def hard_cases(dtype):
    for lead in (0, 8, 300, 1e5):
        yield speech(90, 18, lead, dtype=dtype)
    logits, target = speech(90, 18, 8, dtype=dtype)
    yield logits + dtype(1e4), target
    yield np.tile(logits[:30], (3, 1)), target  # several places fit a prefix equally well
    lowest = max(float(np.finfo(dtype).min), -1e300)
    for mask in (-1e4, -1e9, -1e30, lowest, -np.inf):
        for where in (np.s_[:, target[1]], np.s_[20:60, 0], np.s_[:70, 1::2]):
            masked = logits.copy()
            masked[where] = mask
            yield masked, target


@DTYPES
def test_confident_shifted_and_masked_logits(build, dtype):
    for logits, target in hard_cases(dtype):
        scorer = xb.CTCPrefixScorer(logits[None])
        prefixes = [target[:1], target, target[::-1], [target[0]] * 4]
        found = scorer.score([state_of(scorer, each) for each in prefixes])
        assert_exact(found, [by_lattice(logits, each) for each in prefixes])
        assert found.max() <= 0


def test_a_label_is_found_far_from_where_its_prefix_is_likely(build):
    logits, target = speech(200, 6, 30)
    logits[:, 5] = -1e4
    logits[190, 5] = 0
    prefix = [each for each in target if each != 5][:2]
    scorer = xb.CTCPrefixScorer(logits[None])
    (found,) = scorer.score([state_of(scorer, prefix)])
    assert -5000 < found[5] < -300
    assert_exact(found, by_lattice(logits, prefix))


@DTYPES
def test_a_long_recording_does_not_underflow(build, dtype):
    logits, target = speech(2000, 5, 3, dtype=dtype)
    scorer = xb.CTCPrefixScorer(logits[None])
    (found,) = scorer.score([state_of(scorer, target[:20])])
    assert np.exp(float(found[0])) == 0  # beyond a double
    assert_exact(found, by_lattice(logits, target[:20]))
    whole = scorer.score([state_of(scorer, target)], [[0]])[0]
    assert_exact(whole, [-xb.ctc_loss(logits[None].astype(float), [target])])


@DTYPES
@pytest.mark.parametrize("chunk", [1, 5, 16, 23])
def test_a_stream_scores_as_the_whole_recording_does(build, dtype, chunk):
    logits, lengths = noise(2, 47, 20, dtype=dtype), np.array([47, 30])
    scorer = xb.CTCPrefixScorer(logits[:, :0])
    states, names = scorer.start(), [(0, ()), (1, ())]
    generator = np.random.default_rng(0)
    for first in range(0, 47, chunk):
        new = logits[:, first : first + chunk]
        scorer.extend(new, np.clip(lengths - first, 0, new.shape[1]))
        # Only some states are scored, so the others fall behind by different amounts.
        for _ in range(1 + chunk // 3):
            index, label = -generator.integers(1, 3), generator.integers(1, 3)
            states += scorer.advance([states[index]], [label])
            names.append((names[index][0], (*names[index][1], label)))
        scorer.score([states[i] for i in generator.integers(len(states), size=3)])
    wanted = [by_lattice(logits[b, : lengths[b]], prefix) for b, prefix in names]
    assert_exact(scorer.score(states), wanted)


@pytest.mark.parametrize("bad", [np.nan, np.inf, [-np.inf] * 20])
@pytest.mark.parametrize("frame", [0, 20, 34])
def test_frames_that_are_refused_leave_no_trace(build, bad, frame):
    logits = noise(2, 40, 20, dtype=np.float32)
    scorer = xb.CTCPrefixScorer(logits[:, :5])
    states = scorer.advance(scorer.start(), [1, 2])
    before, spoilt = scorer.score(states), logits[:, 5:].copy()
    spoilt[1, frame, : np.size(bad)] = bad
    with pytest.raises(ValueError, match=f"Frame {frame} of utterance 1 has no best class"):
        scorer.extend(spoilt)
    assert_array_equal(scorer.score(states), before)
    scorer.extend(logits[:, 5:7])
    assert_exact(scorer.score(states), [by_lattice(logits[b, :7], [b + 1]) for b in range(2)])


def search(logits):
    scorer = xb.CTCPrefixScorer(logits[:, :100])
    states = scorer.start() * 8
    for step in range(3):
        states = scorer.advance(states, 1 + (np.arange(len(states)) + step) % 7)
    scorer.extend(logits[:, 100:])
    return scorer.score(scorer.advance(states, [3] * len(states)) + states)


def test_the_scores_do_not_depend_on_the_threads(monkeypatch):
    logits, results = noise(6, 400, 100, dtype=np.float32), []
    for threads in ("1", "4"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(search(logits))
    assert_array_equal(*results)


def test_threads_may_share_a_scorer_and_its_states():
    logits = noise(1, 300, 9)
    scorer = xb.CTCPrefixScorer(logits[:, :10])
    states = [state_of(scorer, [1, 2, 3])]
    with ThreadPoolExecutor(3) as pool:
        scoring = [pool.submit(scorer.score, states) for _ in range(200)]
        for t in range(10, 300):
            scorer.extend(logits[:, t : t + 1])
        assert all(np.isfinite(each.result()).all() for each in scoring)
    assert_exact(scorer.score(states), [by_lattice(logits[0], [1, 2, 3])])


def test_the_extension_trusts_no_argument():
    options = "portable", 4, 2, 5, 0, 4, True, False, False, False, -np.inf
    scorer, other = native.prefix_scorer(*options), native.prefix_scorer(*options)
    states, logits = tuple(native.prefix_start(scorer)), noise(2, 3, 5, dtype=np.float32)
    classes, scores = np.ones((2, 3), np.int64), np.empty((2, 3), np.float32)
    bad_scorers, bad_threads = [None, states[0]], [0]
    bad_states = [list(states), states[:1], (scorer, scorer), tuple(native.prefix_start(other))]
    calls = {
        native.prefix_scorer: (
            options,
            [["sse9"], [2], [-1], [0, 2**30], [-1, 5], [-1, 5], [], [], [], [], [0.0, np.nan]],
        ),
        native.prefix_extend: (
            (scorer, 1, False, logits, np.int32([3, 2])),
            [
                *(bad_scorers, bad_threads, []),
                [logits[:1], logits[..., :4], logits.astype(float), logits[..., ::-1]],
                [np.int32([4, 0]), np.int32([-1, 0]), np.int32([1])],
            ],
        ),
        native.prefix_advance: (
            (scorer, 1, False, states, classes[0, :2]),
            [
                *(bad_scorers, bad_threads, [], bad_states),
                [np.int64([1, 5]), np.int64([-1, 1]), np.int64([1, 2**32]), np.int32([1, 1])],
            ],
        ),
        native.prefix_score: (
            (scorer, 1, False, states, classes, scores),
            [
                *(bad_scorers, bad_threads, [], bad_states),
                [None, classes * 5, -classes, classes[:1], classes[:, :2]],
                [scores[:1], scores.astype(float), np.broadcast_to(scores, (2, 3))],
            ],
        ),
    }
    for function, (valid, spoilt) in calls.items():
        function(*valid)
        for index, values in enumerate(spoilt):
            for value in values:
                with pytest.raises(ValueError):
                    function(*valid[:index], value, *valid[index + 1 :])


def test_states_outlive_their_scorer_and_belong_to_no_other():
    logits = noise(1, 4, 3)
    states = xb.CTCPrefixScorer(logits).start()
    for _ in range(3):  # a new scorer may take the old one's address
        with pytest.raises(ValueError, match="no state of this scorer"):
            xb.CTCPrefixScorer(logits).score(states)


@pytest.mark.parametrize("chunk", [1, 3, 20])
def test_a_hypothesis_that_is_longer_than_its_frames_catches_up(build, chunk):
    logits, labels = noise(1, 22, 4), [1, 2, 2, 3, 1, 3, 2, 1, 1, 3]
    scorer = xb.CTCPrefixScorer(logits[:, :2])
    states = scorer.start()
    for label in labels:
        states += scorer.advance(states[-1:], [label])
    for end in range(2 + chunk, 23, chunk):
        scorer.extend(logits[:, end - chunk : end])
        wanted = [by_lattice(logits[0, :end], tuple(labels[:count])) for count in range(11)]
        assert_exact(scorer.score(states), wanted)
        (longer,) = scorer.advance(states[-1:], [2])
        assert_exact(scorer.score([longer]), [by_lattice(logits[0, :end], (*labels, 2))])


def test_a_state_far_longer_than_its_frames_copies_nothing_and_ends_without_recursion():
    scorer = xb.CTCPrefixScorer(noise(1, 3, 3))
    states = [scorer.start()]
    for step in range(100_000):  # A copy for each would be 400 GB.
        states.append(scorer.advance(states[-1], [1 + step % 2]))
    assert (scorer.score(states[-1]) == -np.inf).all()
