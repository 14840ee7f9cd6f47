"""What mypy makes of a user's script, and of a backend that has lost part of its protocol."""

import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from processes import environment

from xbackend._core.protocols.training import Engine

pytestmark = [pytest.mark.pytorch, pytest.mark.chainer]

ROOT = Path(__file__).resolve().parents[1]

# Under --strict, a `type: ignore` that silences nothing is an error too.
SCRIPT = """
from typing import Any

import chainer.link
import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import assert_type

import xbackend as xb

class Link(chainer.link.Chain): ...
class Module(torch.nn.Module): ...

def main(world: xb.World, link: Link, module: Module, x: NDArray[np.float32]) -> None:
    assert_type(xb.to_device(link, world.device), Link)
    assert_type(xb.to_device(module, world.device), Module)
    assert_type(xb.to_device((module, "id"), 0), tuple[Module, str])
    assert_type(xb.to_device(x, "cpu"), NDArray[np.float32])
    assert_type(xb.to_device(x, world.device), Any)
    assert_type(xb.to_device([x], "cuda:0"), Any)
    assert_type(xb.unwrap(link), Link)
    assert_type(xb.unwrap(module), Module)
    assert_type(xb.asarray([1], like=x), NDArray[Any])
    assert_type(xb.asarray([1], like=x, backend="pytorch"), Any)
    assert_type(xb.asarray([1], like=link), Any)
    assert_type(xb.asarray([1], like=module), Any)
    assert_type(xb.Updater(link, None, lambda model, batch: 0).model, Link)
    assert_type(xb.Updater(module, None, lambda model, batch: 0).model, Module)
    assert_type(xb.ctc_loss(x, [[1]]), NDArray[np.float32])
    xb.ctc_loss(x, [[1]], layout="TNC")  # type: ignore[arg-type]
    assert_type(xb.launch(lambda world: "done"), str)
    xb.Updater(module, None, lambda model, batch: 0, precision="half")  # type: ignore[arg-type]
"""
WITH_PYTORCH = """
def tensors(module: Module, tensor: torch.Tensor, weight: torch.nn.Parameter) -> None:
    assert_type(xb.to_device(tensor, module), torch.Tensor)
    assert_type(xb.to_device(np.zeros(1), module), Any)
    assert_type(xb.to_device({"x": tensor}, "cuda:0"), dict[str, torch.Tensor])
    assert_type(xb.asarray([1], like=tensor), torch.Tensor)
    assert_type(xb.asarray([1], like=weight, dtype="float16"), torch.Tensor)
    assert_type(xb.unwrap(torch.nn.DataParallel(module)), Any)
    assert_type(xb.unwrap(torch.nn.parallel.DistributedDataParallel(module)), Any)
"""


def mypy(folder, *arguments, **variables):
    """What mypy reports, or nothing if it is content."""
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        env=environment(**variables),
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout if done.returncode else ""


def errors_in_script(folder, script, *options):
    (folder / "script.py").write_text(script)
    strict = "--strict", "--allow-subclassing-any", "--ignore-missing-imports"
    # On the path, xbackend is read as an installed package is, through its py.typed.
    return mypy(folder, *strict, *options, "script.py", PYTHONPATH=str(ROOT))


def test_a_script_with_pytorch_installed(tmp_path):
    # These parts of PyTorch define no type that the script meets, and take most of the time.
    parts = """_dynamo _export _functorch _higher_order_ops _inductor _refs ao export fx onnx
        distributed.checkpoint distributed.fsdp distributed.tensor"""
    modules = ",".join(["sympy.*", *(f"torch.{each}.*" for each in parts.split())])
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{modules}]\nfollow_imports = skip\n")
    assert errors_in_script(tmp_path, SCRIPT + WITH_PYTORCH) == ""


def test_a_script_with_no_framework_installed(tmp_path):
    venv.create(tmp_path / "bare")
    (packages,) = (tmp_path / "bare").glob("lib/*/site-packages")
    (packages / "numpy").symlink_to(Path(np.__file__).parent)
    script = SCRIPT + "assert_type(torch.zeros(1), Any)\n"
    assert errors_in_script(tmp_path, script, "--python-executable=bare/bin/python") == ""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the source that passes. It keeps mypy's cache, so later checks are quick."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "xbackend", folder / "xbackend")
    shutil.copy(ROOT / "pyproject.toml", folder)
    assert mypy(folder) == ""
    return folder


def errors_after_edit(checkout, path, old, new):
    original = path.read_text()
    assert old in original
    path.write_text(original.replace(old, new))
    try:
        return mypy(checkout)
    finally:
        path.write_text(original)


@pytest.mark.parametrize("package", ["chainer_backend", "torch_backend"])
def test_a_renamed_method_of_an_engine_fails(checkout, package):
    path = checkout / "xbackend" / "_backends" / package / "engine.py"
    method = [name for name in vars(Engine) if not name.startswith("_")][-1]
    errors = errors_after_edit(checkout, path, f"def {method}(", f"def {method}_renamed(")
    assert re.search(rf'{package}/backend.py:\d+: error: .*"engine"', errors), errors


@pytest.mark.parametrize("package", ["chainer_backend", "numpy_backend", "torch_backend"])
def test_a_misspelt_module_of_a_backend_fails(checkout, package):
    path = checkout / "xbackend" / "_backends" / package / "backend.py"
    errors = errors_after_edit(checkout, path, " arrays,", " arays as arrays,")
    assert re.search(rf'{package}/backend.py:\d+: error: .*"arays"', errors), errors
