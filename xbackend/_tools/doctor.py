"""`diagnose`: can this machine train? Each part is tried in a process of its own."""

import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import util
from numbers import Real
from pathlib import Path
from typing import Literal

import numpy as np

from xbackend._core import registry
from xbackend._core.version import name_and_version
from xbackend._distributed.preflight import Finding
from xbackend._tools import isolation
from xbackend.errors import ArgumentError

__all__ = ["Finding", "diagnose"]

TIMEOUT = 120.0
_CTC_FIX = (
    "Fix the problems above first. If there are none, set {} to avoid the fast kernel, "
    "and report this output."
)
_GPU_LINK_FIX = (
    "Fix the problems above first. If it hangs, try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO shows more."
)
_CPU_LINK_FIX = "Check that this user may start processes and open sockets on 127.0.0.1."
_MPI_FIX = "Only jobs under MPI need this. Use the mpiexec of the MPI that mpi4py loads."


def _versions() -> Finding:
    return Finding(
        "versions",
        "ok",
        f"{name_and_version()}, NumPy {np.__version__}, Python {platform.python_version()} "
        f"({sys.executable}) on {platform.platform()}.",
    )


def _under_mpi(backend: str, devices: list[str], timeout: float) -> Iterator[Finding]:
    beside_python = shutil.which("mpiexec", path=Path(sys.executable).parent)
    mpiexec = beside_python or shutil.which("mpiexec")
    if mpiexec and util.find_spec("mpi4py"):
        check = f"{backend} all-reduce under MPI on {','.join(devices)}"
        trial = "reduce", check, backend, devices
        findings, _ = isolation.run(check, _MPI_FIX, timeout, *trial, launcher=[mpiexec, "-n", "2"])
        for finding in findings:
            yield replace(finding, status="warning") if finding.status == "error" else finding


def _backend(backend: str, cards: int, timeout: float) -> Iterator[Finding]:
    framework = registry.FRAMEWORKS[backend]
    fix = f"Install it again: {framework.reinstall}"
    findings, gpus = isolation.run(backend, fix, timeout, "framework", backend, cards)
    yield from findings
    if gpus is None:
        return
    on_gpus = [f"cuda:{index}" for index in range(gpus)]
    for device in ("cpu", *on_gpus):
        check = f"{backend} CTC on {device}"
        way_out = "XBACKEND_CTC_KERNEL=numpy" if device == "cpu" else "XBACKEND_CTC_GPU=host"
        fix = _CTC_FIX.format(way_out)
        yield from isolation.run(check, fix, timeout, "ctc", check, backend, device)[0]
    pair, fix = (on_gpus[:2], _GPU_LINK_FIX) if gpus > 1 else (["cpu", "cpu"], _CPU_LINK_FIX)
    check = f"{backend} all-reduce on {','.join(pair)}"
    yield from isolation.run(check, fix, timeout, "reduce", check, backend, pair)[0]
    if not framework.process_per_device:
        yield from _under_mpi(backend, pair, timeout)


def examine(backend: str | None, timeout: float) -> Iterator[Finding]:
    """Yield each finding as soon as it is known."""
    if not (isinstance(timeout, Real) and 0 < timeout < 1e6):
        raise ArgumentError(f"timeout is {timeout!r}. Pass seconds above 0 and below 1,000,000.")
    wanted = list(registry.FRAMEWORKS) if backend is None else [registry.canonical_name(backend)]
    yield _versions()
    fix = "Check `nvidia-smi`. Reboot if that fails or hangs too."
    findings, cards = isolation.run("machine", fix, timeout, "machine")
    yield from findings
    installed = [name for name in wanted if registry.is_installed(name)]
    for name in wanted:
        framework = registry.FRAMEWORKS[name]
        if name in installed:
            yield from _backend(name, cards or 0, timeout)
        elif installed:
            yield Finding(name, "ok", f"{framework.title} is not installed.")
        else:
            yield Finding(name, "error", f"{framework.title} is not installed.", framework.install)


def diagnose(
    backend: Literal["chainer", "pytorch"] | None = None, *, timeout: float = TIMEOUT
) -> list[Finding]:
    """Check the machine, and train a step on each device of `backend` or of all installed ones.

    A trial that crashes, or outlasts `timeout` seconds, becomes a finding. The calling process
    imports no framework and touches no GPU.

    Args:
        backend: "chainer" or "pytorch"; by default, each one that is installed.
        timeout: The seconds that each trial may take.

    Returns:
        A `Finding` for each check, in order. The machine can train if none is an "error".

    Example:
        >>> import xbackend as xb
        >>> [finding for finding in xb.diagnose("chainer") if finding.status == "error"]
        []
    """
    return list(examine(backend, timeout))
