"""The public CTC functions on a GPU. test_on_pretend_gpus.py also runs this without one."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from builders.speech import backward, leaf
from gpu import pretend_cupy, pretend_driver, simulator
from gpu.log_space_ctc import reference
from numpy.testing import assert_allclose, assert_array_equal

import xbackend as xb
from xbackend._native.cuda import first_use

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::xbackend.errors.SlowPathWarning")]

LOGITS = 2 * np.random.default_rng(0).standard_normal((3, 9, 5), "f")
LENGTHS, TARGETS = [9, 7, 4], [[1, 1, 2], [4, 3], []]
LOSSES, GRADIENT = reference(LOGITS, LENGTHS, TARGETS)


@pytest.fixture(params=["cuda", "host"])
def path(request, monkeypatch):
    if request.param == "host":
        monkeypatch.setenv("XBACKEND_CTC_GPU", "host")
        monkeypatch.setattr(first_use, "_paths", {})


@pytest.mark.parametrize("layout", ["BTV", "TBV"])
def test_loss_and_gradient_follow_the_logits(backend, here, path, layout):
    axes = (0, 1, 2) if layout == "BTV" else (1, 0, 2)
    logits = leaf(LOGITS.transpose(axes).copy(), backend, here)
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS, layout=layout, reduction="none")
    incoming = np.array([2.0, -1.0, 0.5])
    backward(loss, incoming)
    assert xb.device_of(loss) == xb.device_of(logits.grad) == here
    assert_allclose(xb.to_numpy(loss), LOSSES, rtol=1e-6)
    wanted = GRADIENT * incoming[:, None, None]
    assert_allclose(xb.to_numpy(logits.grad).transpose(axes), wanted, atol=2e-6)


@pytest.mark.parametrize("reduction, divisor", [("sum", 1), ("batch_mean", 3), ("token_mean", 5)])
def test_reductions(backend, here, reduction, divisor):
    logits = leaf(LOGITS, backend, here)
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS, reduction=reduction)
    backward(loss, 3.0)
    assert xb.device_of(loss) == here and xb.to_numpy(loss).dtype == np.float32
    assert_allclose(xb.to_numpy(loss), LOSSES.sum() / divisor, rtol=1e-6)
    assert_allclose(xb.to_numpy(logits.grad), 3 * GRADIENT / divisor, atol=2e-6)


@pytest.mark.parametrize(
    "dtype, error", [("float16", 2.0**-11), ("bfloat16", 2.0**-8), ("float64", 1e-12)]
)
def test_the_gradient_has_the_logits_dtype(backend, here, path, dtype, error):
    if (backend, dtype) == ("chainer", "bfloat16"):
        pytest.skip("Chainer has no bfloat16")
    logits = leaf(LOGITS, backend, here, dtype)
    losses, gradient = reference(xb.to_numpy(logits), LENGTHS, TARGETS)
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS, reduction="sum")
    backward(loss, 1.0)
    assert logits.grad.dtype == logits.dtype
    assert xb.to_numpy(loss).dtype == ("float64" if dtype == "float64" else "float32")
    assert_allclose(xb.to_numpy(loss), losses.sum(), rtol=min(error, 1e-6))
    assert_allclose(xb.to_numpy(logits.grad), gradient, rtol=0, atol=error)


def test_targets_and_lengths_may_be_anywhere(backend, here, elsewhere):
    logits, padded = leaf(LOGITS, backend, here), xb.pad(TARGETS, value=-1)[0]
    for place in (here, elsewhere, "cpu"):
        targets, lengths = (xb.asarray(x, backend=backend, device=place) for x in (padded, LENGTHS))
        loss = xb.ctc_loss(logits, targets, lengths, reduction="none")
        assert xb.device_of(loss) == here
        assert_allclose(xb.to_numpy(loss), LOSSES, rtol=1e-6)


def test_a_loss_used_on_another_device_sends_its_gradient_back(backend, here, elsewhere):
    logits = leaf(LOGITS, backend, here)
    backward(xb.to_device(xb.ctc_loss(logits, TARGETS, LENGTHS, reduction="sum"), elsewhere), 2.0)
    assert xb.device_of(logits.grad) == here
    assert_allclose(xb.to_numpy(logits.grad), 2 * GRADIENT, atol=2e-6)


def test_an_infeasible_target_follows_the_policy(backend, here, path):
    logits = leaf(LOGITS, backend, here)
    loss = xb.ctc_loss(logits, [*TARGETS[:2], [1] * 3], LENGTHS, reduction="none", infeasible="inf")
    backward(loss, np.ones(3))
    assert_allclose(xb.to_numpy(loss), [*LOSSES[:2], np.inf], rtol=1e-6)
    assert_allclose(xb.to_numpy(logits.grad)[:2], GRADIENT[:2], atol=2e-6)
    assert not xb.to_numpy(logits.grad)[2].any()


def test_a_bad_label_is_refused_before_any_launch(backend, here):
    with pytest.raises(xb.XBackendError, match="5000"):
        xb.ctc_loss(leaf(LOGITS, backend, here), [[1], [5000], []])


def test_arrays_without_autograd(backend, here):
    logits = xb.asarray(LOGITS, backend=backend, device=here)
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS)
    assert xb.device_of(loss) == here
    assert_allclose(xb.to_numpy(loss), LOSSES.mean(), rtol=1e-6)
    assert xb.ctc_greedy_decode(logits, LENGTHS) == xb.ctc_greedy_decode(LOGITS, LENGTHS)
    decoder = xb.CTCDecoder()
    assert decoder(logits, LENGTHS) == decoder(LOGITS, LENGTHS)
    assert decoder.stream().feed(logits[0]) == decoder(LOGITS)[0][0]
    for got, wanted in zip(
        *(xb.ctc_align(x, TARGETS, LENGTHS) for x in (logits, LOGITS)), strict=True
    ):
        assert_array_equal(got.path, wanted.path)


def test_runs_are_bit_identical(backend, here, simulated):
    shape, count = ((2, 40, 30), 15) if simulated else ((32, 400, 30), 150)
    random = np.random.default_rng(0)
    values, targets = random.standard_normal(shape, "f"), random.integers(1, 30, (shape[0], count))
    runs = set()
    for _ in range(5):
        logits = leaf(values, backend, here)
        loss = xb.ctc_loss(logits, targets)
        backward(loss, 1.0)
        runs.add(xb.to_numpy(loss).tobytes() + xb.to_numpy(logits.grad).tobytes())
    assert len(runs) == 1


def test_four_launches_on_the_current_stream_and_nothing_to_the_host(
    backend, here, simulated, monkeypatch
):
    if not simulated:
        pytest.skip("only the simulator keeps a record")
    logits = leaf(LOGITS, backend, here)
    xb.ctc_loss(logits, TARGETS, LENGTHS)  # the first use checks the kernel
    simulator.launched.clear()
    pretend_cupy.downloads.clear()
    pretend_driver.uploads.clear()
    monkeypatch.setattr(simulator.state, "streams", [10, 11])
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS)
    simulator.state.streams = [20, 21]
    backward(loss, 1.0)
    assert simulator.launched == [
        ("ctc_frames", 1, 11),
        ("ctc_lattice", 1, 11),
        ("ctc_losses", 1, 11),
        ("ctc_gradient", 1, 21),
    ]
    assert pretend_cupy.downloads == []
    assert [where for _, *where in pretend_driver.uploads] == [[1, 11]]


@pytest.mark.parametrize("as_rows", [False, True])
def test_targets_and_lengths_on_the_gpu_are_fetched_in_one_copy(backend, here, simulated, as_rows):
    def send(values, dtype):
        return xb.asarray(np.array(values, dtype), backend=backend, device=here)

    logits = leaf(LOGITS, backend, here)
    xb.ctc_loss(logits, TARGETS, LENGTHS)
    rows, counts = xb.pad(TARGETS)
    targets = [send(row, "int64") for row in rows] if as_rows else send(rows, "int64")
    lengths = send(LENGTHS, "int32"), send(counts, "int64")
    pretend_cupy.downloads.clear()
    loss = xb.ctc_loss(logits, targets, *lengths, reduction="none")
    assert len(pretend_cupy.downloads) == simulated
    assert_allclose(xb.to_numpy(loss), LOSSES, rtol=1e-6)


def test_targets_are_fetched_once_for_logits_on_the_cpu_too(backend, here, simulated):
    # A target that does not fit makes the call an unusual one, which is read a second time.
    targets = xb.asarray(np.ones((3, 3), "int64"), backend=backend, device=here)
    pretend_cupy.downloads.clear()
    with pytest.raises(ValueError, match="utterance 2"):
        xb.ctc_loss(leaf(LOGITS, backend, "cpu"), targets, LENGTHS, infeasible="raise")
    assert len(pretend_cupy.downloads) == simulated


def test_a_second_backward_pass_adds_the_same_gradient(backend, here, path):
    logits = leaf(LOGITS, backend, here)
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS, reduction="sum")
    for _ in range(2):
        loss.backward(**{"retain_graph" if backend == "pytorch" else "retain_grad": True})
    assert_allclose(xb.to_numpy(logits.grad), 2 * GRADIENT, atol=4e-6)


@pytest.mark.parametrize("reduction", ["sum", "token_mean"])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_batch_without_labels(backend, here, batch, reduction):
    logits = leaf(np.zeros((batch, 3, 2), "f"), backend, here)
    loss = xb.ctc_loss(logits, [[]] * batch, reduction=reduction)
    backward(loss, 1.0)
    assert_allclose(xb.to_numpy(loss), (reduction == "sum") * batch * 3 * np.log(2), rtol=1e-6)
    assert (abs(xb.to_numpy(logits.grad)) == (reduction == "sum") / 2).all()


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
def test_a_side_stream_needs_no_synchronisation(here, simulated):
    if simulated:
        pytest.skip("needs real streams")
    import torch

    source = leaf(LOGITS, "pytorch", here)
    xb.ctc_loss(source, TARGETS, LENGTHS)
    with torch.cuda.stream(torch.cuda.Stream(here.index)):
        logits = torch.full_like(source, torch.nan)
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would now read the NaNs
        logits.copy_(source.detach()).requires_grad_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            xb.ctc_loss(logits, TARGETS, LENGTHS, reduction="sum").backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_allclose(xb.to_numpy(logits.grad), GRADIENT, atol=2e-6)


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
@pytest.mark.parametrize("batch", [2, 512])
def test_the_host_runs_ahead_of_a_busy_gpu(here, simulated, batch):
    if simulated:
        pytest.skip("needs real streams")
    import torch

    logits = leaf(np.zeros((batch, 200, 3), "f"), "pytorch", here)
    targets = np.tile([1, 2], (batch, 50))
    for busy in (False, True):  # the first round fills PyTorch's cache of memory
        with torch.cuda.device(here.index):
            torch.cuda._sleep(2_000_000_000 * busy)
            loss = xb.ctc_loss(logits, targets)
            loss.backward()
            finished = torch.cuda.current_stream().query()
            logits.grad = None
    assert not finished
    assert_allclose(loss.item(), xb.ctc_loss(np.zeros((1, 200, 3)), targets[:1]), rtol=1e-6)


@pytest.mark.parametrize("dtype, error", [("float32", 1e-6), ("float16", 2e-3)])
def test_posteriors_and_scores_as_they_are(backend, here, path, dtype, error):
    logits = leaf(LOGITS.swapaxes(0, 1).copy(), backend, here, dtype)
    real = (np.arange(9) < np.array(LENGTHS)[:, None])[..., None]
    wanted = real * np.exp(LOGITS) / np.exp(LOGITS).sum(axis=2, keepdims=True) - GRADIENT
    posteriors = xb.ctc_posteriors(logits, TARGETS, LENGTHS, layout="TBV")
    assert (xb.device_of(posteriors), posteriors.dtype) == (here, logits.dtype)
    assert_allclose(xb.to_numpy(posteriors).swapaxes(0, 1), wanted, atol=error)
    backward(xb.ctc_loss(logits, TARGETS, LENGTHS, layout="TBV", normalize=False), -3.0)
    assert_allclose(xb.to_numpy(logits.grad).swapaxes(0, 1), wanted, atol=error)


def test_prefix_scores_follow_the_logits(backend, here):
    logits = leaf(LOGITS, backend, here)
    labels, candidates = (
        xb.asarray(np.int32(each), backend=backend, device=here)
        for each in ([1, 4, 2], [[0, 1], [3, 4], [2, 2]])
    )
    results = []
    for scores in (LOGITS, logits, getattr(logits, "array", logits)):  # Chainer's holds CuPy's
        scorer = xb.CTCPrefixScorer(scores, LENGTHS)
        results.append(scorer.score(scorer.advance(scorer.start(), labels), candidates))
        assert type(results[-1]) is type(scores)
        assert xb.device_of(results[-1]) == xb.device_of(scores)
        assert_array_equal(xb.to_numpy(results[-1]), results[0])


def pytorchs_batch():
    """(T, B, V) log-probabilities, of which the second utterance has a prior taken off."""
    import torch

    scores = torch.tensor(LOGITS).log_softmax(2).transpose(0, 1).clone()
    scores[:, 1] -= torch.linspace(-2, -1, 5)
    return scores, torch.tensor([[1, 1, 2], [4, 3, 1], [2, 2, 2]]), LENGTHS, [3, 2, 3]


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
@pytest.mark.parametrize("dtype, error", [("float32", 2e-6), ("bfloat16", 2.0**-8)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("zero_infinity", [True, False])
def test_the_drop_in_gives_what_it_gives_on_the_cpu(here, dtype, error, reduction, zero_infinity):
    scores, *rest = pytorchs_batch()
    scores[:, 0, 2] = -np.inf if reduction == "none" else scores[:, 0, 2]
    results = []
    for place in (here, "cpu"):
        given = leaf(scores.numpy(), "pytorch", place, dtype)
        loss = xb.dropin.torch_functional.ctc_loss(given, *rest, 0, reduction, zero_infinity)
        backward(loss, np.full(loss.shape, 0.5))
        results.append(xb.to_numpy((loss, given.grad)))
    assert_allclose(results[0][0], results[1][0], rtol=1e-6)
    assert_allclose(results[0][1], results[1][1], atol=error)


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
def test_the_drop_ins_mean_is_four_launches_and_no_wait(here, simulated):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if torch.is_tensor(result) and not result.is_cpu and not op.is_view:
                operations.append(op.__name__)
            return result

    scores, *rest = pytorchs_batch()
    scores, operations = leaf(scores.numpy(), "pytorch", here), []
    xb.dropin.torch_functional.ctc_loss(scores, *rest)
    simulator.launched.clear()
    pretend_cupy.downloads.clear()
    with Counting():
        loss = xb.dropin.torch_functional.ctc_loss(scores, *rest, zero_infinity=True)
        torch.autograd.grad(loss, scores)
    assert [each for each in operations if not each.startswith("empty")] == ["ones_like.default"]
    assert len(simulator.launched) == 4 * simulated and pretend_cupy.downloads == []


@pytest.mark.pytorch
@pytest.mark.parametrize("backend", ["pytorch"])
def test_backward_frees_the_workspace(here, monkeypatch):
    from xbackend._backends.torch_backend.memory import TorchMemory

    def watched(memory, shape, dtype, empty=TorchMemory.empty):
        array = empty(memory, shape, dtype)
        if dtype == "uint8":
            workspaces.append(weakref.ref(array))
        return array

    workspaces = []
    monkeypatch.setattr(TorchMemory, "empty", watched)
    loss = xb.ctc_loss(leaf(LOGITS, "pytorch", here), TARGETS, LENGTHS)
    loss.backward(retain_graph=True)
    assert workspaces[-1]() is not None
    loss.backward()
    assert workspaces[-1]() is None


def test_backward_may_run_on_another_thread(backend, here):
    """With CUDA, PyTorch's does. That thread has its own current device and context."""
    logits = leaf(LOGITS, backend, here)
    loss = xb.ctc_loss(logits, TARGETS, LENGTHS, reduction="sum")
    with ThreadPoolExecutor(1, initializer=keep_backward_here, initargs=[backend]) as thread:
        thread.submit(backward, loss, 2.0).result()
    assert_allclose(xb.to_numpy(logits.grad), 2 * GRADIENT, atol=4e-6)


def keep_backward_here(backend):
    if backend == "pytorch":  # The simulated device has no thread in autograd's engine.
        import torch

        torch.autograd.set_multithreading_enabled(False)
