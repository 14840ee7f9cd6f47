"""Which devices a process gets."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from xbackend._core import placement, registry
from xbackend._core.devices import CPU, Device, format_devices, is_auto
from xbackend._core.protocols.distributed import Job
from xbackend.errors import DeviceError

_log = logging.getLogger("xbackend")


def _parse(spec: Any) -> list[Device]:
    specs = spec.split(",") if isinstance(spec, str) else spec
    devices = list(map(placement.device, specs if isinstance(specs, list | tuple) else [specs]))
    if not devices:
        raise DeviceError("devices is empty. Name at least one, such as 'cpu', or pass 'auto'.")
    if len({each.type for each in devices}) > 1:
        raise DeviceError(f"devices is {format_devices(devices)}. Use CPUs or GPUs, not both.")
    return devices


def _visible(backend: str) -> list[Device]:
    count = registry.for_arrays(backend).arrays.gpu_count()
    if not count and (other := registry.lookup(backend).distributed.other_accelerator()):
        warnings.warn(
            f"devices='auto' takes the CPU. {backend} also sees the device {other!r}, but xbackend "
            "trains only on CPUs and on 'cuda' devices. Pass devices='cpu' to silence this.",
            RuntimeWarning,
            stacklevel=1,
        )
    return [Device("cuda", index) for index in range(count)] or [CPU]


def shares_a_gpu(devices: Sequence[Device]) -> bool:
    return devices[0].type == "cuda" and len(set(devices)) < len(devices)


def _refuse_shared_gpus(devices: list[Device]) -> None:
    if shares_a_gpu(devices):
        raise DeviceError(f"devices is {format_devices(devices)}. Name each GPU once.")


def for_one_machine(spec: Any, backend: str) -> list[Device]:
    """The devices of a job that `launch` starts itself."""
    if is_auto(spec):
        devices = _visible(backend)
        _log.info("devices='auto' chose %s for %s", format_devices(devices), backend)
        return devices
    devices = [placement.require_device(each, backend) for each in _parse(spec)]
    _refuse_shared_gpus(devices)
    return devices


def _index_for_rank(job: Job, devices: list[Device], *, automatic: bool) -> int:
    count, local_rank, local_size = len(devices), job.local_rank, job.local_size
    # A scheduler can show each process only its own GPU. torchrun itself never does.
    if count == 1 and (devices == [CPU] or job.launcher != "torchrun" or local_size is None):
        return 0
    is_one_each = local_size is None or count == local_size or (automatic and count > local_size)
    if is_one_each and local_rank is not None and local_rank < count:
        return local_rank
    # The list names the whole job's devices, or the whole job fits on this machine.
    if (count == job.size and not automatic) or (local_rank is None and count >= job.size):
        return job.rank
    if local_size is not None:
        problem = f"{job.launcher} started {local_size} processes on this machine"
    elif local_rank is not None:
        problem = f"This process has the local rank {local_rank}"
    else:
        raise DeviceError(
            f"This process is rank {job.rank} of {job.size}, and nothing says which of "
            f"{format_devices(devices)} is its own. Set LOCAL_RANK, or show it one GPU."
        )
    raise DeviceError(
        f"{problem}, but the devices are {format_devices(devices)}. "
        "Start one process for each device."
    )


def for_rank(spec: Any, backend: str, job: Job) -> Device:
    """The one device of a rank that another launcher has started."""
    automatic = is_auto(spec)
    devices = _visible(backend) if automatic else _parse(spec)
    if len(devices) == job.local_size:
        _refuse_shared_gpus(devices)
    chosen = devices[_index_for_rank(job, devices, automatic=automatic)]
    if automatic:
        _log.info("devices='auto' chose %s for rank %d on %s", chosen, job.rank, backend)
    return placement.require_device(chosen, backend)


def ranks_on_this_machine(job: Job, backend: str, device: Device) -> int:
    """If the launcher does not say, guess one for each GPU, and without GPUs the whole job."""
    if job.local_size is not None:
        return job.local_size
    gpus = 0 if device == CPU else registry.for_arrays(backend).arrays.gpu_count()
    return max(min(gpus, job.size) or job.size, (job.local_rank or 0) + 1)
