"""`xbackend run`."""

import signal
import subprocess
import sys

import pytest
from processes import environment


@pytest.fixture
def run(tmp_path):
    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        line = [sys.executable, "-m", "xbackend", "run", *arguments]
        return subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=environment())

    return run


def test_arguments_and_the_status_pass_and_nothing_is_imported_early(run):
    program = (
        "import sys, sitecustomize\n"
        "print(sys.argv[1:], 'numpy' in sys.modules, hasattr(sitecustomize, 'gc'))\n"
        "sys.exit(7)"
    )
    for start in ["program.py"], ["-m", "program"]:
        done = run(*start, "--help", "-m", "--", "a b", program=program)
        assert done.stdout == "['--help', '-m', '--', 'a b'] False True\n", done.stderr
        assert done.returncode == 7
    assert (
        run("killed.py", killed="import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM
    )


def test_the_children_of_a_shell_script_have_the_drop_ins(backend, run, tmp_path):
    checks = {
        "chainer": "import chainer; from chainer_ctc.warpctc import ctc; print(ctc.__module__)",
        "pytorch": "import xbackend, torch, torchaudio.functional as audio, warprnnt_pytorch\n"
        "print(torch.nn.functional.ctc_loss.__module__, audio.rnnt_loss.__module__)",
    }
    (package := tmp_path / "torchaudio" / "functional").mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("from .functional import rnnt_loss")
    (package / "functional.py").write_text("rnnt_loss = None")
    (tmp_path / "run.sh").write_text(f"#!/bin/sh\n'{sys.executable}' child.py\n")
    (tmp_path / "run.sh").chmod(0o755)
    done = run("run.sh", child=checks[backend])
    assert done.stdout and done.stderr == ""
    assert all(each.startswith("xbackend.dropin.") for each in done.stdout.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "no program"), (["-m"], "no module"), (["absent"], "no program absent")],
)
def test_a_mistake_is_one_line(run, arguments, words):
    done = run(*arguments)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1


def test_a_shells_pipeline_ends_quietly(run, tmp_path):
    (tmp_path / "run.sh").write_text("#!/bin/sh\nyes | head -1\n")
    (tmp_path / "run.sh").chmod(0o755)
    done = run("run.sh")
    assert (done.stdout, done.stderr) == ("y\n", "")


@pytest.mark.pytorch
def test_a_drop_in_may_be_what_first_imports_pytorch(run):
    program = (
        "from xbackend.dropin.torch_functional import ctc_loss, _pytorchs_own\n"
        "import torch; assert torch.nn.functional.ctc_loss is ctc_loss is not _pytorchs_own"
    )
    assert run("program.py", program=program).stderr == ""
