"""Files that can be read in more than one way, or that are damaged."""

import itertools
import os
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from builders.layers import assert_same_function, assert_same_state, container, linear, write

import xbackend as xb
from xbackend._checkpoints.convert import counterparts
from xbackend._tools.inspection import describe
from xbackend.errors import CheckpointError, SettingsWarning, StateError


def call(model, x):
    return model(x)


@pytest.mark.chainer
@pytest.mark.pytorch
class TestNumbering:
    def test_a_sequential_into_a_list_warns_and_rename_settles_it(self, path):
        import chainer
        from torch import nn

        source = chainer.Sequential(*(linear("chainer") for _ in range(4)))
        target = nn.ModuleList(linear("pytorch") for _ in range(4))
        write(path, source, "framework")
        with pytest.warns(SettingsWarning, match="another order fits too"):
            xb.load(path, target)
        assert not xb.load(path, target, rename=dict(zip("0123", "0321", strict=True))).differences
        assert_same_function(source, nn.Sequential(*target), call, np.ones((1, 3), np.float32))

    def test_no_mix_of_links_and_functions_loads_wrongly_in_silence(self, path):
        import chainer
        from torch import nn

        makers = {"L": lambda: linear("chainer"), "f": lambda: chainer.functions.tanh}
        for spec in itertools.product("LfA", repeat=5):
            if spec.count("L") < 2:
                continue
            source = chainer.Sequential(*(makers.get(each, chainer.Link)() for each in spec))
            target = nn.Sequential(*(nn.Linear(3, 3) if s == "L" else nn.Tanh() for s in spec))
            path.unlink(missing_ok=True)  # Overwriting makes some file systems flush.
            write(path, source, "framework")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SettingsWarning)
                report = xb.load(path, target)
            right = all(
                np.array_equal(source[i].W.array, xb.to_numpy(target[i].weight))
                for i, each in enumerate(spec)
                if each == "L"
            )
            assert right or report.differences, spec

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
