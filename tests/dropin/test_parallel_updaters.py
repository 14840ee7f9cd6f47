"""The drop-ins for Chainer's data-parallel updaters, against its StandardUpdater on one device."""

import numpy as np
import pytest

import xbackend as xb
from xbackend.errors import ArgumentError

pytestmark = pytest.mark.chainer

_generator = np.random.default_rng(0)
DATA = [(_generator.normal(size=3).astype("f"), np.int32(at % 2)) for at in range(12)]
THREE = {"main": -1, "second": -1, "third": -1}


def classifier(dropout=0.0):
    import chainer
    from chainer import functions, links

    class Net(chainer.Chain):
        def forward(self, x):
            hidden = self.norm(self.first(x))
            chainer.report({"width": 4, "hidden": hidden}, self)
            return self.out(functions.dropout(functions.tanh(hidden), dropout))

    np.random.seed(0)
    first, unused = links.Linear(3, 4, nobias=True), links.Linear(1, 1)
    net = Net(first=first, norm=links.BatchNormalization(4), out=links.Linear(4, 2), unused=unused)
    return links.Classifier(net)


def trainer_of(make, out, model=None, size=5, data=DATA, stop=(6, "iteration"), **options):
    import chainer
    from chainer import training

    model = model or classifier()
    optimizer = chainer.optimizers.Adam(0.01).setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(0.5))
    iterator = chainer.iterators.SerialIterator(data, size, shuffle=False)
    if make is None:
        make, options = training.StandardUpdater, {}
    trainer = training.Trainer(make(iterator, optimizer, **options), stop, str(out))
    keys = "main/loss", "main/accuracy", "validation/main/loss", "second/loss", "main/skipped"
    test = chainer.iterators.SerialIterator(DATA, 6, repeat=False, shuffle=False)
    trainer.extend(training.extensions.Evaluator(test, model))
    trainer.extend(training.extensions.LogReport(keys, trigger=(1, "iteration")))
    trainer.extend(training.extensions.snapshot(), trigger=(3, "iteration"))
    return trainer


def outcome(trainer):
    trainer.run()
    state = xb.get_state(trainer.updater.get_optimizer("main").target)
    return state, trainer.get_extension("LogReport").log


def assert_close(state, expected):
    for name in expected:
        np.testing.assert_allclose(state[name], expected[name], atol=2e-6, err_msg=name)


@pytest.fixture
def ours():
    return xb.dropin.chainer_trainer.ParallelUpdater


@pytest.mark.parametrize("size", [5, 3], ids=["ragged", "an empty share"])
def test_four_devices_train_and_report_as_one_does(ours, size, tmp_path):
    from chainer import Variable
    from chainer.training import extensions

    expected, expected_log = outcome(trainer_of(None, tmp_path, size=size))
    trainer = trainer_of(ours, tmp_path, size=size, devices={**THREE, "fourth": -1})
    trainer.extend(extensions.DumpGraph("main/loss"))
    state, log = outcome(trainer)
    assert_close(state, expected)
    for record, theirs in zip(log, expected_log, strict=True):
        del theirs["elapsed_time"]
        assert {key: record[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
        assert record["second/loss"] == record["main/loss"]
    assert "SoftmaxCrossEntropy" in (tmp_path / "cg.dot").read_text()
    seen = trainer.observation
    assert isinstance(seen["main/loss"], Variable) and seen["main/predictor/width"] == 4
    assert seen["main/predictor/hidden"].shape[1] == 4
    assert trainer.updater.get_optimizer("main").epoch == 6 * size // 12


def test_a_step_that_is_not_finite_is_skipped(ours, tmp_path):
    spoilt = [(np.full(3, np.nan, "f"), np.int32(0)), *DATA[1:]]
    state, log = outcome(trainer_of(ours, tmp_path, size=4, data=spoilt, devices=THREE))
    assert [each["main/skipped"] for each in log] == [1, 0, 0] * 2
    assert all(np.isfinite(each).all() for each in state.values())


def test_snapshots_pass_to_and_from_chainers_own_updater(ours, tmp_path):
    from chainer import serializers
    from chainer.training import ParallelUpdater

    expected, _ = outcome(trainer_of(None, tmp_path))
    stock, drop_in = (ParallelUpdater, {"main": -1}), (ours, THREE)
    for (first, devices), (second, others) in (stock, drop_in), (drop_in, stock):
        trainer_of(first, tmp_path, stop=(3, "iteration"), devices=devices).run()
        resumed = trainer_of(second, tmp_path, devices=others)
        serializers.load_npz(tmp_path / "snapshot_iter_3", resumed)
        state, log = outcome(resumed)
        assert_close(state, expected)
        assert len(log) == 6


def test_a_resumed_run_repeats_its_dropout(ours, tmp_path):
    from chainer import serializers

    expected, _ = outcome(trainer_of(ours, tmp_path, classifier(dropout=0.5), devices=THREE))
    xb.seed(7)
    resumed = trainer_of(ours, tmp_path, classifier(dropout=0.5), devices=THREE)
    serializers.load_npz(tmp_path / "snapshot_iter_3", resumed)
    np.testing.assert_equal(outcome(resumed)[0], expected)


@pytest.mark.parametrize("kind", ["method", "function", "models", "loss_scale", "converter"])
def test_the_other_arguments(ours, kind, tmp_path):
    from chainer.dataset import concat_examples

    def converter(batch, device):
        assert device == -1
        return dict(zip("xt", concat_examples(batch), strict=True))

    expected, _ = outcome(trainer_of(None, tmp_path))
    model, copy = classifier(), classifier()
    options = {
        "method": {"loss_func": model.forward},
        "function": {"loss_func": lambda x, t: model(x, t)},
        "models": {"models": {"main": model, "second": copy}},
        "loss_scale": {"loss_scale": 64},
        "converter": {"converter": converter},
    }[kind]
    model.label_key = "t" if kind == "converter" else -1
    trainer = trainer_of(ours, tmp_path, model, devices=THREE, **options)
    if kind == "converter":
        trainer.get_extension("validation").converter = lambda batch, _: converter(batch, -1)
    assert_close(outcome(trainer)[0], expected)
    if kind == "models":
        np.testing.assert_array_equal(copy.predictor.out.W.array, model.predictor.out.W.array)


def test_a_subclass_passes_options_on(ours, tmp_path):
    apart = type("Apart", (ours,), {"options": {"shares": 2}})
    one, two = (
        outcome(trainer_of(apart, tmp_path, classifier(dropout=0.5), size=6, devices=devices))[0]
        for devices in ({"main": -1}, {"main": -1, "second": -1})
    )
    np.testing.assert_equal(one, two)


def with_iterators(iterator, optimizer, **options):
    """Of unequal batches, which together are those of `iterator` for a size of 6."""
    import chainer

    parts = [DATA[:4] + DATA[6:10], DATA[4:6] + DATA[10:]]
    iterators = [chainer.iterators.SerialIterator(x, len(x) // 2, shuffle=False) for x in parts]
    return xb.dropin.chainer_trainer.MultiprocessParallelUpdater(iterators, optimizer, **options)


def test_an_iterator_for_each_device(tmp_path):
    from chainer import serializers

    expected, _ = outcome(trainer_of(None, tmp_path, size=6))
    assert_close(outcome(trainer_of(with_iterators, tmp_path, devices=[-1, -1]))[0], expected)
    resumed = trainer_of(with_iterators, tmp_path, devices={"second": -1, "main": -1})
    serializers.load_npz(tmp_path / "snapshot_iter_3", resumed)
    assert_close(outcome(resumed)[0], expected)

    trainer_of(None, tmp_path, size=6, stop=(3, "iteration")).run()
    from_stock = trainer_of(with_iterators, tmp_path, devices=[-1, -1])
    serializers.load_npz(tmp_path / "snapshot_iter_3", from_stock)
    assert from_stock.updater.iteration == 3


def torch_classifier():
    import torch

    class Classifier(torch.nn.Linear):
        def forward(self, x, t):
            return torch.nn.functional.cross_entropy(super().forward(x), t.long())

    torch.manual_seed(0)
    model = Classifier(3, 2)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def train_pytorch(world, kind, out, resume=None):
    import chainer

    model, optimizer = torch_classifier()
    if kind == "iterators":
        optimizer.target = model
        updater = with_iterators(None, optimizer)
    else:
        iterator = chainer.iterators.SerialIterator(DATA, 6, shuffle=False)
        updater = xb.dropin.chainer_trainer.ParallelUpdater(
            iterator, optimizer, models={"main": model}
        )
    trainer = chainer.training.Trainer(updater, (6, "iteration"), str(out / str(world.rank)))
    trainer.extend(updater.evaluator([DATA]))
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(3, "iteration"))
    if resume:
        chainer.serializers.load_npz(resume, trainer)
    trainer.run()
    return xb.get_state(model), trainer.observation["validation/main/loss"]


@pytest.mark.pytorch
@pytest.mark.parametrize("kind", ["iterator", "iterators"])
def test_a_pytorch_model_trains_on_two_ranks_and_resumes(open_job, kind, tmp_path):
    import torch

    model, optimizer = torch_classifier()
    x, t = map(torch.tensor, map(np.stack, zip(*DATA, strict=True)))
    for half in [slice(6), slice(6, 12)] * 3:
        optimizer.zero_grad()
        model(x[half], t[half]).backward()
        optimizer.step()
    job = open_job("pytorch", 2)
    for resume in None, tmp_path / "0" / "snapshot_iter_3":
        for state, loss in job(train_pytorch, kind, tmp_path, resume):
            assert_close(state, xb.get_state(model))
            assert loss == pytest.approx(model(x, t).item())


def train_chainer(world, out):
    make = xb.dropin.chainer_trainer.ParallelUpdater
    return outcome(trainer_of(make, out / str(world.rank), devices=THREE))[0]


def test_inside_launch_the_jobs_devices_are_used(open_job, tmp_path):
    for state in open_job("chainer", 2, "mpi")(train_chainer, tmp_path):
        assert_close(state, outcome(trainer_of(None, tmp_path))[0])


@pytest.mark.pytorch
def test_mistakes(ours, tmp_path):
    _, optimizer = torch_classifier()
    with pytest.raises(ArgumentError, match=r"Set `optimizer\.target = model`"):
        ours(None, optimizer, devices=THREE)
    with pytest.raises(ArgumentError, match="Name one of them 'main'"):
        trainer_of(ours, tmp_path, devices={"first": -1})
    with pytest.raises(ArgumentError, match="No devices"):
        trainer_of(ours, tmp_path)


def test_a_snapshot_keeps_the_state_of_the_options(ours, tmp_path):
    from chainer import serializers
    from chainer.training import extensions

    def trainer():
        options = {"schedule": extensions.ExponentialShift("alpha", 0.5)}
        return trainer_of(type("Own", (ours,), {"options": options}), tmp_path, devices=THREE)

    expected, resumed = outcome(trainer())[0], trainer()
    serializers.load_npz(tmp_path / "snapshot_iter_3", resumed)
    np.testing.assert_equal(outcome(resumed)[0], expected)
