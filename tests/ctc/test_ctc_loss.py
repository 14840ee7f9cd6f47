"""What `ctc_loss` means, through each framework's autograd."""

import gc
import json
import warnings
import weakref

import numpy as np
import pytest
from ctc.cases import (
    backward,
    examples,
    random_logits,
    random_targets,
    run_backend,
    tiny_utterances,
    variable,
)
from ctc.references import brute_force, forward_backward, log_softmax
from hypothesis import given

import xbackend as xb
from xbackend._kernels.ctc import cpu

TARGETS, LENGTHS = [[1, 2, 2], [4]], [6, 4]
TOO_LONG = [[1, 1, 1, 1], [4]]


def padded(targets):
    return xb.pad(targets, value=-1)[0]


def expected(logits, targets=TARGETS, lengths=LENGTHS, blank=0):
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for b, frames in enumerate(lengths):
        losses[b], gradient[b, :frames] = forward_backward(logits[b, :frames], targets[b], blank)
    return losses, gradient


def assert_close(result, loss, gradient):
    assert result[0].shape == np.shape(loss)
    np.testing.assert_allclose(result[0], loss, rtol=1e-6)
    np.testing.assert_allclose(result[1], gradient, rtol=0, atol=2e-6)


def assert_same(result, other):
    assert np.array_equal(result[0], other[0]) and np.array_equal(result[1], other[1])


@pytest.fixture
def logits():
    return random_logits(2, 6, 5)


@examples(60)
@given(tiny_utterances())
def test_equals_the_sum_over_paths(backend, case):
    logits, target, blank = case
    loss, gradient = run_backend(backend, logits[None], [target], blank=blank)
    reference = brute_force(*case)
    assert loss.dtype == gradient.dtype == logits.dtype
    assert loss == pytest.approx(reference[0], rel=1e-6, abs=1e-5)
    np.testing.assert_allclose(gradient[0], reference[1], atol=2e-6)


def test_matches_the_published_vectors(backend, shared_data):
    vectors = json.loads((shared_data / "published_ctc_vectors.json").read_text())
    assert vectors
    for each in vectors:
        arguments = np.array(each["logits"], np.float32), each["targets"], each["input_lengths"]
        loss, gradient = run_backend(backend, *arguments, blank=each["blank"], reduction="none")
        np.testing.assert_allclose(loss, each["loss"], atol=each["atol"], err_msg=each["name"])
        if each.get("grad"):
            np.testing.assert_allclose(
                gradient, each["grad"], atol=each["atol"], err_msg=each["name"]
            )


@pytest.mark.parametrize("incoming", [1.0, -0.3])
@pytest.mark.parametrize("reduction, divisor", [("sum", 1), ("batch_mean", 2), ("token_mean", 4)])
def test_reductions(backend, logits, reduction, divisor, incoming):
    losses, gradient = expected(logits)
    result = run_backend(backend, logits, TARGETS, LENGTHS, reduction=reduction, incoming=incoming)
    assert_close(result, losses.sum() / divisor, gradient * incoming / divisor)


def test_each_utterance_has_its_own_weight_in_either_layout(backend, logits):
    losses, gradient = expected(logits)
    options = {"reduction": "none", "incoming": [0.5, -1]}
    result = run_backend(backend, logits, TARGETS, LENGTHS, **options)
    assert_close(result, losses, gradient * np.reshape([0.5, -1], (2, 1, 1)))
    for time_major in (logits.swapaxes(0, 1), logits.swapaxes(0, 1).copy()):
        loss, transposed = run_backend(
            backend, time_major, TARGETS, LENGTHS, layout="TBV", **options
        )
        assert_same((loss, transposed.swapaxes(0, 1)), result)


def test_a_negative_blank_counts_from_the_end(backend, logits):
    losses, gradient = expected(logits, [[0, 3], [1]], blank=4)
    result = run_backend(backend, logits, [[0, 3], [1]], LENGTHS, blank=-1, reduction="none")
    assert_close(result, losses, gradient)


def test_numpy_logits_give_a_numpy_loss(logits):
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS)
    assert (type(loss), loss.dtype, loss.shape) == (np.ndarray, np.float32, ())
    assert loss == pytest.approx(expected(logits)[0].mean(), rel=1e-6)


def test_an_infeasible_target_follows_the_policy(backend, logits):
    losses, gradient = expected(logits)
    gradient[0] = 0
    with pytest.warns(
        xb.InfeasibleTargetWarning, match="utterance 0 needs 7 frames and has 6"
    ) as seen:
        result = run_backend(backend, logits, TOO_LONG, LENGTHS, reduction="token_mean")
    assert_close(result, losses[1] / 5, gradient / 5)
    assert seen[0].filename.endswith("cases.py")
    options = {"infeasible": "inf", "reduction": "none", "incoming": [np.inf, 1]}
    assert_close(
        run_backend(backend, logits, TOO_LONG, LENGTHS, **options), [np.inf, losses[1]], gradient
    )
    assert_close(
        run_backend(backend, logits, TOO_LONG, LENGTHS, infeasible="inf"), np.inf, gradient / 2
    )
    with pytest.raises(ValueError, match="utterance 0 needs 7 frames and has 6"):
        run_backend(backend, logits, TOO_LONG, LENGTHS, infeasible="raise")


def test_the_warning_does_not_flood_the_log(logits):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for step in range(150):
            xb.ctc_loss(logits, [[1] * (4 + step), [2]])
    assert len(seen) == 5
    assert "100 utterances in 100 batches" in str(seen[-1].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            with pytest.raises(xb.InfeasibleTargetWarning, match="and 15 more"):
                xb.ctc_loss(np.zeros((20, 1, 5)), [[1, 2]] * 20)


@pytest.mark.filterwarnings("ignore::xbackend.InfeasibleTargetWarning")
@pytest.mark.parametrize(
    "shape, targets, lengths, reduction",
    [
        ((2, 6, 5), [[1] * 4, [2] * 9], None, "batch_mean"),
        ((2, 6, 5), [[1] * 4, [2] * 9], None, "token_mean"),
        ((2, 6, 5), [[], []], None, "token_mean"),
        ((2, 6, 5), [[], [1]], [0, 0], "sum"),
        ((2, 0, 5), [[], [1]], None, "sum"),
        ((0, 6, 5), [], None, "batch_mean"),
    ],
)
def test_nothing_to_score_gives_zero(backend, shape, targets, lengths, reduction):
    result = run_backend(backend, random_logits(*shape), targets, lengths, reduction=reduction)
    assert_same(result, (0, np.zeros(shape)))


def test_no_frames_suit_only_an_empty_target(backend, logits):
    loss, _ = run_backend(backend, logits, [[], [1]], [0, 0], reduction="none", infeasible="inf")
    assert loss.tolist() == [0, np.inf]


def test_an_empty_target_is_all_blanks(backend, logits):
    loss, _ = run_backend(backend, logits, [[], [1]], reduction="none")
    assert loss[0] == pytest.approx(-log_softmax(logits[0])[:, 0].sum(), rel=1e-6)


def test_nan_counts_in_real_frames_only(backend, logits):
    clean = run_backend(backend, logits, TARGETS, LENGTHS, reduction="none")
    logits[1, 4:] = np.nan
    assert_same(run_backend(backend, logits, TARGETS, LENGTHS, reduction="none"), clean)
    assert not clean[1][1, 4:].any()
    logits[1, 3, 3] = np.nan
    loss, gradient = run_backend(backend, logits, TARGETS, LENGTHS, reduction="none")
    assert np.isnan(loss[1]) and np.isnan(run_backend(backend, logits, TARGETS, LENGTHS)[0])
    assert_same((loss[0], gradient[0]), (clean[0][0], clean[1][0]))


def test_masked_and_very_low_logits(backend, logits):
    logits[:, :, 3], logits[:, :, 1] = -np.inf, -150
    result = run_backend(backend, logits, TARGETS, LENGTHS, reduction="none")
    assert_close(result, *expected(logits))
    assert not result[1][:, :, 3].any()


def test_a_target_that_masks_rule_out_has_loss_inf_and_no_gradient(backend, logits):
    losses, gradient = expected(logits)
    logits[1, :, 4], gradient[1] = -np.inf, 0
    result = run_backend(backend, logits, TARGETS, LENGTHS, reduction="none")
    assert_close(result, [losses[0], np.inf], gradient)


def test_a_loss_beyond_float32_is_inf_without_a_warning(backend, logits):
    logits[0, :, 2] = np.finfo(np.float32).min
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loss, gradient = run_backend(backend, logits, TARGETS, reduction="sum")
    assert loss == np.inf and gradient[0, :, 2].sum() == pytest.approx(-2)


def test_float16_is_computed_in_float32_and_scaled_before_it_is_narrowed(backend):
    half, targets = random_logits(2, 50, 40, dtype=np.float16) * 3, random_targets(2, 9, 40)
    loss, gradient = run_backend(backend, half, targets, incoming=32768)
    wide = run_backend(backend, half.astype(np.float32), targets, incoming=32768)
    assert (loss.dtype, gradient.dtype) == (np.float32, np.float16)
    assert_same((loss, gradient), (wide[0], wide[1].astype(np.float16)))


def test_a_second_backward_pass_adds_the_same_gradient(backend, logits):
    leaf = variable(backend, logits)
    loss = xb.ctc_loss(leaf, TARGETS, LENGTHS, reduction="sum")
    backward(backend, loss, 0.5)
    backward(backend, loss, 0.25)
    np.testing.assert_allclose(xb.to_numpy(leaf.grad), expected(logits)[1] * 0.75, atol=2e-6)


def test_later_changes_to_the_lengths_do_not_reach_the_gradient(backend, logits):
    leaf, lengths = variable(backend, logits), np.array(LENGTHS, np.int32)
    loss = xb.ctc_loss(leaf, xb.pad(TARGETS, -1)[0], lengths, reduction="sum")
    lengths[:] = 1
    backward(backend, loss, 0.5)
    np.testing.assert_allclose(xb.to_numpy(leaf.grad), expected(logits)[1] * 0.5, atol=2e-6)


def test_a_second_derivative_is_an_error(backend, logits):
    leaf = variable(backend, logits)
    loss = xb.ctc_loss(leaf, TARGETS) + xb.ctc_loss(leaf * leaf, TARGETS)
    if backend == "chainer":
        import chainer

        (gradient,) = chainer.grad([loss], [leaf], enable_double_backprop=True)
    else:
        import torch

        (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        backward(backend, gradient)


@pytest.mark.parametrize(
    ("form", "module", "name"), [(list, cpu, "_new_gradient"), (padded, np, "empty_like")]
)
def test_a_gradient_is_made_only_when_wanted_and_is_not_kept(
    backend, logits, monkeypatch, form, module, name
):
    made, allocate, targets = [], getattr(module, name), form(TARGETS)

    def watched(like, **options):
        gradient = allocate(like, **options)
        made.append(weakref.ref(gradient))
        return gradient

    monkeypatch.setattr(module, name, watched)
    framework = __import__("chainer" if backend == "chainer" else "torch")
    leaf = variable(backend, logits)
    with framework.no_backprop_mode() if backend == "chainer" else framework.no_grad():
        unused = xb.ctc_loss(leaf, targets)
    assert not made
    loss = xb.ctc_loss(leaf, targets)
    backward(backend, loss)
    leaf.grad = None
    gc.collect(0)
    assert [each() for each in made] == [None]
    assert xb.to_numpy(unused) == xb.to_numpy(loss)


@pytest.mark.chainer
@pytest.mark.pytorch
@pytest.mark.parametrize("shape", [(9, 150, 28), (3, 60, 700), (1, 900, 32)])
@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_the_backends_agree_to_the_bit(shape, reduction):
    arguments = random_logits(*shape), random_targets(shape[0], shape[1] // 4, shape[2])
    results = [
        run_backend(each, *arguments, reduction=reduction, incoming=0.3)
        for each in ("chainer", "pytorch")
    ]
    assert_same(*results)


def test_token_mean_of_no_labels_is_zero_even_where_the_blank_is_masked_but_hides_no_nan():
    logits = np.zeros((1, 3, 4), np.float32)
    logits[0, 0, 0] = -np.inf
    assert xb.ctc_loss(logits, [[]], reduction="token_mean") == 0
    logits[0, 1, 0] = np.nan
    assert np.isnan(xb.ctc_loss(logits, [[]], reduction="token_mean"))


def test_scores_as_they_are(backend, logits):
    losses, gradient = expected(logits)
    real = np.arange(6) < np.array(LENGTHS)[:, None]
    softmax = np.exp([log_softmax(each) for each in logits]) * real[..., None]
    losses -= ((np.logaddexp.reduce(logits.astype("f8"), axis=2) + 4) * real).sum(axis=1)
    result = run_backend(backend, logits + 4, TARGETS, LENGTHS, normalize=False, incoming=0.5)
    assert losses.max() < 0
    assert_close(result, losses.mean(), (gradient - softmax) / 4)
    with pytest.raises(ValueError, match="normalize is 'no'"):
        xb.ctc_loss(logits, TARGETS, normalize="no")


@pytest.mark.parametrize("layout", ["BTV", "TBV"])
@pytest.mark.parametrize("dtype, error", [("float16", 2e-3), ("float32", 1e-6), ("float64", 1e-12)])
def test_posteriors(backend, logits, layout, dtype, error):
    logits = logits.astype(dtype)
    wanted = np.exp([log_softmax(each) for each in logits]) - expected(logits)[1]
    wanted[1, 4:], logits[1, 4:] = 0, np.nan
    if layout == "TBV":
        logits, wanted = logits.swapaxes(0, 1).copy(), wanted.swapaxes(0, 1)
    for given_logits in (logits, variable(backend, logits)):
        posteriors = xb.ctc_posteriors(given_logits, TARGETS, LENGTHS, layout=layout)
        assert (type(posteriors), posteriors.dtype) == (type(given_logits), given_logits.dtype)
        assert not getattr(posteriors, "requires_grad", False)
        np.testing.assert_allclose(xb.to_numpy(posteriors), wanted, rtol=0, atol=error)
        assert not xb.to_numpy(posteriors)[wanted == 0].any() and xb.to_numpy(posteriors).min() == 0


def test_a_target_that_does_not_fit_has_no_posteriors(logits):
    with pytest.warns(xb.InfeasibleTargetWarning, match="utterance 0"):
        posteriors = xb.ctc_posteriors(logits, TOO_LONG, LENGTHS)
    np.testing.assert_allclose(posteriors.sum(axis=(1, 2)), [0, 4], rtol=1e-6)
