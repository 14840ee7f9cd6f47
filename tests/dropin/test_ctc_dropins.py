"""Each drop-in against PyTorch's own loss, or Chainer's."""

import inspect
import sys

import numpy as np
import pytest
from processes import run_python

import xbackend as xb

LOGITS = np.random.default_rng(0).normal(size=(6, 4, 5))  # (T, B, V)
LABELS = [[1, 2, 2], [3], [], [1, 1, 1, 1]]  # the last needs 7 frames
FRAMES = [6, 4, 3, 6]
COUNTS = list(map(len, LABELS))
FLAT = [label for labels in LABELS for label in labels]


def value_and_gradient(loss_of, logits=LOGITS):
    import torch

    leaf = torch.tensor(logits, requires_grad=True)
    loss = loss_of(leaf)
    weights = torch.arange(1, loss.numel() + 1).reshape(loss.shape)
    (loss * weights).sum().backward()
    return loss.detach(), leaf.grad


@pytest.mark.pytorch
@pytest.mark.parametrize(
    ("options", "divisor"),
    [
        ({}, 1),
        ({"size_average": True}, 4),
        ({"length_average": True}, 19),
        ({"size_average": True, "length_average": True}, 19),
        ({"size_average": True, "reduce": False}, None),
        ({"blank": 4}, 1),
    ],
)
@pytest.mark.filterwarnings("ignore::xbackend.InfeasibleTargetWarning")
def test_warpctc_pytorch(options, divisor):
    import torch

    rest = [torch.IntTensor(each) for each in (FLAT, FRAMES, COUNTS)]

    def reference(logits):
        losses = torch.nn.functional.ctc_loss(
            logits.log_softmax(2), *rest, options.get("blank", 0), "none", zero_infinity=True
        )
        return losses.sum(0, keepdim=True) / divisor if divisor else losses[:, None]

    drop_in = xb.dropin.warpctc_pytorch.CTCLoss(**options)
    torch.testing.assert_close(
        value_and_gradient(lambda logits: drop_in(logits, *rest)), value_and_gradient(reference)
    )


def torch_forms():
    import torch

    tensor, padded = torch.tensor, torch.from_numpy(xb.pad(LABELS, value=0)[0])
    return {
        "padded": (LOGITS, padded, tensor(FRAMES), tensor(COUNTS)),
        "flat": (LOGITS, tensor(FLAT).int(), tuple(FRAMES), tuple(COUNTS)),
        "column lengths": (LOGITS, padded, tensor(FRAMES)[:, None], tensor(COUNTS)[:, None]),
        "batch of one": (LOGITS[:, :1], padded[:1], [6], [3]),
        "unbatched": (LOGITS[:, 0], tensor(LABELS[0]), tensor(5), tensor(3)),
        "unbatched, padded": (LOGITS[:, 0], padded[:1], (5,), (3,)),
        "unbatched, empty": (LOGITS[:, 0], tensor([]).long(), (5,), (0,)),
    }


@pytest.mark.pytorch
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_torch_nn_in_every_input_form(reduction):
    import torch

    def outcome(module, logits, *rest):
        return value_and_gradient(lambda leaf: module(leaf.log_softmax(-1), *rest), logits)

    ours = xb.dropin.torch_nn.CTCLoss(reduction=reduction, zero_infinity=True)
    theirs = torch.nn.CTCLoss(reduction=reduction, zero_infinity=True)
    for name, form in torch_forms().items():
        torch.testing.assert_close(outcome(ours, *form), outcome(theirs, *form), msg=name)


@pytest.mark.pytorch
def test_torch_nn_where_it_differs_on_purpose():
    import torch

    _, *rest = torch_forms()["padded"]
    module = xb.dropin.torch_nn.CTCLoss(reduction="none")
    losses, gradient = value_and_gradient(lambda logits: module(logits.log_softmax(2), *rest))
    expected = torch.nn.CTCLoss(reduction="none")(torch.tensor(LOGITS).log_softmax(2), *rest)
    torch.testing.assert_close(losses, expected)
    assert losses[3] == torch.inf
    assert gradient.isfinite().all() and not gradient[:, 3].any()
    with pytest.raises(ValueError, match="reduction is 'batch'"):
        xb.dropin.torch_nn.CTCLoss(reduction="batch")(torch.tensor(LOGITS), *rest)


@pytest.mark.pytorch
def test_zero_infinity_covers_a_masked_label_but_not_nan():
    import torch

    scores = torch.zeros(2, 2, 3)
    scores[:, 0, 1], scores[0, 1, 0] = -torch.inf, torch.nan
    module = xb.dropin.torch_nn.CTCLoss(reduction="none", zero_infinity=True)
    masked, spoilt = module(scores, torch.tensor([[1], [1]]), (2, 2), (1, 1))
    assert masked == 0 and spoilt.isnan()


@pytest.mark.pytorch
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_torch_functional_in_every_input_form(reduction):
    import torch

    ours, theirs = xb.dropin.torch_functional.ctc_loss, torch.nn.functional.ctc_loss
    module = xb.dropin.torch_nn.CTCLoss(0, reduction, True)
    of_logits = xb.dropin.torch_nn.CTCLoss(0, reduction, True, normalize=True)
    forms = torch_forms()
    forms["float targets"] = LOGITS, forms["padded"][1].float(), FRAMES, COUNTS

    def outcome(function, logits, *rest):
        return value_and_gradient(lambda x: function(x.log_softmax(-1), *rest), logits)

    for name, (logits, *rest) in forms.items():
        given = logits, *rest, 0, reduction, True
        torch.testing.assert_close(outcome(ours, *given), outcome(theirs, *given), msg=name)
        less_a_prior = torch.tensor(logits).log_softmax(-1) - torch.linspace(-3, -1, 5)
        wanted = theirs(less_a_prior, *given[1:])
        torch.testing.assert_close(ours(less_a_prior, *given[1:]), wanted, msg=name)
        torch.testing.assert_close(module(less_a_prior, *rest), wanted, msg=name)
        found = value_and_gradient(lambda x, rest=rest: of_logits(x, *rest), logits)
        torch.testing.assert_close(found, outcome(theirs, *given), msg=name)


@pytest.mark.pytorch
def test_torch_functional_has_pytorchs_signature_and_the_true_gradient():
    import torch

    ours = xb.dropin.torch_functional.ctc_loss
    signatures = [
        [(each.name, each.kind, each.default) for each in inspect.signature(f).parameters.values()]
        for f in (ours, torch.nn.functional.ctc_loss)
    ]
    assert signatures[0] == signatures[1]
    _, *rest = torch_forms()["padded"]
    scores = torch.tensor(LOGITS, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ours(x, *rest, zero_infinity=True), scores)
    assert ours(scores, *rest) == torch.inf


@pytest.mark.pytorch
def test_install_replaces_pytorchs_function_only_when_asked():
    run_python("""
        import torch, xbackend as xb
        original, ours = torch.nn.functional.ctc_loss, xb.dropin.torch_functional.ctc_loss
        xb.dropin.install()
        assert torch.nn.functional.ctc_loss is original
        for _ in range(2):
            xb.dropin.install(torch=True)
            assert torch.nn.functional.ctc_loss is ours
        scores = torch.randn(4, 1, 3, requires_grad=True)
        given = scores, torch.tensor([[1]]), torch.tensor([4]), torch.tensor([1])
        module = torch.nn.CTCLoss()
        for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
            loss = run(*given)
            torch.testing.assert_close(loss, original(*given))
            assert abs(torch.autograd.grad(loss, scores)[0].sum() + 4) < 1e-5  # PyTorch's differs
    """)


@pytest.mark.chainer
def test_chainer_ctc():
    import chainer

    labels = [np.array(each, np.int32) for each in LABELS[:2]]
    ours, theirs = chainer.Variable(LOGITS[:, :2]), chainer.Variable(LOGITS[:, :2])
    loss = xb.dropin.chainer_ctc.ctc(ours, FRAMES[:2], labels)
    expected = chainer.functions.connectionist_temporal_classification(
        list(theirs), xb.pad(labels)[0], 0, np.array(FRAMES[:2], "i"), np.array(COUNTS[:2], "i")
    )
    (3 * loss[0]).backward()
    (3 * expected).backward()
    assert loss.shape == (1,)
    np.testing.assert_allclose(loss.array[0], expected.array)
    np.testing.assert_allclose(ours.grad, theirs.grad, atol=1e-7)


def test_install_serves_the_old_names_even_over_an_installed_original(backend, tmp_path):
    (tmp_path / "warpctc_pytorch.py").write_text("raise ImportError('undefined symbol')")
    old, new = {
        "pytorch": ("from warpctc_pytorch import CTCLoss as old", "warpctc_pytorch.CTCLoss"),
        "chainer": ("from chainer_ctc.warpctc import ctc as old", "chainer_ctc.ctc"),
    }[backend]
    run_python(f"""
        import sys, xbackend
        sys.path.insert(0, {str(tmp_path)!r})
        xbackend.dropin.install()
        assert not {{"torch", "chainer"}} & set(sys.modules)
        {old}
        assert old is xbackend.dropin.{new}
        xbackend.dropin.install()
    """)


def test_install_refuses_to_come_too_late(monkeypatch):
    monkeypatch.setitem(sys.modules, "warpctc_pytorch", np)
    with pytest.raises(xb.XBackendError, match="imported already"):
        xb.dropin.install()
