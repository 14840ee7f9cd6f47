"""The doctor's trials. Each runs in a process of its own, which `isolation` starts."""

import dataclasses
import itertools
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xbackend._core import cupy_arrays, placement, registry
from xbackend._core.protocols import HostArray
from xbackend._ctc.loss import ctc_loss
from xbackend._distributed import preflight
from xbackend._distributed.launching import launch
from xbackend._distributed.preflight import Finding
from xbackend._distributed.world import World
from xbackend._kernels.ctc.check import PROGRAM
from xbackend._native.cuda import compiler, driver
from xbackend._native.extension import kernel_path
from xbackend._params.access import get_state
from xbackend._training.optimizers import make_optimizer
from xbackend._training.updater import Updater
from xbackend.errors import KernelError, SlowPathWarning, XBackendError

TrialResult = tuple[list[Finding], int]  # The number is that of the GPUs which the trial counted.

_LOGITS = np.sin(np.arange(15, dtype=np.float32)).reshape(1, 5, 3)
_TARGETS = ([1, 2], [2, 2])  # one for each replica
_TOLERANCE = 1e-5


def _cpu_kernel() -> Finding:
    try:
        name, reason = kernel_path()
    except KernelError as error:
        return Finding("CPU kernel", "error", "None can be chosen.", str(error))
    if name == "numpy":
        return Finding("CPU kernel", "warning", "CTC runs on NumPy, which is slow.", reason)
    return Finding("CPU kernel", "ok", f"{name}. {reason}")


def _visible_devices(found: driver.Driver) -> Finding:
    check, mask = "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return Finding(check, "ok", "It is not set.")
    asked = [entry for entry in mask.split(",") if entry.strip() not in ("", "-1")]
    if found.version is None or len(asked) <= len(found.cards):
        return Finding(check, "ok", f"It is {mask!r}.")
    message = f"It is {mask!r}, but the driver shows {len(found.cards)} GPU(s)."
    return Finding(check, "warning", message, "List only GPUs from `nvidia-smi -L`, each once.")


def _cuda_compiler(cards: int) -> Iterator[Finding]:
    """A fault here only slows the CTC loss, which then runs on the CPU."""
    build = compiler.build() if cards else None
    for finding in preflight.check_build("NVRTC", build, range(cards)) if build else ():
        yield dataclasses.replace(finding, status="warning") if finding.fix else finding


def machine() -> TrialResult:
    found = driver.probe()
    cards = len(found.cards)
    findings = [
        _cpu_kernel(),
        preflight.check_driver(),
        _visible_devices(found),
        *_cuda_compiler(cards),
        *preflight.check_shared_memory(needed=cards > 1),
        *preflight.check_locked_memory(needed=cards > 1),
    ]
    return findings, cards


def framework(backend: str, cards: int) -> TrialResult:
    build = registry.lookup(backend).gpu.build()
    arrays = registry.for_arrays(backend).arrays
    gpus = arrays.gpu_count()
    message = f"{build.title} sees {gpus} GPU(s)."
    if cards and not gpus:
        first = Finding(backend, "warning", f"{message} There are {cards}.", arrays.why_no_gpu())
    else:
        first = Finding(backend, "ok", message)
    needs_nccl = gpus > 1 and registry.FRAMEWORKS[backend].process_per_device
    return [
        first,
        *preflight.check_build(backend, build, range(cards)),
        *preflight.check_nccl(backend, build, needed=needs_nccl),
    ], gpus


def _by_brute_force(target: list[int]) -> tuple[float, HostArray]:
    """The loss and its gradient, from a list of every path."""
    scores = np.exp(_LOGITS[0].astype(np.float64))
    softmax = scores / scores.sum(axis=1, keepdims=True)
    frames, classes = softmax.shape
    visits = np.zeros_like(softmax)
    for path in itertools.product(range(classes), repeat=frames):
        if [label for label, _ in itertools.groupby(path) if label] == target:
            visits[range(frames), path] += softmax[range(frames), path].prod()
    total = visits[0].sum()
    return -np.log(total), softmax - visits / total


def _loss(model: Any, batch: dict[str, Any]) -> Any:
    return ctc_loss(model.logits, batch["targets"])


def _collate(targets: list[list[int]]) -> dict[str, HostArray]:
    return {"targets": np.array(targets)}


def _one_step(world: World) -> float:
    """Train for a step, and return the largest error of any rank's loss or gradient."""
    warnings.simplefilter("ignore", SlowPathWarning)  # The slow path has a finding of its own.
    model = registry.lookup(world.backend).gpu.trial_model(_LOGITS)
    optimizer = make_optimizer(model, "sgd", lr=1.0)
    targets = list(_TARGETS[: world.replicas])
    step = Updater(model, optimizer, _loss, world=world, collate=_collate).update(targets)
    losses, gradients = zip(*map(_by_brute_force, targets), strict=True)
    moved = _LOGITS - get_state(model)["logits"]
    errors = [step.loss - np.mean(losses), *(moved - np.mean(gradients, axis=0)).ravel()]
    return float(np.max(np.abs(world.all_gather(errors))))


def _train(backend: str, devices: list[str]) -> None:
    error = launch(_one_step, backend=backend, devices=devices)
    if not error <= _TOLERANCE:
        raise KernelError(f"A training step gives wrong numbers: they are off by {error:.1e}.")


def ctc(check: str, backend: str, device: str) -> TrialResult:
    _train(backend, [device])
    if device == "cpu":
        return [Finding(check, "ok", "The loss and gradient are right.")], 0
    array = placement.asarray(_LOGITS, backend=backend, device=device)
    with cupy_arrays.on_device_of(array):
        path = PROGRAM.path_of(registry.lookup(backend).operations.memory(array), "float32")
    how = f"on the CUDA kernel for {path.module.target}" if path.module else "through the CPU"
    message = f"The loss and gradient are right, {how}."
    if not path.cause:
        return [Finding(check, "ok", message)], 0
    if path.faulty:
        fix = "Fix the problems above first. If there are none, report this output."
        return [Finding(check, "error", f"{message} {path.cause}", fix)], 0
    return [Finding(check, "warning", f"{message} That is slow.", path.cause)], 0


def reduce(check: str, backend: str, devices: list[str]) -> TrialResult:
    _train(backend, devices)
    return [Finding(check, "ok", "Two replicas combine their gradients correctly.")], 0


def main(report: str, trial: str, arguments: list[Any]) -> None:
    try:
        findings, gpus = globals()[trial](*arguments)
    except XBackendError as error:
        raise SystemExit(str(error)) from None
    # Under MPI every rank writes the same report.
    with tempfile.NamedTemporaryFile("w", dir=Path(report).parent, delete=False) as whole:
        json.dump([[dataclasses.astuple(finding) for finding in findings], gpus], whole)
    os.replace(whole.name, report)
