"""The C++ entry points, called past the Python checks. These also run under the sanitizers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ctc.cases import examples, problem_of, random_logits, random_targets
from ctc.references import log_softmax
from hypothesis import given
from hypothesis import strategies as st

import xbackend as xb
from xbackend._core.protocols.operations import Threads
from xbackend._ctc import forward_backward
from xbackend._ctc.objective import LossArguments
from xbackend._kernels.ctc import cpu
from xbackend._native.extension import native
from xbackend._operations import arguments


def int32(*values):
    return np.array(values, np.int32)


def read_only(array):
    array.flags.writeable = False
    return array


def valid_arguments(function):
    start = {"build": "portable", "threads": 2, "openmp": False}
    logits, frames = random_logits(2, 6, 5), int32(6, 4)
    if function == "scale":
        return {**start, "gradient": logits, "frames": frames, "factors": np.ones(2) * 2}
    problem = {"frames": frames, "counts": int32(2, 1), "labels": int32(1, 2, 3), "blank": 0}
    outputs = {
        "loss": {"gradient": np.empty_like(logits), "weight": 1.0, "mode": 1},
        "align": {"states": np.empty((2, 6), np.int32), "scores": np.empty((2, 6))},
    }[function]
    return {
        **start,
        "limit": 1 << 30,
        "logits": logits,
        **problem,
        "losses": np.empty(2),
        **outputs,
    }


BAD_ARGUMENTS = {
    "build": ["sse9"],
    "threads": [0],
    "limit": [-1],
    "logits": [
        None,
        random_logits(2, 6),
        random_logits(2, 6, 0),
        random_logits(2, 6, 3),
        random_logits(2, 5, 5),
        random_logits(3, 6, 5),
        random_logits(2, 6, 10)[..., ::2],
        random_logits(2, 6, 5, dtype=np.float16),
        random_logits(2, 6, 5, dtype=">f4"),
        np.frombuffer(bytes(241), np.float32, offset=1).reshape(2, 6, 5),
    ],
    "frames": [
        int32(7, 4),
        int32(6, -1),
        int32(6),
        np.array([6, 4]),
        int32(6, 0, 4, 0)[::2],
        [6, 4],
    ],
    "counts": [int32(2, 2), int32(-1, 1), int32(2**31 - 1, 2**31 - 1), int32(3)],
    "labels": [
        int32(1, 5, 3),
        int32(1, -1, 3),
        int32(1, 0, 3),
        int32(1, 2),
        np.ones(3, np.float32),
    ],
    "blank": [-1, 5],
    "losses": [np.empty(1), np.empty(2, np.float32), read_only(np.empty(2))],
    "gradient": [
        np.empty((2, 5, 5), "f4"),
        np.empty((2, 6, 5), "f2"),
        read_only(random_logits(2, 6, 5)),
    ],
    "states": [np.empty((2, 5), np.int32), np.empty((6, 2), np.int32).T],
    "scores": [np.empty((1, 6)), np.empty((2, 6), np.float32)],
    "factors": [np.ones(1), np.ones(2, np.float32)],
}


@pytest.mark.parametrize("function", ["loss", "align", "scale"])
def test_entry_points_check_every_argument(function):
    call, valid = getattr(native, function), valid_arguments(function)
    assert not call(*valid.values())
    for name in valid.keys() & BAD_ARGUMENTS.keys():
        for bad in BAD_ARGUMENTS[name]:
            with pytest.raises(ValueError):
                call(*{**valid, name: bad}.values())


@pytest.mark.parametrize("function", ["loss", "align"])
def test_entry_points_refuse_misfits_and_keep_to_their_memory(function):
    call, valid = getattr(native, function), valid_arguments(function)
    with pytest.raises(ValueError, match="does not fit"):
        call(*{**valid, "frames": int32(2, 4), "labels": int32(1, 1, 3)}.values())
    with pytest.raises(MemoryError) as refusal:
        call(*{**valid, "limit": 100}.values())
    assert call(*{**valid, "limit": refusal.value.args[0]}.values()) is None


@st.composite
def nearly_valid_arguments(draw):
    def array(usual, *shape):
        rare = st.sampled_from([-1, 0, 5, 7, 2**32 + 1])
        entries = st.integers(0, 24).flatmap(lambda roll: rare if roll == 24 else usual)
        size = int(np.prod(shape))
        values = np.array(draw(st.lists(entries, min_size=size, max_size=size)), np.int64)
        return values.astype(draw(st.sampled_from([np.int64, np.int32]))).reshape(shape)

    batch = draw(st.sampled_from([2, 2, 2, 2, 2, 3]))
    counts = array(st.integers(0, 3), batch)
    if draw(st.booleans()):
        targets = array(st.integers(1, 4), batch, draw(st.sampled_from([3, 3, 4, 0])))
        targets[0, draw(st.integers(0, 4)) :] = -1
    else:
        targets = array(st.integers(1, 4), int(counts.clip(0, 3).sum()))
    lengths = draw(st.sampled_from([array(st.integers(2, 6), 2), None]))
    if lengths is not None:
        lengths = draw(st.sampled_from([lengths, lengths.tolist(), (*lengths.tolist()[1:], 2**70)]))
    return targets, lengths, draw(st.sampled_from([counts, tuple(counts.tolist()), None]))


@examples(400)
@given(nearly_valid_arguments())
def test_the_native_shortcut_reads_arguments_as_python_does(given_arguments):
    def outcome():
        try:
            shape = arguments.Shape.of((2, 6, 5), "BTV")
            return repr(arguments.read_problem(shape, *given_arguments, 0, -1))
        except xb.XBackendError as error:
            return str(error)

    with_shortcut = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arguments, "native", None)
        assert outcome() == with_shortcut


def passes(logits, call):
    """The loss and the gradients of three backward passes, with the kind of kernel that ran."""
    try:
        loss, kernel = forward_backward.on_host(logits, call, True, Threads(2))
    except xb.XBackendError as error:
        return str(error), None
    results = [loss, *(kernel.backward(logits, incoming) for incoming in (1.0, 1.0, 0.3))]
    scaled_first = forward_backward.on_host(logits, call, True, Threads(2))[1].backward(logits, 0.3)
    return [(each.dtype, each.tobytes()) for each in (*results, scaled_first)], type(kernel)


def without_the_plain_loss(logits, call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forward_backward, "_PLAIN_OPTIONS", ())
        return passes(logits, call)


@examples(200)
@given(nearly_valid_arguments(), st.sampled_from([0, 0, 0, 4, -1, 5, 2**70]))
def test_the_plain_loss_takes_only_what_the_general_way_takes(given_arguments, blank):
    call = LossArguments(*given_arguments, blank, "BTV", "batch_mean", "raise", -1)
    logits = random_logits(2, 6, 5)
    assert passes(logits, call)[0] == without_the_plain_loss(logits, call)[0]


@pytest.mark.parametrize("mask", [-1.0, -1e9, -3e38, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("layout", "reduction", "dtype", "normalize"),
    [("BTV", "batch_mean", "f4", True), ("TBV", "sum", "f4", False), ("TBV", "sum", "f8", True)],
)
def test_the_plain_loss_equals_the_general_way_to_the_bit(
    layout, reduction, dtype, normalize, mask
):
    logits = random_logits(7, 7, 9, dtype=dtype)
    logits[..., 1] = mask
    given_arguments = random_targets(7, 3, 9), [7, 5, 6, 7, 5, 7, 7], None
    call = LossArguments(*given_arguments, 0, layout, reduction, "zero", -1, normalize)
    results, kind = passes(logits, call)
    assert kind is forward_backward.PlainLoss
    assert without_the_plain_loss(logits, call) == (results, forward_backward.HostLoss)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pytorchs_options_on_each_kernel(kernel, dtype):
    frames, targets = [7, 5, 6, 7], [[1, 2, 2], [3], [], [4, 1]]
    scores = np.stack(list(map(log_softmax, random_logits(4, 7, 5)))).astype(dtype)
    scores[1, 4] -= 0.01
    scores[3, :, 4] = -np.inf
    call = LossArguments(targets, frames, None, 0, "BTV", "none", "zero", -1, False)
    posteriors = xb.ctc_posteriors(scores, targets, frames, normalize=False)
    losses = forward_backward.on_host(scores, call, False, Threads(2))[0]
    call = call._replace(reduction="batch_mean", as_pytorch=True)
    loss, computed = forward_backward.on_host(scores, call, True, Threads(2))
    np.testing.assert_allclose(loss, (losses[0] / 3 + losses[1] + losses[2]) / 4, rtol=1e-6)
    wanted = -posteriors
    wanted[0] = (wanted[0] + np.exp(scores[0])) / 3
    wanted[2, :6] += np.exp(scores[2, :6])
    np.testing.assert_allclose(computed.backward(scores, 2.0), wanted / 2, atol=3e-7)


def test_concurrent_callers_get_their_own_results():
    def run(seed):
        logits = random_logits(5, 100 + 20 * seed, 30, seed=seed)
        problem = problem_of(random_targets(5, 30, 30, seed), [logits.shape[1]] * 5)
        return cpu.loss_and_gradient(logits, problem, 1.0, Threads(1 + seed % 4))[1]

    expected = [run(seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(run, list(range(8)) * 5))
    assert all(map(np.array_equal, results, expected * 5))
