"""BatchNorm is synchronised by default, also where the replicas take different ways."""

import sys
import warnings

import numpy as np
import pytest
from builders import hybrid, toys
from builders.layers import batch_norm, container, in_float64, linear, mean, randomised, total

import xbackend as xb

DATA = hybrid.examples(12)
ROWS = np.random.default_rng(0).normal(size=(12, 3)) + np.arange(12)[:, None] / 4


def function(backend, name):
    return xb.pick(backend, chainer=f"chainer.functions:{name}", pytorch=f"torch:{name}")


def make_model(backend):
    """The layers run in the order a, b, c, and are defined in another."""
    with in_float64(backend):
        layers = {name: batch_norm(backend) for name in "cba"}
        layers |= {f"before_{name}": linear(backend) for name in "abc"}
    model, generator = container(backend, **layers), np.random.default_rng(1)
    shapes = {k: x.shape for k, x in sorted(toys.state(model).items()) if k[-4:] in "ight bias"}
    xb.set_state(model, {k: generator.normal(size=x) for k, x in shapes.items()}, strict=False)
    return model


def block(model, name, x):
    tanh = function(xb.backend_of(model), "tanh")
    return x + tanh(getattr(model, name)(getattr(model, f"before_{name}")(x)))


def in_a_loop(model, x, way):
    for name in way:
        x = block(model, name, x)
    return x


def in_branches(model, x, way):
    if "a" in way:
        x = block(model, "a", x)
    if "b" in way:
        x = block(model, "b", x)
    if "c" in way:
        x = block(model, "c", x)
    return x


def take_ways(world, steps, through):
    """Each step has a way for each of three replicas, whose shares are 4 rows."""

    def loss_fn(model, share):
        rows, way = xb.asarray(ROWS[[at for at, _ in share]], like=model), share[0][1]
        return mean((through(model, model.before_a(rows), way) - 1) ** 2)

    updater = toys.updater(world, "sgd", loss_fn, None, make_model(world.backend))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for ways in steps:
            updater.update([(at, ways[at // 4]) for at in range(4 * len(ways))])
    return toys.state(updater.model), [str(each.message) for each in said]


def plain_ways(steps, meetings=None):
    """PyTorch alone, with each layer run on the rows of all the shares that reach it."""
    import torch

    model = make_model("pytorch")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index, ways in enumerate(steps):
        shares = list(model.before_a(torch.tensor(ROWS[: 4 * len(ways)])).split(4))
        usual = [(name, [at for at, way in enumerate(ways) if name in way]) for name in "abc"]
        for name, members in (meetings or {}).get(index, usual):
            outputs = members and block(model, name, torch.cat([shares[at] for at in members]))
            for place, at in enumerate(members):
                shares[at] = outputs[4 * place : 4 * place + 4]
        optimizer.zero_grad()
        (torch.cat(shares) - 1).square().mean().backward()
        optimizer.step()
    return toys.state(model)


def assert_trained_as(results, expected, backend):
    for state, _ in results:
        names = [name for name in expected if backend == "pytorch" or "tracked" not in name]
        toys.assert_same(*({name: x[name] for name in names} for x in (state, expected)), 1e-10)


@pytest.mark.pytorch
def test_a_layer_normalises_over_the_replicas_that_reach_it(backend, open_job):
    generator = np.random.default_rng(0)
    steps = [["abc", "c", "bc"], ["", "", "b"], ["", "", ""], ["ac", "b", ""]] + [
        ["".join(name for name in "abc" if generator.random() < 0.6) for _ in range(3)]
        for _ in range(12)
    ]
    results = open_job(backend, 3)(take_ways, steps, in_branches)
    assert_trained_as(results, plain_ways(steps), backend)
    assert not any(said for _, said in results)


@pytest.mark.pytorch
def test_an_order_that_no_pass_has_shown_is_learnt_with_a_warning(pair):
    steps = [["ab", "b"], ["ab", "b"]]
    results = pair(take_ways, steps, in_a_loop)
    first = [("a", [0]), ("b", [0, 1])]
    if is_misled := any(said for _, said in results):
        first = [("b", [1]), ("a", [0]), ("b", [0])]
        assert "b normalised the replicas in two groups" in results[0][1][0]
    assert is_misled == (pair.backend == "pytorch")  # Chainer lists its links by name.
    assert_trained_as(results, plain_ways(steps, {0: first}), pair.backend)


@pytest.mark.pytorch
def test_loops_of_different_lengths_meet_again_after_them(pair):
    steps = [["ababc", "abc"]]
    meetings = [("a", [0, 1]), ("b", [0, 1]), ("a", [0]), ("b", [0]), ("c", [0, 1])]
    results = pair(take_ways, steps, in_a_loop)
    assert_trained_as(results, plain_ways(steps, {0: meetings}), pair.backend)


def gradient(loss, x):
    if xb.backend_of(x) == "pytorch":
        return xb.pick("pytorch", pytorch="torch.autograd:grad")(loss, x, create_graph=True)[0]
    return xb.pick("chainer", chainer="chainer:grad")([loss], [x], enable_double_backprop=True)[0]


def recomputed(backend, kind, part, x):
    if backend == "chainer":
        return function(backend, "forget")(part, x)
    checkpoint = xb.pick(backend, pytorch="torch.utils.checkpoint:checkpoint")
    return checkpoint(part, x, use_reentrant=kind == "reentrant")


def unusual_pass(world, kind):
    def loss_fn(model, rows):
        x = model.before_a(rows)
        if kind == "a penalty on the gradient":
            return mean(gradient(total(in_a_loop(model, x, "ab") ** 2), x) ** 2)
        if kind == "an unused output":
            block(model, "b", x)
            return mean(block(model, "a", x) ** 2)
        return mean(recomputed(world.backend, kind, lambda x: in_a_loop(model, x, "aba"), x) ** 2)

    model = make_model(world.backend)
    options = {"lr": 1e-3, "weight_decay": 1}
    updater = toys.updater(world, "sgd", loss_fn, np.stack, model, options)
    list(updater.run([list(ROWS[:7]), list(ROWS[7:])]))
    return toys.state(model)


@pytest.mark.parametrize(
    "kind", ["a penalty on the gradient", "an unused output", "reentrant", "a checkpoint"]
)
def test_passes_that_go_through_a_layer_in_unusual_ways(pair, kind):
    for state in pair(unusual_pass, kind):
        toys.assert_same(state, unusual_pass(toys.alone(pair.backend), kind), 1e-10)


def weightless_in_a_checkpoint(world):
    def loss_fn(model, rows):
        mask = (rows[:, :1] == ROWS[0, 0]) * 1.0
        x = recomputed(world.backend, "reentrant", model.a, model.before_a(rows))
        with np.errstate(all="ignore"):
            return xb.Loss(total(x**3 * mask) / mask.sum(), weight=mask.sum())

    updater = toys.updater(world, "sgd", loss_fn, np.stack, make_model(world.backend))
    try:
        updater.update(list(ROWS))
    except xb.XBackendError as error:
        return str(error)
    return toys.state(updater.model)


def test_a_share_of_weight_0_in_a_reentrant_checkpoint(backend, open_job):
    for result in open_job(backend, 2)(weightless_in_a_checkpoint):
        if backend == "chainer":
            assert "Take the layer out of the checkpoint" in result
        else:
            toys.assert_same(result, weightless_in_a_checkpoint(toys.alone(backend)), 1e-12)


def skip_a_whole_batch_late(world):
    def loss_fn(model, rows):
        loss = mean(block(model, "a", rows) ** 2)
        if rows[0, 0] in ROWS[4:8, 0].tolist():
            raise xb.SkipBatch
        return loss

    updater = toys.updater(world, "sgd", loss_fn, np.stack, make_model(world.backend))
    step = updater.update(*(list(ROWS[start : start + 4]) for start in (0, 4, 8)))
    return step.weight, step.skipped, toys.state(updater.model)


def test_a_batch_that_all_replicas_skip_late_is_taken_out(pair):
    for weight, skipped, state in pair(skip_a_whole_batch_late):
        assert (weight, skipped) == (8, False)
        toys.assert_same(state, skip_a_whole_batch_late(toys.alone(pair.backend))[2], 1e-12)


def unreachable(world):
    if world.backend == "pytorch":
        import torch

        if not hasattr(torch.jit, "script"):
            return
        norm = torch.jit.script(batch_norm("pytorch"))
    else:
        norm = xb.pick("chainer", chainer="chainer.links:BatchRenormalization")(3)
    calls, model = [], container(world.backend, norm=norm)

    def update(**options):
        def loss_fn(model, batch):
            return calls.append(1) or mean(model.norm(batch["x"]) ** 3)

        updater = toys.updater(world, loss_fn=loss_fn, made=model, **options)
        return updater.update(toys.examples(6, dtype="float32"))

    with pytest.raises(ValueError, match=r"but norm is .*shares=N.*sync_batch_norm=False"):
        update()
    assert not calls and update(shares=2).step == update(sync_batch_norm=False).step == 1


def test_a_layer_that_cannot_be_reached_is_refused_with_two_ways_round(pair):
    pair(unreachable)


def compiled(world):
    import torch

    graphs = []

    def update(**options):
        torch.compiler.reset()
        model = randomised(toys.layers("pytorch", "linear", "norm", "linear"), 0)
        given = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph, **options)
        updater, counts = toys.updater(world, loss_fn=toys.square_loss, made=given), []
        for _ in updater.run([toys.examples(8, dtype="float32")] * 4):
            counts.append(len(graphs))
        assert counts[1] == counts[-1]
        return toys.state(model)

    if world.size > 1:
        with pytest.raises(ValueError, match="without fullgraph=True"):
            update(fullgraph=True)
    return update()


@pytest.mark.pytorch
def test_a_compiled_model_is_not_compiled_again_and_one_graph_is_refused(open_job):
    for state in open_job("pytorch", 2)(compiled):
        toys.assert_same(state, compiled(toys.alone("pytorch")), 1e-5)


def refuse_pytorchs_own(world):
    import torch

    updater = toys.updater(world, made=torch.nn.SyncBatchNorm(3), shares=2)
    with pytest.raises(ValueError, match="Use a plain BatchNorm"):
        updater.update(DATA, collated=True)


@pytest.mark.pytorch
def test_a_layer_that_synchronises_itself_is_refused_with_shares(open_job):
    open_job("pytorch", 2)(refuse_pytorchs_own)


@pytest.mark.chainer
def test_chainers_threads_give_one_result():
    world, interval = xb.World("chainer", (xb.device("cpu"),) * 3), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        toys.assert_all_same([take_ways(world, [["abc"] * 3] * 5, in_a_loop)[0] for _ in range(4)])
    finally:
        sys.setswitchinterval(interval)


def sharded_and_noisy(world):
    def collate(share):
        masks.append(np.random.rand())
        return hybrid.collate(share)

    def loss_fn(model, batch):
        loss = hybrid.loss_fn(model, batch)
        masks.append(np.random.rand())
        return loss

    results = []
    for is_synchronized in (False, True):
        masks = []
        xb.seed(0)
        updater = hybrid.updater(
            world, True, loss_fn, collate=collate, sync_batch_norm=is_synchronized
        )
        own = [DATA[:4], DATA[4:6], DATA[6:9]][: 3 - 2 * world.rank]
        results.append(([step.weight for step in updater.run(own, sharded=True)], sorted(masks)))
    return results


def test_synchronising_changes_no_draw_and_outlasts_a_rank_that_has_run_out(pair):
    for plain, synchronized in pair(sharded_and_noisy):
        assert plain == synchronized and len(plain[0]) == 3


def unusual_layers(world):
    import torch
    from torch import nn

    class Activated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 2, 2),
        Activated(2, momentum=None),
        nn.BatchNorm2d(2, affine=False, track_running_stats=False),
        nn.Flatten(),
        nn.LazyBatchNorm1d(),
        nn.Linear(12, 2),
        nn.SyncBatchNorm(2) if world.size > 1 else nn.BatchNorm1d(2),
    ).double()
    updater = toys.updater(
        world,
        loss_fn=lambda model, batch: model(batch["x"][:, None]).sin().mean(),
        collate=hybrid.collate,
        made=model,
    )
    list(updater.run([DATA[:2], DATA[2:5], DATA[5:]]))
    assert not any("forward" in vars(layer) for layer in model)
    return toys.state(model)


@pytest.mark.pytorch
def test_subclasses_and_options_of_pytorchs_batch_norm(open_job):
    for state in open_job("pytorch", 3)(unusual_layers):
        toys.assert_same(state, unusual_layers(toys.alone("pytorch")), 1e-9)
