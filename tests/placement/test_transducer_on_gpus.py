"""Transducers on a GPU. test_on_pretend_gpus.py also runs this without one."""

import numpy as np
import pytest
from builders.speech import backward, leaf
from gpu import pretend_cupy, simulator
from numpy.testing import assert_allclose, assert_array_equal
from transducer.references import converged, forward_backward, of_batch, relative_error
from transducer.runs import OPTIONS, ragged, ragged_joiner
from transducer.searches import decodes_as_numpy_does

import xbackend as xb
from xbackend._native.cuda import first_use

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::xbackend.errors.SlowPathWarning")]

FRAMES, COUNTS = [6, 3, 4], [2, 3, 0]


def outcome(backend, place, arrays, *rest, dtype="float32", incoming=1.0, **options):
    leaves = [leaf(each, backend, place, dtype) for each in arrays]
    function = xb.transducer_loss if len(arrays) == 1 else xb.joint_transducer_loss
    xb.seed(0)
    loss = function(*leaves, *rest, **{"reduction": "none", "infeasible": "inf"} | options)
    backward(loss, np.broadcast_to(incoming, loss.shape))
    assert xb.device_of([loss, *(each.grad for each in leaves)]) == xb.device(place)
    return [xb.to_numpy(each) for each in (loss, *(each.grad for each in leaves))]


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, here, name):
    options, incoming = OPTIONS[name], np.array([2, -1, 0.5])
    logits, targets = ragged(FRAMES, COUNTS, 37, "float32", **options)
    losses, gradient = outcome(
        backend, here, [logits], targets, FRAMES, incoming=incoming, **options
    )
    wanted = of_batch(forward_backward, logits, targets, FRAMES, **options)
    assert_allclose(losses, wanted[0], rtol=1e-6, atol=1e-6)
    assert_allclose(gradient, wanted[1] * incoming[:, None, None, None], atol=2e-6)
    assert not gradient[np.isnan(logits)].any()


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 2**-10), ("bfloat16", 2**-7), ("float64", 1e-13)]
)
def test_other_dtypes(backend, here, dtype, error):
    if (backend, dtype) == ("chainer", "bfloat16"):
        pytest.skip("Chainer has no bfloat16")
    logits, targets = ragged(FRAMES, COUNTS, 5)
    found, wanted = (
        outcome(backend, place, [logits], targets, FRAMES, dtype=dtype, reduction="token_mean")
        for place in (here, "cpu")
    )
    assert_allclose(found[0], wanted[0], rtol=min(error, 1e-6))
    assert_allclose(found[1], wanted[1], atol=error)


@pytest.mark.parametrize("path", ["cuda", "host"])
@pytest.mark.parametrize("options", [{"dropout": 0.3}, {"activation": "relu", "durations": [0, 1]}])
def test_a_joiner_gives_what_it_gives_on_the_cpu(backend, here, path, options, monkeypatch):
    if path == "host":
        monkeypatch.setenv("XBACKEND_CTC_GPU", "host")
        monkeypatch.setattr(first_use, "_paths", {})
    arrays, targets = ragged_joiner(FRAMES, COUNTS, 40, 5, **options)
    found, wanted = (outcome(backend, x, arrays, targets, FRAMES, **options) for x in (here, "cpu"))
    assert max(map(relative_error, found, wanted)) < 1e-5


def test_a_converged_model_keeps_its_relative_precision(backend, here):
    logits, target = converged(12, 4, 28, 20)
    _, gradient = outcome(backend, here, [logits[None]], [target])
    assert relative_error(gradient[0], forward_backward(logits, target)[1]) < 1e-6


def test_masks_nan_and_a_target_that_does_not_fit(backend, here):
    logits, _ = ragged([3] * 5, [2] * 5, 4, "float32")
    logits[0, :, :, 3], logits[1, :, :, 0], logits[2, 1, 1, 3] = -np.inf, -np.inf, np.nan
    logits[3, :, :, 1] = -1e9
    given = [logits], [[1, 2]] * 5, [3, 3, 3, 3, 0]
    for found, wanted in zip(*(outcome(backend, x, *given) for x in (here, "cpu")), strict=True):
        assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)


def test_a_diagonal_that_is_longer_than_a_block(backend, here):
    logits, targets = ragged([130, 4], [130, 3], 2, "float32")
    found, wanted = (outcome(backend, x, [logits], targets, [130, 4]) for x in (here, "cpu"))
    assert max(map(relative_error, found, wanted)) < 1e-6
    alone = outcome(backend, here, [logits[1:, :4, :4]], targets[1:])
    assert_array_equal(alone[1][0], found[1][1, :4, :4])


def test_three_launches_and_nothing_to_the_host(backend, here, simulated):
    if not simulated:
        pytest.skip("only the simulator keeps a record")
    logits, targets = ragged(FRAMES, COUNTS, 4)
    logits = leaf(logits, backend, here)
    xb.transducer_loss(logits, targets, FRAMES)
    simulator.launched.clear()
    pretend_cupy.downloads.clear()
    backward(xb.transducer_loss(logits, targets, FRAMES), 1.0)
    steps = [(f"transducer_{each}", 1, 101) for each in ("reduce", "lattice", "expand")]
    assert simulator.launched == steps and pretend_cupy.downloads == []


def test_the_search_keeps_the_networks_arrays_on_the_gpu(backend, here):
    decodes_as_numpy_does(backend, here, beam=3)


def test_a_joiner_on_two_devices_is_refused(backend, here, elsewhere):
    arrays, targets = ragged_joiner(FRAMES, COUNTS, 3, 4)
    leaves = [leaf(each, backend, elsewhere if each.ndim == 2 else here) for each in arrays]
    with pytest.raises(xb.errors.DeviceError, match=f"weight on {elsewhere}|weight on pretend"):
        xb.joint_transducer_loss(*leaves, targets)


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
def test_more_than_two_billion_logits(here, simulated):
    import torch

    if simulated or torch.cuda.mem_get_info(here.index)[0] < 12e9:
        pytest.skip("needs 12 GB on a real card")
    logits = torch.zeros(
        3, 700, 101, 11_000, dtype=torch.half, device=str(here), requires_grad=True
    )
    losses = xb.transducer_loss(logits, [[1] * 100] * 3, reduction="none")
    losses.sum().backward()
    assert losses[0] == losses[2] and torch.equal(logits.grad[0], logits.grad[2])
