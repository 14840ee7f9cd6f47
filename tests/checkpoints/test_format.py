"""xbackend's own files: what they keep, and what happens when writing or reading goes wrong."""

import collections
import json
import math
import os
import signal
import stat
import time
import zlib

import numpy as np
import pytest
import safetensors
from builders.layers import W, assert_same_state, container, inputs, linear, network, write
from hostile_files import rewrite
from hypothesis import given
from hypothesis import strategies as st
from plain_arrays import ones, write_arrays
from processes import run_python
from safetensors.numpy import load_file, save_file

import xbackend as xb
from xbackend._checkpoints.formats import trees
from xbackend.errors import CheckpointError, SettingsWarning, StateError, UnsupportedTypeError

pytestmark = pytest.mark.filterwarnings("error::xbackend.errors.SettingsWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def test_a_model_comes_back_whole_and_safetensors_reads_its_file(backend, tmp_path):
    path, model, other = (
        tmp_path / "new" / "folder" / "model",
        network(backend),
        network(backend, 1),
    )
    xb.save(str(path), model)
    report = xb.load(str(path), other)
    assert (report.missing, report.unexpected, report.extra) == ([], [], None)
    assert_same_state(model, other)
    assert_same_state(model, load_file(path))
    assert metadata_of(path)["format_version"] == "2"
    norm = json.loads(metadata_of(path)["xbackend.manifest"])["model"]["layers"]["norm"]
    assert (norm["kind"], norm["settings"]) == ("batch_norm", {"eps": 1e-5, "momentum": 0.1})


def test_equal_models_give_equal_bytes(backend, tmp_path):
    for name in "ab":
        xb.save(tmp_path / name, network(backend))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_tied_weights_are_stored_once_and_stay_tied(backend, path):
    def make(tied):
        model = container(backend, a=linear(backend), b=linear(backend))
        if tied:
            setattr(model.b, W[backend], getattr(model.a, W[backend]))
        return model

    model, other, untied = make(True), make(True), make(False)
    xb.save(path, model)
    assert len(load_file(path)) == 3
    xb.load(path, other)
    assert getattr(other.a, W[backend]) is getattr(other.b, W[backend])
    with pytest.warns(SettingsWarning, match="in the file, but not here"):
        xb.load(path, untied)
    assert_same_state(model, other)
    assert_same_state(model, untied)
    xb.save(path, make(False))
    with pytest.raises(StateError, match="their values differ"):
        xb.load(path, other)


def test_only_loads_a_part_and_a_mismatch_lists_both_shapes(backend, path):
    model, other = network(backend), network(backend, 1)
    other = container(backend, enc=other.enc, norm=other.norm, dec=linear(backend, 3, 9))
    before = xb.get_state(other)
    xb.save(path, model)
    with pytest.raises(StateError) as caught:
        xb.load(path, other, strict=False)
    assert f"dec.{W[backend]}: (9, 3) in the model, (4, 3) in the state" in str(caught.value)
    assert str(path) in str(caught.value)
    assert_same_state(before, other)
    loaded = xb.load(path, other, only=["enc."]).loaded
    assert len(loaded) == 2
    assert_same_state({**before, **{name: xb.get_state(model)[name] for name in loaded}}, other)


def test_a_lazy_layer_is_missed_unless_it_was_lazy_when_saved(backend, path):
    def make():
        return container(backend, first=linear(backend), lazy=linear(backend, None))

    xb.save(path, make())
    assert xb.load(path, make()).missing == []
    with pytest.raises(StateError, match=r"missing from the state: .*lazy\.[Ww]"):
        xb.load(path, container(backend, first=linear(backend), lazy=linear(backend)))
    xb.save(path, container(backend, first=linear(backend)))
    assert f"lazy.{W[backend]}" in xb.load(path, make(), strict=False).missing


@pytest.mark.pytorch
def test_every_dtype_and_odd_shape_survives(path):
    import torch
    from safetensors.torch import load_file

    names = ["bfloat16", "float16", "float64", "complex64", "complex128"]
    names += ["int8", "uint8", "int16", "int32", "bool"]

    def make(seed):
        model = torch.nn.Module()
        for name in names:
            values = 50 * torch.tensor(inputs(3, 5, 2, seed=seed)).double()
            values = torch.view_as_complex(values) if "complex" in name else values[..., 0].abs()
            values = values > 30 if name == "bool" else values.to(getattr(torch, name))
            model.register_buffer(f"{name}_values", values.T)
        model.register_buffer("empty", torch.zeros(0, 3))
        model.register_buffer("scalar", torch.tensor(seed + 1j))
        model.register_buffer("odd", torch.tensor([math.inf, -0.0, 1e-40, seed]).bfloat16())
        return model

    model, other = make(0), make(1)
    xb.save(path, model)
    xb.load(path, other)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert load_file(path)["bfloat16_values"].dtype == torch.bfloat16
    assert torch.equal(load_file(path)["bfloat16_values"], model.bfloat16_values)


@pytest.mark.pytorch
def test_pytorchs_extra_state_is_kept(path, tmp_path):
    import torch

    class Counting(torch.nn.Linear):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    model = Counting(1, 1)
    model.seen = {"words": ("a", "b"), "sum": torch.tensor([1.5]).bfloat16()}
    xb.save(path, model)
    torch.save(model.state_dict(), tmp_path / "native")
    for file in (path, tmp_path / "native"):
        xb.load(file, other := Counting(1, 1))
        assert other.seen == model.seen
        assert other.seen["sum"].dtype == torch.bfloat16


@pytest.mark.chainer
def test_chainers_other_persistent_values_are_kept(path, tmp_path):
    import chainer

    def make(label, sizes):
        model = linear("chainer")
        model.add_persistent("label", label)
        model.add_persistent("sizes", sizes)
        model.add_persistent("unset", None)
        return model

    xb.save(path, make("ctc", [1, 2]))
    chainer.serializers.save_npz(str(tmp_path / "native"), make("ctc", [1, 2]))
    for file in (path, tmp_path / "native"):
        xb.load(file, other := make("", []))
        assert (other.label, other.sizes, other.unset) == ("ctc", [1, 2], None)


@pytest.mark.pytorch
def test_a_tensor_that_no_checkpoint_can_hold_is_named(path):
    import torch

    ones = torch.ones(2)
    for tensor in (ones.to_sparse(), ones.to("meta"), ones.to(torch.float8_e5m2)):
        model = torch.nn.Module()
        model.register_buffer("odd", tensor)
        with pytest.raises(CheckpointError, match=r"odd (cannot be saved|has dtype float8)"):
            xb.save(path, model)
    assert os.listdir(path.parent) == []


def test_extra_comes_back_or_is_refused_before_anything_is_written(backend, path):
    model = linear(backend)
    extra = {"best": math.inf, "wer": np.float32(0.25), "by epoch": {1: (2, "三")}, "$": None}
    xb.save(path, model, extra=extra)
    for bad, kind in [(object(), "object"), (np.array(["a"]), "ndarray"), (range(2), "range")]:
        with pytest.raises(UnsupportedTypeError, match=f"extra/log/0 is a {kind}"):
            xb.save(path, model, extra={"log": [bad]})
    assert xb.load(path, model).extra == extra
    assert os.listdir(path.parent) == [path.name]


KEYS = st.sampled_from(["$", "value"]) | st.text(max_size=3) | st.integers() | st.tuples(st.none())
TREES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.floats().map(np.float64),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.lists(KEYS).map(collections.Counter)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@given(TREES)
def test_any_tree_survives_strict_json(tree):
    text = json.dumps(trees.encode(tree, "tree"), allow_nan=False)
    assert repr(trees.decode(json.loads(text), {})) == repr(tree)


def test_no_truncation_or_flipped_bit_loads(backend, path):
    """Every length, and one bit of every byte."""
    model, other = linear(backend), linear(backend)
    before = xb.get_state(other)
    xb.save(path, model, extra="x")
    whole = path.read_bytes()
    for length in range(len(whole)):
        rewrite(path, whole[:length])
        with pytest.raises(CheckpointError, match="is truncated"):
            xb.load(path, other)
    for index, byte in enumerate(whole):
        rewrite(path, whole[:index] + bytes([byte ^ 1 << index % 8]) + whole[index + 1 :])
        with pytest.raises(CheckpointError, match=r"corrupt|truncated|newer"):
            xb.load(path, other)
    assert_same_state(before, other)


@pytest.mark.parametrize("writer", ["xbackend", "framework"])
def test_an_array_of_many_pieces_is_checked_throughout(backend, writer, path):
    source, target = linear(backend, 601, 501), linear(backend, 601, 501)
    write(path, source, writer)
    content = path.read_bytes()
    if writer == "xbackend":
        weight = xb.get_state(source)[W[backend]].tobytes()
        assert f"{zlib.crc32(b'F32[501,601]' + weight):08x}".encode() in content
    xb.load(path, target)
    assert_same_state(source, target)
    for place in (10_000, len(content) // 2, len(content) - 10_000):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(CheckpointError, match="corrupt"):
            xb.load(path, target)


def test_a_newer_file_says_so(backend, path):
    xb.save(path, model := linear(backend))
    save_file(load_file(path), path, {"format_version": "3", "xbackend.anything": ""})
    with pytest.raises(CheckpointError, match=r"format version 3, which is newer.*Upgrade"):
        xb.load(path, model)


def test_wrong_paths_and_arguments_are_named(backend, tmp_path):
    model = linear(backend)
    with pytest.raises(FileNotFoundError, match="There is no file") as caught:
        xb.load(tmp_path / "absent", model)
    assert isinstance(caught.value, CheckpointError)
    with pytest.raises(CheckpointError, match="Cannot read"):
        xb.load(tmp_path, model)
    with pytest.raises(CheckpointError, match="no regular file"):
        xb.save(tmp_path, model)
    with pytest.raises(UnsupportedTypeError, match="got a Linear as the path"):
        xb.save(model, tmp_path / "swapped")
    with pytest.raises(UnsupportedTypeError, match="got a list as batches"):
        xb.save(tmp_path / "model", model, batches=[])


def in_child(path, code, first="pass"):
    prelude = "import os, resource, signal; from plain_arrays import *"
    folder = os.path.dirname(__file__)
    return run_python(
        f"import sys; sys.path.append({folder!r}); {first}; {prelude}\n"
        f"from pathlib import Path; path = Path({str(path)!r})\n{code}",
        check=False,
    )


def test_sigkill_in_mid_write_leaves_the_previous_file(path):
    write_arrays(path, ones)
    before = path.read_bytes()
    done = in_child(path, "write_arrays(path, ones, lambda: os.kill(os.getpid(), signal.SIGKILL))")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert path.read_bytes() == before
    (draft,) = set(path.parent.iterdir()) - {path}
    assert draft.stat().st_size > 100_000
    write_arrays(path, ones)
    assert draft.exists()  # it might be a live writer's
    (bystander := path.with_name(".notes.partial")).touch()
    for each in (draft, bystander):
        os.utime(each, (0, time.time() - 7200))
    write_arrays(path.with_name("another step"), ones)
    assert (draft.exists(), bystander.exists()) == (False, True)


def test_a_write_that_runs_out_of_room_leaves_the_previous_file(path):
    write_arrays(path, ones)
    before = path.read_bytes()
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))"
    done = in_child(path, f"{limit}; write_arrays(path, ones, ones)")
    assert "CheckpointError: Cannot write" in done.stderr
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_the_file_is_synced_before_it_is_in_place_and_the_folder_after(path, monkeypatch):
    events, sync = [], os.fsync

    def record(descriptor):
        events.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    write_arrays(path, ones)
    assert events == [(False, False), (True, True)]


def test_saving_keeps_the_mode_and_writes_through_a_link(path, tmp_path):
    write_arrays(path, ones)
    path.chmod(0o640)
    write_arrays(path, ones)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    (tmp_path / "latest").symlink_to(path)
    write_arrays(tmp_path / "latest", ones, ones)
    assert list(load_file(path)) == ["w0", "w1"]
    assert (tmp_path / "latest").is_symlink()


def test_a_tilde_is_the_home_folder(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    xb.save("~/model", model := linear(backend))
    assert [*tmp_path.glob("*/*")] == [tmp_path / "home" / "model"]
    assert xb.load("~/model", model).loaded


def test_a_processor_without_libdeflate_writes_the_same_file(path):
    write_arrays(path, ones)
    other = path.with_name("other")
    done = in_child(other, "write_arrays(path, ones)", first="sys.modules['deflate'] = None")
    assert done.returncode == 0, done.stderr
    assert other.read_bytes() == path.read_bytes()
