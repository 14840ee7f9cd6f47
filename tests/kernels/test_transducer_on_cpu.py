"""The transducer's kernels on each build. These also run under the sanitizers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from transducer.references import (
    brute_force,
    converged,
    forward_backward,
    of_batch,
    relative_error,
    through_joiner,
    trained_joiner,
)
from transducer.runs import OPTIONS, ragged, ragged_joiner, run

from xbackend._kernels.problem import Problem
from xbackend._kernels.transducer.cpu import HostSteps
from xbackend._kernels.transducer.problem import TransducerProblem
from xbackend._native.bare_memory import HOST
from xbackend._native.extension import native
from xbackend._transducer import joint

ERRORS = {"float32": 1e-6, "float64": 1e-13}


def assert_right(reference, logits, targets, frames, **options):
    losses, (gradient,) = run([logits], targets, frames, **options)
    true_losses, true_gradient = of_batch(reference, logits, targets, frames, **options)
    error = ERRORS[logits.dtype.name]
    assert losses.dtype == gradient.dtype == logits.dtype
    assert_allclose(losses, true_losses, rtol=error, atol=error)
    assert_allclose(gradient, true_gradient, rtol=0, atol=2 * error)
    assert not gradient[np.isnan(logits)].any()


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", ERRORS)
def test_small_problems_are_brute_force(build, name, dtype):
    frames, counts = [4, 1, 3, 2, 4], [2, 3, 0, 2, 1]
    logits, targets = ragged(frames, counts, 4, dtype, **OPTIONS[name])
    assert_right(brute_force, logits, targets, frames, **OPTIONS[name])


@pytest.mark.parametrize("name", ["FastEmit and clamp", "TDT", "TDT with everything"])
def test_diagonals_of_several_vectors(build, name):
    frames, counts = [26, 9, 3], [11, 19, 17]
    logits, targets = ragged(frames, counts, 5, "float32", **OPTIONS[name])
    assert_right(forward_backward, logits, targets, frames, **OPTIONS[name])


@pytest.mark.parametrize("dtype", ERRORS)
def test_rows_of_any_length(build, dtype):
    for classes in [2, 3, 4, 5, 8, 9, 15, 16, 17, 28, 32, 33, 47, 64, 65, 100, 1030]:
        logits, targets = ragged([3, 2], [1, 2], classes, dtype, blank=classes // 2)
        assert_right(forward_backward, logits, targets, [3, 2], blank=classes // 2)


@pytest.mark.parametrize("margin", [8, 15, 25])
@pytest.mark.parametrize("classes", [28, 600])
def test_a_converged_model_keeps_its_relative_precision(build, margin, classes):
    logits, target = converged(30, 8, classes, margin)
    losses, (gradient,) = run([logits[None]], [target])
    true_loss, true_gradient = forward_backward(logits, target)
    assert relative_error(gradient[0], true_gradient) < 1e-6
    assert losses[0] == pytest.approx(float(true_loss), rel=1e-6)


@pytest.mark.parametrize("incoming", [1, 1e-20])
def test_no_denormal_is_written(build, incoming):
    logits, targets = ragged([20], [9], 40, "float32")
    _, (gradient,) = run([15 * logits], targets, incoming=incoming)
    assert gradient.any() and abs(gradient[gradient != 0]).min() >= np.finfo("f").tiny


@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
def test_masks(build, durations):
    logits, _ = ragged([5] * 4, [2] * 4, 5, "float64", durations)
    targets = [[1, 2]] * 4
    logits[0, :, :, 3:5], logits[0, :2, :, 1] = -np.inf, -1e30
    logits[1, :, :, 2], logits[2, :, :, 2], logits[3, :, :, 2] = -np.inf, -1e30, -1e9
    losses, (gradient,) = run([logits], targets, durations=durations)
    wanted = of_batch(forward_backward, logits, targets, [5] * 4, durations=durations)
    assert_allclose(losses[[0, 3]], wanted[0][[0, 3]], rtol=1e-13)
    assert_allclose(gradient[[0, 3]], wanted[1][[0, 3]], atol=1e-6)
    assert not gradient[0, :, :, 3:5].any()
    assert (losses[1:3] == np.inf).all() and not gradient[1:3].any()


@pytest.mark.parametrize("durations", [None, [0, 1]])
@pytest.mark.parametrize("classes", [3, 40])
def test_a_cell_with_no_softmax_spoils_only_its_utterance(build, classes, durations):
    clean, _ = ragged([4, 3], [2, 1], classes, "float32", durations)
    spoilers = [*itertools.product([0, 1, 2, -1], [np.nan, np.inf]), (slice(None), -np.inf)]
    for place, value in spoilers:
        logits = clean.copy()
        logits[1, 1, 0, place] = value
        losses, (gradient,) = run([logits], [[1, 1], [1]], [4, 3], durations=durations)
        assert np.isfinite(losses[0]) and np.isfinite(gradient[0]).all() and np.isnan(losses[1])
        assert_array_equal(np.isnan(gradient[1]), ~np.isnan(clean[1]))


def test_no_bit_depends_on_threads_padding_strides_or_the_batch(build, monkeypatch):
    frames, counts = [70, 3, 41, 18], [20, 25, 0, 7]
    logits, targets = ragged(frames, counts, 33, "float32")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    losses, (gradient,) = run(
        [logits.transpose(2, 0, 1, 3).copy().transpose(1, 2, 0, 3)], targets, frames
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for b, (length, count) in enumerate(zip(frames, counts, strict=True)):
        real = slice(b, b + 1), slice(length), slice(count + 1)
        alone, (own,) = run([np.asfortranarray(logits[real])], targets[b : b + 1])
        assert alone[0] == losses[b]
        assert_array_equal(own, gradient[real])


def test_a_long_utterance_does_not_underflow(build):
    frames, labels = 3000, 40
    losses, (gradient,) = run([np.zeros((1, frames, labels + 1, 4), "f")], [[1] * labels])
    paths = sum(np.log((frames - 1 + k) / k) for k in range(1, labels + 1))
    assert losses[0] == pytest.approx((frames + labels) * np.log(4) - paths, rel=1e-6)
    assert gradient[..., 3].sum() == pytest.approx((frames + labels) / 4, rel=1e-5)


def assert_joiner_is_right(arrays, targets, frames, error, **options):
    losses, gradients = run(arrays, targets, frames, **options)
    wanted = through_joiner(*[*arrays, None][:4], targets, frames, **options)
    assert_allclose(losses, wanted[0], rtol=error)
    assert max(map(relative_error, gradients, wanted[1])) < error


@pytest.fixture
def rows_computed(monkeypatch):
    counts, reduce = [], HostSteps.reduce
    monkeypatch.setattr(joint, "_WEIGHTS_WORTH_SKIPPING", 0)
    monkeypatch.setattr(
        HostSteps,
        "reduce",
        lambda steps, *given: (counts.append(len(given[0])), reduce(steps, *given)),
    )
    return counts


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("activation", "count"), [("tanh", 4), ("relu", 3)])
def test_a_joiner_in_chunks(build, name, activation, count, rows_computed, monkeypatch):
    monkeypatch.setattr(joint, "_CHUNK_ON_CPU", 0)
    monkeypatch.setattr(joint, "_FEWEST_CELLS_IN_A_CHUNK", 7)
    frames, options = [12, 4, 6], OPTIONS[name]
    arrays, targets = ragged_joiner(frames, [3, 2, 0], 6, 5, **options)
    assert_joiner_is_right(arrays[:count], targets, frames, 1e-12, activation=activation, **options)


@pytest.mark.parametrize("margin", [9, 14, 20])
def test_the_cells_that_a_trained_joiner_skips_do_not_matter(build, margin, rows_computed):
    arrays, target = trained_joiner(100, 30, 40, 50, margin)
    assert_joiner_is_right(arrays, [target], [100], 1e-5, activation="relu")
    assert sum(rows_computed) < 0.5 * 100 * 31


def test_a_joiner_that_is_sure_of_a_wrong_target_loses_no_path(build, rows_computed):
    arrays, target = trained_joiner(60, 20, 30, 40, 12)
    target = [*target[:5], 39, *target[5:12], *target[13:]]
    assert_joiner_is_right(arrays, [target], [60], 1e-5, activation="relu")


@pytest.mark.parametrize("dtype", ERRORS)
def test_dropout_is_the_same_in_both_passes(build, dtype):
    arrays, targets = ragged_joiner([9, 6], [3, 2], 37, 5, dtype)
    steps = HostSteps(
        TransducerProblem(Problem(*np.zeros((3, 0), "i"), 0), (0, 0, 1), 1), HOST, dtype
    )
    steps.start(True)
    mask = steps.mask(np.arange(2 * 9 * 4), 37, 5, 0.25).reshape(2, 9, 4, 37)
    assert_allclose(np.unique(mask), [0, 4 / 3])
    losses, gradients = run(arrays, targets, [9, 6], dropout=0.25, seed=[5])
    wanted = through_joiner(*arrays, targets, [9, 6], mask=mask)
    assert max(map(relative_error, [losses, *gradients], [wanted[0], *wanted[1]])) < 1e-6

    kept = np.stack([steps.mask(np.arange(400), 400, seed, 0.25) > 0 for seed in (1, 2)])
    assert kept.mean() == pytest.approx(0.75, abs=0.003)
    for axis in range(3):  # Neighbouring seeds, cells and units are independent.
        assert (kept & np.roll(kept, 1, axis)).mean() == pytest.approx(0.75**2, abs=0.004)


def test_the_extension_trusts_no_argument():
    problem = TransducerProblem(Problem(*np.int32([[3], [1], [2]]), 0), (1, 3, 2), 4)
    records, logits = np.zeros((1, 3, 2, 4), "f"), np.zeros((1, 3, 2, 4), "f")

    def given(fields=None, plan=None, records=records):
        fields, plan = fields or problem.fields(), problem.plan() if plan is None else plan
        return "portable", 1, False, fields, plan, records

    native.transducer_reduce(given(), logits, None)
    for arguments in [
        (given(b"x"), logits, None),
        (given(TransducerProblem(problem.targets, (1, 3, 2), 4, (-1,)).fields()), logits, None),
        *(
            (given(plan=np.int32(each)), logits, None)
            for each in ([4, 1, 2, -1], [3, 2, 2, -1], [3, 1, 4, -1], [3])
        ),
        (given(records=records[:, :2]), logits, None),
        (given(), np.float64(logits), None),
        (given(), logits[..., :3], None),
        (given(), logits[0, 0], np.array([0, 6])),
        (given(), logits[0, 0], np.array([0])),
    ]:
        with pytest.raises(ValueError):
            native.transducer_reduce(*arguments)
    with pytest.raises(ValueError):
        native.transducer_expand(given(), logits, None, np.ones(1), np.empty((5, 4), "f"))
    with pytest.raises(ValueError):
        native.add_rows(np.zeros((2, 3)), np.array([2]), np.zeros((1, 3)))
