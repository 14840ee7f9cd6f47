"""ESPnet2's Conformer, unmodified: the same gradient on one and two ranks, or why not."""

import numpy as np
import pytest

import xbackend as xb

pytestmark = pytest.mark.pytorch

BINS, TOKENS, CTC_WEIGHT = 12, 9, 0.3
BATCH_NORM = "encoder.encoders.0.conv_module.norm"


def make_model(dropout=0.0, dtype="float64"):
    import torch
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transformer_decoder import TransformerDecoder
    from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
    from espnet2.asr.espnet_model import ESPnetASRModel

    torch.manual_seed(0)
    shared = {"attention_heads": 2, "linear_units": 24, "positional_dropout_rate": 0.0}
    encoder = ConformerEncoder(
        BINS, 16, num_blocks=2, dropout_rate=dropout, macaron_style=True, cnn_module_kernel=5,
        rel_pos_type="latest", **shared,
    )  # fmt: skip
    model = ESPnetASRModel(
        TOKENS, [f"<{index}>" for index in range(TOKENS)],
        frontend=None, specaug=None, normalize=None, preencoder=None, postencoder=None,
        joint_network=None, encoder=encoder, ctc=CTC(TOKENS, 16),
        decoder=TransformerDecoder(TOKENS, 16, num_blocks=1, dropout_rate=0.0, **shared),
        ctc_weight=CTC_WEIGHT, lsm_weight=0.1, length_normalized_loss=True,
        report_cer=False, report_wer=False,
    )  # fmt: skip
    return model.to(getattr(torch, dtype))


def without_batch_statistics(model):
    for block in model.encoder.encoders:
        block.conv_module.norm.eval()
    return model


def corpus(frames=(60,) * 7, dtype="float64"):
    generator = np.random.default_rng(0)
    return [
        (generator.normal(size=(count, BINS)).astype(dtype), generator.integers(1, TOKENS - 1, n))
        for count, n in zip(frames, (6, 5, 6, 4, 1, 2, 1), strict=True)
    ]


def collate(share):
    arrays = *xb.pad([x for x, _ in share]), *xb.pad([y for _, y in share], -1)
    return dict(zip(("speech", "speech_lengths", "text", "text_lengths"), arrays, strict=True))


def counts(batch):
    return {"utterances": len(batch["text"]), "tokens": (batch["text_lengths"] + 1).sum()}


def own_loss(model, batch):
    return model(**batch)


def two_terms(model, batch):
    found = {}
    with (
        model.ctc.register_forward_hook(lambda _, __, x: found.update(ctc=x)),
        model.criterion_att.register_forward_hook(lambda _, __, x: found.update(attention=x)),
    ):
        _, stats, _ = model(**batch)
    ctc, attention = CTC_WEIGHT * found["ctc"], (1 - CTC_WEIGHT) * found["attention"]
    return xb.Loss({"utterances": ctc, "tokens": attention}, stats=stats)


def flat_gradient(model):
    return np.concatenate([each.grad.numpy().ravel() for each in model.parameters()])


def distance(gradient, reference):
    return np.linalg.norm(gradient - reference) / np.linalg.norm(reference)


def one_step(world, has_counts=True, sync_batch_norm=None):
    model = make_model()
    updater = xb.Updater(
        model,
        xb.make_optimizer(model, "sgd", lr=0.1),
        two_terms if has_counts else own_loss,
        collate=collate,
        counts=counts if has_counts else None,
        sync_batch_norm=sync_batch_norm,
    )
    step = updater.update(corpus())
    return flat_gradient(model), step.loss, xb.get_state(model)[f"{BATCH_NORM}.running_var"]


@pytest.fixture(scope="module")
def plain_step():
    """ESPnet's own loss and PyTorch's own backward, on the whole batch."""
    import torch

    model = make_model()
    loss, _, _ = model(**{name: torch.from_numpy(x) for name, x in collate(corpus()).items()})
    loss.backward()
    return flat_gradient(model), loss.item(), model.get_submodule(BATCH_NORM).running_var.numpy()


@pytest.mark.parametrize("size", [1, 2])
def test_the_gradient_is_that_of_plain_pytorch_on_one_and_two_ranks(open_job, plain_step, size):
    for gradient, loss, variance in open_job("pytorch", size)(one_step):
        print(f"{size} ranks: {distance(gradient, plain_step[0]):.1e}")
        assert distance(gradient, plain_step[0]) < 1e-9
        assert loss == pytest.approx(plain_step[1], rel=1e-9)
        np.testing.assert_allclose(variance, plain_step[2], rtol=1e-9)


@pytest.mark.parametrize("has_counts", [True, False])
def test_check_split_predicts_the_difference_of_two_real_ranks(open_job, plain_step, has_counts):
    (gradient, _, _), _ = open_job("pytorch", 2)(one_step, has_counts, False)
    loss_fn, given = (two_terms, counts) if has_counts else (own_loss, None)
    result = xb.check_split(make_model(), loss_fn, corpus(), collate=collate, counts=given)
    assert result.difference > 0.01
    assert result.difference == pytest.approx(distance(gradient, plain_step[0]), rel=1e-9)


# Padding shows in the attention, since the subsampled mask lets in a frame that has seen padding.
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("causes", "layer"),
    [
        ([], None),
        (["batch statistics"], BATCH_NORM),
        (["the loss's weights"], "criterion_att"),
        (["padding"], "encoder.encoders.0.self_attn"),
        (["random draws"], "encoder.encoders.0.feed_forward_macaron.dropout"),
        (
            ["random draws", "padding", "batch statistics", "the loss's weights"],
            "encoder.encoders.0.feed_forward_macaron.dropout",
        ),
    ],
)
def test_check_split_names_each_cause_that_is_put_back(causes, layer, dtype):
    model = make_model(0.1 if "random draws" in causes else 0.0, dtype)
    if "batch statistics" not in causes:
        without_batch_statistics(model)
    frames = (80, 75, 70, 66, 60, 53, 48) if "padding" in causes else (60,) * 7
    loss_fn, given = (own_loss, None) if "the loss's weights" in causes else (two_terms, counts)
    result = xb.check_split(model, loss_fn, corpus(frames, dtype), collate=collate, counts=given)
    print(repr(result), result, sep="\n")
    assert (result.ok, result.layer, result.cause) == (not causes, layer, ", ".join(causes) or None)
