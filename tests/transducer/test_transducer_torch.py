"""The transducer losses under PyTorch's tools, and the drop-ins."""

import numpy as np
import pytest
from processes import run_python
from transducer.references import forward_backward, of_batch, relative_error
from transducer.runs import ragged, ragged_joiner

import xbackend as xb

pytestmark = pytest.mark.pytorch

FRAMES, COUNTS = [4, 2], [2, 1]
LOGITS, TARGETS = ragged(FRAMES, COUNTS, 6)
TARGETS = [[1, 2], [3, -1]]
JOINER = ragged_joiner(FRAMES, COUNTS, 5, 6)[0]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture(params=["logits", "joiner", "no bias"])
def case(request, torch):
    """A loss of tensors and options, and the tensors."""
    arrays = {"logits": [LOGITS], "joiner": JOINER, "no bias": JOINER[:3]}[request.param]
    rest = torch.tensor(TARGETS), torch.tensor(FRAMES)

    def loss(*given, **options):
        if len(given) == 1:
            return xb.transducer_loss(*given, *rest, **options)
        return xb.joint_transducer_loss(*(*given, None)[:4], *rest, **options)

    return loss, [torch.tensor(np.nan_to_num(each), requires_grad=True) for each in arrays]


@pytest.mark.parametrize("options", [{"delay_penalty": 0.1}, {"durations": (0, 2), "sigma": 0.1}])
def test_gradcheck(torch, case, options):
    loss, tensors = case
    assert torch.autograd.gradcheck(
        lambda *x: loss(*x, **options), tensors, check_batched_grad=True
    )


@pytest.mark.parametrize("options", [{"reduction": "none"}, {"durations": [0, 1], "clamp": 0.1}])
def test_a_compiled_graph_gives_the_same(torch, case, options):
    def outcome(function):
        value = function(*tensors)
        return value, torch.autograd.grad(value.square().sum(), tensors)

    def scaled(*given):
        return loss(*(2 * each for each in given), **options)

    loss, tensors = case
    torch.compiler.reset()
    compiled = torch.compile(scaled, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled), outcome(scaled))
    with torch.no_grad():
        torch.testing.assert_close(compiled(*tensors), scaled(*tensors))


def test_the_operators_keep_the_promises_that_inductor_relies_on(torch):
    rest = [torch.tensor(TARGETS)], False, torch.tensor(FRAMES), None, 0, None, 0.0, 0.0, 0.0, None
    rest += "none", "zero", -1, True, True
    for name, arrays in {"transducer_loss": [LOGITS], "joint_transducer_loss": JOINER}.items():
        tensors = [torch.tensor(np.nan_to_num(each)).float().requires_grad_() for each in arrays]
        outcomes = torch.library.opcheck(
            getattr(torch.ops.xbackend, name).default, (*tensors, *rest)
        )
        assert set(outcomes.values()) == {"SUCCESS"}


def test_torch_func_gives_what_autograd_gives(torch, case):
    loss, tensors = case
    wanted = torch.autograd.grad(loss(*tensors), tensors)
    every = tuple(range(len(tensors)))
    torch.testing.assert_close(torch.func.grad(loss, every)(*tensors), wanted)
    jacobian = torch.func.jacrev(lambda *given: loss(*given, reduction="none"))(*tensors)
    torch.testing.assert_close(jacobian.mean(0), wanted[0])
    mapped = torch.vmap(torch.func.grad(loss))(*(torch.stack([each, each]) for each in tensors))
    torch.testing.assert_close(mapped[1], wanted[0])
    (gradient, *_) = torch.autograd.grad(loss(*tensors), tensors, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("way", ["checkpoint", "compiled"])
def test_dropout_is_the_same_when_a_pass_is_repeated_or_compiled(torch, way):
    from torch.utils.checkpoint import checkpoint

    def loss(*given):
        return xb.joint_transducer_loss(*given, torch.tensor(TARGETS), FRAMES, dropout=0.4)

    def outcome(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(*tensors), tensors)

    tensors = [torch.tensor(np.nan_to_num(each), requires_grad=True) for each in JOINER]
    ways = {
        "checkpoint": lambda *given: checkpoint(loss, *given, use_reentrant=False),
        "compiled": torch.compile(loss, fullgraph=True, backend="aot_eager"),
    }
    torch.testing.assert_close(outcome(ways[way]), outcome(loss))


def test_a_joiner_multiplies_in_autocasts_dtype(torch):
    encoder, predictor, weight, bias = tensors = [
        torch.tensor(np.nan_to_num(each)).float().requires_grad_() for each in JOINER
    ]
    exact = xb.joint_transducer_loss(*tensors, TARGETS, FRAMES)
    with torch.autocast("cpu"):
        fused = xb.joint_transducer_loss(*tensors, TARGETS, FRAMES)
        hidden = torch.tanh(encoder[:, :, None] + predictor[:, None])
        plain = xb.transducer_loss(
            torch.nn.functional.linear(hidden, weight, bias), TARGETS, FRAMES
        )
    assert fused.dtype == torch.float32 and fused == plain != exact
    pairs = zip(*(torch.autograd.grad(each, tensors) for each in (fused, exact)), strict=True)
    assert max(relative_error(*xb.to_numpy(pair)) for pair in pairs) < 0.02


def test_arrays_of_two_frameworks_are_refused(torch):
    with pytest.raises(
        TypeError, match="weight is an array of numpy, but encoder is one of pytorch"
    ):
        xb.joint_transducer_loss(*map(torch.tensor, JOINER[:2]), *JOINER[2:], TARGETS)


def test_the_drop_ins_keep_their_originals_defaults(torch):
    def outcome(function, **options):
        logits = torch.tensor(LOGITS, requires_grad=True)
        loss = function(logits, *map(torch.IntTensor, (TARGETS, FRAMES, COUNTS)), **options)
        loss /= 2  # ESPnet divides in place.
        loss.sum().backward()
        return loss.detach().numpy() * 2, logits.grad.numpy() * 2

    def wanted(**options):
        return of_batch(forward_backward, LOGITS, [[1, 2], [3]], FRAMES, **options)

    warp, audio = xb.dropin.warprnnt_pytorch, xb.dropin.torchaudio_functional
    losses, gradient = wanted(fastemit=0.001)
    for function in warp.rnnt_loss, warp.RNNTLoss():
        torch.testing.assert_close(outcome(function), (losses.mean(keepdims=True), gradient / 2))
    torch.testing.assert_close(outcome(warp.RNNTLoss(0, 0.5, "none")), wanted(fastemit=0.5))
    losses, gradient = wanted(blank=-1)
    torch.testing.assert_close(outcome(audio.rnnt_loss), (losses.mean(), gradient / 2))
    found = outcome(audio.rnnt_loss, clamp=0.1, reduction="none", fused_log_softmax=False)
    torch.testing.assert_close(found, wanted(blank=-1, clamp=0.1, normalize=False))


def test_install_serves_warprnnt_pytorch():
    run_python("""
        import xbackend as xb
        xb.dropin.install()
        from warprnnt_pytorch import RNNTLoss, rnnt_loss
        assert RNNTLoss is xb.dropin.warprnnt_pytorch.RNNTLoss
    """)
