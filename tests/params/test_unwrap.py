"""Every function that takes a model takes it in any nesting of PyTorch's wrappers."""

import itertools

import numpy as np
import pytest
from processes import LOOPBACK

import xbackend as xb

pytestmark = pytest.mark.pytorch


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    from torch import distributed

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_any_nesting_of_wrappers(process_group, tmp_path):
    import torch
    from torch import nn

    wrappers = [nn.DataParallel, nn.parallel.DistributedDataParallel, compiled]
    checked = 0
    for depth in (1, 2, 3):
        for nesting in itertools.permutations(wrappers, depth):
            bare = nn.ModuleDict({"module": nn.Linear(2, 2), "embeddings": nn.Embedding(3, 2)})
            wrapped = bare
            for wrap in nesting:
                wrapped = wrap(wrapped)
            assert xb.unwrap(wrapped) is bare
            assert list(xb.named_parameters(wrapped)) == list(bare.state_dict())
            ones = {key: torch.ones_like(value) for key, value in wrapped.state_dict().items()}
            assert len(xb.set_state(bare, ones).loaded) == 3
            xb.save(tmp_path / "model", wrapped)
            xb.set_state(wrapped, {key: 2 * value for key, value in bare.state_dict().items()})
            assert all((array == 2).all() for array in xb.get_state(wrapped).values())
            assert xb.load(tmp_path / "model", wrapped).loaded == list(bare.state_dict())
            assert all((value == 1).all() for value in bare.parameters())
            assert xb.freeze(wrapped, "embeddings") == ["embeddings.weight"]
            checked += 1
    assert checked == 15


def compiled(model):
    import torch

    return torch.compile(model, backend="eager")


def test_wrapped_children_leave_no_trace_in_names():
    from torch import nn

    model = nn.Sequential(compiled(nn.Linear(2, 2)), nn.DataParallel(nn.Linear(2, 2)))
    assert list(model.state_dict())[1:3] == ["0._orig_mod.bias", "1.module.weight"]
    assert list(xb.get_state(model)) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    plain = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    xb.set_state(plain, model.state_dict())
    np.testing.assert_equal(xb.get_state(plain), xb.get_state(model))
