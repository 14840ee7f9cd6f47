"""Each layer of the conversion table computes the same outputs and gradients after a load.

The frameworks' own forward and backward passes are the reference; `compare` plays no part.
"""

import numpy as np
import pytest
from builders.layers import OTHER, container, in_float64, inputs, layer, randomised, total, write

import xbackend as xb

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.chainer,
    pytest.mark.pytorch,
    pytest.mark.filterwarnings("error::xbackend.errors.SettingsWarning"),
]


def call(model, x):
    return model(x)


def chainer_stack(model, x):
    from chainer import functions

    states = [None] * model.n_cells
    return functions.stack(model(*states, list(functions.separate(x)))[-1])


def torch_stack(model, x):
    return model(x)[0]


def chainer_cell(model, x):
    if hasattr(model, "reset_state"):
        model.reset_state()
        return [model(x[step]) for step in range(len(x))][-1]
    c = h = None
    for step in range(len(x)):
        c, h = model(c, h, x[step])
    return h


def torch_cell(model, x):
    state = None
    for frame in x:
        state = model(frame, state)
    return state[0]


def case(chainer, pytorch, x, chainer_run=call, pytorch_run=call):
    build = {"chainer": chainer, "pytorch": pytorch}
    return build, {"chainer": chainer_run, "pytorch": pytorch_run}, x


def convolution(rank, transposed):
    theirs = f"{'Deconvolution' if transposed else 'Convolution'}{rank}D"
    ours = f"Conv{'Transpose' if transposed else ''}{rank}d"
    size = (3, 2, 1)[:rank]
    return case(
        lambda links: getattr(links, theirs)(4, 6, size, stride=2, pad=1, dilate=2, groups=2),
        lambda nn: getattr(nn, ours)(4, 6, size, stride=2, padding=1, dilation=2, groups=2),
        inputs(2, 4, *(7, 6, 5)[:rank]),
    )


def stack(theirs, ours, **options):
    return case(
        lambda links: getattr(links, theirs)(3, 4, 5, 0.0),
        lambda nn: getattr(nn, ours)(
            4, 5, 3, batch_first=True, bidirectional="Bi" in theirs, **options
        ),
        inputs(2, 4, 4),
        chainer_stack,
        torch_stack,
    )


IDS = np.array([[0, 1, 2], [4, 1, 0]], np.int32)
CASES = {
    "linear": case(lambda L: L.Linear(3, 3), lambda nn: nn.Linear(3, 3), inputs(2, 3)),
    "linear without bias": case(
        lambda L: L.Linear(3, 2, nobias=True), lambda nn: nn.Linear(3, 2, False), inputs(2, 3)
    ),
    **{f"convolution {rank}": convolution(rank, False) for rank in (1, 2, 3)},
    **{f"deconvolution {rank}": convolution(rank, True) for rank in (1, 2, 3)},
    "convolution N": case(
        lambda L: L.ConvolutionND(1, 2, 3, 3, pad=1),
        lambda nn: nn.Conv1d(2, 3, 3, padding="same"),
        inputs(2, 2, 5),
    ),
    "dilated convolution": case(
        lambda L: L.DilatedConvolution2D(2, 3, 2, dilate=2),
        lambda nn: nn.Conv2d(2, 3, 2, dilation=2, padding="valid"),
        inputs(2, 2, 5, 5),
    ),
    "embedding": case(lambda L: L.EmbedID(5, 3), lambda nn: nn.Embedding(5, 3), IDS),
    "batch norm 1": case(
        lambda L: L.BatchNormalization(3, eps=1e-5), lambda nn: nn.BatchNorm1d(3), inputs(4, 3)
    ),
    "batch norm 2": case(
        lambda L: L.BatchNormalization(3, decay=0.99),
        lambda nn: nn.BatchNorm2d(3, eps=2e-5, momentum=0.01),
        inputs(4, 3, 2, 2),
    ),
    "layer norm": case(
        lambda L: L.LayerNormalization(4, eps=1e-5), lambda nn: nn.LayerNorm(4), inputs(3, 4)
    ),
    "group norm": case(
        lambda L: L.GroupNormalization(2, 4), lambda nn: nn.GroupNorm(2, 4), inputs(3, 4, 5)
    ),
    **{
        name: case(
            lambda L, name=name: getattr(L, name)(3, 5),
            lambda nn: nn.LSTMCell(3, 5),
            inputs(4, 2, 3),
            chainer_cell,
            torch_cell,
        )
        for name in ("LSTM", "StatelessLSTM")
    },
    **{name: stack(name, "LSTM") for name in ("NStepLSTM", "NStepBiLSTM")},
    **{name: stack(name, "GRU") for name in ("NStepGRU", "NStepBiGRU")},
    **{name: stack(name, "RNN") for name in ("NStepRNNTanh", "NStepBiRNNTanh")},
    **{n: stack(n, "RNN", nonlinearity="relu") for n in ("NStepRNNReLU", "NStepBiRNNReLU")},
}


def passes(model, run, x, training):
    """The output, the input's gradient and the parameters' gradients, for a fixed output weight."""
    if xb.backend_of(model) == "pytorch":
        import torch

        model.train(training).zero_grad()
        x = torch.tensor(x, requires_grad=x.dtype.kind == "f")
        y = run(model.layer, x)
        y.backward(torch.tensor(inputs(*y.shape, seed=8)))
    else:
        import chainer

        model.cleargrads()
        x = chainer.Variable(x)
        with chainer.using_config("train", training):
            y = run(model.layer, x)
        y.grad = inputs(*y.shape, seed=8)
        y.backward()
    found = {name: p.grad for name, p in xb.named_parameters(model).items()}
    if type(model.layer).__name__ == "LSTMCell":  # both biases have the one bias's gradient
        del found["layer.bias_hh"]
    # Sorted, so that the check does not lean on the mapping that it checks.
    gradients = np.sort(np.concatenate([xb.to_numpy(g).ravel() for g in found.values()]))
    return xb.to_numpy([y, np.zeros(1) if x.grad is None else x.grad, gradients])


@pytest.mark.parametrize("writer", ["xbackend", "framework"])
@pytest.mark.parametrize("origin", OTHER)
@pytest.mark.parametrize("name", CASES)
def test_same_output_and_gradient(name, origin, writer, tmp_path):
    build, run, x = CASES[name]
    source, target = (
        randomised(container(backend, layer=layer(backend, **build)), seed)
        for seed, backend in enumerate([origin, OTHER[origin]])
    )
    write(tmp_path / "model", source, writer)
    report = xb.load(tmp_path / "model", target)
    assert sorted(report.loaded) == sorted(xb.get_state(target))
    for training in (False, True, False):  # the last sees the statistics that training updated
        expected = passes(source, run[origin], x, training)
        actual = passes(target, run[OTHER[origin]], x, training)
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("name", CASES)
def test_there_and_back_is_exact_and_compare_agrees(name, tmp_path):
    build, run, x = CASES[name]

    x = x.astype(np.float64) if x.dtype.kind == "f" else x
    gain = {
        "chainer": lambda links: links.EmbedID(1, x.shape[-1]),
        "pytorch": lambda nn: nn.Embedding(1, x.shape[-1]),
    }

    def make(backend, seed):
        with in_float64(backend):
            model = container(backend, gain=layer(backend, **gain), layer=layer(backend, **build))
        return randomised(model, seed)

    def loss_fn(model, batch):
        x, index = batch
        if x.dtype != index.dtype:  # a layer below, to which the gradient must get through
            x = model.gain(index)[0] * x
        y = run[xb.backend_of(model)](model.layer, x)
        return total(y * y)

    start, middle, end = make("chainer", 0), make("pytorch", 1), make("chainer", 2)
    for source, target in [(start, middle), (middle, end)]:
        xb.save(tmp_path / "model", source)
        xb.load(tmp_path / "model", target)
        result = xb.compare(source, target, loss_fn, (x, np.zeros(1, np.int32)), tolerance=1e-12)
        assert result.ok, str(result)
    np.testing.assert_equal(xb.get_state(end), xb.get_state(start))
