"""The CUDA source and its launch code: on the simulator, and with --gpu on a real card.

A machine with a card may have only pytest, so nothing here imports Hypothesis.
"""

import ctypes
import functools

import numpy as np
import pytest
from ctc.converged import converged_logits, converged_loss_error, relative_error
from ctc.references import forward_backward, frames_needed, log_softmax
from gpu.log_space_ctc import reference
from numpy.testing import assert_allclose, assert_array_equal

import xbackend as xb
from xbackend._core import registry
from xbackend._kernels.ctc import cpu, cuda
from xbackend._kernels.problem import Problem
from xbackend._native.bare_memory import CupyMemory
from xbackend._native.cuda import module
from xbackend.errors import KernelError, TooLargeError

pytestmark = pytest.mark.simulated
LOSS_ERROR = {"float16": 1e-6, "float32": 1e-6, "float64": 1e-13}
GRADIENT_ERROR = {"float16": 5e-4, "float32": 2e-5, "float64": 1e-10}
MASKS = [-1e4, -3e6, -1e9, -1e30, "minimum"]


def make_problem(frame_counts, targets, blank=0):
    counts = np.array([len(each) for each in targets], np.int32)
    labels = np.array([label for each in targets for label in each], np.int32)
    return Problem(np.array(frame_counts, np.int32), counts, labels, blank)


def random_logits(*shape, dtype="float32"):
    return (2 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)


@pytest.fixture(
    params=[
        "simulated",
        pytest.param("pytorch", marks=[pytest.mark.gpu, pytest.mark.pytorch]),
        pytest.param("chainer", marks=[pytest.mark.gpu, pytest.mark.chainer]),
    ]
)
def memory(request):
    if request.param == "simulated":
        return CupyMemory(request.getfixturevalue("cupy").zeros(1))
    on_gpu = xb.asarray([0.0], backend=request.param, device=0)
    return registry.lookup(request.param).operations.memory(on_gpu)


@pytest.fixture
def run(memory):
    load = functools.cache(cuda.load)

    def run(logits, frame_counts, targets, blank=0, scale=1.0, view=None, **options):
        dtype, problem = logits.dtype.name, make_problem(frame_counts, targets, blank)
        logits = memory.from_host(logits, dtype)
        logits = view(logits) if view else logits
        problem.normalize = options.pop("normalize", True)
        problem.posteriors = options.pop("posteriors", False)
        kernel = cuda.CudaLoss(load(0, dtype), memory, problem)
        want_gradient = options.pop("want_gradient", True)
        losses = memory.to_host(kernel.forward(logits, want_gradient, **options))
        if not want_gradient:
            return losses
        scale = memory.from_host(np.full(len(targets), scale), losses.dtype.name)
        return losses, memory.to_host(kernel.backward(logits, scale))

    return run


def assert_right(run, logits, *problem):
    losses, gradient = run(logits, *problem)
    true_losses, true_gradient = reference(logits, *problem)
    dtype = logits.dtype.name
    assert (losses.dtype, gradient.dtype) == (module.loss_dtype(dtype), dtype)
    assert_allclose(losses, true_losses, rtol=LOSS_ERROR[dtype], atol=LOSS_ERROR[dtype])
    assert_allclose(gradient, true_gradient, rtol=0, atol=GRADIENT_ERROR[dtype])
    return losses, gradient


@pytest.mark.parametrize("dtype", LOSS_ERROR)
def test_ragged_batches_match_the_textbook(run, dtype):
    random = np.random.default_rng(np.dtype(dtype).itemsize)

    def up_to(most):
        """Both ends of the range come up often."""
        return int(np.clip(random.integers(-2, most + 3), 0, most))

    for classes in [2, 3, 5, 33, 130] * 8:
        blank = up_to(classes - 1)
        steps = [random.integers(1, classes, up_to(12)) for _ in range(1 + up_to(2))]
        targets = [(blank + each) % classes for each in steps]
        frame_counts = [frames_needed(each.tolist()) + up_to(10) for each in targets]
        logits = random_logits(len(targets), max(frame_counts) + 1, classes, dtype=dtype)
        logits *= random.choice([0.1, 1, 10])
        losses, _ = assert_right(run, logits, frame_counts, targets, blank)
        assert_array_equal(run(logits, frame_counts, targets, blank, want_gradient=False), losses)


@pytest.mark.parametrize(
    ("dtype", "count"),
    [("float32", count) for count in (30, 31, 256, 510, 511, 639, 640, 896, 1024, 1025)]
    + [("float64", count) for count in (510, 511)],
)
def test_no_cap_on_labels(run, dtype, count):
    target = np.random.default_rng(count).integers(1, 12, count)
    # The second has a repeat across the edge of every strip, in both directions.
    targets = [target, np.ones(count, int)] if count == 511 else [target, target[:3]]
    frame_counts = [len(each) + np.sum(np.diff(each) == 0) + 20 for each in targets]
    logits = random_logits(2, max(frame_counts), 12, dtype=dtype)
    losses, gradient = assert_right(run, logits, frame_counts, targets)
    on_cpu = cpu.loss_and_gradient(logits, make_problem(frame_counts, targets))
    assert_allclose(losses, on_cpu[0], rtol=LOSS_ERROR[dtype])
    assert_allclose(gradient, on_cpu[1], rtol=0, atol=GRADIENT_ERROR[dtype])


def test_ten_thousand_frames_keep_their_precision(run):
    target = np.random.default_rng(0).integers(1, 6, 25)
    assert_right(run, random_logits(1, 10_000, 6), [10_000], [target])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_more_classes_than_shared_memory_holds(run, dtype):
    target = [1, 4095, 4096, 8191, 8192, 8192, 17_000]
    assert_right(run, random_logits(1, 10, 17_001, dtype=dtype), [10], [target], 9000)


def test_any_strides(run, memory):
    can_reverse = isinstance(memory, CupyMemory)  # PyTorch has no negative strides
    stored = random_logits(7, 10, 2)

    def view(array):
        turned = array.swapaxes(0, 2).swapaxes(1, 2)[:, :, ::2]
        return turned[:, ::-1] if can_reverse else turned

    strided = run(stored, [7, 5], [[1, 2], [4]], view=view)
    for got, wanted in zip(strided, run(view(stored).copy(), [7, 5], [[1, 2], [4]]), strict=True):
        assert_array_equal(got, wanted)


def test_an_utterance_is_bit_identical_in_any_batch(run):
    logits, long = random_logits(2, 300, 200), list(range(1, 150))
    alone = run(logits[:1, :40], [40], [[5, 5, 7]])
    together = run(logits, [40, 300], [[5, 5, 7], long])
    assert alone[0][0] == together[0][0]
    assert_array_equal(alone[1][0], together[1][0, :40])


def test_each_utterance_has_its_own_scale(run):
    logits, scale = random_logits(2, 6, 5), np.array([3.0, -0.25])
    _, gradient = run(logits, [6, 6], [[1], [2, 3]], scale=scale)
    wanted = reference(logits, [6, 6], [[1], [2, 3]])[1] * scale[:, None, None]
    assert_allclose(gradient, wanted, atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 1)])
def test_nothing_to_align(run, shape):
    losses, gradient = run(random_logits(*shape), [shape[1]] * shape[0], [[]] * shape[0])
    assert losses.tolist() == [0] * shape[0]
    assert gradient.shape == shape and not gradient.any()


def test_padding_is_never_read_and_gets_zero_even_under_a_nan_scale(run):
    logits = random_logits(2, 6, 5)
    logits[0, 4:] = logits[1] = np.nan
    losses, gradient = run(logits, [4, 0], [[1, 2], []], scale=np.nan)
    assert_allclose(losses, reference(logits, [4, 0], [[1, 2], []])[0], rtol=1e-6)
    assert not gradient[0, 4:].any() and not gradient[1].any()


@pytest.mark.parametrize("dtype", LOSS_ERROR)
@pytest.mark.parametrize("place, value", [(4, np.nan), (4, np.inf), (slice(None), -np.inf)])
def test_a_bad_frame_makes_only_its_utterance_nan(run, dtype, place, value):
    logits = random_logits(2, 6, 5, dtype=dtype)
    clean = run(logits, [5, 6], [[1, 2], [3]])
    logits[0, 2, place] = value
    losses, gradient = run(logits, [5, 6], [[1, 2], [3]])
    assert np.isnan(losses[0]) and np.isnan(gradient[0, :5]).all() and not gradient[0, 5].any()
    assert losses[1] == clean[0][1] and (gradient[1] == clean[1][1]).all()


@pytest.mark.parametrize("dtype", LOSS_ERROR)
def test_minus_infinity_masks(run, dtype):
    logits = random_logits(3, 6, 5, dtype=dtype)
    logits[0, :, 4] = logits[0, 2, 1] = logits[1, :, 0] = logits[2, :, 2] = -np.inf
    losses, gradient = assert_right(run, logits, [6, 6, 6], [[1, 2]] * 3)
    assert np.isfinite(losses[:2]).all() and losses[2] == np.inf
    assert not gradient[logits == -np.inf].any() and not gradient[2].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mask", MASKS)
def test_finite_masks_of_any_size(run, dtype, mask):
    mask = float(np.finfo(dtype).min) if mask == "minimum" else mask
    masked = np.zeros((3, 16, 5), bool)
    masked[0, 2:5, 1] = masked[1, :, 2] = masked[2, 3] = True  # avoidable, needed, a whole frame
    problem = [16] * 3, [[1, 2], [2, 1, 2, 3, 2, 2, 4, 2], [4]]
    logits = random_logits(3, 16, 5, dtype=dtype)
    losses, gradient = run(np.where(masked, mask, logits).astype(dtype), *problem)
    # Any mask that dwarfs the logits has the same posteriors, and this one leaves float64 digits.
    true_losses, true_gradient = reference(np.where(masked, -1e3, logits), *problem)
    with np.errstate(over="ignore"):
        true_losses[1] -= 5 * (mask + 1e3)
        assert_allclose(losses, true_losses.astype(dtype), rtol=1e-6)
    assert_allclose(gradient, true_gradient, rtol=0, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mask_that_a_larger_one_would_hide_gives_nan_and_says_so(run, dtype, capfd):
    logits, problem = random_logits(3, 8, 4, dtype=dtype), ([8] * 3, [[1, 2]] * 3)
    logits[:2, :, 1] = -1e36  # needed
    logits[2, 3, 1] = -1e36  # avoidable
    logits[:, 4:6, 2] = np.reshape([-1e20, -1e28, -1e20], (3, 1))
    true_losses, true_gradient = cpu.loss_and_gradient(logits, make_problem(*problem))
    losses, gradient = run(logits, *problem)
    ctypes.CDLL(None).fflush(None)
    assert np.isnan(losses[0]) and np.isnan(gradient[0]).all()
    assert capfd.readouterr().out.count("xbackend: CTC gives NaN for utterance 0.") == 1
    assert_allclose(losses[1:], true_losses[1:], rtol=1e-6)
    assert_allclose(gradient[1:], true_gradient[1:], rtol=0, atol=2e-6)
    assert_allclose(run(logits, *problem, want_gradient=False), true_losses, rtol=1e-6)


def test_a_needed_mask_in_a_target_of_several_strips(run):
    target = np.arange(560) % 5 + 1
    target[530] = 6
    logits = random_logits(1, 590, 7)
    logits[0, :, 6] = -3e6
    assert_right(run, logits, [590], [target])


def test_confident_logits_give_no_negative_loss(run):
    path = [0, 1, 1, 0, 2, 2, 0, 3]
    logits = random_logits(64, 8, 4)
    logits[:, range(8), path] += np.linspace(15, 30, 64, dtype="float32")[:, None]
    losses, _ = assert_right(run, logits, [8] * 64, [[1, 2, 3]] * 64)
    assert losses.min() > 0


@pytest.mark.parametrize("margin", [10, 18, 25])
@pytest.mark.parametrize("frames, classes", [(200, 30), (40, 5000), (10_000, 30)])
def test_a_converged_model_gets_an_exact_gradient(request, run, frames, classes, margin):
    if frames > 1000 and "simulated" in request.node.name:
        frames = 600
    logits, target = converged_logits(frames, classes, margin)
    losses, gradient = run(logits[None], [frames], [target])
    true_loss, true_gradient = forward_backward(logits, target, 0)
    assert relative_error(gradient[0], true_gradient) < 1e-5
    rounding = converged_loss_error(logits, target, true_loss)
    assert abs(losses[0] - true_loss) < 1e-6 * true_loss + rounding


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spread", [1e4, 1e9, 1e20])
def test_diverged_logits_match_the_cpu(run, dtype, spread):
    logits, targets = random_logits(1, 60, 9, dtype=dtype) * spread, [[1, 2, 2, 3, 8, 1] * 2]
    for got, wanted in zip(
        run(logits, [60], targets),
        cpu.loss_and_gradient(logits, make_problem([60], targets)),
        strict=True,
    ):
        assert_allclose(got, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mask", [0, -3e6])
def test_scores_as_they_are_and_posteriors(run, dtype, mask):
    logits, problem = random_logits(2, 9, 6, dtype=dtype) + 3, ([9, 7], [[1, 1, 2], [3]])
    logits[0, :, 2] += mask
    losses, gradient = reference(logits, *problem)
    real = np.arange(9) < np.array(problem[0])[:, None]
    softmax = np.exp([log_softmax(each) for each in logits]) * real[..., None]
    normalizers = (np.logaddexp.reduce(logits.astype("f8"), axis=2) * real).sum(axis=1)
    assert_allclose(run(logits, *problem, posteriors=True)[1], softmax - gradient, atol=1e-6)
    logits[:, :, 5] = np.nan  # in no target
    result = run(logits, *problem, normalize=False)
    assert_allclose(result[0], losses - normalizers, rtol=1e-6)
    assert_allclose(result[1], gradient - softmax, atol=1e-6)
    logits[0, 3, :3], logits[1, 2, 3] = -np.inf, np.inf
    losses, gradient = run(logits, *problem, normalize=False)
    assert losses[0] == np.inf and not gradient[0].any() and np.isnan(losses[1])


@pytest.mark.parametrize("batch", [1, 3, 140])
def test_the_last_block_sums_the_batch(run, batch):
    problem = random_logits(batch, 3, 4), [3] * batch, [[1]] * batch
    total = run(*problem, want_gradient=False, divisor=7)
    assert total.shape == () and total == pytest.approx(reference(*problem)[0].sum() / 7, rel=1e-6)


def test_targets_arrive_whole_in_several_copies(run, monkeypatch):
    monkeypatch.setattr(module, "_QUEUED_COPY_BYTES", 40)
    assert_right(run, random_logits(3, 9, 5), [9, 8, 7], [[1, 2, 3], [4, 4], [3, 1, 2, 4]])


def test_a_grid_that_no_gpu_holds_is_refused():
    logits = np.broadcast_to(np.float32(0), (2**16, 2**15, 2))
    with pytest.raises(TooLargeError, match=r"\(65536, 32768, 2\).*Split the batch"):
        cuda.CudaLoss(None, None, None).forward(logits, True)


def test_a_scale_that_the_kernel_would_misread_is_refused(cupy):
    logits = cupy.zeros((2, 3, 4), "float32")
    problem = make_problem([3, 3], [[1], [2]])
    kernel = cuda.CudaLoss(cuda.load(0, "float32"), CupyMemory(logits), problem)
    kernel.forward(logits, True)
    for scale in (cupy.ones(2, "float64"), cupy.ones(1, "float32")):
        with pytest.raises(KernelError, match="Pass a float32 array of the loss's shape"):
            kernel.backward(logits, scale)
