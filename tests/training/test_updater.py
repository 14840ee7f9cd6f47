"""The Updater's arguments, and what it takes from each framework."""

import contextlib
import gc
import math
import traceback
import weakref

import numpy as np
import pytest
from builders import toys

import xbackend as xb

DATA = toys.examples(8)
SINGLES = toys.examples(8, dtype="float32")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "rmsprop"}, "sgd, adam, adamw, adadelta"),
        ({"options": {"alpha": 1}}, "no option alpha"),
        ({"options": {"lr": -1}}, "lr is -1"),
        ({"options": {"lr": "1e-3"}}, "lr is '1e-3'"),
        ({"options": {"nesterov": True}}, "needs a momentum"),
        ({"name": "adam", "options": {"betas": (0.9, 1)}}, "betas"),
        ({"clip_norm": 0}, "positive number, or None"),
        ({"precision": "half"}, "'bfloat16'"),
        ({"nonfinite": "ignore"}, "'raise'"),
        ({"schedule": 0.1}, "Pass a function"),
        ({"schedule": lambda step: None}, r"schedule\(1\) returned None"),
        ({"loss_fn": None}, "Pass a function"),
        ({"loss_fn": lambda model, batch: model.errors(batch)}, r"shape \(8,\)"),
        ({"loss_fn": lambda model, batch: 1.0}, "no gradient"),
        ({"loss_fn": lambda model, batch: None}, "NoneType"),
        ({"loss_fn": lambda model, batch: (model(batch), {})}, "a tuple"),
        ({"loss_fn": lambda model, batch: (model(batch), 8, {})}, "stats are a int"),
        ({"loss_fn": lambda model, batch: xb.Loss(model(batch), -1)}, "weight is -1"),
        ({"loss_fn": lambda model, batch: xb.Loss(model(batch), stats=batch)}, r"stats\['x'\]"),
    ],
)
def test_a_mistake_gets_a_clear_error(backend, options, words):
    with pytest.raises(xb.XBackendError, match=words):
        toys.updater(toys.alone(backend), **options).update(DATA)


def test_mistaken_batches_and_optimizers(backend):
    updater = toys.updater(toys.alone(backend))
    with pytest.raises(TypeError, match="list of examples, but this one is a dict"):
        updater.update(toys.collate(DATA))
    with pytest.raises(ValueError, match="no batch"):
        updater.update()
    with pytest.raises(ValueError, match="accum_grad is 0"):
        updater.run([DATA], accum_grad=0)
    with pytest.raises(ValueError, match="not in the model"):
        xb.Updater(toys.model(backend), updater.optimizer, toys.loss_fn)
    with pytest.raises(TypeError, match="make_optimizer"):
        xb.Updater(updater.model, "adam", toys.loss_fn)
    other = "chainer" if backend == "pytorch" else "pytorch"
    with pytest.raises(ValueError, match=f"backend='{other}'"):
        xb.Updater(updater.model, updater.optimizer, toys.loss_fn, world=toys.alone(other))


def test_a_step_that_trains_nothing_warns(backend):
    updater = toys.updater(toys.alone(backend))
    xb.freeze(updater.model, "")
    with pytest.warns(UserWarning, match="No parameter got a gradient"):
        updater.update(DATA)


def test_an_error_in_loss_fn_leaves_the_model_as_it_was(backend):
    def loss_fn(model, batch):
        toys.square_loss(model, batch)
        raise ZeroDivisionError

    model = toys.layers(backend, "linear", "norm")
    before = toys.state(model)
    with pytest.raises(ZeroDivisionError):
        toys.updater(toys.alone(backend), loss_fn=loss_fn, made=model).update(SINGLES)
    toys.assert_same(toys.state(model), before)


def test_nothing_of_a_batch_outlives_its_step(backend):
    alive = []

    def collate(share):
        batch = toys.collate(share)
        alive.append(weakref.ref(batch["x"]))
        return batch

    updater = toys.updater(toys.alone(backend), collate=collate)
    steps = list(updater.run([DATA] * 3))
    gc.collect()
    assert len(steps) == 3
    assert [reference() for reference in alive] == [None] * 3


def test_noam_rises_and_then_falls():
    schedule = xb.noam(256, 100, factor=2)
    assert [schedule(step) for step in (0, 50, 100, 400)] == pytest.approx(
        [0, 1 / 160, 1 / 80, 1 / 160]
    )
    with pytest.raises(ValueError, match="warmup_steps is 0"):
        xb.noam(256, 0)


def native(world):
    """A native optimizer and scheduler, with a skipped step on the way."""
    model = toys.model(world.backend, lazy=False)
    if world.backend == "pytorch":
        from torch import optim

        optimizer = optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    else:
        import chainer

        optimizer = chainer.optimizers.SGD(lr=0.1).setup(model)
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
        schedule = chainer.training.extensions.ExponentialShift("lr", 0.5)
    updater = xb.Updater(model, optimizer, toys.loss_fn, collate=toys.collate, schedule=schedule)
    bad = [{**DATA[0], "y": np.array([math.nan])}]
    return [step.lr for step in updater.run([DATA, bad, DATA[:4], DATA])], toys.state(model)


def test_native_optimizers_and_schedulers(pair):
    expected = toys.updater(
        toys.alone(pair.backend), options={"weight_decay": 0.1}, schedule=lambda step: 0.2 / 2**step
    )
    list(expected.run([DATA, DATA[:4], DATA]))
    for rates, state in pair(native):
        assert rates == [0.1, 0.05, 0.05, 0.025]
        toys.assert_same(state, toys.state(expected.model), 1e-12)
        np.testing.assert_array_equal(state["unused.weight"], toys.first_weights()["unused.weight"])


@pytest.mark.chainer
def test_a_schedule_sets_the_alpha_of_chainers_adam():
    import chainer

    model = toys.model("chainer")
    optimizer = chainer.optimizers.Adam().setup(model)
    xb.Updater(
        model, optimizer, toys.loss_fn, collate=toys.collate, schedule=lambda _: 0.25
    ).update(DATA)
    assert optimizer.alpha == 0.25
    with pytest.raises(ValueError, match="AdaDelta has no learning rate"):
        xb.Updater(model, chainer.optimizers.AdaDelta().setup(model), print, schedule=abs)


@pytest.mark.chainer
def test_chainer_replicas_are_copies_that_share_no_gradient_memory():
    import chainer

    model = chainer.Link()
    with model.init_scope():
        model.a, model.b = chainer.Parameter(np.ones(2)), chainer.Parameter(np.ones(2))
    world = xb.World("chainer", (xb.device("cpu"),) * 2)
    seen = []

    def loss_fn(replica, batch):
        seen.append(replica)
        return chainer.functions.sum(replica.a + replica.b)  # one array is both gradients

    updater = xb.Updater(model, xb.make_optimizer(model, "sgd", lr=0.5), loss_fn, world=world)
    updater.update([0, 1, 2])
    assert seen[0] is model and seen[1] is not model
    assert model.a.array.tolist() == model.b.array.tolist() == [0.5, 0.5]


@pytest.mark.chainer
def test_chainer_refuses_mixed_precision():
    with pytest.raises(ValueError, match="Chainer does not have"):
        toys.updater(toys.alone("chainer"), precision="float16")


@pytest.mark.pytorch
def test_a_schedule_keeps_the_ratios_of_parameter_groups():
    import torch

    model = toys.model("pytorch", lazy=False)
    groups = [{"params": model.first.parameters()}, {"params": model.head.parameters(), "lr": 4.0}]
    optimizer = torch.optim.SGD(groups, lr=2.0)
    xb.Updater(
        model, optimizer, toys.loss_fn, collate=toys.collate, schedule=lambda _: 0.25
    ).update(DATA)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.5]
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    with pytest.raises(ValueError, match="follows a metric"):
        xb.Updater(model, optimizer, toys.loss_fn, schedule=plateau)


def in_precision(world, precision, size):
    dtypes = set()

    def loss_fn(model, batch):
        output = model(batch["x"])
        dtypes.add(str(output.dtype))
        return ((output.float() - batch["y"]) ** 2).mean() * size

    xb.seed(0)
    model = toys.layers("pytorch", "linear", "linear")
    updater = toys.updater(world, loss_fn=loss_fn, made=model, precision=precision, max_nonfinite=2)
    skips = 0
    while updater.update(SINGLES).skipped:
        skips += 1
    return dtypes, skips, model[0].weight.grad.numpy() / size


@pytest.mark.pytorch
@pytest.mark.parametrize(
    ("precision", "size", "tolerance"),
    [("bfloat16", 1, 3e-2), ("float16", 1, 3e-3), ("float16", 1e-7, 3e-3), ("float16", 1e4, 3e-3)],
)
def test_mixed_precision_scales_the_loss_as_it_needs(open_job, precision, size, tolerance):
    _, _, expected = in_precision(toys.alone("pytorch"), "float32", 1)
    for dtypes, skips, gradient in open_job("pytorch", 2)(in_precision, precision, size):
        assert dtypes == {f"torch.{precision}"}
        assert skips > 2 if size > 1 else skips == 0
        assert np.linalg.norm(gradient - expected) < tolerance * np.linalg.norm(expected)


def unusual_graph(world, kind):
    import torch
    from torch.utils.checkpoint import checkpoint

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 3, sparse=kind == "sparse"),
        torch.nn.Linear(3, 3),
        torch.nn.Linear(3, 1),
    ).double()

    def loss_fn(model, ids):
        hidden = xb.unwrap(model)[0](ids)
        middle, last = xb.unwrap(model)[1:]
        reentrant = kind == "reentrant"
        return last(checkpoint(middle, hidden, use_reentrant=reentrant)).square().mean()

    given = torch.nn.DataParallel(model) if kind == "wrapped" else model
    updater = toys.updater(world, loss_fn=loss_fn, collate=np.array, made=given, clip_norm=0.5)
    list(updater.run([[0, 1, 1], [2], [3, 4], [1], [0, 2, 4]], accum_grad=1 + (kind == "wrapped")))
    return toys.state(model)


@pytest.mark.pytorch
@pytest.mark.parametrize("kind", ["sparse", "reentrant", "wrapped"])
def test_sparse_gradients_checkpointing_and_wrappers(open_job, kind):
    expected = unusual_graph(toys.alone("pytorch"), "wrapped" if kind == "wrapped" else "plain")
    for state in open_job("pytorch", 2)(unusual_graph, kind):
        toys.assert_same(state, expected, 1e-12)


@pytest.mark.pytorch
def test_the_norm_follows_a_model_that_changes_between_steps():
    import torch

    def loss_fn(model, share):
        return sum(each.square().sum() for each in model.parameters()) / 2

    def add_a_parameter():
        model[0].extra = torch.nn.Parameter(torch.tensor(3.0))
        updater.optimizer.add_param_group({"params": [model[0].extra]})

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    updater = xb.Updater(model, xb.make_optimizer(model, "sgd", lr=0.1), loss_fn)
    for change in (
        lambda: None,
        lambda: setattr(model[1].weight, "data", torch.ones(3, 5)),
        lambda: model[0].bias.requires_grad_(False),
        lambda: model[0].bias.requires_grad_(True),
        add_a_parameter,
        model.double,
    ):
        change()
        trained = [each.detach().flatten() for each in model.parameters() if each.requires_grad]
        expected = torch.cat(trained).norm().item()
        assert updater.update([0]).grad_norm == pytest.approx(expected, rel=1e-6)


def fickle_graph(world, accum_grad, is_hidden=False):
    """A layer is skipped, or is reached and gets no gradient, as each example says."""
    import torch
    from torch.utils.checkpoint import checkpoint

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(context, x, bias, is_open):
            context.is_open = is_open
            return x + bias

        @staticmethod
        def backward(context, gradient):
            return gradient, gradient.sum(0) if context.is_open else None, None

    def gated(hidden, is_open):
        return Gate.apply(hidden @ model[1].weight, model[1].bias, is_open)

    def loss_fn(model, share):
        total = 0
        for kind in share:
            hidden = model[0](torch.ones(1, 2, dtype=torch.float64))
            if kind != "skipped" and is_hidden:
                hidden = checkpoint(gated, hidden, kind == "open", use_reentrant=True)
            elif kind != "skipped":
                hidden = gated(hidden, kind == "open")
            total = total + hidden.square().mean()
        return total / len(share)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).double()
    optimizer = xb.make_optimizer(model, "adamw", lr=0.1)
    updater = xb.Updater(model, optimizer, loss_fn, world=world)
    kinds = ["open", "shut", "skipped"]
    # With accumulation, the fourth batch is in the step in which DDP rebuilds its buckets.
    pairs = [["open", "open"]] * 3 + [["open", "skipped"]]
    pairs += [[a, b] for a in kinds for b in kinds] + [["shut"], ["open"]]
    list(updater.run(pairs + pairs[::-1], accum_grad=accum_grad))
    return toys.state(model)


@pytest.mark.pytorch
@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize("accum_grad", [1, 2])
def test_parameters_that_begin_to_go_without_a_gradient(open_job, accum_grad, is_hidden):
    expected = fickle_graph(toys.alone("pytorch"), accum_grad)
    for state in open_job("pytorch", 2)(fickle_graph, accum_grad, is_hidden):
        toys.assert_same(state, expected, 1e-12)


def count_collectives(world, kinds, stat):
    import torch

    def loss_fn(model, batch):
        return xb.Loss(toys.square_loss(model, batch), stats={stat: world.rank})

    model = toys.layers("pytorch", *kinds[:2])
    model[-1].train("eval" not in kinds)
    updater = toys.updater(
        world, loss_fn=loss_fn, made=model, sync_batch_norm=None if "eval" in kinds else False
    )
    list(updater.run([SINGLES] * 3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert updater.update(SINGLES, SINGLES, SINGLES).stats == {stat: 0.5}
    names = [event.name for event in profile.events()]
    assert "DistributedDataParallel.forward" in names
    return sorted(name.removeprefix("gloo:") for name in names if name.startswith("gloo:"))


@pytest.mark.pytorch
@pytest.mark.parametrize(
    ("kinds", "sums"), [(["linear"], 1), (["linear", "norm"], 2), (["linear", "norm", "eval"], 1)]
)
@pytest.mark.parametrize("stat", ["a", "a" * 3000], ids=["a short report", "a long one"])
def test_the_collectives_of_a_step_on_three_batches(open_job, kinds, sums, stat):
    expected = ["all_reduce"] * sums + ["recv"] * 2 + ["send"] * 2  # A gather is one of each.
    assert open_job("pytorch", 2)(count_collectives, kinds, stat) == [expected] * 2


def hook_on_a_parameter(world):
    model, seen = toys.model("pytorch", lazy=False), []
    model.rare.bias.register_hook(lambda gradient: seen.append(gradient.shape))
    toys.updater(world, made=model).update(DATA)
    return len(seen)


@pytest.mark.pytorch
def test_a_hook_is_not_called_where_its_parameter_is_unused(open_job):
    assert open_job("pytorch", 2)(hook_on_a_parameter) == [0, 1]


@pytest.mark.chainer
def test_chainers_parallel_updater_runs_each_pass():
    import chainer

    def loss_fn(model, batch):
        callers.append({frame.f_code for frame, _ in traceback.walk_stack(None)})
        return model(batch)

    callers, world = [], xb.World("chainer", (xb.device("cpu"),) * 3)
    toys.updater(world, loss_fn=loss_fn).update(DATA, DATA[:2])
    stock = chainer.training.updaters.ParallelUpdater.update_core.__code__
    assert [stock in each for each in callers] == [True] * 5


def test_a_model_in_evaluation_mode_stays_so_and_gets_one_warning(backend):
    model, mode = toys.layers(backend, "linear", "norm"), contextlib.nullcontext()
    if backend == "pytorch":
        model.eval()
    else:
        mode = xb.pick(backend, chainer="chainer:using_config")("train", False)
    updater = toys.updater(toys.alone(backend), loss_fn=toys.square_loss, made=model)
    with mode, pytest.warns(UserWarning, match="evaluation mode") as said:
        list(updater.run([SINGLES] * 3))
    assert len(said) == 1 and not toys.state(model)["1.running_mean"].any()


@pytest.mark.chainer
def test_an_optimizer_whose_rules_another_has_replaced_is_refused():
    first = toys.updater(toys.alone("chainer"))
    xb.make_optimizer(first.model, "sgd", lr=100)
    with pytest.raises(ValueError, match="Another optimizer was set up"):
        first.update(DATA)


@pytest.mark.pytorch
def test_a_group_that_is_added_later_keeps_its_ratio():
    import torch

    model = toys.model("pytorch", lazy=False)
    optimizer = torch.optim.SGD(model.first.parameters(), lr=2.0)
    updater = xb.Updater(
        model, optimizer, toys.loss_fn, collate=toys.collate, schedule=lambda _: 0.25
    )
    updater.update(DATA)
    optimizer.add_param_group({"params": model.head.parameters(), "lr": 1.0})
    list(updater.run([DATA] * 2))
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.125]
