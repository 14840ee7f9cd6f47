"""A PyTorch model's own code for saving and loading. The reference is `load_state_dict`."""

import numpy as np
import pytest
from builders.layers import container, inputs, linear, write

import xbackend as xb
from xbackend.errors import SettingsWarning, StateError

pytestmark = [
    pytest.mark.pytorch,
    pytest.mark.filterwarnings("ignore", "error::xbackend.errors.SettingsWarning"),
]


@pytest.fixture(params=["xbackend", "framework"])
def writer(request):
    return request.param


def assert_same(first, second):
    import torch

    states = [each if isinstance(each, dict) else each.state_dict() for each in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def copy_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def weight_normed(old):
    from torch import nn

    normalise = nn.utils.weight_norm if old else nn.utils.parametrizations.weight_norm
    return container("pytorch", conv=normalise(nn.Conv1d(2, 3, 2)), out=linear("pytorch"))


def quantised(steps):
    import torch
    from torch.ao import quantization

    model = torch.nn.Sequential(torch.nn.Linear(4, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    for _ in range(steps):
        model(torch.randn(5, 4))
    return model


def checkpointed(layer):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return container("pytorch", block=checkpoint_wrapper(layer))


def transposing():
    """Its state dict has `matrix`, the weight's transpose, and the bias in float16."""

    def export(layer, state, prefix, metadata):
        state[prefix + "matrix"] = state.pop(prefix + "weight").T
        state[prefix + "bias"] = state[prefix + "bias"].half()

    def take(layer, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "matrix").T

    layer = linear("pytorch")
    layer.register_state_dict_post_hook(export)
    layer.register_load_state_dict_pre_hook(take)
    return container("pytorch", inner=layer)


def repeating():
    """Its state dict has the weight's first row once more, and a load insists on that."""

    def take(layer, state, prefix, *rest):
        assert state.pop(prefix + "row").equal(state[prefix + "weight"][0])

    layer = linear("pytorch")
    layer.register_state_dict_post_hook(lambda m, state, *_: state.update(row=state["weight"][0]))
    layer.register_load_state_dict_pre_hook(take)
    return layer


def counting(count):
    """It saves attributes that are no buffers, and derives one more after a load."""
    import torch

    class Counting(torch.nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination.update({prefix + "count": self.count, prefix + "seen": self.seen})

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, *rest):
            if prefix + "count" in state:
                self.count = state.pop(prefix + "count")
                self.seen.copy_(state.pop(prefix + "seen"))
            else:
                missing.append(prefix + "count")
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    layer = Counting(3, 3)
    layer.count, layer.seen = count, torch.full([2], count)
    layer.register_load_state_dict_post_hook(lambda m, keys: setattr(m, "norm", m.weight.norm()))
    return container("pytorch", inner=layer)


@pytest.mark.parametrize(
    ("make_source", "make_target"),
    [
        (lambda: weight_normed(True), lambda: weight_normed(False)),
        (lambda: quantised(1), lambda: quantised(0)),
        (lambda: checkpointed(linear("pytorch")),) * 2,
        (lambda: checkpointed(quantised(1)), lambda: checkpointed(quantised(0))),
        (
            lambda: container("pytorch", block=linear("pytorch")),
            lambda: checkpointed(linear("pytorch")),
        ),
        (transposing, transposing),
        (repeating, repeating),
        (lambda: counting(5), lambda: counting(0)),
    ],
    ids=["old", "observers", "wrapper", "wrapped observers", "into wrapper", "T", "row", "own"],
)
def test_a_model_loads_as_it_would_by_itself(make_source, make_target, writer, path):
    source, ours, theirs = make_source(), make_target(), make_target()
    write(path, source, writer)
    parameters = list(ours.parameters())
    report = xb.load(path, ours)
    theirs.load_state_dict(source.state_dict())
    assert_same(ours, theirs)
    assert set(report.loaded) == set(xb.get_state(ours))
    assert list(map(id, ours.parameters())) == list(map(id, parameters))


def test_our_own_file_is_exact_though_the_state_dict_rounds(path):
    xb.save(path, source := transposing())
    xb.load(path, target := transposing())
    assert_same(dict(source.named_parameters()), dict(target.named_parameters()))


def test_hooks_run_below_wrappers_and_after_a_conversion(backend, writer, path):
    import torch

    write(path, torch.nn.DataParallel(source := weight_normed(True)), writer)
    target = weight_normed(False)
    target.conv = torch.nn.DataParallel(target.conv)
    xb.load(path, torch.nn.DataParallel(target))
    assert torch.equal(target.conv.module.weight, source.conv.weight)

    write(path, source := container(backend, inner=linear(backend)), writer)
    with pytest.raises(StateError, match=r"missing from the state: inner\.count"):
        xb.load(path, target := counting(0))
    assert not hasattr(target.inner, "norm")
    assert xb.load(path, target, strict=False).missing == ["inner.count"]
    weight = max(xb.get_state(source).values(), key=np.size)
    assert target.inner.norm.item() == pytest.approx(np.linalg.norm(weight))


@pytest.mark.chainer
def test_a_chainer_file_and_its_average_count_as_the_models_own_version(path):
    versions, model = [], container("pytorch", inner=linear("pytorch"))
    model._version = 3
    model._register_load_state_dict_pre_hook(
        lambda state, prefix, metadata, *rest: versions.append(metadata.get("version"))
    )
    write(path, container("chainer", inner=linear("chainer")), "framework")
    xb.average_checkpoints([path, path], path.with_name("mean"))
    for file in (path, path.with_name("mean")):
        xb.load(file, model)
    assert versions == [3, 3]


def test_a_hook_gets_the_files_version_and_spelling(writer, path):
    import torch

    class Versioned(torch.nn.Module):
        def __init__(self, version, name):
            super().__init__()
            self._version = version
            self.register_buffer(name, torch.ones(1))

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if prefix + "gamma" in state:
                state[prefix + "weight"] = 10 * metadata["version"] * state.pop(prefix + "gamma")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    write(path, container("pytorch", old=Versioned(2, "gamma")), writer)
    xb.average_checkpoints([path, path], path.with_name("mean"))
    for file in (path, path.with_name("mean")):
        xb.load(file, target := Versioned(3, "weight"), rename={"old": ""})
        assert target.weight.item() == 20
    write(path, Versioned(2, "W"), writer)
    xb.load(path, target)
    assert target.weight.item() == 1


def test_an_override_of_load_state_dict_runs(writer, path):
    import torch

    class Renamed(torch.nn.ModuleDict):
        def load_state_dict(self, state):
            super().load_state_dict({key.replace("old", "new"): x for key, x in state.items()})

    write(path, source := container("pytorch", old=linear("pytorch")), writer)
    target = Renamed({"new": linear("pytorch")})
    assert len(xb.load(path, target).loaded) == 2
    assert_same(source.old, target.new)


def test_only_and_strict_hold_through_hooks(path):
    write(path, source := weight_normed(True), "framework")
    target = weight_normed(False)
    before = copy_of(target.out)
    assert len(xb.load(path, target, only="conv").loaded) == 3
    assert_same(before, target.out)
    assert (target.conv.weight == source.conv.weight).all()
    report = xb.load(path, target, rename={"out": "head"}, strict=False)
    assert report.missing == report.unexpected == ["out.weight", "out.bias"]
    with pytest.raises(StateError, match="No name in the state matches"):
        xb.load(path, target, rename={"": "elsewhere"}, strict=False)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda state: state.update(surplus=state["a.0.bias"]), "not in the model: surplus"),
        (lambda state: state.pop("a.0.bias"), r"missing from the state: a\.0\.bias"),
        (
            lambda state: state.update({"b.inner.bias": state["b.inner.seen"]}),
            r"b\.inner\.bias: \(3,\) in the model, \(2,\) in the state",
        ),
        (
            lambda state: state.update({"b.inner.bias": state["b.inner.bias"].double() * 1e99}),
            "which float32 cannot hold",
        ),
        (lambda state: state.pop("b.inner.seen"), "the model refused.*KeyError"),
    ],
)
def test_a_failed_load_undoes_what_the_hooks_did(damage, words, path):
    import torch

    def make(steps, size):
        return container(
            "pytorch", a=quantised(steps), lazy=linear("pytorch", size), b=counting(steps)
        )

    damage(state := make(1, 3).state_dict())
    torch.save(state, path)
    target = make(0, None)
    before = copy_of(target.a), target.b.inner.weight.clone()
    with pytest.raises(StateError, match=words):
        xb.load(path, target)
    assert_same(before[0], target.a)
    assert torch.equal(before[1], target.b.inner.weight)
    assert (target.b.inner.count, target.b.inner.seen.tolist()) == (0, [0, 0])
    assert target.lazy.has_uninitialized_params()
    assert target.lazy(torch.ones(1, 7)).shape == (1, 3)
    torch.save((source := make(1, 7)).state_dict(), path)
    xb.load(path, target)
    assert_same(source, target)


def test_a_quantised_run_resumes_exactly_or_not_at_all(path):
    def start():
        model = quantised(0)
        optimizer = xb.make_optimizer(model, "adam", lr=0.1)
        return xb.Updater(model, optimizer, lambda m, x: m(x).square().mean(), collate=np.stack)

    def refuse(optimizer):
        hook.remove()
        raise ValueError("not now")

    batch, first, second = list(inputs(5, 4)), start(), start()
    first.update(batch)
    xb.save(path, first)
    before = copy_of(second.model)
    hook = second.optimizer.register_load_state_dict_post_hook(refuse)
    with pytest.raises(StateError, match="not now"):
        xb.load(path, second)
    assert_same(before, second.model)
    xb.load(path, second)
    assert first.update(batch).loss == second.update(batch).loss
    assert_same(first.model, second.model)


def test_scripted_shared_and_tied_layers_beside_a_hook(writer, path):
    import torch

    def make():
        model = weight_normed(False).bfloat16()
        model.again, model.tied = model.out, linear("pytorch")
        model.tied.weight = model.out.weight
        if hasattr(torch.jit, "script"):
            model.scripted = torch.jit.script(linear("pytorch"))
        model.norm = torch.nn.utils.spectral_norm(linear("pytorch"))
        return model

    write(path, source := make(), writer)
    xb.load(path, target := make())
    assert_same(source, target)
    assert target.tied.weight is target.again.weight


def test_a_users_hook_sees_the_layers_that_were_loaded_before_it(writer, path):
    write(path, source := weight_normed(False), writer)
    target, seen = weight_normed(False), []
    target.out.register_load_state_dict_post_hook(lambda *_: seen.append(target.conv.bias.tolist()))
    xb.load(path, target)
    assert seen == [source.conv.bias.tolist()]


def test_a_fault_on_either_side_of_a_hooks_reach_changes_nothing(path):
    import torch

    def make():
        model = weight_normed(False)
        model.tied = linear("pytorch")
        model.tied.bias = model.conv.bias
        return model

    before = copy_of(target := make())
    for name, value, words in [
        ("out.bias", torch.full([3], 1e99, dtype=torch.float64), "cannot hold"),
        ("conv.parametrizations.weight.original0", torch.ones(7), r"\(7,\) in the state"),
        ("tied.bias", torch.ones(3), "tied to conv.bias in the model"),
    ]:
        torch.save({**make().state_dict(), name: value}, path)
        with pytest.raises(StateError, match=words):
            xb.load(path, target)
        assert_same(before, target)


def test_extra_state_is_set_once_the_layers_weights_are_in(writer, path):
    import torch

    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return 2

        def set_extra_state(self, factor):
            self.scaled = factor * self.weight.detach()

    write(path, source := Scaled(2, 2), writer)
    xb.load(path, target := Scaled(2, 2))
    assert torch.equal(target.scaled, 2 * source.weight)


def test_moments_and_averages_follow_a_parameter_that_a_hook_renames(path):
    def start(old):
        optimizer = xb.make_optimizer(model := weight_normed(old), "adam", lr=0.1)
        return xb.Updater(
            model, optimizer, lambda m, x: m.conv(x).square().mean(), collate=np.stack, ema=0.5
        )

    batch, first, second = list(inputs(5, 2, 4)), start(True), start(False)
    first.update(batch)
    xb.save(path, first)
    before = copy_of(second.model)
    second.set_options(eps=1e-3)
    with pytest.raises(SettingsWarning, match=r"eps is 0\.001 here"):
        xb.load(path, second)
    assert_same(before, second.model)
    xb.load(path, second := start(False))
    for _ in range(2):
        assert first.update(batch).loss == second.update(batch).loss
    with first.averaged(), second.averaged():
        assert first.model.conv.weight_v.equal(second.model.conv.parametrizations.weight.original1)
