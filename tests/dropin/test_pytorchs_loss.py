"""What a program can do with PyTorch's loss, it can do with the drop-ins, and as exactly."""

import pickle

import numpy as np
import pytest
from ctc.converged import converged_logits, relative_error
from ctc.references import forward_backward

import xbackend as xb

pytestmark = [
    pytest.mark.pytorch,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def ours():
    return xb.dropin.torch_functional.ctc_loss


@pytest.fixture
def theirs(torch, ours, monkeypatch):
    """PyTorch's function, whose place ours takes during the test."""
    original = torch.nn.functional.ctc_loss
    monkeypatch.setattr(torch.nn.functional, "ctc_loss", ours)
    return original


@pytest.fixture
def batch(torch):
    scores = torch.randn(7, 3, 5, generator=torch.manual_seed(0)).log_softmax(2)
    return scores, *map(torch.tensor, ([[1, 1], [2, 3], [4, 0]], [7, 5, 2], [2, 2, 1]))


def gradient_of(loss_of, scores):
    leaf = scores.detach().clone().requires_grad_()
    loss_of(leaf).backward()
    return leaf.grad


NORMALISATIONS = {
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x - x.logsumexp(-1, keepdim=True),
    "copied": lambda x: x.transpose(0, 2).log_softmax(0).transpose(0, 2).clone(),
}


@pytest.mark.parametrize("margin", [10, 18, 25])
@pytest.mark.parametrize("classes", [30, 5000])
@pytest.mark.parametrize("normalisation", NORMALISATIONS)
def test_the_gradient_is_exact_on_a_converged_model(torch, ours, margin, classes, normalisation):
    logits, target = converged_logits(60, classes, margin)
    rest = torch.tensor([target]), [60], [len(target)]
    found = gradient_of(
        lambda x: ours(NORMALISATIONS[normalisation](x), *rest), torch.tensor(logits[:, None])
    )
    wanted = forward_backward(logits, target, 0)[1] / len(target)
    assert relative_error(found[:, 0].numpy(), wanted) < 1e-5


@pytest.mark.parametrize("way", ["compiled", "reentrant", "checkpoint"])
def test_it_stays_exact_in_a_graph_and_a_checkpoint(torch, ours, way):
    from torch.utils.checkpoint import checkpoint

    logits, target = converged_logits(60, 30, 22)
    logits[:, max(set(range(30)) - {0, *target})] = -np.inf
    rest = [torch.tensor(each) for each in ([target], [60], [len(target)])]

    def loss(x):
        return ours(x.log_softmax(2), *rest, reduction="sum")

    def checkpointed(x):
        return checkpoint(loss, x, use_reentrant=way == "reentrant")

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    run = compiled if way == "compiled" else checkpointed
    found = gradient_of(run, torch.tensor(logits[:, None]))[:, 0].numpy()
    assert relative_error(found, forward_backward(logits, target, 0)[1]) < 1e-5
    assert not found[np.isinf(logits)].any()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_utterance_gets_the_gradient_that_suits_it(torch, ours, theirs, batch, dtype):
    scores, *rest = batch
    scores = scores.to(getattr(torch, dtype)).float()
    scores[3, 1] -= 0.2  # One frame is enough, but not one of padding.
    scores[2:, 2] = 1
    found = gradient_of(lambda x: ours(x, *rest, reduction="sum"), scores)
    pytorchs = gradient_of(lambda x: theirs(x, *rest, reduction="sum"), scores)
    torch.testing.assert_close(ours(scores, *rest), theirs(scores, *rest))
    posteriors = (scores.exp() - pytorchs) * (torch.arange(7)[:, None] < rest[1])[..., None]
    torch.testing.assert_close(found[:, 1], -posteriors[:, 1])
    torch.testing.assert_close(found[:, 0], scores[:, 0].softmax(1) - posteriors[:, 0])
    torch.testing.assert_close(found[:2, 2], scores[:2, 2].softmax(1) - posteriors[:2, 2])


def test_other_uses_of_the_log_softmax_keep_their_gradient(torch, ours, batch):
    def loss(logits):
        log_probs = logits.log_softmax(2)
        return ours(log_probs, *batch[1:]) + log_probs.square().mean()

    assert torch.autograd.gradcheck(loss, batch[0].double().requires_grad_())


@pytest.fixture(params=["PyTorch's class", "our class", "our class on logits", "the function"])
def criterion(request, torch, theirs):
    class Criterion(torch.nn.Module):
        def forward(self, scores, targets, frames, counts):
            return torch.nn.functional.ctc_loss(scores, targets, frames, counts)

    return {
        "PyTorch's class": torch.nn.CTCLoss(),
        "our class": xb.dropin.torch_nn.CTCLoss(),
        "our class on logits": xb.dropin.torch_nn.CTCLoss(normalize=True),
        "the function": Criterion(),
    }[request.param]


@pytest.mark.parametrize("tool", ["script", "trace"])
def test_torchscript_saves_a_model_that_needs_no_python(
    torch, theirs, criterion, batch, tool, tmp_path
):
    if not hasattr(torch.jit, tool):
        pytest.skip("this PyTorch has no TorchScript")
    made = torch.jit.script(criterion) if tool == "script" else torch.jit.trace(criterion, batch)
    made.save(tmp_path / "loss.pt")
    assert "xbackend::" not in str(made.inlined_graph)
    other = batch[0], batch[1].flip(0) + (batch[1].flip(0) == 0), *batch[2:]
    torch.testing.assert_close(torch.jit.load(tmp_path / "loss.pt")(*other), theirs(*other))


@pytest.mark.parametrize("tool", ["symbolic_trace", "make_fx", "pickle"])
def test_graphs_and_copies_give_the_loss_of_other_scores(torch, theirs, criterion, batch, tool):
    from torch.fx.experimental.proxy_tensor import make_fx

    if tool == "pickle" and "<locals>" in type(criterion).__qualname__:
        pytest.skip("a local class has no pickle")
    made = {
        "symbolic_trace": lambda: torch.fx.symbolic_trace(criterion),
        "make_fx": lambda: make_fx(criterion)(*batch),
        "pickle": lambda: pickle.loads(pickle.dumps(criterion)),
    }[tool]()
    other = (2 * batch[0]).log_softmax(2), *batch[1:]
    torch.testing.assert_close(made(*other), theirs(*other))


def test_meta_tensors_give_a_shape(torch, criterion, batch):
    scores = batch[0].to("meta").requires_grad_()
    loss = criterion(scores, batch[1].to("meta"), batch[2].tolist(), batch[3].tolist())
    assert loss.is_meta and loss.shape == ()


def test_torch_function_sees_the_call(torch, ours, theirs, batch):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    loss = ours(batch[0].as_subclass(Watched), *batch[1:])
    assert type(loss) is Watched and seen == [torch.nn.functional.ctc_loss]
    with Watching():
        ours(*batch)
    assert seen == [torch.nn.functional.ctc_loss] * 2
    torch.testing.assert_close(loss.as_subclass(torch.Tensor), theirs(*batch))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_jacobian_may_be_vectorised(torch, ours, theirs, batch, reduction):
    def jacobian(loss):
        return torch.autograd.functional.jacobian(
            lambda x: loss(x, *batch[1:], reduction=reduction), batch[0], vectorize=True
        )

    torch.testing.assert_close(jacobian(ours), jacobian(theirs))


def test_a_bad_batch_is_still_a_runtime_error(ours, batch):
    with pytest.raises(RuntimeError, match=r"input_lengths\[0\] is 8"):
        ours(*batch[:2], [8, 5, 2], batch[3])
