"""Others' models, unmodified and with all their randomness on, under `shares`."""

import hashlib

import espnet_e2e
import numpy as np
import pytest
import test_conformer
import test_wav2vec2_training

import xbackend as xb

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::UserWarning")]

STEPS, SHARES = 50, 4


def conformer():
    from espnet2.asr.specaug.specaug import SpecAug

    generator = np.random.default_rng(0)
    model = test_conformer.make_model(0.1, "float32")
    model.specaug = SpecAug(freq_mask_width_range=(0, 3), time_mask_width_range=(0, 8))
    for layer in model.modules():
        if hasattr(layer, "stochastic_depth_rate"):
            layer.stochastic_depth_rate = 0.2
        if type(layer).__name__ == "Dropout":
            layer.p = 0.1
    examples = [
        (generator.normal(size=(frames, 12)).astype("f"), generator.integers(1, 8, frames // 15))
        for frames in generator.integers(40, 90, 60)
    ]
    return model, test_conformer.own_loss, test_conformer.collate, examples


def wav2vec2():
    parts = test_wav2vec2_training
    model = parts.make_model(
        1, mask_time_prob=0.3, mask_time_length=2, mask_feature_prob=0.2, mask_feature_length=2
    )
    return model, parts.loss_fn, parts.collate, parts.corpus(60)


def chainer_e2e():
    def collate(share):
        return espnet_e2e.chainer_inputs(sorted(share, key=lambda example: -len(example[0])))

    xb.seed(1)
    model = espnet_e2e.make_model("chainer", 0.5, "--dropout-rate=0.1 --sampling-probability=0.2")
    return model, espnet_e2e.loss_fn, collate, espnet_e2e.corpus()


def train(world, make, path, is_resumed):
    xb.seed(7)
    model, loss_fn, collate, examples = make()
    optimizer, shares = xb.make_optimizer(model, "adam", lr=3e-3), None if is_resumed else SHARES
    updater = xb.Updater(model, optimizer, loss_fn, collate=collate, clip_norm=5, shares=shares)
    batches, losses = xb.Batches(examples, batch_size=7, shuffle=True), []
    if is_resumed:
        xb.load(path, updater, batches=batches)
    while updater.step < STEPS:
        for step in updater.run(batches):
            losses.append(step.loss)
            if step.step == STEPS // 2:
                xb.save(path, updater, batches=batches)
            if step.step == STEPS:
                break
    world.barrier()
    state = xb.get_state(model)
    assert all(np.isfinite(each).all() for each in state.values())
    return hashlib.sha256(b"".join(each.tobytes() for each in state.values())).hexdigest(), losses


@pytest.mark.parametrize(
    ("make", "layouts"),
    [
        (conformer, [("pytorch", 1), ("pytorch", 2), ("pytorch", 3)]),
        (wav2vec2, [("pytorch", 1), ("pytorch", 2), ("pytorch", 3)]),
        (
            chainer_e2e,
            [("chainer", 1), ("chainer", 2, "mpi"), ("chainer", 3, "mpi"), ("chainer", 3)],
        ),
    ],
)
def test_fifty_steps_of_adam_end_on_the_same_bits(open_job, tmp_path, make, layouts):
    jobs = [open_job(*each) for each in layouts]
    paths = [tmp_path / str(index) for index in range(len(jobs))]
    whole = [
        x for job, path in zip(jobs, paths, strict=True) for x in job(train, make, path, False)
    ]
    digest, losses = whole[0]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    assert whole == [(digest, losses)] * len(whole)
    for job, path in zip(jobs, paths[1:] + paths[:1], strict=True):
        assert job(train, make, path, True) == [(digest, losses[STEPS // 2 :])] * job.size
