"""Files that can be read in more than one way, or that are damaged."""

import ast
import itertools
import os
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from builders.layers import assert_same_state, container, linear, write

import xbackend as xb
from xbackend._checkpoints.convert import counterparts
from xbackend._tools.inspection import describe
from xbackend.errors import CheckpointError, SettingsWarning, StateError


def readings(error):
    found = re.findall(r"    (.*): rename=({.*})", str(error))
    return {source: ast.literal_eval(rename) for source, rename in found}


@pytest.mark.chainer
@pytest.mark.pytorch
class TestNumbering:
    @pytest.mark.parametrize("kind", ["Sequential", "ChainList"])
    @pytest.mark.parametrize("into", ["Sequential", "ModuleList"])
    def test_a_doubt_is_refused_with_the_rename_of_each_reading(self, kind, into, path):
        import chainer
        from torch import nn

        source = getattr(chainer, kind)(*(linear("chainer") for _ in range(4)))
        layers = [linear("pytorch") for _ in range(4)]
        target = nn.Sequential(*layers) if into == "Sequential" else nn.ModuleList(layers)
        write(path, container("chainer", net=source), "framework")
        model, rename = container("pytorch", blocks=target), {"net": "blocks"}
        with pytest.raises(StateError, match="blocks: the file's numbers fit in several") as caught:
            xb.load(path, model, rename=rename, strict=False)
        xb.load(path, model, rename=readings(caught.value)[f"a {kind}"])
        for ours, theirs in zip(source, target, strict=True):
            np.testing.assert_array_equal(xb.to_numpy(theirs.weight), ours.W.array)

    def test_numbers_in_the_names_of_links_keep_their_order_also_in_an_average(self, path):
        import chainer
        from torch import nn

        links = [linear("chainer") for _ in range(6)]
        source = chainer.Chain(**{f"encoders.{at}": each for at, each in enumerate(links)})
        write(path, container("chainer", encoder=source), "framework")
        xb.average_checkpoints([path, path], path.with_name("mean"))
        for file in path, path.with_name("mean"):
            blocks = nn.Sequential(*(linear("pytorch") for _ in links))
            xb.load(file, container("pytorch", encoder=container("pytorch", encoders=blocks)))
            for ours, theirs in zip(links, blocks, strict=True):
                np.testing.assert_array_equal(xb.to_numpy(theirs.weight), ours.W.array)

    def test_no_mix_of_links_and_functions_loads_wrongly_in_silence(self, path):
        import chainer
        from torch import nn

        def is_right(source, target):
            pairs = zip(source, target, strict=True)
            return all(
                np.array_equal(a.W.array, xb.to_numpy(b.weight))
                for a, b in pairs
                if hasattr(a, "W")
            )

        makers = {"L": lambda: linear("chainer"), "f": lambda: chainer.functions.tanh}
        for spec in itertools.product("LfA", repeat=5):
            if spec.count("L") < 2:
                continue
            source = chainer.Sequential(*(makers.get(each, chainer.Link)() for each in spec))
            target = nn.Sequential(*(nn.Linear(3, 3) if s == "L" else nn.Tanh() for s in spec))
            path.unlink(missing_ok=True)  # Overwriting makes some file systems flush.
            write(path, source, "framework")
            try:
                xb.load(path, target)
                outcomes = [is_right(source, target)]
            except StateError as error:
                outcomes = []
                for rename in re.findall(r"rename=({.*})", str(error)):
                    xb.load(path, target, rename=ast.literal_eval(rename))
                    outcomes.append(is_right(source, target))
            assert any(outcomes), spec

    def test_each_list_is_told_by_its_own_shapes(self, path):
        import chainer
        from torch import nn

        def layers(backend):
            return [linear(backend, size, size + 1) for size in range(2, 6)]

        a, b = chainer.Sequential(*layers("chainer")), chainer.ChainList(*layers("chainer"))
        c, d = nn.ModuleList(layers("pytorch")), nn.Sequential(*layers("pytorch"))
        write(path, container("chainer", a=a, b=b), "framework")
        assert xb.load(path, container("pytorch", a=c, b=d)).differences == []
        for ours, theirs in zip([*a, *b], [*c, *d], strict=True):
            np.testing.assert_array_equal(xb.to_numpy(theirs.weight), ours.W.array)


@pytest.mark.chainer
@pytest.mark.pytorch
def test_a_registered_function_serves_subclasses_and_files_without_a_backend(path, monkeypatch):
    import chainer
    import torch
    from safetensors.numpy import save_file

    class Theirs(chainer.Link):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.W = chainer.Parameter(np.arange(4, dtype=np.float32).reshape(2, 2))

    class Ours(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(2, 2))

    monkeypatch.setattr(counterparts, "_REGISTERED", [])
    xb.register_layer(chainer=Theirs, pytorch=Ours, to_pytorch=lambda a: {"weight": a["W"].T})
    source = type("TheirChild", (Theirs,), {})()
    for save in (
        lambda: xb.save(path, source),
        lambda: save_file({"W": source.W.array}, path),
        lambda: save_file({"weight": source.W.array.T.copy()}, path),
    ):
        save()
        xb.load(path, target := type("OurChild", (Ours,), {})())
        np.testing.assert_array_equal(xb.to_numpy(target.weight), source.W.array.T)


@pytest.mark.pytorch
def test_a_tensor_or_a_model_beside_a_state_dict_does_not_hide_it(path):
    import torch

    model, other = linear("pytorch"), linear("pytorch")
    torch.save({"net": model.state_dict(), "epoch": 3, "loss": torch.ones(())}, path)
    assert xb.load(path, other, rename={"net": ""}, strict=False).unexpected == ["loss"]
    assert_same_state(model, other)
    torch.save({"model": other.state_dict(), "ema": (ema := linear("pytorch")).state_dict()}, path)
    xb.load(path, other, rename={"ema": ""})
    assert_same_state(ema, other)


@pytest.mark.parametrize(
    "damage",
    [
        pickle.NONE + pickle.LONG_BINPUT + (2**24).to_bytes(4, "little"),
        pickle.BINBYTES + (2**28).to_bytes(4, "little"),
        pickle.BYTEARRAY8 + (2**28).to_bytes(8, "little"),
    ],
)
def test_a_damaged_number_in_an_old_file_allocates_nothing(damage, path):
    path.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2) + damage)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="truncated or corrupt"):
            describe(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_name_that_cannot_be_written(backend, tmp_path):
    with pytest.raises(CheckpointError, match="shorter name"):
        xb.save(tmp_path / ("x" * 300), linear(backend))


def test_a_pipe_is_refused(backend):
    ends = os.pipe()
    try:
        with pytest.raises(CheckpointError, match="is a pipe"):
            xb.load(f"/dev/fd/{ends[0]}", linear(backend))
    finally:
        for end in ends:
            os.close(end)


@pytest.mark.pytorch
def test_an_average_checks_layers_and_drops_wrappers(tmp_path):
    from safetensors.numpy import load_file
    from torch import nn

    a, b, out = (tmp_path / name for name in "abc")
    xb.save(a, nn.Conv1d(2, 2, 3))
    xb.save(b, nn.ConvTranspose1d(2, 2, 3))
    with pytest.raises(StateError, match="a Conv1d and a ConvTranspose1d"):
        xb.average_checkpoints([a, b], out)
    xb.save(b, nn.Conv1d(2, 2, 3, stride=2))
    with pytest.warns(SettingsWarning, match=r"stride is \[1\] and \[2\]"):
        xb.average_checkpoints([a, b], out)
    write(a, nn.DataParallel(nn.Linear(2, 2)), "framework")
    xb.average_checkpoints([a, a], out)
    assert set(load_file(out)) == {"weight", "bias"}


@pytest.mark.chainer
@pytest.mark.pytorch
def test_a_built_in_layer_without_arrays_of_its_own_is_a_container(path, monkeypatch):
    import chainer
    from chainer import links
    from torch import nn

    def fused(arrays):
        stacked = {
            f"in_proj_{k}": np.concatenate([arrays[f"{x}.{v}"] for x in "qkv"])
            for k, v in (("weight", "W"), ("bias", "b"))
        }
        return stacked | {"out_proj.weight": arrays["o.W"], "out_proj.bias": arrays["o.b"]}

    attention = type("Attention", (chainer.Chain,), {})(**{x: links.Linear(4, 4) for x in "qkvo"})
    layers = {"linear1": links.Linear(4, 8), "linear2": links.Linear(8, 4)}
    layers |= {f"norm{n}": links.LayerNormalization(4, eps=1e-5) for n in (1, 2)}
    xb.save(path, chainer.Chain(self_attn=attention, **layers))
    twin = nn.TransformerEncoderLayer(4, 2, 8)
    with pytest.raises(StateError, match="self_attn: MultiheadAttention is no exact twin"):
        xb.load(path, twin)
    monkeypatch.setattr(counterparts, "_REGISTERED", [])
    xb.register_layer(chainer="Attention", pytorch=nn.MultiheadAttention, to_pytorch=fused)
    xb.load(path, twin)
    np.testing.assert_array_equal(xb.to_numpy(twin.linear1.weight), layers["linear1"].W.array)


@pytest.mark.chainer
@pytest.mark.pytorch
def test_one_error_lists_every_kind_of_mismatch(path, monkeypatch):
    from chainer import links
    from torch import nn

    monkeypatch.setattr(counterparts, "_REGISTERED", [])
    xb.register_layer(chainer="Bias", pytorch="PReLU", to_pytorch=lambda arrays: arrays["absent"])
    ours = {f"gru{n}": links.StatelessGRU(2, 2) for n in range(20)}
    theirs = {f"gru{n}": nn.GRUCell(2, 2) for n in range(20)}
    ours |= {
        "wide": links.Linear(2, 3),
        "norm": links.LayerNormalization(2),
        "old": links.Linear(1, 1),
    }
    theirs |= {"wide": nn.Linear(2, 4), "norm": nn.LayerNorm(2), "new": nn.Linear(1, 1)}
    xb.save(path, container("chainer", own=links.Bias(shape=(1,)), **ours))
    with pytest.raises(StateError) as caught:
        xb.load(path, container("pytorch", own=nn.PReLU(), **theirs))
    for words in (
        "GRUCell is no exact twin", "(4, 2) in the model", "norm: eps is 1e-05 here",
        "missing from the state: new.", "not in the model: old.", "KeyError: 'absent'",
    ):  # fmt: skip
        assert words in str(caught.value)
