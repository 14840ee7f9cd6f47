"""What only PyTorch has: its own CTC as a reference, gradcheck, autocast and compilation."""

import numpy as np
import pytest
from ctc.cases import random_logits, random_targets
from processes import run_python

import xbackend as xb

pytestmark = pytest.mark.pytorch


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize(
    "batch, frames, count, classes",
    [
        (8, 150, 40, 28),
        (2, 150, 20, 5000),
        (2, 400, 80, 500),
        (2, 800, 250, 32),
        (1, 4000, 800, 32),
    ],
)
def test_matches_pytorch_in_float64(torch, batch, frames, count, classes):
    logits = torch.tensor(random_logits(batch, frames, classes), requires_grad=True)
    targets = torch.tensor(random_targets(batch, count, classes))
    lengths = frames - 7 * torch.arange(batch), count - 3 * torch.arange(batch)
    log_probabilities = logits.double().log_softmax(2).transpose(0, 1)
    theirs = torch.nn.functional.ctc_loss(log_probabilities, targets, *lengths, reduction="none")
    ours = xb.ctc_loss(logits, targets, *lengths, reduction="none")
    gradients = [torch.autograd.grad(each.sum(), logits)[0] for each in (ours, theirs)]
    torch.testing.assert_close(ours, theirs.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-5)


@pytest.mark.parametrize("reduction", ["none", "token_mean"])
@pytest.mark.parametrize("normalize", [True, False])
def test_float64_passes_gradcheck(torch, reduction, normalize):
    logits = torch.tensor(random_logits(2, 6, 5, dtype=np.float64), requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: xb.ctc_loss(
            x, [[1, 2, 2], [4]], [6, 4], reduction=reduction, normalize=normalize
        ),
        logits,
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_autocast_gives_a_float32_loss(torch, name):
    dtype, layer = getattr(torch, name), torch.nn.Linear(8, 5)
    with torch.autocast("cpu", dtype):
        logits = layer(torch.tensor(random_logits(2, 40, 8)))
        loss = xb.ctc_loss(logits, [[1, 2, 2], [4]])
    wide = logits.detach().float().requires_grad_()
    expected = xb.ctc_loss(wide, [[1, 2, 2], [4]])
    (gradient,) = torch.autograd.grad(loss, logits)
    assert (logits.dtype, loss.dtype, gradient.dtype) == (dtype, torch.float32, dtype)
    assert loss == expected and torch.equal(
        gradient, torch.autograd.grad(expected, wide)[0].to(dtype)
    )
    assert xb.ctc_greedy_decode(logits) == xb.ctc_greedy_decode(wide)


def test_the_loss_can_be_changed_in_place_and_checkpointed(torch):
    from torch.utils.checkpoint import checkpoint

    logits = torch.tensor(random_logits(2, 6, 5, dtype=np.float64), requires_grad=True)
    (expected,) = torch.autograd.grad(
        xb.ctc_loss(logits * 2, [[1], [2]], reduction="sum") / 4, logits
    )
    loss = checkpoint(
        lambda x: xb.ctc_loss(x * 2, [[1], [2]], reduction="none"), logits, use_reentrant=False
    )
    loss /= 4
    assert torch.equal(torch.autograd.grad(loss.sum(), logits)[0], expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode_is_refused(torch):
    from torch.autograd import forward_ad

    logits = torch.tensor(random_logits(2, 6, 5))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        xb.ctc_loss(forward_ad.make_dual(logits, logits.clone()), [[1], [2]])


def test_flushing_subnormals_changes_no_bit(torch):
    logits = torch.tensor(random_logits(4, 300, 200) * 12, requires_grad=True)
    results = []
    for flush in (True, False):
        torch.set_flush_denormal(flush)
        results += torch.autograd.grad(xb.ctc_loss(logits, random_targets(4, 50, 200)), logits)
    assert torch.equal(*results)
    assert torch.tensor(1e-30) * 1e-10 > 0  # the kernel has put the caller's mode back


@pytest.mark.parametrize(
    "arguments, options, dtype",
    [
        (lambda torch: (torch.tensor([[1, 2], [3, -1]]), torch.tensor([6, 4])), {}, "float32"),
        (lambda torch: ([[1, 2], []], [6, 5]), {"reduction": "none", "blank": -1}, "bfloat16"),
        (lambda torch: ([[1, 2], [3]],), {"normalize": False}, "float32"),
        (
            lambda torch: (np.arange(6) % 4 + 1, None, [1] * 6),
            {"reduction": "none", "layout": "TBV"},
            "float64",
        ),
        (
            lambda torch: ([torch.ones(4, dtype=int), [2]],),
            {"reduction": "none", "infeasible": "inf"},
            "float32",
        ),
    ],
)
def test_a_full_graph_equals_eager(torch, arguments, options, dtype):
    def step(logits, *rest):
        return (
            xb.ctc_loss(logits * 2, *rest, **options)
            + xb.ctc_loss(logits, *rest, **options).detach()
        )

    torch.compiler.reset()
    logits = torch.tensor(random_logits(2, 6, 5), dtype=getattr(torch, dtype), requires_grad=True)
    results = []
    for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        loss = function(logits, *arguments(torch))
        weights = torch.arange(loss.numel()).reshape(loss.shape) + 0.3
        results.append((loss, *torch.autograd.grad(loss, logits, weights.to(loss.dtype))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_one_graph_serves_all_sizes_and_still_checks_its_arguments(torch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(xb.ctc_loss, fullgraph=True, dynamic=True, backend=record)
    for batch, frames, count in [(2, 9, 3), (4, 20, 7), (3, 31, 2)]:
        logits = torch.tensor(random_logits(batch, frames, 5), requires_grad=True)
        targets = torch.tensor(random_targets(batch, count, 5))
        assert compiled(logits, targets) == xb.ctc_loss(logits, targets)
    assert len(graphs) == 1
    with pytest.raises(ValueError, match="utterance 0 has label"):
        compiled(logits, targets + 5)
    (gradient,) = torch.autograd.grad(compiled(logits, targets), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_does_not_freeze_the_targets(torch):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    logits, other = torch.tensor(random_logits(2, 6, 5)), torch.tensor([[3], [4]])
    traced = torch.jit.trace(lambda x, y: xb.ctc_loss(x, y), (logits, torch.tensor([[1], [2]])))
    assert traced(logits * 2, other) == xb.ctc_loss(logits * 2, other)


def test_the_operator_keeps_the_promises_that_inductor_relies_on(torch):
    logits = torch.tensor(random_logits(2, 6, 5)).transpose(0, 1).requires_grad_()
    xb.ctc_greedy_decode(logits)  # registers the operator
    arguments = [torch.tensor([[1], [2]])], False, None, None, 0, "TBV", "none", "zero", -1, True
    outcomes = torch.library.opcheck(torch.ops.xbackend.ctc_loss.default, (logits, *arguments))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("normalize", [True, False])
def test_torch_func_gives_what_autograd_gives(torch, normalize):
    logits, lengths = torch.tensor(random_logits(3, 2, 6, 5)), torch.tensor([6, 4])
    targets = torch.tensor(random_targets(6, 2, 5)).reshape(3, 2, 2)

    def loss(x, y, reduction="batch_mean"):
        return xb.ctc_loss(x * 2, y, lengths, normalize=normalize, reduction=reduction)

    leaf = logits.clone().requires_grad_()
    losses = torch.stack([loss(*each) for each in zip(leaf, targets, strict=True)])
    (wanted,) = torch.autograd.grad(losses.sum(), leaf)
    func, close = torch.func, torch.testing.assert_close
    close(func.grad(loss)(logits[0], targets[0]), wanted[0])
    close(func.grad(loss)(logits[0], targets[0].tolist()), wanted[0])
    close(func.vmap(loss)(logits, targets), losses)
    close(func.vmap(func.grad(loss))(logits, targets), wanted)
    close(func.vmap(loss, in_dims=(2, None))(logits.movedim(0, 2), targets[0])[0], losses[0])
    close(func.vmap(loss, in_dims=(None, 0))(logits[0], targets)[0], losses[0])
    close(func.grad(lambda x: func.vmap(loss)(x, targets).sum())(logits), wanted)
    close(torch.autograd.grad(func.vmap(loss)(leaf, targets).sum(), leaf)[0], wanted)
    close(func.jacrev(loss)(logits[0], targets[0], "none").mean(0), wanted[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        func.grad(lambda x: func.grad(loss)(x, targets[0]).square().sum())(logits[0])


def test_posteriors_inside_a_graph_and_a_transform(torch):
    logits, targets = torch.tensor(random_logits(2, 6, 5)), torch.tensor([[1, 2], [3, 3]])
    wanted = xb.ctc_posteriors(logits, targets)
    torch.compiler.reset()
    compiled = torch.compile(xb.ctc_posteriors, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(logits, targets), wanted)
    assert torch.equal(
        torch.vmap(xb.ctc_posteriors)(logits[:, None], targets[:, None])[:, 0], wanted
    )
    weighted = torch.func.grad(lambda x: (x * xb.ctc_posteriors(x, targets)).sum())
    assert torch.equal(weighted(logits), wanted)


@pytest.mark.parametrize("imports", ["xbackend; xbackend.seed(1); import torch", "torch, xbackend"])
def test_a_saved_program_loads_in_a_new_process(torch, tmp_path, imports):
    class Criterion(torch.nn.Module):
        def forward(self, logits, targets):
            return xb.ctc_loss(logits, targets)

    example = torch.ones(1, 2, 2), torch.tensor([[1]])
    torch.export.save(torch.export.export(Criterion(), example), tmp_path / "loss.pt2")
    done = run_python(f"""
        import {imports}
        program = torch.export.load({str(tmp_path / "loss.pt2")!r}).module()
        print(program(torch.zeros(1, 2, 2), torch.tensor([[1]])).item())
    """)
    assert float(done.stdout) == pytest.approx(-np.log(3 / 4))
