"""Moving averages, decay, groups of parameters and lists of optimizers."""

import numpy as np
import pytest
from builders import toys
from builders.layers import OTHER

import xbackend as xb

DATA = toys.examples(12)
BAD = [{**DATA[0], "y": np.array([np.nan])}]
GROUPS = {"first": {"lr": 0.002, "weight_decay": 0}, "first.bias": {"eps": 0.1}}


def plain(steps, make_optimizers, before_step=lambda number, optimizers: None):
    """PyTorch alone. Return the weights after each step, and before the first."""
    import torch

    model = toys.model("pytorch", lazy=False)
    optimizers, states = make_optimizers(model, torch.optim), [toys.state(model)]
    for number in range(1, steps + 1):
        model.zero_grad()
        model(xb.to_device(toys.collate(DATA), model)).backward()
        before_step(number, optimizers)
        for optimizer in optimizers:
            optimizer.step()
        states.append(toys.state(model))
    return states


def with_average(world):
    updater = toys.updater(world, made=toys.model(world.backend), ema=0.75)
    list(updater.run([DATA, BAD, DATA]))
    with updater.averaged():
        updater.evaluate([DATA])
    updater.update(DATA)
    with updater.averaged():
        inside = toys.state(updater.model), updater.evaluate([DATA]).loss
        with pytest.raises(xb.XBackendError, match="Cannot train inside"):
            updater.update(DATA)
    return *inside, toys.state(updater.model)


@pytest.mark.pytorch
def test_the_moving_average_follows_the_steps_that_are_taken(pair):
    _, *states = plain(3, lambda m, optim: [optim.SGD(m.parameters(), 0.1)])
    expected = {
        name: np.average([each[name] for each in states], 0, [0.75**2, 0.75, 1])
        for name in states[0]
    }
    reference = toys.updater(toys.alone("pytorch"))
    xb.set_state(reference.model, expected)
    for average, loss, after in pair(with_average):
        toys.assert_same(average, expected, 1e-12)
        toys.assert_same(after, states[-1], 1e-12)
        assert loss == pytest.approx(reference.evaluate([DATA]).loss, rel=1e-12)


def recipe(backend, schedule=None):
    options = {"lr": 0.01, "weight_decay": 0.1, "groups": GROUPS}
    return toys.updater(toys.alone(backend), "adamw", options=options, ema=0.5, schedule=schedule)


def decay(updater):
    updater.lr_scale *= 0.5
    updater.set_options(betas=(0.5, 0.9))


@pytest.mark.pytorch
@pytest.mark.parametrize("schedule", [None, lambda step: 0.03 / step])
def test_groups_lr_scale_and_set_options_equal_pytorchs_own(backend, schedule):
    def make(model, optim):
        others = [p for name, p in model.named_parameters() if not name.startswith("first")]
        weight, bias = ({"params": [each]} for each in model.first.parameters())
        groups = [{"params": others}, weight | GROUPS["first"], bias | GROUPS["first.bias"]]
        return [optim.AdamW(groups, 0.01, weight_decay=0.1)]

    def before_step(number, optimizers):
        rate = (schedule(number) if schedule else 0.01) * (0.5 if number > 2 else 1)
        for group, ratio in zip(optimizers[0].param_groups, [1, 0.2, 1], strict=True):
            group.update(lr=rate * ratio, betas=(0.5, 0.9) if number > 2 else (0.9, 0.999))

    updater = recipe(backend, schedule)
    list(updater.run([DATA] * 2))
    decay(updater)
    assert [step.lr for step in updater.run([DATA] * 2)][-1] == (0.00375 if schedule else 0.005)
    toys.assert_same(toys.state(updater.model), plain(4, make, before_step)[-1], 1e-12)


@pytest.mark.pytorch
@pytest.mark.chainer
@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize("schedule", [None, lambda step: 0.03 / step])
def test_a_recipe_resumes_on_either_backend(backend, crosses, schedule, tmp_path):
    def finish(updater):
        list(updater.run([DATA] * 2))
        with updater.averaged():
            return toys.state(updater.model)

    first, second = (
        recipe(backend, schedule),
        recipe(OTHER[backend] if crosses else backend, schedule),
    )
    list(first.run([DATA] * 2))
    decay(first)
    xb.save(tmp_path / "a", first)
    assert xb.load(tmp_path / "a", second).differences == [] and second.lr_scale == 0.5
    toys.assert_same(finish(second), finish(first), 1e-12)
    with pytest.warns(xb.SettingsWarning, match="this Updater has no ema="):
        xb.load(
            tmp_path / "a", toys.updater(toys.alone(backend), "adamw", options={"groups": GROUPS})
        )


def test_mistakes_in_a_recipe(backend, tmp_path):
    updater = recipe(backend, lambda step: 0.1)
    for mistake, words in [
        (lambda: updater.set_options(epsilon=1), "no option epsilon"),
        (lambda: updater.set_options(eps=-1), "eps is -1"),
        (lambda: updater.set_options(maximize="false"), "True or False"),
        (lambda: updater.set_options(lr=1), "lr_scale"),
        (lambda: setattr(updater, "lr_scale", -1), "lr_scale is set to -1"),
        (lambda: toys.updater(updater.world, ema=1), "ema is 1"),
        (lambda: toys.updater(updater.world).averaged().__enter__(), "ema=0.999"),
        (lambda: toys.updater(updater.world, options={"groups": {"frist": {}}}), "under 'frist'"),
        (lambda: toys.updater(updater.world, options={"groups": {"first": {"a": 1}}}), "option a"),
        (lambda: xb.Updater(updater.model, [updater.optimizer] * 2, print), "Two of the optim"),
    ]:
        with pytest.raises(xb.XBackendError, match=words):
            mistake()
    with updater.averaged(), pytest.raises(xb.XBackendError, match=r"updater\.model"):
        xb.save(tmp_path / "a", updater)


def two_optimizers(world, path, clip=None):
    def job():
        model = toys.model(world.backend, lazy=False)
        head = xb.make_optimizer(model.head, "sgd", lr=0.05, momentum=0.9)
        optimizers = [xb.make_optimizer(model.first, "adam", lr=0.01), head]
        return xb.Updater(
            model, optimizers, toys.loss_fn, world=world, collate=toys.collate, clip_norm=clip
        )

    first, second = job(), job()
    list(first.run([DATA] * 2))
    xb.save(path, first)
    world.barrier()
    xb.load(path, second)
    list(second.run([DATA] * 2))
    return toys.state(second.model)


@pytest.mark.pytorch
def test_a_list_of_optimizers_steps_clips_and_resumes_as_one(pair, tmp_path):
    import torch

    def make(model, optim):
        head = optim.SGD(model.head.parameters(), 0.05, momentum=0.9)
        return [optim.Adam(model.first.parameters(), 0.01), head]

    def clip(number, optimizers):
        stepped = [p for each in optimizers for p in each.param_groups[0]["params"]]
        assert torch.nn.utils.clip_grad_norm_(stepped, 0.1) > 0.1

    for state in pair(two_optimizers, tmp_path / "a", 0.1):
        toys.assert_same(state, plain(4, make, clip)[-1], 1e-12)


@pytest.mark.pytorch
def test_muon_with_adamw_under_one_schedule():
    import torch

    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this PyTorch has no Muon")

    def make(model, optim):
        matrices, others = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        return [optim.Muon(matrices, 0.02), optim.AdamW(others, 0.005)]

    def before_step(number, optimizers):
        for each, ratio in zip(optimizers, [1, 0.25], strict=True):
            each.param_groups[0]["lr"] = ratio * 0.04 / number

    model = toys.model("pytorch", lazy=False)
    updater = xb.Updater(
        model,
        make(model, torch.optim),
        toys.loss_fn,
        collate=toys.collate,
        schedule=lambda n: 0.04 / n,
    )
    list(updater.run([DATA] * 3))
    toys.assert_same(toys.state(model), plain(3, make, before_step)[-1], 1e-12)


def torch_updater(make, **options):
    import torch

    model = toys.model("pytorch", lazy=False)
    optimizer = make(model, torch.optim)
    return xb.Updater(model, optimizer, toys.loss_fn, collate=toys.collate, **options)


@pytest.mark.pytorch
def test_a_group_that_was_added_under_a_schedule_resumes_at_its_ratio(tmp_path):
    first, second = (
        torch_updater(
            lambda m, optim: optim.SGD(m.head.parameters(), 1.0), schedule=lambda n: n / 64
        )
        for _ in range(2)
    )
    first.update(DATA)
    for each in (first, second):
        each.optimizer.add_param_group({"params": each.model.first.parameters(), "lr": 0.25})
    first.update(DATA)
    xb.save(tmp_path / "a", first)
    xb.load(tmp_path / "a", second)
    second.update(DATA)
    assert [group["lr"] for group in second.optimizer.param_groups] == [3 / 64, 3 / 256]


@pytest.mark.pytorch
def test_lr_scale_leaves_a_scheduler_its_own_rates():
    import torch

    updater = torch_updater(lambda m, optim: optim.SGD(m.parameters(), 0.125))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.5)
    updater = xb.Updater(
        updater.model, updater.optimizer, toys.loss_fn, collate=toys.collate, schedule=scheduler
    )
    updater.lr_scale = 0.5
    assert [step.lr for step in updater.run([DATA] * 3)] == [1 / 16, 1 / 32, 1 / 64]


@pytest.mark.pytorch
@pytest.mark.parametrize("resumes", [False, True])
def test_a_cut_on_a_plateau_holds_under_a_schedule(tmp_path, resumes):
    import torch

    updater = recipe("pytorch", lambda step: step / 64)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(updater.optimizer, factor=0.5, patience=0)
    for _ in updater.run([DATA] * 3):
        plateau.step(1.0)
    if resumes:
        xb.save(tmp_path / "a", updater)
        xb.load(tmp_path / "a", updater := recipe("pytorch", lambda step: step / 64))
    assert [step.lr for step in updater.run([DATA] * 2)] == [4 / 256, 5 / 256]
    assert updater.lr_scale == 0.25
    rates = [group["lr"] for group in updater.optimizer.param_groups]
    assert rates == pytest.approx([5 / 256, 1 / 256, 5 / 256], rel=1e-12)


def refusals(world, path):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(xb.XBackendError, match="closure"):
        torch_updater(lambda m, optim: optim.LBFGS(m.parameters()))
    with pytest.raises(xb.XBackendError, match="fully_shard"):
        sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        toys.updater(world, made=sharded)
    updater = toys.updater(world)
    updater.optimizer.add_param_group({"params": torch.nn.Linear(1, 1).parameters()})
    with pytest.raises(xb.XBackendError, match="not in the model"):
        updater.update(DATA)
    tied = toys.updater(
        world,
        loss_fn=lambda model, ids: (model(ids) @ model.weight.T).mean(),
        collate=np.array,
        made=torch.nn.Embedding(4, 2, sparse=True),
    )
    with pytest.raises(xb.XBackendError, match=r"weight is dense.*sparse=False"):
        tied.update([0, 1])
    looked_up = toys.updater(
        world,
        loss_fn=lambda model, ids: torch.embedding(model.weight, ids, sparse=True).mean(),
        collate=np.array,
        made=torch.nn.Embedding(4, 2),
    )
    with pytest.raises(xb.XBackendError, match=r"weight is sparse.*sparse=False"):
        looked_up.update([0, 1])
    first, second = (
        torch_updater(lambda m, o: ZeroRedundancyOptimizer(m.parameters(), o.Adam, lr=0.01))
        for _ in range(2)
    )
    list(first.run([DATA] * 2))
    first.optimizer.consolidate_state_dict()
    xb.save(path, first)
    world.barrier()
    xb.load(path, second)
    list(second.run([DATA] * 2))
    return toys.state(second.model)


@pytest.mark.pytorch
def test_pytorchs_unusual_optimizers_and_models_train_or_are_refused(open_job, tmp_path):
    expected = plain(4, lambda m, optim: [optim.Adam(m.parameters(), 0.01)])[-1]
    for state in open_job("pytorch", 2)(refusals, tmp_path / "a"):
        toys.assert_same(state, expected, 1e-12)
