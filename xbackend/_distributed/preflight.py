"""Cheap checks of a machine's GPUs, before a job starts. They create no CUDA context."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xbackend._core import registry
from xbackend._core.arguments import callers_level
from xbackend._core.cuda_support import Build, Version
from xbackend._core.devices import Device, format_devices
from xbackend._distributed import environment
from xbackend._native.cuda import driver
from xbackend.errors import DeviceError

_MIB = 2**20
_SHARED_MEMORY = Path("/dev/shm")
_INFINIBAND = Path("/dev/infiniband")
# Docker's default is 64 MiB, and the 1 GiB that NVIDIA advises is seldom all free.
_ENOUGH_SHARED_MEMORY = 512 * _MIB
_ENOUGH_LOCKED_MEMORY = _MIB
_ENOUGH_LOCKED_MEMORY_FOR_INFINIBAND = 1024 * _MIB


@dataclass(frozen=True)
class Finding:
    """The result of one of the checks that `diagnose` makes.

    Attributes:
        check: What was checked, such as "driver".
        status: An "error" stops a job. A "warning" may stop it, or slows it.
        message: What was found.
        fix: What to do about it; empty when all is well.

    Example:
        >>> import xbackend as xb
        >>> print(xb.Finding("driver", "error", "It does not start.", "Reboot."))
        driver: It does not start. Reboot.
    """

    check: str
    status: Literal["ok", "warning", "error"]
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.check}: {self.message} {self.fix}".rstrip()


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def check_driver() -> Finding:
    found = driver.probe()
    if found.failure:
        return Finding(
            "driver",
            "error",
            f"NVIDIA's driver does not start: {found.failure}.",
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. Reboot after updating the driver. "
            "Start Docker with --gpus all.",
        )
    if found.version is None:
        return Finding(
            "driver", "ok", "There is no NVIDIA driver. (Docker hides it without --gpus.)"
        )
    message = f"It runs CUDA up to {_dotted(found.version)} and sees {len(found.cards)} GPU(s)."
    return Finding("driver", "ok", message)


def check_build(name: str, build: Build, indices: Sequence[int]) -> Iterator[Finding]:
    """Compare a CUDA build with the driver, and with each of the cards `indices`."""
    found = driver.probe()
    if found.version is None or not found.cards:
        return
    if build.failure:
        message = f"{build.title} can run no kernel: {build.failure}."
        yield Finding(f"{name} runtime", "error", message, build.replace)
        return
    if build.runtime is None:
        return
    versions = (
        f"{build.title} is built for CUDA {_dotted(build.runtime)}; "
        f"the driver runs up to {_dotted(found.version)}."
    )
    # Within one major version, a driver runs the machine code of later runtimes.
    if found.version[0] < build.runtime[0]:
        yield Finding(
            f"{name} runtime", "error", versions, f"Update the driver. Or: {build.replace}"
        )
        return
    yield Finding(f"{name} runtime", "ok", versions)
    for index in indices:
        if build.targets and index < len(found.cards):
            yield _check_card(f"{name} cuda:{index}", build, found.cards[index])


def _check_card(check: str, build: Build, card: driver.Card) -> Finding:
    subject = f"{card.name} is sm_{card.architecture}"
    if build.runs_natively(card.architecture):
        return Finding(check, "ok", f"{subject}, which {build.title} supports.")
    lacking = f"{subject}, and {build.title} has code only for {', '.join(build.targets)}."
    if build.runs_through_ptx(card.architecture):
        message = f"{lacking} The driver must translate its PTX, which slows the start."
        return Finding(check, "warning", message, build.replace)
    return Finding(check, "error", lacking, build.replace)


def _check_for_nccl(check: str, message: str, is_enough: bool, use: str, fix: str) -> Finding:
    if is_enough:
        return Finding(check, "ok", message)
    message += f" NCCL {use}, and can fail with an 'unhandled' error."
    return Finding(check, "warning", message, f"Start Docker with {fix}.")


def check_shared_memory(needed: bool) -> Iterator[Finding]:
    """`needed` says whether NCCL is to run."""
    if _SHARED_MEMORY.is_dir():
        free = shutil.disk_usage(_SHARED_MEMORY).free
        message = f"/dev/shm has {free // _MIB} MiB free."
        is_enough = not needed or free >= _ENOUGH_SHARED_MEMORY
        use, fix = "connects GPUs through it", "--shm-size=1g or --ipc=host"
        yield _check_for_nccl("shared memory", message, is_enough, use, fix)


def check_locked_memory(needed: bool) -> Iterator[Finding]:
    if sys.platform == "win32":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unlimited = limit == resource.RLIM_INFINITY
    message = "There is no limit." if unlimited else f"The limit is {limit // 1024} KiB."
    enough = _ENOUGH_LOCKED_MEMORY_FOR_INFINIBAND if _INFINIBAND.exists() else _ENOUGH_LOCKED_MEMORY
    is_enough = not needed or unlimited or limit >= enough
    fix = "--ulimit memlock=-1, or run `ulimit -l unlimited`"
    yield _check_for_nccl("locked memory", message, is_enough, "pins its buffers", fix)


def check_nccl(backend: str, build: Build, needed: bool) -> Iterator[Finding]:
    if build.nccl:
        yield Finding(f"{backend} NCCL", "ok", f"NCCL {build.nccl} loads.")
    elif needed and build.runtime:
        message = f"{build.title} finds no NCCL, which joins the GPUs of several processes."
        yield Finding(f"{backend} NCCL", "error", message, build.install_nccl)


def _problems(backend: str, devices: Sequence[Device]) -> list[Finding]:
    indices = [device.index or 0 for device in devices if device.type == "cuda"]
    if not indices:
        return []
    build, job = registry.lookup(backend).gpu.build(), environment.find_job()
    findings = [check_driver(), *check_build(backend, build, indices)]
    if job or (len(indices) > 1 and registry.FRAMEWORKS[backend].process_per_device):
        findings += check_nccl(backend, build, needed=True)
        findings += [*check_shared_memory(needed=True), *check_locked_memory(needed=True)]
    return [finding for finding in findings if finding.status != "ok"]


def _report(findings: Sequence[Finding]) -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    masked = "" if mask is None else f"\n  CUDA_VISIBLE_DEVICES is {mask!r}."
    lines = "".join(f"\n  {finding}" for finding in findings)
    return f"{lines}{masked}\nRun `xbackend doctor` for the full report."


def check(backend: str, devices: Sequence[Device]) -> None:
    """Raise for a fault that is certain to stop a job on this machine's `devices`; else warn."""
    problems = _problems(backend, devices)
    if any(problem.status == "error" for problem in problems):
        raise DeviceError(
            f"{backend} cannot train on {format_devices(devices)}:{_report(problems)}"
        )
    for problem in problems:
        warnings.warn(str(problem), RuntimeWarning, stacklevel=callers_level())


def explain(backend: str, devices: Sequence[Device]) -> str:
    """Text to attach to a job's failure: this machine's problems, or "" when it has none."""
    try:
        problems = _problems(backend, devices)
    except Exception as error:  # This must not replace the failure that it explains.
        return f"The GPUs could not be checked either ({type(error).__name__}: {error})."
    return (
        f"This machine has problems that may be the cause:{_report(problems)}" if problems else ""
    )
