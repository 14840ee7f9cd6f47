"""Replicas stay equal in their weights, and differ in their random draws."""

import copy
import random
import re

import numpy as np
import pytest
from builders import toys

import xbackend as xb
from xbackend._core import seeding

DATA = toys.examples(12)
SINGLES = toys.examples(12, dtype="float32")


def draws(world, seed):
    xb.seed(seed)
    masks = []

    def loss_fn(model, batch):
        ones = xb.asarray(np.ones(64, "f"), like=model)
        masks.append((xb.to_numpy(model[1](ones)).tobytes(), random.random(), np.random.rand()))
        return toys.square_loss(model, batch)

    model = toys.layers(world.backend, "linear", "dropout")
    updater = toys.updater(world, loss_fn=loss_fn, made=model)
    for _ in range(2):
        updater.update(SINGLES[:4], SINGLES[4:])
    return masks, (random.random(), np.random.rand())


def test_each_pass_draws_its_own_numbers_and_the_program_keeps_its_own(pair):
    results = pair(draws, 1)
    drawn = [draw for masks, _ in results for draw in masks]
    assert [len(set(kind)) for kind in zip(*drawn, strict=True)] == [8, 8, 8]
    assert all(own == results[0][1] for _, own in results)
    assert results[0][1][0] == random.Random(1).random()
    assert pair(draws, 1) == results
    assert not set(pair(draws, 2)[0][0]) & set(drawn)


def test_python_and_numpy_draw_unrelated_numbers_in_a_pass(backend):
    masks, _ = draws(toys.alone(backend), 1)
    assert not {python for _, python, _ in masks} & {numpy for _, _, numpy in masks}


@pytest.mark.parametrize("step", range(3))
def test_numpy_draws_what_its_own_seeding_would_give(step):
    value, before = seeding.derive(1, step), np.random.get_bit_generator()
    expected = np.random.RandomState([value % 2**32, value >> 32]).randn(701)
    for _ in range(2):  # An odd count leaves a normal value behind, which must not carry over.
        seeding.reseed_host(value)
        np.testing.assert_array_equal(np.random.randn(701), expected)
    np.random.set_bit_generator(before)


def shaped_by_one_example(world, count):
    xb.seed(4)
    model = toys.layers(world.backend, "dropout", "lazy", "lazy norm")
    updater = toys.updater(world, loss_fn=toys.square_loss, made=model, options={"lr": 0})
    updater.update(SINGLES[:count])
    return toys.state(model)


def test_lazy_layers_start_alike_on_any_number_of_devices(job):
    expected = shaped_by_one_example(toys.alone(job.backend), 12)
    states = job(shaped_by_one_example, 12)
    toys.assert_all_same(states)
    np.testing.assert_array_equal(states[0]["1.weight"], expected["1.weight"])
    np.testing.assert_allclose(states[0]["2.running_mean"], expected["2.running_mean"], atol=0.3)
    assert states[0].get("2.num_batches_tracked", 1) == 1


def shaped_late_on_the_last_replica(world):
    def loss_fn(model, batch):
        hidden = model[0](batch["x"])
        return toys.mean((model[1](hidden) if batch["rare"].any() else hidden) ** 2)

    model = toys.layers(world.backend, "linear", "lazy")
    updater = toys.updater(world, loss_fn=loss_fn, made=model)
    updater.update(SINGLES[:4])
    assert "1.weight" not in toys.state(model)
    updater.update(SINGLES[3:7])
    shaped = toys.state(model)
    updater.update(SINGLES[6:10])
    return shaped, toys.state(model)


def test_a_lazy_layer_that_one_replica_reaches_late_is_shared(pair):
    results = pair(shaped_late_on_the_last_replica)
    toys.assert_all_same([after for _, after in results])
    shaped, after = results[0]
    assert not np.array_equal(shaped["1.weight"], after["1.weight"])


def start_apart(world):
    model = toys.model(world.backend, lazy=False)
    xb.set_state(model, toys.first_weights(seed=1 + world.rank), strict=False)
    optimizer = xb.make_optimizer(model, "sgd", lr=0.1)
    xb.Updater(model, optimizer, toys.loss_fn, collate=toys.collate).update(DATA)
    return toys.state(model)


def test_replicas_start_from_rank_0_and_synchronise_without_world(pair):
    for state in pair(start_apart):
        toys.assert_same(state, toys.on_one_device(pair.backend, DATA), 1e-12)


def edit_on_the_last_rank(world, steps_before, method):
    updater = toys.updater(world, options={"lr": 0})
    list(updater.run([DATA] * steps_before))
    if world.rank == world.size - 1:
        xb.set_state(updater.model, {"rare.bias": np.zeros(3)}, strict=False)
    with pytest.raises(xb.XBackendError, match=r"Rank 1 differs from rank 0 in rare\.b.*sync\(\)"):
        updater.update(DATA) if method == "update" else updater.evaluate([DATA])
    before = toys.state(updater.model)["rare.bias"]
    updater.sync()
    return before, updater.update(DATA).step, toys.state(updater.model)["rare.bias"]


@pytest.mark.parametrize("method", ["update", "evaluate"])
@pytest.mark.parametrize("steps_before", [0, 3])
def test_an_edit_by_another_rank_is_an_error_until_sync(ranks, steps_before, method):
    original = toys.first_weights()["rare.bias"]
    for rank, (before, step, after) in enumerate(
        ranks(edit_on_the_last_rank, steps_before, method)
    ):
        np.testing.assert_array_equal([before, after], [original * (rank == 0), original])
        assert step == steps_before + 1


def edit_later(world, editors):
    updater = toys.updater(world)
    updater.update(DATA[:5])
    if world.rank in editors or world.size == 1:
        xb.set_state(updater.model, toys.state(toys.model(world.backend, lazy=False)))
    loss = updater.evaluate([DATA]).loss if len(editors) == 1 else None
    step = updater.update(DATA)
    assert loss is None or loss == pytest.approx(step.loss, rel=1e-12)
    return toys.state(updater.model)


@pytest.mark.parametrize("editors", [(0, 1), (0,)])
def test_weights_changed_later_reach_every_replica(pair, editors):
    for state in pair(edit_later, editors):
        toys.assert_same(state, toys.on_one_device(pair.backend, DATA), 1e-12)


def freeze_later(world):
    updater = toys.updater(world, "adam", options={"weight_decay": 0.1})
    updater.update(DATA)
    xb.freeze(updater.model, "rare")
    before = toys.state(updater.model)
    return before, updater.update(DATA).grad_norm, toys.state(updater.model)


def test_freezing_after_the_first_step(pair):
    _, expected_norm, expected = freeze_later(toys.alone(pair.backend))
    for before, norm, after in pair(freeze_later):
        np.testing.assert_array_equal(before["rare.weight"], after["rare.weight"])
        assert norm == pytest.approx(expected_norm, rel=1e-9)
        toys.assert_same(after, expected, 1e-9)


def change_a_setting(world, value):
    model = toys.model(world.backend, lazy=False)
    model._factor = 1.0
    updater = toys.updater(
        world,
        loss_fn=lambda model, batch: model(batch) * float(np.sum(model._factor)),
        made=model,
        options={"lr": 0},
    )
    first = updater.update(DATA).loss
    model._factor = value
    return updater.update(DATA).loss / first


@pytest.mark.parametrize("value", [3.0, np.float32(3), np.ones(3), (1, 2)])
def test_a_changed_attribute_reaches_every_replica(pair, value):
    assert pair(change_a_setting, value)[0] == pytest.approx(3)


def validate(world, sharded):
    seen = []

    def loss_fn(model, batch):
        seen.extend(xb.to_numpy(batch["x"])[:, 0].tolist())
        return xb.Loss(toys.square_loss(model, batch), stats={"y": batch["y"].mean()})

    xb.seed(0)
    model = toys.layers(world.backend, "linear", "norm", "dropout")
    updater = toys.updater(world, loss_fn=loss_fn, made=model)
    before = toys.state(model)
    own = SINGLES[:5][world.rank :: world.size] if sharded else SINGLES[:5]
    batches = xb.Batches(own, batch_size=2)
    result = updater.evaluate(batches, sharded=sharded)
    toys.assert_same(toys.state(model), before)
    evaluated = copy.copy(seen)
    if world.is_main:
        model(xb.asarray(toys.collate(SINGLES)["x"], like=model))  # alone, and in training mode
        assert toys.state(model)["1.running_mean"].any()
    assert not updater.update(SINGLES).skipped
    return result, evaluated, batches.epoch


@pytest.mark.parametrize("sharded", [False, True])
def test_evaluate_counts_each_example_once_in_evaluation_mode(pair, sharded):
    expected, _, _ = validate(toys.alone(pair.backend), False)
    results = pair(validate, sharded)
    seen = sorted(value for _, values, _ in results for value in values)
    assert seen == sorted(each["x"][0] for each in SINGLES[:5])
    for result, _, epoch in results:
        assert (result.weight, epoch) == (5, 0)
        assert result.loss == pytest.approx(expected.loss, rel=1e-6)
        assert result.stats["y"] == pytest.approx(np.mean([each["y"] for each in SINGLES[:5]]))


def disagree(world, how):
    second = world.rank == 1
    with pytest.raises(xb.XBackendError) as caught:
        if how == "model":
            toys.updater(world, made=toys.layers(world.backend, *["linear"] * (1 + second)))
        if how == "calls":
            world.barrier() if second else world.all_gather(1)
        updater = toys.updater(
            world,
            collate=lambda ids: toys.collate([DATA[index] for index in ids]),
            options={
                "lr": 0.2 if second and how == "rate" else 0.1,
                "momentum": 0.5 * (second and how == "option"),
            },
        )
        if how == "freeze" and second:
            xb.freeze(updater.model, "rare")
        if how == "corpus":
            list(updater.run(xb.Batches([1, 0] if second else [0, 1], batch_size=2)))
        if how == "evaluate":
            updater.evaluate([[0, 1]] * (1 + second))
        updater.update([0, 2] if second and how == "ids" else [0, 1])
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("model", "1.(W|weight) is absent and"),
        ("calls", "rank 0: at all_gather\n  rank 1: at barrier"),
        ("rate", "learning rate: 0.1 on rank 0, 0.2 on rank 1"),
        ("ids", "pass sharded=True"),
        ("corpus", "pass sharded=True"),
        ("option", "the optimizer's options"),
        ("freeze", "whether they train rare"),
        ("evaluate", "pass sharded=True"),
    ],
)
def test_ranks_that_disagree_all_get_the_error(ranks, how, words):
    assert all(re.search(words, text) for text in ranks(disagree, how))


def gather(world):
    small = world.all_gather({"rank": world.rank})
    large = world.all_gather(np.full(100_000 * world.rank, world.rank))
    facts = world.size, world.replicas, world.is_main, str(world.device)
    return small, [each.sum() for each in large], facts


def test_all_gather_takes_objects_of_any_size(job):
    everyone = range(job.size)
    for rank, (small, sums, facts) in enumerate(job(gather)):
        assert small == [{"rank": each} for each in everyone]
        assert sums == [100_000 * each * each for each in everyone]
        assert facts == (job.size, job.replicas, rank == 0, "cpu")


def lazy_lstm(world):
    import chainer

    xb.seed(0)
    model = chainer.Sequential(chainer.links.StatelessLSTM(None, 3), lambda cell, hidden: hidden)

    def loss_fn(model, batch):
        return toys.mean(model(None, None, batch["x"]) ** 2 + model[0].lateral(batch["x"])[:, :3])

    np.random.seed(world.rank)
    updater = toys.updater(world, loss_fn=loss_fn, made=model)
    list(updater.run([SINGLES] * 3))
    return toys.state(model)


@pytest.mark.chainer
@pytest.mark.parametrize("mpi", [False, True])
def test_a_lazy_layer_that_resets_its_other_weights_in_a_sequential_with_a_lambda(open_job, mpi):
    for state in open_job("chainer", 2, *["mpi"] * mpi)(lazy_lstm):
        toys.assert_same(state, lazy_lstm(toys.alone("chainer")), 1e-6)


def unsaved_and_growing_buffers(world):
    import torch

    model = toys.layers("pytorch", "linear")
    model.register_buffer("projection", torch.full([3], 1.0 + world.rank), persistent=False)
    model.register_buffer("cache", torch.zeros(1))

    def loss_fn(model, batch):
        model.cache = torch.zeros(len(batch["x"]))
        return toys.square_loss(model, batch)

    updater = toys.updater(world, loss_fn=loss_fn, made=model)
    updater.evaluate([SINGLES[:5]])
    return updater.update(SINGLES[:3]).skipped, model.projection.tolist()


@pytest.mark.pytorch
def test_buffers_that_are_not_saved_or_that_change_shape(open_job):
    assert open_job("pytorch", 2)(unsaved_and_growing_buffers) == [(False, [1, 1, 1])] * 2


def drift(world, how):
    import torch

    model = torch.nn.Embedding(4, 3, max_norm=0.1 if how == "max_norm" else None)
    updater = toys.updater(
        world, loss_fn=lambda model, ids: model(ids).mean(), collate=np.array, made=model
    )
    with pytest.raises(xb.XBackendError, match="differs from rank 0 in weight"):
        for step in updater.run([[0, 1]] * 105):
            if step.step == 5 and how == f".data on rank {world.rank}":
                model.weight.data[3] = 0
    updater.sync()
    return toys.state(model)


@pytest.mark.pytorch
@pytest.mark.parametrize("how", ["max_norm", ".data on rank 0", ".data on rank 1"])
def test_a_write_that_nothing_records_is_an_error_within_100_steps(open_job, how):
    toys.assert_all_same(open_job("pytorch", 2)(drift, how))


def carry_state(world):
    def loss_fn(model, batch):
        hidden = model(batch["x"]) + model.carried
        model.carried = xb.asarray(xb.to_numpy(hidden), like=model)
        return toys.mean(hidden**2)

    xb.seed(0)
    model = toys.layers(world.backend, "linear")
    model.carried = 0
    updater = toys.updater(world, loss_fn=loss_fn, made=model)
    losses = [step.loss for step in updater.run([SINGLES[:4], SINGLES[4:8], SINGLES[8:]])]
    model.carried = 0  # A new epoch resets the state of every stream.
    return [*losses, updater.update(SINGLES[:6]).loss]


def test_what_a_replica_writes_to_a_plain_attribute_stays_its_own(pair):
    for losses in pair(carry_state):
        assert losses == pytest.approx(carry_state(toys.alone(pair.backend)), rel=1e-5)
