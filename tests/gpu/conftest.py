"""A pretend CuPy in place of the real one."""

import os
import sys
from pathlib import Path

import pytest
from gpu import pretend_cupy, pretend_driver, simulator

from xbackend._core import cupy_arrays
from xbackend._native.cuda import first_use as found


@pytest.fixture
def builds(tmp_path_factory, monkeypatch):
    """One folder for the session's compiled code, which stays out of the user's cache."""
    folder = Path(
        os.environ.get("SIMULATOR_BUILDS") or tmp_path_factory.getbasetemp() / "simulator"
    )
    folder.mkdir(exist_ok=True)
    monkeypatch.setenv("SIMULATOR_BUILDS", str(folder))
    return folder


@pytest.fixture
def first_use(monkeypatch):
    """Makes xbackend forget what it has found out about the GPUs."""
    monkeypatch.setattr(found, "_paths", {})
    monkeypatch.setattr(found, "_warned", set())
    cupy_arrays.probe_gpus.cache_clear()
    yield
    cupy_arrays.probe_gpus.cache_clear()


@pytest.fixture
def cupy(builds, first_use, monkeypatch):
    """The pretend CuPy and the pretend driver's cards, for one test."""
    if not pretend_driver.install():
        pytest.skip("NVIDIA's own driver is loaded")
    monkeypatch.setenv("XDG_CACHE_HOME", str(builds))
    monkeypatch.setattr(pretend_driver.card, "present", True)
    for name, module in pretend_cupy.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    for record in (pretend_driver.compilations, pretend_cupy.downloads, simulator.launched):
        record.clear()
    return pretend_cupy.cupy
