"""What a step does with awkward losses and data, on real replicas."""

import math
import random

import numpy as np
import pytest
from builders import toys

import xbackend as xb

DATA = toys.examples(12)
SINGLES = toys.examples(12, dtype="float32")


def marked(data, index, **marks):
    return [{**each, **marks} if place == index else each for place, each in enumerate(data)]


def update_once(world, batch):
    updater = toys.updater(world)
    return updater.update(batch), toys.state(updater.model)


def test_one_example_leaves_the_other_devices_idle(job):
    for step, state in job(update_once, DATA[:1]):
        assert (step.weight, step.step, step.skipped) == (1, 1, False)
        toys.assert_same(state, toys.on_one_device(job.backend, DATA[:1]), 1e-12)


def test_an_empty_batch_is_skipped(pair):
    for step, state in pair(update_once, []):
        assert (step.weight, step.step, step.skipped) == (0, 0, True)
        assert math.isnan(step.loss)
        toys.assert_same(state, toys.on_one_device(pair.backend))


def rare_mean(model, batch):
    count = float(batch["rare"].sum())
    value = toys.mean(model.errors(batch) * batch["rare"][:, 0]) * len(batch["x"])
    stats = {"first": float(batch["x"][0, 0]), "never": None}
    return value / count if count else value * math.nan, stats, count


def update_on_rare(world, batch):
    updater = toys.updater(world, loss_fn=rare_mean)
    return updater.update(batch), toys.state(updater.model)


@pytest.mark.parametrize("rare", [(0, 4, 5, 7), (5, 6)])
def test_a_mean_over_tokens_is_weighted_by_its_count(pair, rare):
    batch = [{**each, "rare": np.array([float(at in rare)])} for at, each in enumerate(DATA[:8])]
    left = sum(index < 4 for index in rare)
    first = (left * DATA[0]["x"][0] + (len(rare) - left) * DATA[4]["x"][0]) / len(rare)
    for step, state in pair(update_on_rare, batch):
        assert step.weight == len(rare)
        assert step.stats == {"first": pytest.approx(first)}
        toys.assert_same(state, toys.on_one_device(pair.backend, [batch[at] for at in rare]), 1e-12)


def skipping(world, where):
    def collate(share):
        bad = any("bad" in each for each in share)
        if bad and where == "collate":
            raise xb.SkipBatch
        return {**toys.collate(share), "bad": bad}

    def loss_fn(model, batch):
        loss = model(batch)
        if batch["bad"]:
            raise xb.SkipBatch("after the forward pass")
        return loss

    updater = toys.updater(world, loss_fn=loss_fn, collate=collate)
    batches = [marked(DATA[:4], 3, bad=1), marked(DATA[:1], 0, bad=1), DATA[4:8]]
    steps = list(updater.run(batches))
    return [(each.weight, each.skipped) for each in steps], toys.state(updater.model)


@pytest.mark.parametrize("where", ["collate", "loss_fn"])
def test_skip_batch_drops_that_share_only(pair, where):
    for steps, state in pair(skipping, where):
        assert steps == [(2, False), (0, True), (4, False)]
        toys.assert_same(state, toys.on_one_device(pair.backend, DATA[:2], DATA[4:8]), 1e-12)


def with_poison(world, poison):
    xb.seed(3)
    model = toys.layers(world.backend, "linear", "norm", "dropout", "linear")

    def loss_fn(model, batch):
        loss = toys.square_loss(model, batch)
        if poison == "gradient" and xb.to_numpy(batch["rare"]).max() == 2:
            return loss + (loss - xb.to_numpy(loss).item()) ** 0.5  # finite, with no finite slope
        return loss

    updater = toys.updater(
        world, "adam", loss_fn, made=model, clip_norm=1.0, schedule=lambda step: 0.1 / step
    )
    updater.update(SINGLES[:6])
    if not poison:
        skipped = updater.update([])  # dropout draws anew after any skip
    else:
        value = (
            {"x": np.full(3, poison, "f")} if poison != "gradient" else {"rare": np.full(1, 2, "f")}
        )
        with np.errstate(all="ignore"):
            skipped = updater.update(SINGLES[6:], marked(SINGLES[:6], 5, **value))
    updater.update(SINGLES[6:])
    return skipped, toys.state(model)


@pytest.mark.parametrize("poison", [math.nan, math.inf, "gradient"])
def test_a_nonfinite_share_is_skipped_everywhere_and_leaves_no_trace(pair, poison):
    (_, clean), *_ = pair(with_poison, None)
    for step, state in pair(with_poison, poison):
        assert (step.skipped, step.step) == (True, 1)
        assert math.isfinite(step.loss) == (poison == "gradient")
        toys.assert_same(state, clean)


def always_nonfinite(world, options):
    updater = toys.updater(world, **options)
    bad, taken = marked(DATA[:4], 3, y=np.array([math.nan])), 0
    with pytest.raises(xb.XBackendError) as caught:
        while True:
            taken += updater.update(bad).skipped
    return taken, str(caught.value), updater.update(DATA[:4]).step


@pytest.mark.parametrize(
    ("options", "skips"), [({}, 24), ({"max_nonfinite": 3}, 2), ({"nonfinite": "raise"}, 0)]
)
def test_a_run_of_nonfinite_steps_stops_with_the_reason(pair, options, skips):
    for taken, text, next_step in pair(always_nonfinite, options):
        assert (taken, next_step) == (skips, 1)
        assert f"the loss is nan on rank {pair.size - 1}" in text


def normalise(world, count):
    model = toys.layers(world.backend, "norm", "linear")
    updater = toys.updater(world, loss_fn=toys.square_loss, collate=skip_ones, made=model)
    updater.update(SINGLES[:count])
    return toys.state(model)


def skip_ones(share):
    if len(share) == 1:
        raise xb.SkipBatch
    return toys.collate(share)


@pytest.mark.parametrize(("count", "used"), [(7, 7), (3, 2)])
def test_batch_norm_statistics_are_weighted_by_the_replicas_shares(pair, count, used):
    inputs = toys.collate(SINGLES)["x"]
    expected = 0.1 * inputs[:used].mean(0)
    states = pair(normalise, count)
    toys.assert_all_same(states)
    np.testing.assert_allclose(states[0]["0.running_mean"], expected, rtol=1e-5)
    assert states[0].get("0.num_batches_tracked", 1) == 1


def skip_after_normalising(world):
    def loss_fn(model, batch):
        loss = toys.square_loss(model, batch)
        if len(batch["x"]) == 3:
            raise xb.SkipBatch
        return loss

    model = toys.layers(world.backend, "norm", "linear")
    toys.updater(world, loss_fn=loss_fn, made=model).update(SINGLES[:4], SINGLES[4:10])
    return toys.state(model)["0.running_mean"]


def test_a_skipped_share_leaves_no_statistics(pair):
    expected = 0.1 * toys.collate(SINGLES[:4])["x"].mean(0)
    for mean in pair(skip_after_normalising):
        np.testing.assert_allclose(mean, expected, rtol=1e-5)


def test_a_skip_that_follows_from_a_random_draw_does_not_repeat(backend):
    def collate(share):
        if random.random() < 0.3:
            raise xb.SkipBatch
        return toys.collate(share)

    xb.seed(0)
    updater = toys.updater(toys.alone(backend), collate=collate)
    skipped = [step.skipped for step in updater.run([DATA] * 100)]
    assert 15 < sum(skipped) < 45


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float16_weights_survive_a_large_weight(backend):
    def gradient(dtype):
        updater = toys.updater(
            toys.alone(backend),
            loss_fn=lambda model, batch: xb.Loss(model(batch), weight=60_000),
            made=toys.model(backend, dtype, lazy=False),
        )
        steps = updater.run([toys.examples(8, dtype=dtype)] * 20)
        return next(step.grad_norm for step in steps if not step.skipped)

    assert gradient("float16") == pytest.approx(gradient("float64"), rel=0.01)
