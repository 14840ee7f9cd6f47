"""One suite for all backends.

A test says what it needs with the `backend` fixture or the `pytorch` and `chainer` marks, and
imports frameworks inside its body. `--backends` says what the environment must have.
"""

import contextlib
import gc
import importlib
import os
from pathlib import Path

import pytest
from jobs import Job

import xbackend  # noqa: F401 - lets Chainer import

MODULES = {"chainer": "chainer", "pytorch": "torch"}

with contextlib.suppress(ModuleNotFoundError):  # scripts/check_gpu.sh manages without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backends", default="chainer,pytorch", help="fail unless these import")
    parser.addoption("--gpu", action="store_true", help="also run the tests that need a GPU")


def pytest_configure(config):
    for name in config.getoption("backends").split(","):
        try:
            importlib.import_module(MODULES[name])
        except ImportError as error:
            raise pytest.UsageError(f"--backends asks for {name}: {error}") from error


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own.
def pytest_collection_modifyitems(config, items):
    lacking = set(MODULES) - set(config.getoption("backends").split(","))
    if not config.getoption("gpu"):
        lacking.add("gpu")
    runnable, others = [], []
    for item in items:
        needs = {mark.name for mark in item.iter_markers()}
        (others if needs & lacking else runnable).append(item)
        if config.pluginmanager.has_plugin("xdist"):
            # One worker gets the tests that mostly wait for processes, and one the standing jobs.
            waits = item.path.parent.name in ("distributed", "tools", "tests")
            item.add_marker(pytest.mark.xdist_group("waiting" if waits else "working"))
    config.hook.pytest_deselected(items=others)
    items[:] = runnable
    gc.freeze()  # The frameworks are imported by now, and hold no garbage worth the search.


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in MODULES])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def one_thread():
    """PyTorch's threads wait longer for each other than many tiny operations take."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared_data():
    """Recordings and published vectors that are not part of the repository."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("XBACKEND_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no test data in {folder}; set XBACKEND_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def open_job(tmp_path_factory):
    jobs = {}

    def open_job(backend, replicas, mpi=False):
        key = backend, replicas, mpi
        if key in jobs and jobs[key].broken:
            jobs.pop(key).close()
        if key not in jobs:
            jobs[key] = Job(tmp_path_factory.mktemp("job"), *key)
        return jobs[key]

    yield open_job
    for job in jobs.values():
        job.close()


def _layouts(*layouts):
    return [
        pytest.param(each, marks=getattr(pytest.mark, each[0]), id="-".join(map(str, each)))
        for each in layouts
    ]


_SINGLE = [("chainer", 1), ("pytorch", 1)]
_PAIRS_OF_RANKS = [("pytorch", 2), ("chainer", 2, "mpi")]
_PAIRS = [("chainer", 2), *_PAIRS_OF_RANKS]
_MORE = [("chainer", 3), ("chainer", 4), ("pytorch", 3)]


@pytest.fixture(params=_layouts(*_SINGLE, *_PAIRS, *_MORE))
def job(request, open_job):
    """One to four replicas."""
    return open_job(*request.param)


@pytest.fixture(params=_layouts(*_PAIRS))
def pair(request, open_job):
    """Two replicas."""
    return open_job(*request.param)


@pytest.fixture(params=_layouts(*_PAIRS_OF_RANKS))
def ranks(request, open_job):
    """Two replicas in two processes."""
    return open_job(*request.param)
