"""A pytest plugin that makes `--gpu` tests run on the simulator: pytest -p gpu.pretend_gpus."""

import pytest
from gpu import pretend_cupy

pretend_cupy.install()


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if "pytorch" in config.getoption("backends"):
        from gpu import pretend_torch_cuda

        pretend_torch_cuda.install()
