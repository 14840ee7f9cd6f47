"""`xbackend doctor`, as a user runs it. Faults are planted in its trials by a sitecustomize."""

import json
import os
import runpy
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from processes import LOOPBACK, environment, run_python

import xbackend as xb
from xbackend._core import registry
from xbackend._tools import isolation


def xbackend(*arguments, **variables):
    command = [sys.executable, "-m", "xbackend", *map(str, arguments)]
    env = environment(**LOOPBACK, **variables)
    return subprocess.run(
        command, capture_output=True, text=True, env=env, cwd=Path(__file__).parent
    )


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Makes every new Python process run some code first."""

    def plant(code):
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(code))
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{environment()['PYTHONPATH']}")

    return plant


def trial(name, *arguments, timeout=60):
    findings, _ = isolation.run("trial", "the fix", timeout, name, *arguments)
    return {finding.check: finding for finding in findings}


def test_a_healthy_machine_without_a_gpu_passes_also_inside_a_job(backend):
    job = {"RANK": "1", "WORLD_SIZE": "4", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4"}
    done = xbackend("doctor", "--json", "--backend", backend, CUDA_VISIBLE_DEVICES="", **job)
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["ok"], done.stdout
    statuses = {each["check"]: each["status"] for each in report["findings"]}
    for check in ("versions", "driver", "CUDA_VISIBLE_DEVICES", "locked memory", backend):
        assert statuses[check] == "ok"
    assert statuses[f"{backend} CTC on cpu"] == statuses[f"{backend} all-reduce on cpu,cpu"] == "ok"


def test_a_crash_on_import_is_a_finding_and_a_failing_exit(backend, plant):
    module = registry.FRAMEWORKS[backend].module
    plant(f"""
        import os, signal, sys
        def crash(event, arguments):
            if event == "import" and arguments[0].startswith("{module}."):
                os.kill(os.getpid(), signal.SIGSEGV)
        sys.addaudithook(crash)
    """)
    done = xbackend("doctor", "--backend", backend)
    assert done.returncode == 1 and done.stdout.endswith("1 error(s), 0 warning(s).\n")
    assert f"error    {backend}: The trial was killed by SIGSEGV" in done.stdout
    assert "Fix: Install it again: pip install" in done.stdout


def test_diagnose_imports_no_framework_and_misses_none_silently():
    run_python("""
        import sys, xbackend as xb
        sys.modules["torch"] = sys.modules["chainer"] = None
        errors = [finding for finding in xb.diagnose() if finding.status == "error"]
        assert [error.check for error in errors] == ["chainer", "pytorch"], errors
        assert all(type(error) is xb.Finding and "pip install" in error.fix for error in errors)
    """)


def test_a_hang_is_a_finding_and_leaves_no_process(plant, tmp_path):
    plant(f"""
        import os, time
        if os.fork() == 0:
            open("{tmp_path}/child", "w").write(str(os.getpid()))
        time.sleep(600)
    """)
    finding = trial("machine", timeout=2)["trial"]
    assert (finding.status, finding.fix) == ("error", "the fix")
    assert "did not finish in 2 s" in finding.message
    stat = Path("/proc", (tmp_path / "child").read_text(), "stat")
    for _ in range(100):
        if not stat.exists() or " Z " in stat.read_text():
            return
        time.sleep(0.05)
    pytest.fail("the trial's child lives on")


@pytest.mark.chainer
def test_a_wrong_gradient_is_an_error(plant):
    plant("""
        from xbackend._ctc.forward_backward import PlainLoss
        right = PlainLoss.backward
        PlainLoss.backward = lambda *arguments: 1.001 * right(*arguments)
    """)
    finding = trial("ctc", "trial", "chainer", "cpu")["trial"]
    assert finding.status == "error" and "wrong numbers" in finding.message


@pytest.mark.chainer
def test_replicas_that_do_not_combine_are_an_error(plant):
    plant("""
        from xbackend._backends.chainer_backend import parallel_updater
        parallel_updater._Model.addgrads = lambda self, other: None
    """)
    assert "wrong numbers" in trial("reduce", "trial", "chainer", ["cpu", "cpu"])["trial"].message


@pytest.fixture
def cards(driver_library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_library.parent), prepend=os.pathsep)
    return lambda machine: monkeypatch.setenv("PRETEND_DRIVER", machine)


def test_a_mask_that_hides_every_gpu_is_a_warning(cards, monkeypatch):
    cards("12080 100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setenv("XBACKEND_CTC_KERNEL", "numpy")
    findings = trial("machine")
    assert findings["driver"].status == "ok"
    assert findings["CUDA_VISIBLE_DEVICES"].status == findings["CPU kernel"].status == "warning"


@pytest.mark.chainer
def test_a_gpu_that_the_framework_cannot_see_is_a_warning(cards, plant):
    cards("12080 0 86")
    plant("import sys; sys.modules['cupy'] = None")
    finding = trial("framework", "chainer", 1)["chainer"]
    assert finding.status == "warning" and "pip install" in finding.fix


@pytest.mark.chainer
@pytest.mark.simulated
def test_each_gpu_is_tried(plant, tmp_path_factory):
    plant("""
        import sys
        from gpu import pretend_cupy
        pretend_cupy.install()
        sys.modules["mpi4py"] = None
    """)
    builds = tmp_path_factory.getbasetemp() / "simulator"
    builds.mkdir(exist_ok=True)
    caches = {"SIMULATOR_BUILDS": str(builds), "XDG_CACHE_HOME": str(builds)}
    done = xbackend("doctor", "--backend", "chainer", **caches)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        "ok       NVRTC cuda:1: Card B is sm_86",
        "ok       chainer cuda:1: Card B is sm_86",
        "ok       chainer CTC on cuda:1: The loss and gradient are right, on the CUDA kernel",
        "ok       chainer all-reduce on cuda:0,cuda:1",
    ):
        assert line in done.stdout


@pytest.mark.chainer
def test_a_card_newer_than_nvrtc_stops_chainer_unless_cupy_makes_ptx(cards, plant, monkeypatch):
    cards("13000 0 120")
    plant("import sys; from gpu import pretend_cupy; sys.modules.update(pretend_cupy.MODULES)")
    finding = trial("framework", "chainer", 1)["chainer cuda:0"]
    assert finding.status == "error" and "CUPY_COMPILE_WITH_PTX=1" in finding.fix
    monkeypatch.setenv("CUPY_COMPILE_WITH_PTX", "1")
    assert trial("framework", "chainer", 1)["chainer cuda:0"].status == "warning"


@pytest.mark.gpu
def test_this_machines_gpus_are_healthy(backend):
    findings = xb.diagnose(backend)
    assert [str(each) for each in findings if each.status == "error"] == []
    assert any("on the CUDA kernel" in each.message for each in findings)


@pytest.mark.parametrize(
    "arguments, told",
    [
        (["doctor", "--backend", "jax"], "'jax', which is no backend"),
        (["doctor", "--timeout", "nan"], "timeout is nan"),
        (["inspect", "absent.safetensors"], "absent.safetensors"),
        ([], "required"),
    ],
)
def test_a_mistake_gives_a_message_and_no_traceback(arguments, told, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["xbackend", *arguments])
    with pytest.raises(SystemExit) as exit_:  # Any other error would print a traceback.
        runpy.run_module("xbackend", run_name="__main__")
    stderr = capsys.readouterr().err
    assert exit_.value.code not in (0, None) and told in stderr and "Traceback" not in stderr


def test_inspect_lists_a_checkpoint(backend, tmp_path):
    from builders.speech import model

    xb.save(tmp_path / "a.safetensors", model(backend))
    done = xbackend("inspect", tmp_path / "a.safetensors")
    assert done.returncode == 0 and "linear." in done.stdout
