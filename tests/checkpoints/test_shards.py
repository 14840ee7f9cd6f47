"""Hugging Face's folders and indexes of shards."""

import json
import tracemalloc

import numpy as np
import pytest
from builders.layers import assert_same_state, container, linear, network
from safetensors.numpy import load_file, save_file

import xbackend as xb
from xbackend._tools.inspection import describe
from xbackend.errors import CheckpointError, StateError

INDEX = "model.safetensors.index.json"


def shard(folder, state, save=save_file, index=INDEX):
    """Two arrays to a shard. Each is a link to another folder, as in Hugging Face's cache."""
    (blobs := folder.with_name(f"{folder.name} blobs")).mkdir()
    folder.mkdir()
    shard_of = {name: f"part-{number // 2}" for number, name in enumerate(state)}
    for part in set(shard_of.values()):
        save({name: state[name] for name in state if shard_of[name] == part}, blobs / part)
        (folder / part).symlink_to(blobs / part)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}, indent=2))
    return folder


@pytest.fixture
def folder(backend, tmp_path):
    return shard(tmp_path / "model", xb.get_state(network(backend)))


def test_a_folder_or_its_index_loads_averages_and_shows(backend, folder, tmp_path):
    (folder / INDEX).write_text((folder / INDEX).read_text(), "utf-8-sig", newline="\r\n")
    for path in (folder, folder / INDEX):
        xb.load(path, other := network(backend, 1))
        assert_same_state(network(backend), other)
        assert "Hugging Face index of 5 shards" in describe(path)
    (whole := tmp_path / "whole").mkdir()
    save_file(state := xb.get_state(network(backend, 1)), whole / "model.safetensors")
    xb.average_checkpoints([folder, whole], tmp_path / "mean")
    name = max(state, key=lambda name: state[name].size)
    expected = (state[name] + xb.get_state(other)[name]) / 2
    np.testing.assert_allclose(load_file(tmp_path / "mean")[name], expected, rtol=1e-6)


@pytest.mark.pytorch
def test_shards_of_torch_save(backend, tmp_path):
    import torch

    model = network("pytorch").bfloat16()
    folder = shard(tmp_path / "a", model.state_dict(), torch.save, "pytorch_model.bin.index.json")
    xb.load(folder, other := network("pytorch", 1).bfloat16())
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert xb.load(folder, network(backend)).missing == []


def peak_of(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_less_than_half_of_the_model_is_in_memory(backend, tmp_path):
    model = container(backend, **{f"l{n}": linear(backend, 300, 300) for n in range(10)})
    folder = shard(tmp_path / "model", state := xb.get_state(model))
    peak = peak_of(xb.load, folder, model)
    assert 360_000 < peak < sum(array.nbytes for array in state.values()) / 2


@pytest.mark.pytorch
def test_only_what_pytorchs_own_hooks_reach_is_in_memory(tmp_path):
    import torch

    from xbackend._backends.torch_backend.state_dicts import LoadHooks

    def make(normalise):
        plain = {f"l{n}": linear("pytorch", 300, 300) for n in range(10)}
        return container("pytorch", normed=normalise(linear("pytorch")), **plain)

    with pytest.warns(FutureWarning):
        source = make(torch.nn.utils.weight_norm)
    folder = shard(tmp_path / "model", xb.get_state(source))
    target, reference = (make(torch.nn.utils.parametrizations.weight_norm) for _ in range(2))
    reference.load_state_dict(source.state_dict())
    assert peak_of(xb.load, folder, target) < 5 * 360_000
    # tracemalloc does not see PyTorch's memory, which holds the copies for a rollback.
    _, kept = LoadHooks(target).state_dict()
    assert sum(tensor.numel() for tensor, *_ in kept) == 3 + 3 + 9
    assert_same_state(reference, target)


def test_a_fault_in_the_last_shard_changes_nothing(backend, folder):
    other, last = network(backend, 1), folder / "part-3"
    save_file({name: np.full(x.shape, 1e99) for name, x in load_file(last).items()}, last)
    with pytest.raises(StateError, match="cannot hold"):
        xb.load(folder, other)
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="part-3 is truncated"):
        xb.load(folder, other)
    save_file({"stranger": np.ones(1)}, last)
    with pytest.raises(CheckpointError, match="in part-3, which lacks it"):
        xb.load(folder, other, strict=False)
    last.unlink()
    with pytest.raises(FileNotFoundError, match="shards that are missing: part-3"):
        xb.load(folder, other, strict=False)
    assert_same_state(network(backend, 1), other)


def test_a_faulty_index_is_named(folder):
    outside = folder.with_name("model blobs") / "part-0"
    for content, words in [
        ({"weight_map": {"w": str(outside)}}, "points outside its folder"),
        ({"weight_map": {"w": "../model blobs/part-0"}}, "points outside its folder"),
        ({"weight_map": {"w": INDEX}}, "no checkpoint that xbackend reads"),
        ({"weight_map": {"w": "a\0b"}}, "shards that are missing"),
        ({"weight_map": {"w": 1}}, "has no weight_map"),
        ({"architectures": []}, "has no weight_map"),
    ]:
        (folder / INDEX).write_text(json.dumps(content))
        with pytest.raises(CheckpointError, match=words):
            describe(folder)
    (folder / INDEX).unlink()
    with pytest.raises(CheckpointError, match=r"a folder with none of model\.safetensors"):
        describe(folder)
