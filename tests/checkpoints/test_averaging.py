import tracemalloc

import numpy as np
import pytest
from builders.layers import (
    OTHER,
    W,
    assert_same_function,
    batch_norm,
    container,
    inputs,
    layer,
    linear,
    network,
    randomised,
    sequential,
    write,
)
from safetensors.numpy import load_file, save_file
from training_runs import make_job, train

import xbackend as xb
from xbackend._checkpoints.convert import counterparts
from xbackend.errors import ArgumentError, CheckpointError, SettingsWarning, StateError


def written(folder, models, writer="xbackend"):
    for index, model in enumerate(models):
        write(folder / str(index), model, writer)
    return [folder / str(index) for index in range(len(models))]


def mean_state(models):
    states = [xb.get_state(model) for model in models]
    return {
        name: last if last.dtype.kind == "i" else np.mean([each[name] for each in states], 0, "f8")
        for name, last in states[-1].items()
    }


@pytest.mark.parametrize("writer", ["xbackend", "framework"])
def test_floats_are_averaged_and_integers_are_the_last_files(backend, writer, tmp_path):
    def make(seed):
        layers = sequential(backend, *(linear(backend) for _ in range(3)))
        return randomised(container(backend, net=network(backend), layers=layers), seed)

    models, result = [make(seed) for seed in range(3)], make(9)
    xb.average_checkpoints(iter(written(tmp_path, models, writer)), tmp_path / "mean")
    xb.load(tmp_path / "mean", result)
    for name, array in xb.get_state(result).items():
        np.testing.assert_array_equal(array, mean_state(models)[name].astype(array.dtype))


def both_ways(test):
    return pytest.mark.chainer(pytest.mark.pytorch(pytest.mark.parametrize("origin", OTHER)(test)))


@both_ways
def test_the_mean_converts(origin, tmp_path):
    models = [network(origin, seed) for seed in range(2)]
    expected, other = network(origin), network(OTHER[origin])
    xb.set_state(expected, mean_state(models))
    xb.average_checkpoints(written(tmp_path, models), tmp_path / "mean")
    xb.load(tmp_path / "mean", other)
    assert_same_function(expected, other)


def varied(backend, seed):
    """Layers that convert by name, by stacking gates, and by reordering rows and adding biases."""
    model = container(
        backend,
        net=network(backend),
        layers=sequential(backend, linear(backend), linear(backend)),
        stack=layer(
            backend,
            chainer=lambda links: links.NStepBiGRU(2, 2, 3, 0.0),
            pytorch=lambda nn: nn.GRU(2, 3, 2, bidirectional=True),
        ),
        cell=layer(
            backend, chainer=lambda links: links.LSTM(2, 3), pytorch=lambda nn: nn.LSTMCell(2, 3)
        ),
    )
    setattr(model.layers[2], W[backend], getattr(model.layers[0], W[backend]))
    for part in (model.net, model.layers[0], model.layers[2], model.stack, model.cell):
        randomised(part, seed)
    return model


@both_ways
@pytest.mark.filterwarnings("error::xbackend.errors.SettingsWarning")
def test_files_of_both_backends_average_as_if_each_were_loaded_first(origin, tmp_path):
    backends = [origin, OTHER[origin], origin, OTHER[origin]]
    paths = written(tmp_path, [varied(each, seed) for seed, each in enumerate(backends)])
    loaded = [varied(backends[-1], 9) for _ in paths]
    for path, model in zip(paths, loaded, strict=True):
        xb.load(path, model)
    xb.average_checkpoints(paths, tmp_path / "mean")
    xb.load(tmp_path / "mean", result := varied(backends[-1], 9))
    expected = mean_state(loaded)
    for name, array in xb.get_state(result).items():
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=2e-7, err_msg=name)
    assert len(load_file(tmp_path / "mean")) == len(expected) - 1  # One weight is still tied.


@both_ways
def test_a_registered_pair_converts_in_an_average(origin, tmp_path, monkeypatch):
    monkeypatch.setattr(counterparts, "_REGISTERED", [])
    models = {
        "chainer": layer("chainer", chainer=lambda links: links.EmbedID(2, 3), pytorch=None),
        "pytorch": layer("pytorch", chainer=None, pytorch=lambda nn: nn.Linear(2, 3, bias=False)),
    }
    paths = written(tmp_path, [models[origin], last := models[OTHER[origin]]])
    with pytest.raises(StateError, match="no exact twin"):
        xb.average_checkpoints(paths, tmp_path / "mean")
    xb.register_layer(
        chainer="EmbedID",
        pytorch="Linear",
        to_pytorch=lambda arrays: {"weight": arrays["W"].T},
        to_chainer=lambda arrays: {"W": arrays["weight"].T},
    )
    xb.average_checkpoints(paths, tmp_path / "mean")
    (first,), (second,) = xb.get_state(models[origin]).values(), xb.get_state(last).values()
    (mean,) = load_file(tmp_path / "mean").values()
    np.testing.assert_array_equal(mean, (first.T + second) / 2)


@both_ways
def test_files_of_both_backends_are_checked(origin, tmp_path):
    def average(first, last, writer="xbackend"):
        xb.average_checkpoints(written(tmp_path, [first, last], writer), tmp_path / "mean")

    other, one = OTHER[origin], container(origin, a=linear(origin))
    two = container(other, a=linear(other), b=linear(other))
    for pair, message in [
        ((one, two), r"in only one of them: b\."),
        ((two, one), r"in only one of them: b\."),
        ((linear(origin), linear(other, 2, 3)), r"float32 \(3, 3\) and float32 \(3, 2\)"),
        ((one, container(other, a=linear(other)), "framework"), r"load\(path, model\) and then"),
    ]:
        with pytest.raises(StateError, match=message):
            average(*pair)
    assert not (tmp_path / "mean").exists()
    with pytest.warns(SettingsWarning, match="eps is 0.1 and 1e-05"):
        average(batch_norm(origin, eps=0.1), batch_norm(other))


def test_updaters_average_to_a_model_even_over_one_of_them(backend, tmp_path):
    updater, batches = make_job(backend)
    paths, states = [tmp_path / "1", tmp_path / "2"], []
    for step, path in enumerate(paths, 1):
        train(updater, batches, step)
        xb.save(path, updater, batches=batches)
        states.append(xb.get_state(updater.model))
    xb.average_checkpoints(paths, paths[0])
    expected = {name: (states[0][name] + states[1][name]) / 2 for name in states[0]}
    np.testing.assert_equal(load_file(paths[0]), expected)


def test_tied_weights_stay_tied(backend, tmp_path):
    models = [container(backend, a=linear(backend), b=linear(backend)) for _ in range(2)]
    for model in models:
        setattr(model.b, W[backend], getattr(model.a, W[backend]))
    xb.average_checkpoints(written(tmp_path, models), tmp_path / "mean")
    assert len(load_file(tmp_path / "mean")) == 3
    assert len(xb.load(tmp_path / "mean", models[0]).loaded) == 4


@pytest.mark.pytorch
def test_bfloat16_rounds_as_pytorch_does_and_wrappers_are_ignored(tmp_path):
    import torch
    from safetensors.torch import load_file

    models = [randomised(linear("pytorch", 40, 40), seed).bfloat16() for seed in range(2)]
    paths = written(tmp_path, [torch.nn.DataParallel(models[0]), models[1]], "framework")
    xb.average_checkpoints(paths, tmp_path / "mean")
    expected = ((models[0].weight.double() + models[1].weight.double()) / 2).bfloat16()
    assert torch.equal(load_file(tmp_path / "mean")["weight"], expected)


def test_float16_does_not_overflow(tmp_path):
    save_file({"w": np.full(2, 60000, np.float16)}, tmp_path / "big")
    xb.average_checkpoints([tmp_path / "big"] * 3, tmp_path / "mean")
    assert load_file(tmp_path / "mean")["w"].tolist() == [60000, 60000]


def test_less_than_one_model_is_in_memory(tmp_path):
    save_file({f"w{index}": inputs(100_000) for index in range(10)}, tmp_path / "model")
    tracemalloc.start()
    try:
        xb.average_checkpoints([tmp_path / "model"] * 8, tmp_path / "mean")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 400_000 < peak < (tmp_path / "model").stat().st_size


def test_files_that_do_not_fit_write_nothing(backend, tmp_path):
    out = tmp_path / "mean"
    for models, message in [
        ([linear(backend), linear(backend, 2, 3)], r"float32 \(3, 3\) and float32 \(3, 2\)"),
        ([linear(backend), network(backend)], "in only one of them"),
    ]:
        with pytest.raises(StateError, match=message):
            xb.average_checkpoints(written(tmp_path, models), out)
    paths = written(tmp_path, [linear(backend), linear(backend)])
    paths[0].write_bytes(paths[0].read_bytes()[:-4] + b"oops")
    with pytest.raises(CheckpointError, match=f"{paths[0]} is corrupt"):
        xb.average_checkpoints(paths, out)
    for bad in ([], paths[0]):
        with pytest.raises(ArgumentError):
            xb.average_checkpoints(bad, out)
    assert sorted(tmp_path.iterdir()) == paths
