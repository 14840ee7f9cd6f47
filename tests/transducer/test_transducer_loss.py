"""The transducer losses through each framework's autograd, and their arguments."""

import itertools
import json

import numpy as np
import pytest
from builders.speech import backward, leaf
from numpy.testing import assert_allclose, assert_array_equal
from transducer.references import brute_force, of_batch, relative_error, through_joiner
from transducer.runs import ragged, ragged_joiner

import xbackend as xb
from xbackend._native import extension

FRAMES, COUNTS = [5, 2, 4], [2, 3, 0]
LOGITS, TARGETS = ragged(FRAMES, COUNTS, 4)
ARRAYS, _ = ragged_joiner(FRAMES, COUNTS, 6, 4)
LOSSES, GRADIENT = of_batch(brute_force, LOGITS, TARGETS, FRAMES)


def through_autograd(backend, arrays, *rest, incoming=1.0, dtype="float64", **options):
    leaves = [leaf(each, backend, "cpu", dtype) for each in arrays]
    function = xb.transducer_loss if len(arrays) == 1 else xb.joint_transducer_loss
    loss = function(*leaves, *rest, **options)
    backward(loss, np.broadcast_to(incoming, loss.shape))
    assert all(each.grad.dtype == each.dtype for each in leaves)
    return xb.to_numpy(loss), [xb.to_numpy(each.grad) for each in leaves]


def test_published_vectors(backend, shared_data):
    cases = json.loads((shared_data / "published_transducer_vectors.json").read_text())
    for case in cases:
        given, logits = case["options"], np.array(case["logits"])
        options = {name: given[name] for name in ("clamp", "durations", "sigma") if name in given}
        options |= {"fastemit": given.get("fastemit_lambda", 0), "blank": case["blank"]}
        if given.get("grad_wrt") == "log_probs":
            logits = logits - np.logaddexp.reduce(logits, axis=3, keepdims=True)
            options["normalize"] = False
        rest = case["targets"], case["input_lengths"], case["target_lengths"]
        losses, (gradient,) = through_autograd(
            backend, [logits], *rest, reduction="none", **options
        )
        if "reduction" in given:
            losses = [(losses / case["target_lengths"]).mean()]
        scale = 1 + options["fastemit"] * given.get("fastemit_scales_loss", False)
        assert_allclose(
            np.multiply(losses, scale), case["loss"], 0, case["atol"], err_msg=case["name"]
        )
        if "grad" in case:
            assert_allclose(gradient, case["grad"], 0, case["atol"], err_msg=case["name"])
    assert len(cases) == 14


@pytest.mark.parametrize(
    ("reduction", "incoming", "divisor"),
    [("none", [2, -1, 0.5], 1), ("sum", 3, 1), ("batch_mean", 1, 3), ("token_mean", 0.5, 5)],
)
def test_reductions(backend, reduction, incoming, divisor):
    options = {"reduction": reduction, "incoming": incoming}
    loss, (gradient,) = through_autograd(backend, [LOGITS], TARGETS, FRAMES, **options)
    assert_allclose(loss, LOSSES if reduction == "none" else LOSSES.sum() / divisor, 1e-13)
    assert_allclose(gradient, GRADIENT * np.reshape(incoming, (-1, 1, 1, 1)) / divisor, 0, 1e-13)
    assert_array_equal(xb.transducer_loss(LOGITS, TARGETS, FRAMES, reduction=reduction), loss)

    _, gradients = through_autograd(backend, ARRAYS, TARGETS, FRAMES, **options)
    alone = [
        through_joiner(*(x[b : b + 1] for x in ARRAYS[:2]), *ARRAYS[2:], [TARGETS[b]], [FRAMES[b]])[
            1
        ]
        for b in range(3)
    ]
    scales = np.broadcast_to(incoming, 3) / divisor
    for index, found in enumerate(gradients):
        parts = [scale * each[index] for scale, each in zip(scales, alone, strict=True)]
        assert_allclose(found, np.concatenate(parts) if index < 2 else sum(parts), 0, 1e-13)


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 2e-3), ("bfloat16", 2e-2), ("float32", 1e-6)]
)
@pytest.mark.parametrize("arrays", [[LOGITS], ARRAYS], ids=["logits", "joiner"])
def test_dtypes(backend, arrays, dtype, error):
    if (backend, dtype) == ("chainer", "bfloat16"):
        pytest.skip("Chainer has no bfloat16")
    loss, gradients = through_autograd(backend, arrays, TARGETS, FRAMES, dtype=dtype)
    true_loss, true_gradients = through_autograd(backend, arrays, TARGETS, FRAMES)
    assert loss.dtype == np.float32
    assert max(map(relative_error, [loss, *gradients], [true_loss, *true_gradients])) < error


def test_targets_in_every_form():
    padded, counts = xb.pad(TARGETS, value=-100)
    flat = np.concatenate(TARGETS).astype("u1")
    for targets, lengths in (padded, None), (np.maximum(padded, 0), counts), (flat, COUNTS):
        found = xb.transducer_loss(
            LOGITS, targets, FRAMES, lengths, ignore_id=-100, reduction="none"
        )
        assert_allclose(found, LOSSES, 1e-13)


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 1, 4)])
def test_an_empty_batch_has_a_loss_of_zero(backend, shape):
    joiner = [np.ones(each) for each in [(*shape[:2], 5), (shape[0], shape[2], 5), (4, 5), 4]]
    for arrays in [np.ones(shape)], joiner:
        loss, gradients = through_autograd(backend, arrays, [[]] * shape[0])
        assert loss == 0 and not any(each.any() for each in gradients)


def test_a_target_that_does_not_fit_follows_the_policy(backend):
    given = backend, [LOGITS], TARGETS, [5, 0, 4]
    with pytest.warns(xb.InfeasibleTargetWarning, match="utterance 1 has 3 labels and 0 frames"):
        losses, (gradient,) = through_autograd(*given, reduction="none")
    assert_allclose(losses, LOSSES * [1, 0, 1])
    assert not gradient[1].any()
    assert through_autograd(*given, infeasible="inf")[0] == np.inf
    with pytest.raises(ValueError, match="transducer target does not fit"):
        through_autograd(*given, infeasible="raise")


@pytest.mark.parametrize("durations", [[1], [2], [0, 3], [2, 3], [0, 2, 5], [4, 6]])
def test_it_knows_which_targets_the_durations_rule_out(durations):
    frames, counts = np.array(list(itertools.product(range(1, 12), range(4)))).T
    logits, targets = ragged(frames, counts, 2, durations=durations)
    with pytest.warns(xb.InfeasibleTargetWarning):
        found = xb.transducer_loss(logits, targets, frames, durations=durations, reduction="none")
    wanted, _ = of_batch(brute_force, logits, targets, frames, durations=durations)
    assert_allclose(found, np.where(wanted == np.inf, 0, wanted))


def test_dropout_follows_the_frameworks_seed(backend):
    def losses(seed):
        xb.seed(seed)
        return [through_autograd(backend, ARRAYS, TARGETS, FRAMES, dropout=0.3)[0] for _ in "ab"]

    assert losses(1) == losses(1) and len({*map(float, losses(1) + losses(2))}) == 4


@pytest.mark.chainer
def test_chainer_takes_bare_arrays_beside_variables_and_has_no_second_derivative():
    import chainer

    weight = chainer.Variable(ARRAYS[2])
    loss = xb.joint_transducer_loss(*ARRAYS[:2], weight, None, TARGETS, FRAMES, reduction="sum")
    (gradient,) = chainer.grad([loss], [weight], enable_double_backprop=True)
    assert_allclose(gradient.array, through_joiner(*ARRAYS[:3], None, TARGETS, FRAMES)[1][2])
    with pytest.raises(RuntimeError, match="no second derivative"):
        chainer.functions.sum(gradient).backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": LOGITS[0]}, r"four axes, \(B, T, U \+ 1, V\)"),
        ({"logits": LOGITS[:, :, :3]}, r"utterance 1 has 3 labels, but .* U\+1=3"),
        ({"logits": np.zeros((3, 5, 4, 4), int)}, "logits have dtype int64"),
        ({"targets": [[1], [4], []]}, "utterance 1 has label 4 at position 0, which is outside"),
        ({"targets": [[1], [2], []], "durations": [0, 1]}, "outside 0 to 1 .* 2 tokens"),
        ({"targets": [[0], [1], []]}, "which is the blank"),
        ({"input_lengths": [6, 1, 1]}, r"input_lengths\[0\] is 6, but .* T=5"),
        ({"reduction": "mean"}, "ambiguous"),
        ({"durations": [0]}, "durations is"),
        ({"durations": [1, 1]}, "durations is"),
        ({"durations": [0.5]}, "Pass integers"),
        ({"durations": [0, 1, 2, 3]}, "There must be a token"),
        ({"sigma": 0.05}, "an option of TDT"),
        ({"fastemit": -1}, "fastemit is -1"),
        ({"delay_penalty": np.nan}, "delay_penalty is nan"),
        ({"clamp": -1}, "or None for no bound"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(xb.errors.ArgumentError, match=message):
        xb.transducer_loss(**{"logits": LOGITS, "targets": TARGETS} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": ARRAYS[2].T}, r"weight \(6, 4\).* Pass encoder \(B, T, H\)"),
        ({"predictor": ARRAYS[1][:2]}, "The shapes are"),
        ({"bias": ARRAYS[3][:2]}, "The shapes are"),
        ({"bias": [0, 0, 0, 0]}, "bias is a list"),
        ({"weight": ARRAYS[2].astype(int)}, "weight has dtype int64"),
        ({"activation": "gelu"}, "'tanh', 'relu'"),
        ({"dropout": 1}, "dropout is 1"),
    ],
)
def test_mistakes_of_a_joiner(changes, message):
    arrays = dict(zip(("encoder", "predictor", "weight", "bias"), ARRAYS, strict=True))
    with pytest.raises(xb.XBackendError, match=message):
        xb.joint_transducer_loss(**arrays | changes, targets=TARGETS)


def test_without_the_extension_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    with pytest.raises(RuntimeError, match=r"transducer loss needs the C\+\+ kernel.*`pip install"):
        xb.transducer_loss(LOGITS, TARGETS)
