"""Runs Python code in a process of its own."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).resolve().parent
# Keeps the sockets of gloo and MPICH on this machine.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "sockets",
    "FI_SOCKETS_IFACE": "lo",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(**variables):
    """The environment of a child that can import the tests' helper modules."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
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
