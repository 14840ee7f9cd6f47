"""Runs this folder's `gpu` tests on two simulated GPUs, which need a process of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import environment

pytestmark = pytest.mark.simulated


def test_the_gpu_tests_pass_on_pretend_gpus(backend, tmp_path):
    if backend == "pytorch":
        from torch.utils import backend_registration

        if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
            pytest.skip("this PyTorch cannot define a device in Python")
    options = f"-q -p gpu.pretend_gpus -p no:cacheprovider --gpu -m gpu --backends {backend}"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options.split(), "--basetemp", tmp_path / "runs", "."],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
        env=environment(XDG_CACHE_HOME=str(tmp_path)),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 35
