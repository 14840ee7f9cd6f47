"""An Updater goes on from a snapshot of Chainer's own, as Chainer itself would have."""

import warnings

import numpy as np
import pytest
from builders.layers import container, linear, mean

import xbackend as xb
from xbackend.errors import SettingsWarning, StateError

pytestmark = pytest.mark.chainer

DATA = list(np.random.default_rng(0).normal(size=(4, 3)).astype("f"))
# Chainer's optimizer and its options, ours and its options, and what the load warns of.
PAIRS = [
    ("Adam", {"alpha": 0.01, "eps": 1e-12}, "adam", {"lr": 0.01, "eps": 1e-12}, "adds eps"),
    ("AMSGrad", {"eps": 1e-12}, "adam", {"lr": 1e-3, "amsgrad": True, "eps": 1e-12}, "adds eps"),
    ("AdaDelta", {"eps": 1e-3}, "adadelta", {"lr": 1, "rho": 0.95, "eps": 1e-3}, None),
    ("MomentumSGD", {"lr": 0.05}, "sgd", {"lr": 0.05, "momentum": 0.9}, "taken to be 0.05"),
    ("SGD", {"lr": 0.05}, "sgd", {"lr": 0.05}, None),
]


def make_model(backend):
    return container(backend, first=linear(backend), second=linear(backend))


def loss_fn(model, x):
    return mean((model.second(model.first(x)) - 1) ** 2)


def chainers_run(name, options, out):
    """Six iterations, with a snapshot after each. Returns the last weights."""
    import chainer

    model = make_model("chainer")
    optimizer = getattr(chainer.optimizers, name)(**options).setup(model)
    iterator = chainer.iterators.SerialIterator(DATA, 2, shuffle=False)
    updater = chainer.training.StandardUpdater(
        iterator, optimizer, loss_func=lambda x: loss_fn(model, x)
    )
    trainer = chainer.training.Trainer(updater, (6, "iteration"), str(out))
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(1, "iteration"))
    trainer.run()
    return model.first.W.array


def updater_of(model, optimizer):
    return xb.Updater(model, optimizer, loss_fn, collate=np.stack)


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair[0])
@pytest.mark.parametrize(
    "into", ["chainer", pytest.param("pytorch", marks=pytest.mark.pytorch), "own"]
)
def test_the_run_goes_on(pair, into, tmp_path):
    import chainer

    theirs, their_options, ours, options, warning = pair
    expected = chainers_run(theirs, their_options, tmp_path)
    model = make_model("pytorch" if into == "pytorch" else "chainer")
    if into == "own":
        optimizer, warning = getattr(chainer.optimizers, theirs)(**their_options).setup(model), None
    else:
        optimizer = xb.make_optimizer(model, ours, **options)
    updater, batches = updater_of(model, optimizer), xb.Batches(DATA, batch_size=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xb.load(tmp_path / "snapshot_iter_4", updater, batches=batches)
    assert [warning in str(each.message) for each in caught] == ([True] if warning else [])
    assert (updater.step, batches.epoch) == (4, 2)
    assert [step.step for step in updater.run(batches)] == [5, 6]
    weight = next(
        x for name, x in xb.get_state(model).items() if name.lower().startswith("first.w")
    )
    np.testing.assert_allclose(weight, expected, atol=1e-6)


def test_another_optimizer_is_refused_and_half_an_epoch_is_told(tmp_path):
    chainers_run("AdaDelta", {}, tmp_path)
    model, path = make_model("chainer"), tmp_path / "snapshot_iter_3"
    before = xb.get_state(model)
    with pytest.raises(StateError, match=r"keeps msg, msdx for first\.W, and this adam needs m, v"):
        xb.load(path, updater_of(model, xb.make_optimizer(model, "adam", lr=1)))
    np.testing.assert_equal(xb.get_state(model), before)
    updater = updater_of(model, xb.make_optimizer(model, "adadelta", lr=1))
    with pytest.warns(SettingsWarning, match="inside epoch 1, which starts anew"):
        xb.load(path, updater, batches=xb.Batches(DATA, batch_size=2))
