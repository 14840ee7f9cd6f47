"""CTC loss, multi-device training, parameters and devices over Chainer and PyTorch.

Importing this package imports no framework and touches no GPU.
"""

from xbackend._backends.chainer_backend import compat as _chainer_compat
from xbackend._core.devices import Device
from xbackend._core.host import pad, to_numpy
from xbackend._core.placement import asarray, device, device_of, to_device
from xbackend._core.registry import backend_of, resolve_backend
from xbackend._core.selection import add_arguments, pick
from xbackend._params.access import (
    LoadReport,
    freeze,
    get_state,
    named_parameters,
    set_state,
    unwrap,
)
from xbackend.errors import InfeasibleTargetWarning, XBackendError

__all__ = [
    "Device",
    "InfeasibleTargetWarning",
    "LoadReport",
    "XBackendError",
    "add_arguments",
    "asarray",
    "backend_of",
    "device",
    "device_of",
    "freeze",
    "get_state",
    "named_parameters",
    "pad",
    "pick",
    "resolve_backend",
    "set_state",
    "to_device",
    "to_numpy",
    "unwrap",
]

_chainer_compat.install()
