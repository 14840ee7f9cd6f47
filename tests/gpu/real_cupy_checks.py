"""Checks that need CuPy and NVRTC but no GPU. Pytest collects this file only when it is named."""

import pkgutil
import re

import cupy
import pytest
from cupy.cuda import nvrtc
from gpu import pretend_cupy
from processes import run_python

from xbackend._core import cuda_support
from xbackend._kernels.ctc import cuda
from xbackend._kernels.transducer import cuda as transducer
from xbackend._native.cuda import compiler, driver, module
from xbackend.errors import KernelError

_, ARCHITECTURES = compiler.capabilities()
without_a_driver = pytest.mark.skipif(bool(driver.probe().version), reason="there is a driver")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_gets_machine_code(architecture):
    target = compiler.choose_target(architecture)
    assert target == f"sm_{architecture}"
    ends = architecture in (min(ARCHITECTURES), max(ARCHITECTURES))
    for dtype in module.LOGIT_TYPES if ends else ["float32"]:
        code = compiler.compiled(cuda.SOURCE, cuda.macros(dtype), target)
        assert code.startswith(b"\x7fELF")
        assert all(f".text.{name}\0".encode() in code for name in cuda.KERNELS)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [(min(ARCHITECTURES), "float16"), (80, "float64"), (max(ARCHITECTURES), "bfloat16")],
)
def test_the_transducers_kernels_compile(architecture, dtype):
    code = compiler.compiled(transducer.SOURCE, transducer.macros(dtype), f"sm_{architecture}")
    assert all(f".text.{name}\0".encode() in code for name in transducer.KERNELS)


@pytest.mark.parametrize("dtype", module.LOGIT_TYPES)
def test_a_card_newer_than_nvrtc_gets_ptx(dtype):
    ptx = compiler.compiled(cuda.SOURCE, cuda.macros(dtype), compiler.choose_target(990)).decode()
    assert f".target sm_{max(ARCHITECTURES)}" in ptx
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.DOTALL))
    # The 22 fields that cuda.py packs.
    assert [re.findall(r"\[(\d+)\]", entries[name]) for name in cuda.KERNELS] == [["176"]] * 4
    atomics = re.findall(r"\b(?:atom|red)\.[\w.]+", ptx)
    assert atomics and all(each.endswith((".u32", ".u64")) for each in atomics)


def test_a_card_older_than_nvrtc_is_named():
    with pytest.raises(KernelError, match=f"sm_20, and this NVRTC starts at sm_{ARCHITECTURES[0]}"):
        compiler.choose_target(20)


def test_a_compile_error_shows_the_log(monkeypatch):
    monkeypatch.setitem(module.LOGIT_TYPES, "float32", "Absent")
    with pytest.raises(KernelError, match=r'(?s)NVRTC cannot compile for sm_80.*"Absent"'):
        compiler.compiled(cuda.SOURCE, cuda.macros("float32"), "sm_80")


def test_the_pretend_cupy_invents_no_name():
    parts = ("", ".random", ".cuda", ".cuda.runtime", ".cuda.driver", "_backends.cuda.libs.nvrtc")
    for name in (f"cupy{part}" for part in parts):
        real = pkgutil.resolve_name(name)
        public = {each for each in vars(pretend_cupy.MODULES[name]) if each[0] != "_"}
        public -= {"cublas", "curand"}  # whose libraries are not installed
        assert {each for each in public if not hasattr(real, each)} == set()
    for real, pretend in (
        (cupy.cuda.Device, pretend_cupy.Device),
        (cupy.ndarray, pretend_cupy.ndarray),
    ):
        assert {each for each in vars(pretend) if each[0] != "_"} <= set(dir(real))


def test_the_build_is_read_from_nvrtc():
    found = cuda_support.cupy_build()
    assert not found.failure and found.runtime[0] == nvrtc.getVersion()[0]
    assert compiler.build().targets == found.targets
    assert found.runs_natively(80) and not found.runs_natively(990)


@without_a_driver
def test_no_gpu_is_claimed():
    run_python("""
        import pytest, xbackend as xb
        from gpu.chainer_kernels import import_chainer
        assert import_chainer().backends.cuda.available
        with pytest.raises(xb.XBackendError, match="cuda:0 was asked for.*CuPy cannot reach a GPU"):
            xb.asarray([1.0], backend="chainer", device=0)
        assert str(xb.device("auto")) == "cpu"
    """)


def test_chainer_without_cublas_is_explained():
    run_python("""
        import sys
        sys.modules["cupy_backends.cuda.libs.cublas"] = sys.modules["cupy.cuda.cublas"] = None
        from xbackend._core import registry
        build = registry.lookup("chainer").gpu.build()
        assert "Chainer cannot use it" in build.failure and "cublas" in build.failure, build
        assert "[ctk]" in build.replace
    """)


def test_chainer_finds_its_names_in_cupy_and_needs_no_cudnn():
    run_python("""
        import warnings
        from gpu import chainer_kernels
        cuda = chainer_kernels.import_chainer().backends.cuda
        missing = chainer_kernels.missing_names()
        assert missing <= {"cupy.cudnn", "cupy.cuda.cudnn"}, missing
        assert hasattr(cuda.ndarray, "scatter_add")  # deprecated, and behind every x[index]
        if cuda._cupy_major >= 14:
            warnings.simplefilter("error")
            assert not cuda.should_use_cudnn(">=auto")
            cuda.check_cuda_available()
    """)


def test_chainers_own_kernels_compile():
    run_python("""
        from gpu import chainer_kernels
        chainer_kernels.import_chainer()
        kernels, made_at_run_time = chainer_kernels.collect()
        assert (len(kernels), len(made_at_run_time)) == (139, 11), made_at_run_time
        for real in ("float", "double"):
            errors = chainer_kernels.compile_errors(kernels, real)
            assert not errors, "\\n".join(errors)
    """)


def test_the_kernels_of_our_optimizers_compile():
    run_python("""
        from types import SimpleNamespace
        from gpu import chainer_kernels
        chainer = chainer_kernels.import_chainer()
        import xbackend as xb
        from xbackend._backends.chainer_backend import multi_tensor

        kernels, make = {}, chainer.backends.cuda.elementwise

        def collect(*definition):
            kernels[f"{definition[-1]} {len(kernels)}"] = make(*definition)
            return lambda *arrays: None

        chainer.backends.cuda.elementwise = collect
        on_a_gpu = SimpleNamespace(array=None, grad=None)
        for name, options in [
            ("sgd", {"momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
            ("adam", {"amsgrad": True}),
            ("adamw", {}),
            ("adadelta", {}),
        ]:
            link = chainer.links.Linear(1, 1)
            xb.make_optimizer(link, name, lr=0.1, **options)
            rule = link.W.update_rule
            rule._state = dict.fromkeys(rule.slots())
            rule._update_on_gpu(on_a_gpu)
        multi_tensor.blend([None], [on_a_gpu], 0.9)
        assert len(kernels) == 5
        for real in ("float", "double"):
            errors = chainer_kernels.compile_errors(kernels, real)
            assert not errors, "\\n".join(errors)
    """)
