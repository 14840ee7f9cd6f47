"""Compiling, caching and checking the kernel, and the slower path when that fails."""

import sys
import warnings

import numpy as np
import pytest
from gpu import pretend_driver, simulator
from gpu.log_space_ctc import reference
from numpy.testing import assert_allclose

import xbackend as xb
from xbackend._core import cupy_arrays
from xbackend._kernels.ctc import check, cuda
from xbackend._native.bare_memory import CupyMemory
from xbackend._native.cuda import compiler
from xbackend.errors import SlowPathWarning

pytestmark = pytest.mark.simulated
LOGITS = np.random.default_rng(0).standard_normal((2, 6, 5), "f")
TARGETS = [[1, 2], [3]]


@pytest.fixture
def empty_cache(cupy, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def warnings_of_two_right_losses(cupy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            loss = xb.ctc_loss(cupy.asarray(LOGITS), TARGETS, reduction="none")
            assert loss.device == cupy.cuda.Device() and loss.dtype == np.float32
            assert_allclose(loss.get(), reference(LOGITS, [6, 6], TARGETS)[0], rtol=1e-6)
    assert all(each.category is SlowPathWarning for each in caught)
    return [str(each.message) for each in caught]


def test_each_device_is_checked_once_and_the_code_is_compiled_once(cupy, empty_cache):
    for index in (1, 0):
        with cupy.cuda.Device(index):
            assert warnings_of_two_right_losses(cupy) == []
    checks = [index for name, index, _ in simulator.launched if name == "ctc_gradient"]
    assert checks == [1, 0] and len(pretend_driver.compilations) == 1


@pytest.mark.parametrize("architecture, target", [(86, "sm_86"), (85, "compute_80")])
def test_the_card_decides_the_target(cupy, empty_cache, monkeypatch, architecture, target):
    monkeypatch.setattr(pretend_driver.card, "architecture", architecture)
    assert cuda.load(0, "float32").target == target
    assert f"--gpu-architecture={target}" in pretend_driver.compilations[0]


def test_the_cache_keeps_apart_what_differs_and_survives_damage(
    cupy, empty_cache, monkeypatch, tmp_path
):
    code = compiler.compiled(cuda.SOURCE, cuda.macros("float32"), "sm_86")
    (stored,) = (tmp_path / "xbackend").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert (
        compiler.compiled(cuda.SOURCE, cuda.macros("float32"), "sm_86")
        == compiler.compiled(cuda.SOURCE, cuda.macros("float32"), "sm_86")
        == code
    )
    assert len(pretend_driver.compilations) == 2
    compiler.compiled(cuda.SOURCE, cuda.macros("float32"), "sm_90")
    compiler.compiled(cuda.SOURCE, cuda.macros("float64"), "sm_86")
    monkeypatch.setattr(compiler, "capabilities", lambda: ((99, 0), [86]))
    compiler.compiled(cuda.SOURCE, cuda.macros("float32"), "sm_86")
    assert len(pretend_driver.compilations) == 5


def test_a_cache_that_cannot_be_written_is_no_fault(cupy, empty_cache, tmp_path):
    (tmp_path / "xbackend").write_text("a file where the folder should be")
    assert cuda.load(0, "float32").target == "sm_86"


def test_a_card_too_old_warns_once(cupy, monkeypatch):
    monkeypatch.setattr(pretend_driver.card, "architecture", 35)
    (message,) = warnings_of_two_right_losses(cupy)
    assert "cuda:0" in message and "sm_35, and this NVRTC starts at sm_" in message


@pytest.mark.filterwarnings("error::xbackend.errors.SlowPathWarning")
def test_the_slower_path_can_be_refused_for_good(cupy, monkeypatch):
    monkeypatch.setattr(pretend_driver.card, "architecture", 35)
    for _ in range(2):
        with pytest.raises(SlowPathWarning):
            xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)


def test_a_driver_that_refuses_the_code_warns_once(cupy, monkeypatch):
    monkeypatch.setitem(pretend_driver.card.refusals, "cuModuleLoadData", 222)
    (message,) = warnings_of_two_right_losses(cupy)
    assert "CUDA_ERROR_UNSUPPORTED_PTX_VERSION" in message


@pytest.mark.parametrize(
    "right, wrong, told",
    [
        ("repeats ? blank : arriving", "arriving", "losses"),
        ("reversed ? before.normal() : after", "after", "gradient differs"),
    ],
)
def test_a_kernel_with_wrong_numbers_is_not_used(
    cupy, empty_cache, monkeypatch, right, wrong, told
):
    build = compiler._compile

    def spoil(files, *rest):
        spoilt = {key: text.replace(right.encode(), wrong.encode()) for key, text in files.items()}
        assert spoilt != files
        return build(spoilt, *rest)

    monkeypatch.setattr(compiler, "_compile", spoil)
    (message,) = warnings_of_two_right_losses(cupy)
    assert "failed its check" in message and told in message


def test_a_full_gpu_does_not_condemn_the_kernel(cupy, monkeypatch):
    def full(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(CupyMemory, "empty", full)
        xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="load code"):
        patch.setitem(pretend_driver.card.refusals, "cuModuleLoadData", 2)
        xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)
    assert warnings_of_two_right_losses(cupy) == []


def test_a_first_call_in_a_cuda_graph_does_not_condemn_the_kernel(cupy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cannot capture"):
        patch.setattr(pretend_driver.card, "capturing", True)
        xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)
    assert warnings_of_two_right_losses(cupy) == []


def test_a_cuda_graph_is_refused(cupy, monkeypatch):
    xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)
    monkeypatch.setattr(pretend_driver.card, "capturing", True)
    with pytest.raises(RuntimeError, match="CUDA graph cannot capture"):
        xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)


def test_the_user_can_choose_the_host(cupy, monkeypatch):
    monkeypatch.setenv("XBACKEND_CTC_GPU", "cpu")
    with pytest.raises(xb.XBackendError, match="'cuda' or 'host'"):
        xb.ctc_loss(cupy.asarray(LOGITS), TARGETS)
    monkeypatch.setenv("XBACKEND_CTC_GPU", "host")
    assert warnings_of_two_right_losses(cupy) == [] and not simulator.launched


def test_without_the_bindings_the_warning_says_how_to_get_them(cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    (message,) = warnings_of_two_right_losses(cupy)
    assert "pip install 'cuda-bindings" in message


def test_cupy_on_rocm_is_not_told_to_install_cuda(cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    (message,) = warnings_of_two_right_losses(cupy)
    assert "no kernel for ROCm" in message and "pip" not in message


@pytest.mark.pytorch
@pytest.mark.parametrize(
    "name, hip, platform",
    [("cuda:1", None, "cuda"), ("cuda:1", "6.4", "ROCm"), ("mps:0", None, "mps")],
)
def test_pytorchs_devices_and_platforms(first_use, monkeypatch, name, hip, platform):
    import torch

    from xbackend._backends.torch_backend import arrays
    from xbackend._backends.torch_backend.memory import TorchMemory

    monkeypatch.setattr(torch.version, "hip", hip)
    memory = TorchMemory(torch.device(name))
    assert (str(memory.device), memory.platform) == (name, platform)
    assert arrays.native_device(memory.device) == torch.device(name)
    if platform != "cuda":
        cause = check.PROGRAM.path_of(memory, "float32").cause
        assert f"no kernel for {platform}" in cause and "pip" not in cause


def test_cupy_without_a_driver_counts_no_gpu(cupy, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    count, cause = cupy_arrays.probe_gpus()
    assert count == 0 and "cudaErrorInsufficientDriver" in cause
