"""The loss and gradient of every build, with no framework. These also run under the sanitizers."""

import dataclasses
import math

import numpy as np
import pytest
from ctc.cases import (
    examples,
    problem_of,
    random_logits,
    random_targets,
    run_kernel,
    short_utterances,
    spoken_logits,
    tiny_utterances,
    utterances,
)
from ctc.converged import converged_logits, converged_loss_error, relative_error
from ctc.references import (
    brute_force,
    collapse,
    forward_backward,
    frames_needed,
    log_softmax,
    path_scores,
    to_float,
)
from hypothesis import given
from hypothesis import strategies as st

from xbackend._core.protocols.operations import Threads
from xbackend._kernels.ctc import cpu


def assert_matches(result, expected):
    single = result[1].dtype == np.float32
    assert result[0] >= 0
    assert result[0] == pytest.approx(
        expected[0], rel=1e-6 if single else 1e-11, abs=2e-5 if single else 1e-10
    )
    np.testing.assert_allclose(result[1], expected[1], rtol=0, atol=2e-5 if single else 1e-9)


@examples(120)
@given(tiny_utterances())
def test_equals_the_sum_over_paths(kernel, case):
    assert_matches(run_kernel(*case), brute_force(*case))


@examples(250)
@given(tiny_utterances(masks=True))
def test_masks_of_any_size_equal_the_sum_over_paths(kernel, case):
    result = run_kernel(*case)
    assert_matches(result, brute_force(*case))
    assert not result[1][np.isneginf(case[0])].any()


@examples(80)
@given(utterances())
def test_equals_the_textbook_recursion(build, case):
    logits, target, blank = case
    result = run_kernel(*case)
    assert_matches(result, forward_backward(*case))
    alone = cpu.loss_and_gradient(logits[None], problem_of([target], [len(logits)], blank), None)
    assert (alone[0][0], alone[1]) == (result[0], None)


def posteriors_of(logits, target, blank):
    problem = dataclasses.replace(problem_of([target], [len(logits)], blank), posteriors=True)
    return cpu.loss_and_gradient(logits[None], problem)[1][0]


@examples(150)
@given(short_utterances())
def test_a_short_utterance_equals_the_textbook_recursion(build, case):
    logits, target, blank = case
    loss, gradient = forward_backward(*case)
    result, posteriors = run_kernel(*case), posteriors_of(*case)
    assert result[0] == pytest.approx(loss, rel=1e-6, abs=1e-6)
    np.testing.assert_allclose(result[1], gradient, rtol=0, atol=2e-6)
    np.testing.assert_allclose(posteriors, np.exp(log_softmax(logits)) - gradient, atol=2e-6)
    assert not np.signbit(posteriors).any()
    alone = cpu.loss_and_gradient(logits[None], problem_of([target], [len(logits)], blank), None)
    assert alone[0][0] == result[0]


@pytest.mark.parametrize("unlikely", [np.s_[:60], np.s_[16:76], np.s_[-60:]], ids=str)
def test_a_short_utterance_is_exact_on_both_sides_of_the_range_of_a_double(build, unlikely):
    target, losses = random_targets(1, 30, 19)[0], []
    for lead in np.arange(12, 26, 0.25):
        logits = random_logits(120, 20)
        logits[unlikely, -1] += lead
        result, expected = run_kernel(logits, target), forward_backward(logits, target, 0)
        assert_matches(result, expected)
        losses.append(result[0])
    assert min(losses) < 1100 and max(losses) > 1400


@pytest.mark.parametrize("count", [1, 17])
@pytest.mark.parametrize("blank_share", [0.5, 0.94, 0.999])
@pytest.mark.parametrize("frames, classes", [(220, 16), (370, 2)])
def test_the_spare_slots_of_a_short_utterance_do_not_overflow(
    build, frames, classes, count, blank_share
):
    logits = np.zeros((frames, classes), np.float32)
    logits[:, 0] = math.log((classes - 1) * blank_share / (1 - blank_share))
    target = random_targets(1, count, classes)[0]
    assert_matches(run_kernel(logits, target), forward_backward(logits, target, 0))


@pytest.mark.parametrize("margin", [15, 18, 20])
def test_a_short_converged_utterance_keeps_the_digits_of_its_loss(build, margin):
    logits, target = converged_logits(190, 30, margin)
    loss = forward_backward(logits, target, 0)[0]
    assert run_kernel(logits, target)[0] == pytest.approx(loss, rel=1e-6, abs=0)


@pytest.mark.parametrize("margin", range(18, 30, 2))
def test_the_gradient_of_a_short_utterance_keeps_its_digits_as_the_loss_shrinks(build, margin):
    logits, target = converged_logits(190, 30, margin)
    # The reference's own subtraction would round away the best class's entry.
    lesser = logits < logits.max(axis=1, keepdims=True)
    expected = forward_backward(logits, target, 0)[1]
    assert relative_error(run_kernel(logits, target)[1][lesser], expected[lesser]) < 5e-7


@pytest.mark.parametrize("count", [256, 639, 640, 896, 1024, 1025])
def test_has_no_cap_on_labels(kernel, count):
    target = random_targets(1, count, 30)[0].tolist()
    logits = random_logits(frames_needed(target) + 40, 30)
    assert_matches(run_kernel(logits, target), forward_backward(logits, target, 0))


LONG = {
    "random": lambda target: random_logits(10000, 32),
    "flat": lambda target: np.zeros((10000, 32), np.float32),
    "mostly blank": lambda target: np.tile(np.eye(32, dtype=np.float32)[0] * 9, (10000, 1)),
    "confident": lambda target: spoken_logits(target, 10000, 32, 12)[0],
    "confidently wrong": lambda target: spoken_logits(target[::-1], 10000, 32, 30)[0],
}


@pytest.fixture(scope="module", params=LONG)
def long_case(request):
    target = random_targets(1, 150, 32)[0]
    logits = LONG[request.param](target)
    return logits, target, forward_backward(logits, target, 0)


def test_keeps_its_precision_over_10000_frames(long_case, build):
    logits, target, (loss, gradient) = long_case
    result = run_kernel(logits, target)
    assert result[0] == pytest.approx(loss, rel=1e-5)
    assert abs(result[1] - gradient).max() < 2e-5


def test_recomputes_probabilities_that_are_too_many_to_keep(build):
    target = np.random.default_rng(0).permutation(np.arange(1, 1100))
    logits = random_logits(2100, 1100)
    logits[::50, 5] = -np.inf
    assert_matches(run_kernel(logits, target), forward_backward(logits, target, 0))


def test_a_long_flat_utterance_has_the_loss_that_counting_gives(build):
    frames, target = 200_000, [1, 2, 3] * 5
    paths = math.comb(frames + len(target), 2 * len(target))
    loss, gradient = run_kernel(np.zeros((frames, 4), np.float32), target)
    assert loss == pytest.approx(frames * math.log(4) - math.log(paths), rel=1e-7)
    assert abs(gradient.sum(axis=1)).max() < 2e-5


def test_sums_a_huge_vocabulary_accurately(build):
    logits = random_logits(4, 250_003) / 20
    assert_matches(run_kernel(logits, [250_002, 7]), forward_backward(logits, [250_002, 7], 0))


@pytest.mark.parametrize("classes", [5, 32, 500])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e30, np.finfo(np.float32).min, -np.inf])
def test_avoidable_masks_get_a_gradient_of_exactly_zero(build, classes, mask):
    target = random_targets(1, 40, classes - 1)[0]
    logits = random_logits(300, classes)
    logits[:, -1] = logits[::3, target[0]] = logits[1::7, 0] = mask
    result = run_kernel(logits, target)
    assert_matches(result, forward_backward(logits, target, 0))
    assert not result[1][logits == np.float32(mask)].any()


@pytest.mark.parametrize("mask", [-150, -1e4, -1e6, -1e30, float(np.finfo(np.float32).min)])
def test_a_mask_on_a_needed_label_leaves_the_gradient_exact(kernel, mask):
    target = [1, 2, 3, 4, 2, 2, 1] * 3
    logits = random_logits(70, 20)
    logits[:, 3] = -100
    loss, gradient = forward_backward(logits, target, 0)
    logits[:, 3] = mask
    assert_matches(run_kernel(logits, target), (loss - 3 * (float(logits[0, 3]) + 100), gradient))


@pytest.mark.parametrize("offset", [-1e30, -2e4, 2e4, 3e38])
def test_a_frame_of_equal_logits_is_uniform_at_any_size(kernel, offset):
    logits = random_logits(20, 9)
    logits[7] = 0
    expected = forward_backward(logits, [1, 2], 0)
    logits[7] = offset
    assert_matches(run_kernel(logits, [1, 2]), expected)


@pytest.mark.parametrize("margin", [15, 18, 25, 100, 1e4])
def test_a_confident_loss_is_tiny_and_never_negative(kernel, margin):
    for seed in range(5):
        target = random_targets(1, 10, 20, seed)[0]
        logits = spoken_logits(target, 50, 20, margin, seed=seed)[0]
        assert_matches(run_kernel(logits, target), forward_backward(logits, target, 0))


@pytest.mark.parametrize("classes", [3, 20, 100])
@pytest.mark.parametrize("frame", [0, 17, 29])
@pytest.mark.parametrize("fault", ["nan", "inf", "all -inf"])
def test_an_undefined_frame_spoils_only_its_utterance(kernel, classes, frame, fault):
    logits, problem = random_logits(2, 33, classes), problem_of([[1], [1]], [30, 33])
    clean = cpu.loss_and_gradient(logits, problem)
    logits[0, frame, slice(None) if fault == "all -inf" else -1] = float(fault.split()[-1])
    losses, gradient = cpu.loss_and_gradient(logits, problem)
    assert math.isnan(losses[0]) and np.isnan(gradient[0, :30]).all()
    assert not gradient[0, 30:].any()
    assert losses[1] == clean[0][1] and np.array_equal(gradient[1], clean[1][1])


@pytest.mark.parametrize("classes", [5, 28, 400])
@pytest.mark.parametrize("batch", [1, 2, 3, 13])
def test_no_bit_depends_on_threads_layout_padding_or_neighbours(build, batch, classes):
    random = np.random.default_rng(batch)
    frames = [900, *random.integers(0, 300, batch - 1)]
    targets = [random.integers(1, classes, count // 4) for count in frames]
    logits, problem = random_logits(batch, 905, classes), problem_of(targets, frames)
    losses, gradient = np.zeros(batch), np.zeros_like(logits)
    for b, count in enumerate(frames):
        losses[b], gradient[b, :count] = run_kernel(logits[b, :count], targets[b])
        logits[b, count:] = np.nan
    for threads, view in [
        (1, logits),
        (2, logits.swapaxes(0, 1).copy().swapaxes(0, 1)),
        (3, logits.swapaxes(1, 2).copy().swapaxes(1, 2)),
        (4, logits[::-1, ::-1].copy()[::-1, ::-1]),
        (16, np.frombuffer(b" " + logits.tobytes(), np.float32, offset=1).reshape(logits.shape)),
    ]:
        result = cpu.loss_and_gradient(view, problem, 1.0, Threads(threads))
        assert np.array_equal(result[0], losses) and np.array_equal(result[1], gradient)


@pytest.mark.parametrize("batch", [1, 3, 12])
def test_short_utterances_that_need_another_kernel_leave_the_rest_alone(build, batch):
    logits, targets = random_logits(batch, 190, 30), random_targets(batch, 150, 29)
    logits[1::4, -1, -1], logits[2::4, :, -1], logits[3::4, :, 1:20] = -np.inf, 30, -1e9
    alone = [run_kernel(*each) for each in zip(logits, targets, strict=True)]
    for threads in (1, 2, 5):
        problem = problem_of(targets, [190] * batch)
        result = cpu.loss_and_gradient(logits, problem, 1.0, Threads(threads))
        np.testing.assert_equal(list(zip(*result, strict=True)), alone)


@pytest.mark.parametrize("classes", [3, 16, 1000])
def test_rescaling_spares_padding_and_impossible_utterances(kernel, classes):
    logits, problem = random_logits(3, 200, classes), problem_of([[1], [2], [1]], [200, 200, 7])
    logits[1, :, 2] = -np.inf
    losses, gradient = cpu.loss_and_gradient(logits, problem)
    expected = gradient[0] * np.float32(0.3)
    cpu.rescale(gradient, problem, losses, np.array([0.3, np.inf, np.nan], np.float32))
    assert np.array_equal(gradient[0], expected)
    assert losses[1] == np.inf and not gradient[1].any()
    assert np.isnan(gradient[2, :7]).all() and not gradient[2, 7:].any()


@examples(25)
@given(
    st.integers(20, 400), st.sampled_from([3, 30, 64, 500]), st.floats(10, 25), st.integers(0, 99)
)
def test_a_converged_model_gets_an_exact_gradient(kernel, frames, classes, margin, seed):
    logits, target = converged_logits(frames, classes, margin, seed)
    loss, gradient = forward_backward(logits, target, 0)
    result = run_kernel(logits, target)
    assert relative_error(result[1], gradient) < 1e-5
    assert abs(result[0] - loss) < 1e-6 * loss + converged_loss_error(logits, target, loss)


@pytest.fixture(scope="module", params=[(10_000, 30, 17), (4000, 30, 25), (300, 5000, 22)], ids=str)
def converged_case(request):
    frames, classes, margin = request.param
    logits, target = converged_logits(frames, classes, margin)
    if frames == 10_000:  # blanks in place of most labels keep the reference quick
        logits[1500:] = spoken_logits([], frames - 1500, classes, margin)[0]
        target = collapse(logits.argmax(axis=1).tolist(), 0)
    loss, gradient = forward_backward(logits, target, 0)
    return logits, target, loss, gradient, converged_loss_error(logits, target, loss)


@pytest.mark.parametrize("beyond_the_fast_kernel", [False, True])
def test_long_and_large_converged_inputs(converged_case, build, beyond_the_fast_kernel):
    logits, target, loss, gradient, rounding = converged_case
    if beyond_the_fast_kernel:
        rounding *= 2.0**-29  # its mantissas are doubles
        logits = np.concatenate([logits, np.full_like(logits[:1], -np.inf)])
        logits[-1, 0] = 1e9  # a certain blank, which changes nothing
    result = run_kernel(logits, target)
    assert relative_error(result[1][: len(gradient)], gradient) < 1e-5
    assert abs(result[0] - loss) < 1e-6 * loss + rounding


@examples(40)
@given(utterances(), st.sampled_from([-3e4, 2.0**20]))
def test_the_wide_kernel_equals_the_textbook_recursion(build, case, offset):
    logits = case[0]
    logits[len(logits) // 2] += offset * (1 if logits.dtype == np.float32 else 64)
    assert_matches(run_kernel(*case), forward_backward(*case))


@pytest.mark.parametrize("count", [31, 32, 63, 64, 127, 128, 300])
@pytest.mark.parametrize("spare_frames", [0, 9, 700])
def test_the_wide_kernel_carries_paths_from_band_to_band(build, count, spare_frames):
    target = random_targets(1, count, 5)[0].tolist()
    logits = random_logits(frames_needed(target) + spare_frames, 5)
    logits[len(logits) // 2] -= 3e4
    assert_matches(run_kernel(logits, target), forward_backward(logits, target, 0))


@examples(100)
@given(tiny_utterances(), st.data())
def test_logits_of_every_magnitude_at_once_equal_the_sum_over_paths(kernel, case, data):
    logits, _, _ = case
    random = np.random.default_rng(data.draw(st.integers(0, 999)))
    top = np.finfo(logits.dtype).maxexp - 16
    low = data.draw(st.integers(0, top))
    high = data.draw(st.sampled_from([low, min(low + 30, top), top]))
    logits *= 2.0 ** random.integers(low, high + 1, logits.shape)
    assert_matches(run_kernel(*case), brute_force(*case))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masks_of_several_sizes_on_needed_labels_of_a_long_utterance(build, dtype):
    target = random_targets(1, 300, 12)[0]
    logits = random_logits(1500, 12, dtype=dtype)
    logits[:, 1:4] = -100
    expected = forward_backward(logits, target, 0)[1]
    logits[:, 1:4] = -1e9, -1e30, np.finfo(dtype).min
    np.testing.assert_allclose(run_kernel(logits, target)[1], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("power", [30, 45, 50, 55, 75, 80, 85, 120])
@pytest.mark.parametrize("normalize", [True, False])
def test_paths_tie_if_their_masks_add_up_alike(build, dtype, power, normalize):
    """The sizes lie on both sides of the gap beyond which masks get digits of their own."""
    mask = -(2.0**power)
    # There are two paths: 1000 crosses three times the mask, and 0001 crosses it and its double.
    blank, label = [mask, 0.5, -1, 3 * mask], [0.25, -np.inf, -np.inf, 2 * mask]
    logits = np.array([blank, label, [2.0**20, 0, 0, 0]], dtype).T.copy()
    problem = dataclasses.replace(problem_of([[1]], [4]), normalize=normalize, posteriors=True)
    losses, posteriors = cpu.loss_and_gradient(logits[None], problem)
    loss, gradient = brute_force(logits, [1], 0)
    np.testing.assert_allclose(posteriors[0], np.exp(log_softmax(logits)) - gradient, atol=1e-6)
    if not normalize:
        loss -= np.logaddexp.reduce(logits.astype("f8"), axis=1).sum()
    assert losses[0] == pytest.approx(loss, rel=1e-8 if dtype == np.float32 else 1e-14)


def test_no_input_reaches_numpy(build, monkeypatch):
    monkeypatch.delattr(cpu, "NumpyLattice")
    logits = random_logits(5, 40, 6)
    logits[0, 3, 5], logits[1, :, 2], logits[2, :, 2], logits[3] = np.nan, -np.inf, -1e30, 1e9
    problem = problem_of([[1, 2]] * 5, [40] * 5)
    losses, gradient = cpu.loss_and_gradient(logits, problem, 1.0, Threads(1))
    assert math.isnan(losses[0]) and losses[1] == np.inf and losses[2] == pytest.approx(1e30)
    long = np.tile(logits, (1, 50, 1)), problem_of([[1, 2] * 99] * 5, [2000] * 5)
    alone, shared = (cpu.loss_and_gradient(*long, 1.0, Threads(count)) for count in (1, 8))
    np.testing.assert_equal(alone, shared)
    assert np.array_equal(gradient[4], run_kernel(logits[4], [1, 2])[1])


@examples(150)
@given(tiny_utterances() | tiny_utterances(masks=True))
def test_scores_as_they_are_and_posteriors_equal_the_sum_over_paths(kernel, case):
    logits, target, blank = case
    scores = path_scores(*case)
    loss, occupancy = math.inf, np.zeros(logits.shape)
    if scores:
        best = max(scores.values())
        weights = {path: math.exp(to_float(score - best)) for path, score in scores.items()}
        for path, weight in weights.items():
            occupancy[range(len(path)), path] += weight / sum(weights.values())
        loss = -to_float(best) - math.log(sum(weights.values()))

    def run(**modes):
        problem = dataclasses.replace(problem_of([target], [len(logits)], blank), **modes)
        return [each[0] for each in cpu.loss_and_gradient(logits[None], problem)]

    single = logits.dtype == np.float32
    error = {"rtol": 0, "atol": 2e-6 if single else 1e-9}
    for normalize in (True, False):
        posteriors = run(normalize=normalize, posteriors=True)[1]
        np.testing.assert_allclose(posteriors, occupancy, **error)
        assert not np.signbit(posteriors).any()
    logits[:, [v for v in range(logits.shape[1]) if v not in (blank, *target)]] = np.nan
    result = run(normalize=False)
    assert result[0] == pytest.approx(loss, rel=1e-6 if single else 1e-11, abs=error["atol"])
    np.testing.assert_allclose(result[1], -occupancy, **error)


@examples(25)
@given(utterances())
def test_log_probabilities_as_they_are_give_the_same_loss(build, case):
    logits, target, blank = case
    scores = log_softmax(logits).astype(logits.dtype)
    loss, gradient = forward_backward(scores, target, blank)
    problem = dataclasses.replace(problem_of([target], [len(logits)], blank), normalize=False)
    losses, minus_posteriors = cpu.loss_and_gradient(scores[None], problem)
    assert_matches((abs(losses[0]), minus_posteriors[0] + np.exp(scores)), (loss, gradient))
