"""A resumed run is the unbroken one: bit for bit where nothing changes, else to 1e-6."""

import numpy as np
import pytest
from builders.layers import OTHER, W, assert_same_state, container, inputs, linear, total
from training_runs import (
    EXAMPLES,
    OPTIMIZERS,
    RUNS,
    make_job,
    on_two_devices,
    resumed,
    train,
    unbroken,
)

import xbackend as xb
from xbackend._checkpoints.convert import counterparts
from xbackend.errors import ArgumentError, SettingsWarning, StateError

pytestmark = pytest.mark.filterwarnings("error::xbackend.errors.SettingsWarning")


def both_ways(test):
    return pytest.mark.chainer(pytest.mark.pytorch(pytest.mark.parametrize("origin", OTHER)(test)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def assert_identical(expected, actual):
    assert len(expected[0]) >= 3
    assert actual[0] == expected[0]
    assert_same_state(expected[1], actual[1])


def values(state):
    """Every value, sorted, which is the same on both backends."""
    return np.sort(np.concatenate([array.ravel() for array in state.values()]))


def assert_close(expected, actual):
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6)
    np.testing.assert_allclose(values(actual[1]), values(expected[1]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("stop", [0, 4, 6], ids=["start", "epoch's last batch", "mid-epoch"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_bit_identical_with_dropout_and_batch_norm(backend, optimizer, stop, path):
    expected = unbroken(path, backend, optimizer, noisy=True, stop=stop)
    assert_identical(expected, resumed(path, backend, optimizer, noisy=True))


def test_two_devices_resume_exactly_and_trade_files_with_one(backend, open_job, tmp_path):
    from_one = unbroken(tmp_path / "one", backend)
    results = open_job(backend, 2)(on_two_devices, tmp_path)[0]
    assert_identical(*results["noisy"])
    assert_close(from_one, results["from one"])
    assert_close(results["from two"], resumed(tmp_path / "two", backend))
    written = {"one", "two", "noisy", "rank 0 alone", "model of rank 0"}
    assert {file.name for file in tmp_path.iterdir()} == written


def test_loading_rewinds_a_running_updater(backend, path):
    updater, batches = make_job(backend, noisy=True)
    results = []
    xb.save(path, updater, batches=batches)
    for _ in range(2):
        results.append((train(updater, batches, 5), xb.get_state(updater.model)))
        xb.load(path, updater, batches=batches)
    assert_identical(*results)


@both_ways
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_moments_and_batches_cross_backends(origin, optimizer, path):
    options = {"schedule": lambda optimizer: xb.noam(64, 3)}
    expected = unbroken(path, origin, optimizer, **options)
    assert_close(expected, resumed(path, OTHER[origin], optimizer, **options))


@both_ways
def test_an_lstm_cell_crosses_with_its_moments(origin, path):
    """One step is alike, but for the two biases, which both take the one bias's step."""
    stopped, batches = make_job(origin, cell=True)
    train(stopped, batches, 3)
    xb.save(path, stopped, batches=batches)
    going_on, its_batches = make_job(OTHER[origin], 1, cell=True)
    xb.load(path, going_on, batches=its_batches)
    moves = {}
    for updater, data in [(stopped, batches), (going_on, its_batches)]:
        before = xb.get_state(updater.model)
        train(updater, data, 4)
        moves |= {name: v - before[name] for name, v in xb.get_state(updater.model).items()}
    pairs = {"weight_ih": "upward.W", "weight_hh": "lateral.W"}
    for ours, theirs in {**pairs, "bias_ih": "upward.b", "bias_hh": "upward.b"}.items():
        first, second = (np.sort(moves[f"rnn.{name}"].ravel()) for name in (ours, theirs))
        np.testing.assert_allclose(first, second, rtol=1e-6)


@pytest.mark.pytorch
@pytest.mark.parametrize(
    "name", ["Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_pytorchs_own_optimizers(name, path):
    import torch

    def optimizer(model):
        groups = [
            {"params": model.rnn.parameters(), "lr": 0.02},
            {"params": model.out.parameters()},
        ]
        return getattr(torch.optim, name)(groups, lr=0.01)

    assert_identical(*(run(path, "pytorch", optimizer) for run in RUNS))


SCHEDULERS = {
    "steps": lambda s, o: s.MultiStepLR(o, [2, 8, 8]),
    "lambda": lambda s, o: s.LambdaLR(o, lambda step: 0.9**step),
    "one cycle": lambda s, o: s.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle),
    "sequence": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.CosineAnnealingLR(o, 9)], [8]),
}


@pytest.mark.pytorch
@pytest.mark.parametrize("name", SCHEDULERS)
def test_pytorchs_own_schedulers(name, path):
    from torch.optim import lr_scheduler

    def schedule(optimizer):
        return SCHEDULERS[name](lr_scheduler, optimizer)

    assert_identical(*(run(path, "pytorch", schedule=schedule) for run in RUNS))


@pytest.mark.chainer
@pytest.mark.parametrize(
    "name", ["AdaBound", "AdaDelta", "Adam", "MomentumSGD", "MSVAG", "RMSpropGraves", "SMORMS3"]
)
def test_chainers_own_optimizers(name, path):
    import chainer

    def optimizer(model):
        made = getattr(chainer.optimizers, name)().setup(model)
        model.out.W.update_rule.hyperparam.eps = 1e-2
        return made

    assert_identical(*(run(path, "chainer", optimizer) for run in RUNS))


@pytest.mark.chainer
@pytest.mark.parametrize(
    ("name", "args"),
    [("ExponentialShift", [0.9]), ("InverseShift", [0.1, 1]), ("LinearShift", [(0.1, 0), (2, 12)])],
)
def test_chainers_own_schedulers(name, args, path):
    from chainer.training import extensions

    def schedule(optimizer):
        return getattr(extensions, name)("lr", *args)

    assert_identical(*(run(path, "chainer", schedule=schedule) for run in RUNS))


def simple_updater(model, loss_fn, **options):
    optimizer = xb.make_optimizer(model, "adam", lr=0.1)
    return xb.Updater(model, optimizer, loss_fn, collate=np.stack, **options)


def two_layer_loss(model, x):
    y = model.second(model.first(x))
    return total(y * y) / len(x)


def resume_simple(path, first, second, loss_fn=two_layer_loss, **options):
    batch = list(inputs(4, 3))
    updaters = [simple_updater(model, loss_fn) for model in (first, second)]
    for _ in range(3):
        updaters[0].update(batch)
    xb.save(path, updaters[0])
    xb.load(path, updaters[1], **options)
    expected, actual = ([each.update(batch).loss for _ in range(3)] for each in updaters)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@both_ways
def test_tied_frozen_and_lazy_parameters_cross(origin, path):
    def model(backend, tied):
        first = linear(backend, 3 if tied else None)
        made = container(backend, second=linear(backend), first=first)
        if tied:
            setattr(made.second, W[backend], getattr(made.first, W[backend]))
        xb.freeze(made, "second.bias")
        return made

    for tied in (True, False):
        resume_simple(path, model(origin, tied), model(OTHER[origin], tied))


def test_rename_carries_the_moments(backend, path):
    old = container(backend, a=linear(backend), b=linear(backend))
    new = container(backend, b=linear(backend), a=linear(backend))

    def loss_fn(model, x):
        y = model.b(model.a(x)) if model is old else model.a(model.b(x))
        return total(y * y)

    resume_simple(path, old, new, loss_fn, rename={"a": "b", "b": "a"})


@pytest.mark.chainer
@pytest.mark.pytorch
def test_moments_follow_a_registered_layer_that_only_rearranges(path, monkeypatch):
    import chainer
    import torch

    monkeypatch.setattr(counterparts, "_REGISTERED", [])

    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = torch.nn.Parameter(torch.zeros(4, 3))

        def forward(self, x):
            return x @ self.rows[:3] + self.rows[3]

    def models():
        return (
            container("chainer", first=chainer.links.Linear(3, 3), second=linear("chainer")),
            container("pytorch", first=Packed(), second=linear("pytorch")),
        )

    def pack(arrays):
        return {"rows": np.vstack([arrays["W"].T, arrays["b"]])}

    xb.register_layer(chainer="Linear", pytorch=Packed, to_pytorch=pack)
    resume_simple(path, *models())
    xb.register_layer(
        chainer="Linear", pytorch=Packed, to_pytorch=lambda x: {"rows": 2 * pack(x)["rows"]}
    )
    with pytest.raises(StateError, match=r"more than rearrange.*load\(path, updater.model\)"):
        resume_simple(path, *models())


@pytest.mark.pytorch
def test_the_loss_scale_resumes(path):
    first, second = (
        simple_updater(
            container("pytorch", first=linear("pytorch"), second=linear("pytorch")),
            lambda model, x: two_layer_loss(model, x).float(),
            precision="float16",
        )
        for _ in range(2)
    )
    batch = list(10 * inputs(4, 3))
    assert first.update(batch).skipped
    while first.update(batch).skipped:
        pass
    xb.save(path, first)
    xb.load(path, second)
    assert second.update(batch) == first.update(batch)


@pytest.mark.pytorch
def test_bfloat16_parameters_and_moments_resume_exactly(path):
    first, second = (
        simple_updater(
            container("pytorch", first=linear("pytorch"), second=linear("pytorch")).bfloat16(),
            lambda model, x: two_layer_loss(model, x.bfloat16()),
        )
        for _ in range(2)
    )
    batch = list(inputs(4, 3))
    first.update(batch)
    xb.save(path, first)
    xb.load(path, second)
    assert [second.update(batch) for _ in range(3)] == [first.update(batch) for _ in range(3)]


def native_adam(model):
    if xb.backend_of(model) == "pytorch":
        import torch

        return torch.optim.NAdam(model.parameters())
    import chainer

    return chainer.optimizers.Adam().setup(model)


def native_schedule(optimizer):
    if hasattr(optimizer, "param_groups"):
        import torch

        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    import chainer

    return chainer.training.extensions.ExponentialShift("lr", 0.9)


def assert_refused(path, message, backend, *args, **options):
    updater, batches = make_job(backend, 1, *args, **options)
    with pytest.raises(StateError, match=message):
        xb.load(path, updater, batches=batches)
    untouched = make_job(backend, 1, *args, **options)
    assert train(updater, batches, 3) == train(*untouched, 3)
    return updater


WAY_OUT = r".*load\(path, updater\.model\)"


@both_ways
def test_what_cannot_cross_is_refused_with_the_way_out(origin, path):
    unbroken(path, origin, native_adam)
    message = "Only make_optimizer's algorithms cross" + WAY_OUT
    updater = assert_refused(path, message, OTHER[origin], native_adam)
    assert xb.load(path, updater.model).missing == []
    unbroken(path, origin, schedule=native_schedule)
    message = "scheduler cannot cross" + WAY_OUT
    assert_refused(path, message, OTHER[origin], schedule=native_schedule)


def test_another_optimizer_or_scheduler_is_refused(backend, path):
    unbroken(path, backend, "adam")
    assert_refused(path, "is 'adam', and this one is 'adamw'" + WAY_OUT, backend, "adamw")
    assert_refused(path, "is 'adam', and this one is .*'s own N?Adam", backend, native_adam)
    assert_refused(
        path, "scheduler is none, and this one is Exp", backend, schedule=native_schedule
    )


def test_a_file_that_lacks_a_part_is_refused(backend, path):
    updater, batches = make_job(backend)
    train(updater, batches, 2)
    xb.save(path, updater.model)
    assert_refused(path, "no state of an Updater" + WAY_OUT, backend)
    xb.save(path, updater)
    assert_refused(path, "no position in the batches", backend)
    with pytest.raises(ArgumentError, match="resumes whole"):
        xb.load(path, updater, only="out")


def test_other_batches_are_refused_before_the_weights_change(backend, path):
    unbroken(path, backend)
    updater, _ = make_job(backend, 1)
    before = xb.get_state(updater.model)
    with pytest.raises(StateError, match="other batches"):
        xb.load(path, updater, batches=xb.Batches(EXAMPLES, batch_size=5, shuffle=True))
    assert_same_state(before, updater.model)
    assert updater.step == 0


def test_the_files_options_win_and_are_reported(backend, path):
    expected = unbroken(path, backend)
    with pytest.warns(SettingsWarning, match="lr is 0.5 here, 0.01 in the file, whose value is"):
        actual = resumed(path, backend, lambda model: xb.make_optimizer(model, "adam", lr=0.5))
    assert_identical(expected, actual)
    with pytest.warns(SettingsWarning, match="load got no batches="):
        xb.load(path, make_job(backend)[0])


@pytest.mark.pytorch
def test_parameter_groups_are_matched_by_name(path):
    import torch

    def grouped(order, rates=(0.01, 0.03)):
        def optimizer(model):
            pairs = zip(("rnn", "out"), rates, strict=True)
            groups = [{"params": getattr(model, n).parameters(), "lr": lr} for n, lr in pairs]
            return torch.optim.Adam(groups[::order])

        return optimizer

    expected = unbroken(path, "pytorch", grouped(1))
    assert_close(expected, resumed(path, "pytorch", grouped(-1)))
    assert_refused(path, "share a parameter group here", "pytorch")
    with pytest.warns(SettingsWarning, match=r"it does not train out\.weight, out\.bias"):
        resumed(path, "pytorch", lambda model: torch.optim.Adam(model.rnn.parameters(), 0.01))
