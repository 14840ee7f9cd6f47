"""Files that the frameworks themselves wrote."""

import argparse
import io
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from builders.layers import (
    OTHER,
    assert_same_function,
    assert_same_state,
    container,
    forward,
    inputs,
    linear,
    network,
    randomised,
    sequential,
    total,
    write,
)
from hostile_files import rewrite
from processes import run_python

import xbackend as xb
from xbackend._tools.inspection import describe
from xbackend.errors import CheckpointError, StateError

pytestmark = pytest.mark.filterwarnings("error::xbackend.errors.SettingsWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "misleading.json"


@pytest.fixture(params=[pytest.param(each, marks=pytest.mark.pytorch) for each in ("zip", "old")])
def torch_save(request, path):
    import torch

    def save(content, **options):
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip", **options)

    return save


@pytest.mark.parametrize("key", [None, "model", "state_dict", "model_state_dict"])
def test_state_dicts(torch_save, key, path, backend):
    import torch

    model, other = network("pytorch"), network(backend, 1)
    state = torch.nn.DataParallel(model).state_dict()
    torch_save(state if key is None else {"epoch": 3, "loss": torch.ones(()), key: state})
    xb.load(path, other)
    assert_same_function(model, other)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_an_espnet_snapshot(torch_save, protocol, path, backend):
    import torch

    model, other = network("pytorch"), network(backend, 1)
    trainer = {
        "updater/iteration": np.asarray(1234),
        "updater/iterator:main/order": np.arange(6, dtype=">i4").reshape(2, 3).T,
        "extensions/LogReport/_log": np.asarray('[{"loss": 1.0}]'),
        "extension_triggers/best": np.asarray(None),
        "empty": np.zeros(0),
        "_snapshot_elapsed_time": np.float64(2.5),
    }
    optimizer = torch.optim.Adagrad(model.parameters()).state_dict()
    snapshot = {"trainer": trainer, "model": model.state_dict(), "optimizer": optimizer}
    torch_save({**snapshot, "args": argparse.Namespace(ids={1, 2})}, pickle_protocol=protocol)
    xb.load(path, other)
    assert_same_function(model, other)
    assert "ESPnet snapshot backend: PyTorch step: 1234" in " ".join(describe(path).split())


def test_views_and_dtypes_are_read_as_pytorch_reads_them(torch_save, path):
    import torch

    base = torch.tensor(inputs(4, 6))
    state = {
        "transposed": base.T,
        "sliced": base[1:, ::2],
        "expanded": base[0].expand(2, 6),
        "scalar": base[3, 5],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(base.double()),
        "conjugate": torch.complex(base, base).conj(),
        "array": np.asfortranarray(base.numpy()),
        **{f"as_{name}": (9 * base).to(getattr(torch, name)).T for name in DTYPES},
    }
    model = torch.nn.Module()
    for name, value in state.items():
        model.register_buffer(name, torch.zeros(value.shape, dtype=torch.as_tensor(value).dtype))
    torch_save(state)
    xb.load(path, model)
    for name, value in state.items():
        assert torch.equal(model.get_buffer(name), torch.as_tensor(value)), name


DTYPES = ("bfloat16", "float16", "int8", "int16", "int32", "int64", "bool", "uint16")


def test_a_batch_norm_from_before_it_counted_batches(torch_save, path):
    model, other = network("pytorch"), network("pytorch", 1)
    torch_save({key: v for key, v in model.state_dict().items() if "num_batches" not in key})
    assert xb.load(path, other).missing == []
    assert_same_function(model, other)


class MakesAFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_no_code_runs_from_a_pytorch_file(torch_save, path, tmp_path):
    model, trap = network("pytorch"), MakesAFolder(tmp_path / "ran")
    torch_save({"model": model.state_dict(), "callback": trap})
    assert xb.load(path, model).missing == []
    for content in (trap, {**model.state_dict(), "enc.bias": trap}, model, {"model": model}):
        torch_save(content)
        with pytest.raises(CheckpointError, match="would run code from the file"):
            xb.load(path, model)
    assert not (tmp_path / "ran").exists()


def test_no_code_runs_from_an_npz_or_a_bare_pickle(backend, path, tmp_path):
    trap = MakesAFolder(tmp_path / "ran")
    with path.open("wb") as file:
        np.savez(file, W=np.asarray(trap), b=np.ones(3))
    with pytest.raises(StateError, match="missing from the state"):
        xb.load(path, linear(backend))
    path.write_bytes(pickle.dumps(trap))
    with pytest.raises(CheckpointError, match="no checkpoint that xbackend reads"):
        xb.load(path, linear(backend))
    assert not (tmp_path / "ran").exists()


def test_a_truncated_pytorch_file_says_so(torch_save, path):
    model = linear("pytorch")
    torch_save(model.state_dict())
    whole = path.read_bytes()
    for length in range(16, len(whole), 7):
        rewrite(path, whole[:length])
        with pytest.raises(CheckpointError, match="is truncated"):
            xb.load(path, model)


def test_a_damaged_zip_of_either_framework_says_so(backend, path):
    model = linear(backend, 50, 50)
    write(path, model, "framework")
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 2] ^= 1
    for content in (whole, whole[:-30]):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match="truncated or corrupt"):
            xb.load(path, model)


@pytest.mark.pytorch
def test_a_pytorch_file_without_checksums_or_without_a_state_dict(path):
    import torch

    model, other = network("pytorch"), network("pytorch", 1)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(model.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    xb.load(path, other)
    assert_same_state(model, other)
    torch.save({"weights": [model.state_dict()], "epoch": 1}, path)
    with pytest.raises(CheckpointError, match=r"holds no state dict.*the keys weights, epoch"):
        xb.load(path, other)


def test_rename_picks_one_of_several_state_dicts(torch_save, path):
    model, other = network("pytorch"), network("pytorch", 1)
    torch_save({"generator": model.state_dict(), "critic": other.state_dict(), "epoch": 1})
    xb.load(path, other, rename={"generator": ""}, only=["enc", "norm", "dec"])
    assert_same_state(model, other)


def test_rename_reaches_state_dicts_at_any_depth(torch_save, path):
    import torch

    first, second, target = (network("pytorch", seed) for seed in range(3))
    adam = torch.optim.Adam(first.parameters())
    forward(first.eval(), torch.ones(2, 2)).sum().backward()
    adam.step()
    nets = {"generator": first.state_dict(), "critics": [second.state_dict()]}
    torch_save({"model": nets, "optimizer": adam.state_dict(), "steps": 1})
    with pytest.raises(CheckpointError, match=r"at model\.generator, model\.critics\.0\. Choose"):
        xb.load(path, target)
    assert "model.critics.0.enc.bias" in describe(path)
    for prefix, source in [("model.generator", first), ("model.critics.0", second)]:
        xb.load(path, target, rename={prefix: ""})
        assert_same_state(source, target)
    xb.load(path, target.enc, rename={"model.generator.enc": ""}, strict=False)
    assert_same_state(first.enc, target.enc)
    torch_save({"model": first.state_dict(), "ema": {"n": torch.ones(()), "of": nets}})
    xb.load(path, target, rename={"ema.of.critics.0": ""})
    assert_same_state(second, target)
    with pytest.raises(StateError, match=r"state dicts at model, ema, ema\.of\.generator"):
        xb.load(path, linear("pytorch"))


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of bytes read")
def test_tensors_that_share_a_storage_read_it_once(torch_save, path):
    import torch

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    flat = torch.arange(40 * 2**14, dtype=torch.float32)
    torch_save({str(index): part for index, part in enumerate(flat.chunk(40))})
    model = torch.nn.ParameterList(torch.zeros(2**14) for _ in range(40))
    xb.load(path, model)  # The first load also imports modules.
    before = bytes_read()
    xb.load(path, model)
    assert bytes_read() - before < 1.2 * path.stat().st_size
    assert torch.equal(torch.cat(list(model)), flat)


def test_other_files_are_named_for_what_they_are(backend, path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("notes.txt", "")
    for content, message in [
        (tarfile.TarInfo("./model_config.yaml").tobuf(), "tar archive. Unpack"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "load_hdf5"),
        (archive.getvalue(), "no checkpoint that xbackend reads"),
    ]:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            xb.load(path, linear(backend))


@pytest.mark.chainer
def test_a_trainer_snapshot_of_a_classifier(path, backend, tmp_path):
    import chainer

    model, other = network("chainer"), network(backend, 1)
    model.forward = lambda x: forward(model, x)
    classifier = chainer.links.Classifier(model, lambda y, t: total(y * y))
    data = chainer.iterators.SerialIterator([(x, np.int32(0)) for x in inputs(8, 2)], 4)
    updater = chainer.training.StandardUpdater(data, chainer.optimizers.Adam().setup(classifier))
    trainer = chainer.training.Trainer(updater, (3, "iteration"), out=str(tmp_path))
    trainer.extend(chainer.training.extensions.LogReport())
    trainer.extend(
        chainer.training.extensions.snapshot(filename=path.name), trigger=(3, "iteration")
    )
    trainer.run()
    with pytest.raises(StateError, match=r"has predictor\..*pass rename="):
        xb.load(path, other)
    xb.load(path, other, rename={"predictor": ""})
    assert_same_function(model, other)
    assert "Chainer Trainer snapshot backend: Chainer step: 3" in " ".join(describe(path).split())


@pytest.mark.parametrize("folder", ["updater/", ""])
def test_a_snapshot_that_embeds_a_checkpoint_opens_as_that(backend, folder, path):
    model, other = network(backend), network(backend, 1)
    xb.save(path, model, extra="inner")
    content = np.fromfile(path, np.uint8)

    def embed(content):
        with path.open("wb") as file:
            np.savez_compressed(file, **{f"{folder}checkpoint": content, f"{folder}iteration": 3})

    embed(content)
    assert xb.load(path, other).extra == "inner"
    assert_same_state(model, other)
    embed(content[:-1])
    with pytest.raises(CheckpointError, match=f"{path} is truncated"):
        xb.load(path, other)


@pytest.mark.chainer
def test_an_npz_of_a_sequential_goes_by_chainers_own_numbering(path):
    def make(seed):
        inner = sequential("chainer", *(linear("chainer") for _ in range(4)))
        return randomised(sequential("chainer", linear("chainer"), inner, linear("chainer")), seed)

    model, other = make(0), make(1)
    write(path, model, "framework")
    xb.load(path, other)
    assert_same_state(model, other)


@pytest.mark.chainer
def test_an_npz_with_lazy_layers(path):
    import chainer

    def make():
        norm = chainer.links.BatchNormalization(axis=0)
        return container("chainer", lazy=linear("chainer", None), norm=norm)

    model, other = make(), make()
    write(path, model, "framework")
    assert xb.load(path, other).missing == []
    model.norm(model.lazy(inputs(4, 5)))
    write(path, model, "framework")
    xb.load(path, other)
    assert_same_state(model, other)


@pytest.mark.pytorch
def test_plain_safetensors_in_bfloat16(path, backend):
    from safetensors.torch import save_file

    model, other = network("pytorch").bfloat16(), network(backend, 1)
    save_file(model.state_dict(), path, {"format": "pt"})
    xb.load(path, other)
    assert_same_function(model.float(), other)


@pytest.mark.chainer
@pytest.mark.pytorch
@pytest.mark.parametrize(("origin", "module"), [("chainer", "chainer"), ("pytorch", "torch")])
def test_a_file_loads_without_its_own_framework(origin, module, tmp_path):
    model = linear(origin)
    for writer in ("xbackend", "framework"):
        write(tmp_path / writer, model, writer)
    done = run_python(
        f"""
        import sys
        sys.modules[{module!r}] = None
        import xbackend as xb
        from builders.layers import linear
        for writer in ("xbackend", "framework"):
            xb.load(f"{tmp_path}/{{writer}}", model := linear({OTHER[origin]!r}))
            print(max(array.max() for array in xb.get_state(model).values()))
        """
    )
    assert done.stdout.split() == [str(max(x.max() for x in xb.get_state(model).values()))] * 2
