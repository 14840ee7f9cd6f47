"""Choosing a backend, and importing no more than was asked for."""

import argparse
import sys

import numpy as np
import pytest
from processes import run_python

import xbackend as xb
from xbackend._core import registry


def parse(*flags):
    return xb.add_arguments(argparse.ArgumentParser()).parse_args(flags)


@pytest.mark.parametrize(
    ("flags", "backend_name", "devices"),
    [
        ([], None, "auto"),
        (["--backend", "Torch", "--devices", "cpu, CPU"], "pytorch", "cpu,cpu"),
        (["--backend", "chainer", "--devices", "gpu:1,@cupy:0"], "chainer", "cuda:1,cuda:0"),
        (["--ngpu", "0"], None, "cpu"),
        (["--ngpu", "2"], None, "cuda:0,cuda:1"),
    ],
)
def test_flags(flags, backend_name, devices):
    args = parse(*flags)
    assert (args.backend, args.devices) == (backend_name, devices)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--backend", "jax"], "'chainer' or 'pytorch'"),
        (["--devices", "tpu"], "not a device"),
        (["--ngpu", "-1"], "0 for the CPU"),
        (["--ngpu", "1", "--devices", "cpu"], "not allowed with"),
    ],
)
def test_bad_flags(flags, words, capsys):
    with pytest.raises(SystemExit):
        parse(*flags)
    assert words in capsys.readouterr().err


def test_the_argument_then_the_variable_then_the_only_one_installed(monkeypatch):
    monkeypatch.setenv("XBACKEND", "Chainer")
    assert (xb.resolve_backend("TORCH"), xb.resolve_backend()) == ("pytorch", "chainer")
    monkeypatch.setenv("XBACKEND", "keras")
    with pytest.raises(ValueError, match=r"\$XBACKEND is 'keras'"):
        xb.resolve_backend()
    monkeypatch.delenv("XBACKEND")
    monkeypatch.setattr(registry, "is_installed", "pytorch".__eq__)
    assert xb.resolve_backend() == "pytorch"
    monkeypatch.setattr(registry, "is_installed", lambda name: True)
    with pytest.raises(ValueError, match="neither was chosen"):
        xb.resolve_backend()
    monkeypatch.setattr(registry, "is_installed", lambda name: False)
    with pytest.raises(ImportError, match="pip install torch"):
        xb.resolve_backend()


def test_pick_imports_only_what_is_chosen(backend):
    other = "chainer" if backend == "pytorch" else "pytorch"
    assert (
        xb.pick(backend, **{backend: "os.path:join", other: "absent:name"})
        is sys.modules["os"].path.join
    )
    assert xb.pick(backend, **{backend: "plain text"}) == "plain text"
    with pytest.raises(ValueError, match=f"Add {backend}="):
        xb.pick(backend, **{other: 1})
    with pytest.raises(ValueError, match="has no 'joim'"):
        xb.pick(backend, **{backend: "os.path:joim"})


@pytest.mark.parametrize(("name", "module"), [("pytorch", "torch"), ("chainer", "chainer")])
def test_missing_and_broken_frameworks_get_different_errors(name, module, tmp_path):
    (tmp_path / f"{module}.py").write_text("raise OSError('libgomp.so.1: no such file')")
    code = f"""
        import sys, xbackend as xb
        sys.path.insert(0, {str(tmp_path)!r})
        sys.modules["{module}"] = None
        for case in ("missing", "broken"):
            try:
                xb.asarray([1], backend="{name}")
            except xb.XBackendError as e:
                print(isinstance(e, ImportError), isinstance(e, ModuleNotFoundError), e)
            sys.modules.pop("{module}", None)
    """
    missing, broken = run_python(code).stdout.splitlines()
    assert (
        missing.startswith("True True")
        and "is not installed" in missing
        and "pip install" in missing
    )
    assert broken.startswith("True False") and "libgomp" in broken and "--force-reinstall" in broken


def test_importing_and_numpy_work_import_no_framework():
    run_python("""
        import sys, numpy, xbackend as xb
        xb.seed(1)
        xb.ctc_loss(numpy.zeros((1, 3, 2), "f"), [[1]])
        xb.to_device({"x": numpy.zeros(2)}, "cpu")
        assert not {"torch", "chainer", "cupy", "mpi4py"} & set(sys.modules)
    """)


@pytest.mark.chainer
def test_chainer_never_imports_pytorch():
    run_python("""
        import sys, xbackend as xb
        xb.ctc_loss(xb.asarray([[[0.0, 1.0]]], backend="chainer"), [[1]])
        assert "torch" not in sys.modules
    """)


def test_backend_of(backend):
    assert xb.backend_of(np.zeros(1)) == "numpy"
    assert xb.backend_of(xb.asarray([1.0], backend=backend)) in (backend, "numpy")
    with pytest.raises(TypeError, match="A list belongs to no backend"):
        xb.backend_of([1])


@pytest.mark.pytorch
def test_pytorch_imported_later_is_seeded_and_never_imports_chainer():
    run_python("""
        import random, sys, numpy, xbackend as xb
        xb.seed(5)
        import torch
        drawn = torch.rand(3).tolist(), numpy.random.rand(), random.random()
        expected = torch.rand(3, generator=torch.Generator().manual_seed(5)).tolist()
        assert drawn == (expected, numpy.random.RandomState(5).rand(), random.Random(5).random())
        xb.ctc_loss(xb.asarray([[[0.0, 1.0]]], backend="pytorch"), [[1]])
        assert "chainer" not in sys.modules
    """)


@pytest.mark.parametrize("value", [-1, 2**64, 1.5, None])
def test_a_bad_seed(value):
    with pytest.raises(ValueError, match="Use an integer"):
        xb.seed(value)
