"""Whole models across backends: containers, renaming, refusals, settings and users' layers."""

import numpy as np
import pytest
from builders.layers import (
    OTHER,
    W,
    assert_same_function,
    assert_same_state,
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

import xbackend as xb
from xbackend._checkpoints.convert import counterparts
from xbackend.errors import ArgumentError, SettingsWarning, StateError

pytestmark = [
    pytest.mark.chainer,
    pytest.mark.pytorch,
    pytest.mark.filterwarnings("error::xbackend.errors.SettingsWarning"),
]
both_ways = pytest.mark.parametrize("origin", OTHER)


@pytest.fixture
def carry(tmp_path, monkeypatch):
    monkeypatch.setattr(counterparts, "_REGISTERED", [])

    def carry(source, target, writer="xbackend", **options):
        write(tmp_path / "model", source, writer)
        return xb.load(tmp_path / "model", target, **options)

    return carry


def pair(origin, **builders):
    return [container(each, part=layer(each, **builders)) for each in (origin, OTHER[origin])]


def call_part(model, x):
    return model.part(x)


def nested_model(backend, seed):
    import chainer
    import torch

    blocks = [sequential(backend, *(linear(backend) for _ in range(3))) for _ in range(2)]
    scale = np.ones(3, np.float32)
    if backend == "pytorch":
        parts = torch.nn.ModuleList(blocks), torch.nn.Parameter(torch.tensor(scale))
    else:
        parts = chainer.ChainList(*blocks), chainer.Parameter(scale)
    return randomised(container(backend, blocks=parts[0], scale=parts[1]), seed)


def run_nested(model, x):
    return model.blocks[1](model.blocks[0](x)) * model.scale


@both_ways
def test_lists_sequentials_and_bare_parameters(origin, carry):
    source, target = nested_model(origin, 0), nested_model(OTHER[origin], 1)
    carry(source, target)
    assert_same_function(source, target, run_nested, inputs(4, 3))


@pytest.mark.parametrize("kind", ["Sequential", "ChainList"])
def test_shapes_tell_an_npz_of_a_sequential_from_one_of_a_list(kind, carry):
    import chainer

    def layers(backend):
        return [linear(backend, size, size + 1) for size in range(2, 7)]

    reference = randomised(sequential("chainer", *layers("chainer")), 0)
    links = [each.copy() for each in reference if isinstance(each, chainer.Link)]
    target = sequential("pytorch", *layers("pytorch"))
    carry(reference if kind == "Sequential" else chainer.ChainList(*links), target, "framework")
    assert_same_function(reference, target, lambda model, x: model(x))


def test_an_npz_whose_list_has_a_link_without_parameters(carry):
    import chainer
    import torch

    source = chainer.ChainList(linear("chainer"), chainer.Link(), linear("chainer"))
    target = torch.nn.ModuleList([linear("pytorch"), torch.nn.ReLU(), linear("pytorch")])
    assert carry(source, target, "framework", strict=False).missing == []
    np.testing.assert_array_equal(xb.to_numpy(target[2].weight), source[2].W.array)


@both_ways
@pytest.mark.parametrize("writer", ["xbackend", "framework"])
def test_rename_moves_whole_layers_by_the_longest_prefix(origin, writer, carry):
    model, target = network(origin), network(OTHER[origin], 1)
    inner = container(origin, enc=model.enc, norm=model.norm, output=model.dec)
    carry(container(origin, net=inner), target, writer, rename={"net.": "", "net.output": "dec"})
    assert_same_function(model, target)


def test_rename_must_select_something_and_keep_names_apart(carry):
    source, target = network("chainer"), network("pytorch")
    with pytest.raises(StateError, match="rename: nothing in the file is under 'en'"):
        carry(source, target, rename={"en": "enc"})
    with pytest.raises(StateError, match=r"has dec\.W twice"):
        carry(source, target, rename={"enc": "dec"})


@both_ways
def test_tied_weights_cross(origin, carry):
    def tied(backend):
        model = container(backend, first=linear(backend), part=linear(backend))
        setattr(model.part, W[backend], getattr(model.first, W[backend]))
        return model

    source, target = tied(origin), tied(OTHER[origin])
    carry(source, target)
    assert_same_function(source, target, call_part, inputs(2, 3))
    assert len({id(each) for each in xb.named_parameters(target).values()}) == 3


@both_ways
def test_a_lazily_shaped_layer_takes_the_other_backends_weights(origin, carry):
    source = container(origin, part=linear(origin, 5, 3))
    target = container(OTHER[origin], part=linear(OTHER[origin], None, 3))
    carry(source, target)
    assert_same_function(source, target, call_part, inputs(2, 5))


NO_TWINS = [
    (lambda L: L.StatelessGRU(3, 3), lambda nn: nn.GRUCell(3, 3)),
    (lambda L: L.BatchRenormalization(3), lambda nn: nn.BatchNorm1d(3)),
    (lambda L: L.Convolution1D(3, 3, 2), lambda nn: nn.ConvTranspose1d(3, 3, 2)),
    (lambda L: L.NStepRNNReLU(1, 3, 3, 0), lambda nn: nn.RNN(3, 3)),
    (lambda L: L.NStepLSTM(2, 3, 3, 0), lambda nn: nn.LSTM(3, 3, bidirectional=True)),
    (lambda L: L.NStepLSTM(1, 3, 3, 0), lambda nn: nn.LSTM(3, 3, proj_size=2)),
    (lambda L: L.LayerNormalization(3), lambda nn: nn.GroupNorm(1, 3)),
]


@both_ways
@pytest.mark.parametrize(("chainer", "pytorch"), NO_TWINS)
def test_a_layer_without_an_exact_twin_is_refused_by_name(origin, chainer, pytorch, carry):
    source, target = pair(origin, chainer=chainer, pytorch=pytorch)
    before = xb.get_state(target)
    ours, theirs = type(target.part).__name__, type(source.part).__name__
    with pytest.raises(StateError, match=rf"part: {ours} is no exact twin of \w+'s {theirs}\."):
        carry(source, target, strict=False)
    assert_same_state(before, target)


@both_ways
def test_only_leaves_out_a_layer_without_a_twin(origin, carry):
    models = []
    for each in (origin, OTHER[origin]):
        cell = layer(each, chainer=NO_TWINS[0][0], pytorch=NO_TWINS[0][1])
        models.append(container(each, cell=cell, part=linear(each)))
    with pytest.raises(StateError, match=r"cell: \w+ has no twin in"):
        carry(*models, "framework")
    carry(*models, only=["part."])
    assert_same_function(*models, call_part, inputs(2, 3))


@both_ways
@pytest.mark.parametrize(
    ("chainer", "pytorch", "message"),
    [
        (lambda L: L.NStepGRU(1, 3, 4, 0), lambda nn: nn.GRU(2, 4), r"\(\d+, [23]\) in the model"),
        (lambda L: L.NStepGRU(2, 3, 3, 0), lambda nn: nn.GRU(3, 3), r"part\.(1\.b0|weight_ih_l1)"),
        (lambda L: L.LSTM(3, 3), lambda nn: nn.LSTMCell(3, 3, bias=False), r"part\.upward\.b"),
    ],
)
def test_a_recurrent_layer_of_another_size_is_refused(origin, chainer, pytorch, message, carry):
    with pytest.raises(StateError, match=message):
        carry(*pair(origin, chainer=chainer, pytorch=pytorch))


def test_an_untyped_file_of_another_recurrent_layer_is_refused(carry):
    models = pair(
        "pytorch", chainer=lambda L: L.NStepLSTM(1, 3, 3, 0), pytorch=lambda n: n.GRU(3, 3)
    )
    with pytest.raises(
        StateError, match=r"\(3, 3\) in the model, which part.weight_ih_l0 \(9, 3\)"
    ):
        carry(*models, "framework")


@pytest.mark.parametrize(
    ("chainer", "pytorch", "difference"),
    [
        (
            lambda L: L.BatchNormalization(3),
            lambda nn: nn.BatchNorm1d(3),
            "eps is 1e-05 here, 2e-05",
        ),
        (lambda L: L.LayerNormalization(3), lambda nn: nn.LayerNorm(3), "eps is 1e-05 here, 1e-06"),
        (lambda L: L.GroupNormalization(2, 4), lambda nn: nn.GroupNorm(4, 4), "num_groups is 4"),
        (
            lambda L: L.Convolution1D(1, 1, 3, 2),
            lambda nn: nn.Conv1d(1, 1, 3),
            "stride is [1] here",
        ),
        (
            lambda L: L.EmbedID(3, 2, ignore_label=0),
            lambda nn: nn.Embedding(3, 2),
            "padding_idx is",
        ),
    ],
)
def test_a_differing_setting_is_reported(chainer, pytorch, difference, carry):
    with pytest.warns(SettingsWarning, match="saved with other settings") as caught:
        report = carry(*pair("chainer", chainer=chainer, pytorch=pytorch))
    (line,) = report.differences
    assert line.startswith(f"part: {difference}")
    assert line in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_warning_that_is_an_error_leaves_the_model_unchanged(carry):
    source, target = randomised(batch_norm("chainer", eps=1e-3), 0), batch_norm("pytorch")
    before = xb.get_state(target)
    with pytest.raises(SettingsWarning, match="the model: eps"):
        carry(source, target)
    assert_same_state(before, target)


def test_an_embeddings_padding_row_gives_zeros_or_is_reported(carry):
    source, target = pair(
        "chainer",
        chainer=lambda L: L.EmbedID(3, 2, ignore_label=1),
        pytorch=lambda nn: nn.Embedding(3, 2, padding_idx=1),
    )
    assert source.part.W.array[1].all()
    carry(source, target)
    assert_same_function(source, target, call_part, np.arange(3, dtype=np.int32))
    with pytest.warns(SettingsWarning, match="the padding row 1 is not zero"):
        carry(randomised(target, 0), source)


@both_ways
def test_plain_safetensors_of_either_backends_names(origin, tmp_path):
    from safetensors.numpy import save_file

    source, target = pair(
        origin, chainer=lambda L: L.NStepGRU(1, 3, 3, 0), pytorch=lambda nn: nn.GRU(3, 3)
    )
    save_file(xb.get_state(randomised(source, 0)), tmp_path / "plain")
    xb.load(tmp_path / "plain", target)
    ours, theirs = (source, target) if origin == "chainer" else (target, source)
    np.testing.assert_array_equal(ours.part[0].w4.array, xb.to_numpy(theirs.part.weight_hh_l0)[3:6])


def own_layers():
    import chainer
    import torch

    class Projection(chainer.Link):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.matrix = chainer.Parameter(inputs(3, 3))

        def forward(self, x):
            return chainer.functions.matmul(x, self.matrix)

    return (
        container("chainer", part=Projection()),
        container("pytorch", part=torch.nn.Linear(3, 3, bias=False)),
    )


@pytest.mark.parametrize("writer", ["xbackend", "framework"])
def test_a_registered_layer_converts_both_ways(writer, carry):
    ours, theirs = own_layers()
    with pytest.raises(StateError):
        carry(ours, theirs, writer)
    xb.register_layer(
        chainer="Projection",
        pytorch=type(theirs.part),
        to_pytorch=lambda arrays: {"weight": arrays["matrix"].T},
        to_chainer=lambda arrays: {"matrix": arrays["weight"].T},
    )
    carry(ours, theirs, writer)
    assert_same_function(ours, theirs, call_part, inputs(2, 3))
    carry(randomised(theirs, 1), ours, writer)
    assert_same_function(ours, theirs, call_part, inputs(2, 3))


def test_a_registered_layer_leaves_the_built_in_pairs_alone(carry):
    xb.register_layer(
        chainer="Projection",
        pytorch="Linear",
        to_pytorch=lambda arrays: {"weight": arrays["matrix"].T},
        to_chainer=lambda arrays: {"matrix": arrays["weight"].T},
    )
    for origin in OTHER:
        for writer in ("xbackend", "framework"):
            source, target = network(origin), network(OTHER[origin], 1)
            carry(source, target, writer)
            assert_same_function(source, target)


def test_an_untyped_file_that_two_conversions_fit_is_refused(carry):
    xb.register_layer(
        chainer="Transposed",
        pytorch="Linear",
        to_pytorch=lambda arrays: {"weight": arrays["W"].T, "bias": arrays["b"]},
    )
    with pytest.raises(StateError, match="enc: the file does not say whether this is a Transposed"):
        carry(network("chainer"), network("pytorch"), "framework")


def test_a_pair_without_functions_matches_by_name(carry):
    source, target = pair(
        "chainer", chainer=lambda L: L.PReLU((3,), 0.7), pytorch=lambda n: n.PReLU(3)
    )
    with pytest.raises(StateError, match="register_layer"):
        carry(source, target)
    xb.register_layer(chainer="PReLU", pytorch="PReLU")
    carry(source, target)
    assert_same_function(source, target, call_part, inputs(4, 3))


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"to_chainer": dict}, "the to_pytorch of Linear was not given"),
        ({"to_pytorch": lambda arrays: arrays["W"]}, "failed on the arrays matrix .KeyError"),
        ({"to_pytorch": dict}, "returned matrix; the layer has weight"),
        ({"to_pytorch": lambda arrays: {"weight": arrays["matrix"][0]}}, r"\(3,\) in the state"),
    ],
)
def test_a_faulty_registration_is_named(functions, message, carry):
    xb.register_layer(chainer="Projection", pytorch="Linear", **functions)
    with pytest.raises(StateError, match=message):
        carry(*own_layers())
    with pytest.raises(ArgumentError, match="its name without the module"):
        xb.register_layer(chainer="nets:Projection", pytorch="Linear")
