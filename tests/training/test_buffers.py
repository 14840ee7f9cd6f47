"""What becomes of the buffers that a model writes."""

import math
import warnings

import numpy as np
import pytest
from builders import toys
from builders.layers import container, in_float64, linear, mean

import xbackend as xb

ROWS = np.random.default_rng(0).normal(size=(16, 3))
IDS = [0, 1, 2, 3, 4]  # Two replicas get three and two of them.


def model_with(backend, saved=True, **buffers):
    with in_float64(backend):
        model = container(backend, layer=linear(backend))
    for name, value in buffers.items():
        if backend == "pytorch":
            model.register_buffer(name, xb.asarray(value, like=model).clone(), persistent=saved)
        else:
            model.add_persistent(name, np.array(value))
    return model


def run(world, write, steps=(IDS, IDS), rules=None, saved=True, **buffers):
    """Return the buffers, and the warnings."""

    def loss_fn(model, ids):
        x = xb.asarray(ROWS[xb.to_numpy(ids) % 16], like=model)
        write(model, x, xb.to_numpy(ids))
        return mean(model.layer(x) ** 2) * (math.nan if 99 in ids else 1)

    model = model_with(world.backend, saved, **buffers)
    updater = toys.updater(world, loss_fn=loss_fn, collate=np.array, made=model, buffers=rules)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(updater.run(steps))
    left = {name: xb.to_numpy(getattr(model, name)).tolist() for name in buffers}
    return left, [str(each.message) for each in caught if "buffer" in str(each.message)]


def track_mean(model, x, ids):
    model.level[...] = 0.5 * model.level + 0.5 * x.mean(0)


def averaged(world, rules, saved):
    return run(world, track_mean, [IDS, [99, 1, 2], IDS[:1]], rules, saved, level=np.zeros(3))


@pytest.mark.parametrize("saved", [True, False])
def test_a_running_mean_is_that_of_one_device(pair, saved):
    for left, said in pair(averaged, {"level": "mean"}, saved):
        assert left["level"] == pytest.approx(0.25 * ROWS[:5].mean(0) + 0.5 * ROWS[0], rel=1e-12)
        assert not said


def without_a_rule(world, method, saved):
    def loss_fn(model, x):
        track_mean(model, x, None)
        return mean(model.layer(x) ** 2)

    model = model_with(world.backend, saved, level=np.zeros(3))
    updater = toys.updater(world, loss_fn=loss_fn, collate=np.array, made=model)
    before = toys.state(model)
    with pytest.raises(xb.XBackendError, match=r"buffer level .*'mean'.*'sum'.*'local'"):
        updater.update(list(ROWS)) if method == "update" else updater.evaluate([list(ROWS)])
    toys.assert_same(toys.state(model), before)
    return updater.step, xb.to_numpy(model.level).tolist()


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("method", ["update", "evaluate"])
def test_a_buffer_that_is_left_different_needs_a_rule(pair, method, saved):
    assert pair(without_a_rule, method, saved) == [(0, [0, 0, 0])] * pair.size


def count_uses(model, x, ids):
    model.uses += xb.asarray(np.bincount(ids % 2, minlength=2), like=model)
    model.calls += 1


def counted(world, rules):
    return run(world, count_uses, [IDS] * 3, rules, uses=np.array([2**40, 0]), calls=np.array(0))


def test_counts_add_up_when_asked_and_one_that_all_leave_alike_needs_no_rule(job):
    for left, said in job(counted, {"uses": "sum"}):
        assert (left, said) == ({"uses": [2**40 + 9, 6], "calls": 3}, [])


def carry(world, rules, rows, steps):
    seen = []

    def write(model, x, ids):
        seen.append(xb.to_numpy(model.state).copy())
        model.state = x + model.state

    return run(world, write, steps, rules, state=np.zeros((rows, 3)))[1], seen


@pytest.mark.parametrize(
    ("rules", "rows", "size", "warns"),
    [({"state": "local"}, 2, 4, 0), ({"state": "local"}, 1, 5, 0), (None, 1, 5, 1)],
)
def test_each_replica_keeps_the_state_of_its_streams(pair, rules, rows, size, warns):
    ids = IDS[:size]
    results = pair(carry, rules, rows, [ids, ids, [*ids[:-1], 99], ids])
    assert [len(said) for said, _ in results] == [warns] * pair.size
    last = [state for _, seen in results for state in seen[-2 // pair.size :]]
    np.testing.assert_allclose(np.concatenate(last), 2 * ROWS[:size])


def regrow(world, steps):
    def write(model, x, ids):
        if ids.max() > getattr(model, "length", 0):
            model.length = int(ids.max())
            model.table = xb.asarray(np.full(model.length, -np.inf), like=model)
        assert len(model.table) >= ids.max()

    return run(world, write, steps, table=np.zeros(1), constant=np.array([np.nan, -np.inf]))


def test_a_cache_that_grows_alike_is_quiet_and_a_skipped_step_puts_it_back(pair):
    for left, said in pair(regrow, [[2, 2], [99, 99], [5, 5], [3, 3]]):
        assert (len(left["table"]), said) == (5, [])


def from_infinity(world):
    def write(model, x, ids):
        model.lowest[...] = x.mean()

    return run(world, write, [IDS[:1]], {"lowest": "mean"}, lowest=np.array([np.inf]))[0]


def test_a_mean_may_start_from_infinity_and_an_idle_replica_takes_it(pair):
    assert pair(from_infinity) == [{"lowest": [ROWS[0].mean()]}] * pair.size


def edit_then_skip(world):
    model = model_with(world.backend, constant=np.zeros(3))
    seen = []

    def loss_fn(model, x):
        seen.append(xb.to_numpy(model.constant).tolist())
        return mean(model.layer(x) ** 2)

    updater = toys.updater(world, loss_fn=loss_fn, collate=np.array, made=model)
    updater.update(list(ROWS))
    xb.set_state(model, {"constant": np.ones(3)}, strict=False)
    assert updater.update(list(ROWS * np.nan)).skipped
    return seen[-1], xb.to_numpy(model.constant).tolist()


def test_an_edit_between_steps_reaches_the_replicas_and_outlives_a_skip(pair):
    assert pair(edit_then_skip) == [([1, 1, 1], [1, 1, 1])] * pair.size


@pytest.mark.parametrize(
    ("rules", "words"),
    [({"lvl": "sum"}, "no buffer under 'lvl'"), ({"level": "max"}, "'local'"), ("sum", "a dict")],
)
def test_a_mistaken_rule_gets_a_clear_error(backend, rules, words):
    with pytest.raises(xb.XBackendError, match=words):
        averaged(toys.alone(backend), rules, True)


def written_by_pytorchs_other_means(world):
    import torch

    model = model_with("pytorch", table=np.zeros(1), level=np.zeros(3), late=np.zeros(3))
    model.register_buffer("first_seen", None)

    def loss_fn(model, x):
        model.level.data.add_(x.mean(0))  # No version counts this.
        if updater.step == 2:
            model.late.data.add_(x.mean(0))
            model.first_seen = torch.ones(2)
        return model.layer(x).square().mean()

    rules = {"level": "mean", "late": "mean"}
    updater = toys.updater(world, loss_fn=loss_fn, collate=np.array, made=model, buffers=rules)
    for size in (2, 3, 4):
        updater.update(list(ROWS[:5]))
        with torch.inference_mode():
            model.table = torch.zeros(size)
    return model.level.tolist(), model.late.tolist()


@pytest.mark.pytorch
def test_writes_through_data_and_buffers_made_in_inference_mode(open_job):
    for level, late in open_job("pytorch", 2)(written_by_pytorchs_other_means):
        np.testing.assert_allclose([level, late], np.outer([3, 1], ROWS[:5].mean(0)))
