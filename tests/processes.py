"""Runs Python code in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).resolve().parent


def environment(**variables):
    """The environment of a child that can import the tests' helper modules."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def run_python(code, *, check=True, timeout=120, **variables):
    """Run `code` away from the checkout, so that it imports the installed package."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=TESTS,
        env=environment(**variables),
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
