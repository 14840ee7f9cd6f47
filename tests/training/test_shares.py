"""With `shares`, any model trains to the same bits on any number of devices."""

import contextlib
import random
import tracemalloc
import warnings

import numpy as np
import pytest
from builders import hybrid, toys
from builders.layers import batch_norm, container, dropout, linear, mean, total
from processes import run_python

import xbackend as xb


def utterances(count):
    generator = np.random.default_rng(0)
    made = [generator.normal(size=(n, 3)).astype("f") for n in generator.integers(2, 9, count)]
    made[40][0] = np.nan
    return made


DATA = utterances(100)


def augmenting(share):
    if random.random() < 0.1:
        raise xb.SkipBatch
    x, lengths = xb.pad([each * np.float32(np.random.uniform(0.9, 1.1)) for each in share])
    return {"x": x, "frames": int(lengths.sum())}


def unruly_model(backend):
    xb.seed(0)
    layers = {name: linear(backend) for name in ("first", "dropped", "last")}
    model = container(backend, norm=batch_norm(backend), **layers)
    add = model.register_buffer if backend == "pytorch" else model.add_persistent
    for name in ("state", "uses"):
        add(name, xb.asarray(np.zeros(3, "f"), backend=backend))
    model.drop, model.calls, model.carried = dropout(backend), 0, None
    return model


def unruly_loss(model, batch):
    """It draws, normalises over padding, and keeps state in buffers and in attributes."""
    x = batch["x"].reshape(-1, 3)
    hidden = model.drop(model.norm(model.first(x + model.state)))
    if np.random.rand() < 0.6:
        hidden = hidden + model.dropped(hidden)
    if model.carried is not None:
        hidden = hidden + float(np.nan_to_num(xb.to_numpy(model.carried)))
    model.calls, model.carried = model.calls + 1, mean(hidden)
    model.state = 0.5 * model.state + x[0]
    model.uses += x.mean(0)
    if random.random() < 0.03:
        raise xb.SkipBatch
    output = model.last(model.first(hidden)) / model.calls
    terms = {"share": mean(output**2), "frames": total((output - x) ** 2) / batch["frames"]}
    return xb.Loss(terms, stats={"state": model.state[0]})


def unruly_updater(world, **options):
    model = unruly_model(world.backend)
    return xb.Updater(
        model,
        xb.make_optimizer(model, "adam", lr=0.01, weight_decay=0.01),
        unruly_loss,
        world=world,
        collate=augmenting,
        counts=lambda batch: {"share": 0.1 * len(batch["x"]), "frames": batch["frames"]},
        clip_norm=1.0,
        buffers={"state": "local", "uses": "sum"},
        ema=0.9,
        **options,
    )


def train_unruly(world, options, workers=0):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "With shares=")
        updater, results = unruly_updater(world, **options), []
        batches = xb.Batches(DATA, batch_size=7, shuffle=True)
        for _ in range(2):
            results += updater.run(batches, accum_grad=2, workers=workers)
            results.append(updater.evaluate([DATA[:7], DATA[7:9]]))
            updater.model.calls = 0
            updater.model.state[...] = 1
    live = toys.state(updater.model)
    with updater.averaged():
        return results, live, {f"{k} averaged": x for k, x in toys.state(updater.model).items()}


def bits(outcome):
    results, *states = outcome
    return repr(results), {name: x.tobytes() for state in states for name, x in state.items()}


@pytest.mark.parametrize("shares", [1, 3, 5])
def test_the_bits_do_not_depend_on_the_devices(job, shares):
    expected = train_unruly(toys.alone(job.backend), {"shares": shares})
    assert {step.skipped for step in expected[0][:8]} == {False, True}
    first, *others = job(train_unruly, {"shares": shares})
    assert bits(first) == bits(expected)
    for each in others:
        results, state = bits(each)
        differing = {name for name in state if state[name] != bits(first)[1][name]}
        assert results == bits(first)[0] and not differing


def test_workers_change_no_bit(pair):
    expected = train_unruly(toys.alone(pair.backend), {"shares": 3})
    assert bits(pair(train_unruly, {"shares": 3}, 2)[0]) == bits(expected)


def test_the_shares_are_those_of_as_many_devices(backend, open_job):
    results, *states = train_unruly(toys.alone(backend), {"shares": 3})
    expected, *wanted = open_job(backend, 3)(train_unruly, {"sync_batch_norm": False})[0]
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours.loss, theirs.loss, rtol=1e-4)
    # Adam magnifies the rounding in a bias before a BatchNorm, whose true gradient is tiny.
    for state, reference in zip(states, wanted, strict=True):
        toys.assert_same(state, reference, 1e-4)


def step_on_shares(world, sync_batch_norm):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        updater = hybrid.updater(world, shares=3, sync_batch_norm=sync_batch_norm)
    updater.update(hybrid.examples(8))
    return hybrid.state(updater.model)


@pytest.mark.pytorch
def test_a_step_is_a_plain_loops_over_the_shares(pair):
    data = hybrid.examples(8)
    shares = [data[:3], data[3:6], data[6:]]
    expected, _ = hybrid.plain_loop([shares])
    alone = [hybrid.plain_loop([[share]])[0] for share in shares]
    for name in (name for name in expected if "running" in name):
        expected[name] = np.average([each[name] for each in alone], 0, [3, 3, 2])
    for state in pair(step_on_shares, None):
        toys.assert_same(state, expected, 1e-12)


def test_synchronised_shares_give_the_same_bits_beside_an_idle_device(backend, open_job):
    three, four = (open_job(backend, count)(step_on_shares, True)[0] for count in (3, 4))
    toys.assert_same(four, three)
    whole = hybrid.updater(toys.alone(backend))
    whole.update(hybrid.examples(8))
    toys.assert_same(three, hybrid.state(whole.model), 1e-12)


def noisy_updater(world, **options):
    xb.seed(0)
    model = toys.layers(world.backend, "linear", "norm", "dropout", "linear")
    return toys.updater(world, "adam", toys.square_loss, made=model, **options)


SINGLES = toys.examples(60, dtype="float32")


def deal(world, how):
    updater = noisy_updater(world, shares=4)
    own = [SINGLES[start : start + 2 + start % 3] for start in range(0, 52, 4)]
    own = own[world.rank :: world.size]
    batches = {
        "collated": list(map(toys.collate, own)),
        "sharded": own,
        "Batches": xb.Batches.of(own),
    }
    options = {"collated" if how == "collated" else "sharded": True}
    steps = list(updater.run(batches[how], accum_grad=2, **options))
    return [*steps, updater.evaluate(batches[how], **options)], toys.state(updater.model)


@pytest.mark.parametrize("how", ["collated", "sharded", "Batches"])
def test_a_loaders_batches_are_shares_that_are_dealt_round_robin(pair, how):
    expected = deal(toys.alone(pair.backend), "collated")
    assert [each.weight for each in expected[0]] == [23, 15, 38]
    assert [bits(each) for each in pair(deal, how)] == [bits(expected)] * pair.size


def resume(world, path, stop=None, shares=None):
    updater, batches = noisy_updater(world, shares=shares), xb.Batches(SINGLES, batch_size=10)
    differences = xb.load(path, updater, batches=batches).differences if path.exists() else []
    for step in updater.run(batches):
        if step.step == stop:
            xb.save(path, updater, batches=batches)
    return differences, toys.state(updater.model)


def test_a_resume_keeps_the_shares_unless_the_script_gives_others(pair, tmp_path):
    alone, path = toys.alone(pair.backend), tmp_path / "saved"
    expected = resume(alone, path, 3, shares=5)
    assert bits(pair(resume, path)[0]) == bits(expected)
    with pytest.warns(xb.SettingsWarning, match="shares: the file has 5"):
        assert bits(resume(alone, path, shares=2))[1] != bits(expected)[1]


def mistakes(world, path):
    with pytest.raises(ValueError, match="shares is 0"):
        noisy_updater(world, shares=0)
    with pytest.raises(ValueError, match="needs all 3 shares to run at once"):
        noisy_updater(world, shares=3, sync_batch_norm=True)
    with pytest.warns(UserWarning, match="1 of the 2 devices are idle"):
        noisy_updater(world, shares=1)
    three = noisy_updater(world, shares=3)
    with pytest.raises(ValueError, match="multiple of the 2 devices"):
        list(three.run([toys.collate(SINGLES)], collated=True))
    three.update(SINGLES)
    xb.save(path, three)
    world.barrier()
    synchronized = noisy_updater(world, sync_batch_norm=True)
    with pytest.raises(xb.XBackendError, match="needs all 3 shares"):
        xb.load(path, synchronized)
    return synchronized.step


def test_mistakes_get_a_clear_error(pair, tmp_path):
    assert pair(mistakes, tmp_path / "saved") == [0] * pair.size


def test_a_buffer_needs_a_rule_on_one_device_too(backend):
    model = unruly_model(backend)
    updater = toys.updater(
        toys.alone(backend),
        loss_fn=lambda model, x: model.uses.__iadd__(x[0]) is None or mean(model.first(x)),
        collate=np.concatenate,
        made=model,
        shares=2,
    )
    with pytest.raises(xb.XBackendError, match="buffer uses"):
        updater.update(DATA[:4])
    assert not xb.to_numpy(model.uses).any()


def test_a_buffer_that_is_a_view_of_the_data_does_not_change_it(backend):
    def loss_fn(model, x):
        model.state = x[0]
        return mean(model.first(x))

    batches = [xb.asarray(each.copy(), backend=backend) for each in DATA[:4]]
    model, rules = unruly_model(backend), {"state": "local"}
    updater = toys.updater(
        toys.alone(backend), loss_fn=loss_fn, made=model, shares=2, buffers=rules
    )
    list(updater.run(batches, collated=True))
    np.testing.assert_equal(xb.to_numpy(batches), DATA[:4])


def test_a_cache_and_its_length_stay_together_for_each_share(backend):
    def loss_fn(model, sizes):
        size = int(sizes.max())
        if abs(size) > model.calls or size < 0:
            model.calls, model.state = abs(size), xb.asarray(np.ones(abs(size), "f"), like=model)
        seen.append(len(model.state) == model.calls and model.calls)
        return mean(model.first(xb.asarray(DATA[40 * (size < 0)], like=model)))

    seen, model = [], unruly_model(backend)
    updater = toys.updater(toys.alone(backend), "sgd", loss_fn, np.array, model, shares=2)
    with pytest.warns(UserWarning, match="right for a cache"):
        list(updater.run([[4, 6], [8, -9], [1, 1], [5, 7]]))
    assert seen == [4, 6, 8, 9, 4, 6, 5, 7]


def test_a_large_activation_that_a_later_pass_needs_must_be_detached(backend):
    def loss_fn(model, share):
        if is_read and model.carried is not None:
            model.carried.mean()
        model.carried = model.first(xb.asarray(np.ones((2**17, 3), "f"), like=model))
        return mean(model.carried)

    model, is_read = unruly_model(backend), False
    updater = toys.updater(toys.alone(backend), "sgd", loss_fn, None, model, shares=2)
    list(updater.run([[0, 1]] * 2))
    assert xb.to_numpy(model.carried).shape == (2**17, 3)
    is_read = True
    with pytest.raises(xb.XBackendError, match=r"uses carried.*Detach it"):
        updater.update([0, 1])


def shape_lazily(world, is_reached_at_once):
    def loss_fn(model, batch):
        is_reached = is_reached_at_once or batch["rare"].any()
        return mean((model if is_reached else model[0])(batch["x"]) ** 2)

    xb.seed(0)
    model = toys.layers(world.backend, "linear", "lazy")
    updater = toys.updater(world, loss_fn=loss_fn, made=model, shares=3)
    refusal = pytest.raises(xb.XBackendError, match="Give it its size")
    with contextlib.nullcontext() if is_reached_at_once else refusal:
        updater.update(SINGLES[:7])
    return [], toys.state(model)


def test_a_lazy_layer_starts_alike_or_is_refused(pair):
    assert bits(pair(shape_lazily, True)[0]) == bits(shape_lazily(toys.alone(pair.backend), True))
    pair(shape_lazily, False)


def unusual_parameters(world):
    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "sparse": nn.Embedding(9, 8, sparse=True),
            "strided": nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last),
            "narrow": nn.Linear(2, 2, dtype=torch.bfloat16),
            "complex": nn.Linear(2, 1, dtype=torch.complex64),
            "empty": nn.ParameterList([torch.zeros(0, 3)]),
            "unused": nn.Linear(1, 1),
        }
    )

    def loss_fn(model, ids):
        hidden = model["strided"](model["sparse"](ids).view(-1, 2, 2, 2)).flatten(1).bfloat16()
        for _ in range(2):  # Autograd then adds to its gradient twice in a pass.
            hidden = checkpoint(model["narrow"], hidden, use_reentrant=True)
        return model["complex"](hidden.to(torch.complex64)).abs().mean()

    sparse, *dense = model.parameters()
    optimizers = [torch.optim.SparseAdam([sparse]), torch.optim.AdamW(dense)]
    updater = xb.Updater(model, optimizers, loss_fn, world=world, collate=np.array, shares=3)
    steps = list(updater.run([[0, 1, 1, 5], [2], [3, 4, 8, 8, 0]] * 2))
    assert model["unused"].weight.grad is None
    assert model["strided"].weight.grad.stride() == model["strided"].weight.stride()
    return steps, xb.get_state(model)


@pytest.mark.pytorch
def test_pytorchs_unusual_parameters(open_job):
    expected = unusual_parameters(toys.alone("pytorch"))
    assert bits(open_job("pytorch", 2)(unusual_parameters)[0]) == bits(expected)


@pytest.mark.chainer
def test_eight_shares_take_the_memory_of_one_and_two_gradients():
    def peak(shares):
        model = container("chainer", layer=linear("chainer", 1000, 1000))
        model.add_persistent("table", np.ones(10**6, "f"))
        updater = toys.updater(
            toys.alone("chainer"),
            "sgd",
            lambda m, x: mean(m.layer(x) ** 2),
            np.stack,
            model,
            shares=shares,
        )
        batch = [np.ones(1000, "f")] * 500 * (shares or 1)
        tracemalloc.start()
        list(updater.run([batch] * 2))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(8)[0] <= peak(None)[0] + 2 * 4 * 10**6


THREADS = """
    import os, numpy as np, threadpoolctl, xbackend as xb
    from builders import toys

    def threads():
        return max(each["num_threads"] for each in threadpoolctl.threadpool_info())

    def loss_fn(model, batch):
        print(threads())
        return model(batch)

    updater = toys.updater(toys.alone({backend!r}), loss_fn=loss_fn, shares=1)
    before = threads()
    updater.update(toys.examples(2))
    assert threads() == before
"""


@pytest.mark.parametrize(("asked", "used"), [("", "1"), ("2", "2")])
def test_the_threads_are_one_unless_the_user_has_set_them(backend, asked, used):
    assert run_python(THREADS.format(backend=backend), OMP_NUM_THREADS=asked).stdout.strip() == used
