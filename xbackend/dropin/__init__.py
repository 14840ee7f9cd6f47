"""Other libraries' signatures over xbackend. Each submodule imports only the framework it needs."""

import importlib
from types import ModuleType

from xbackend._core import registry
from xbackend.dropin._aliases import install

__all__ = ["install"]

_NEEDS = {
    "chainer_ctc": "chainer",
    "chainer_trainer": "chainer",
    "espnet": None,
    "torch_functional": "pytorch",
    "torch_nn": "pytorch",
    "torchaudio_functional": "pytorch",
    "warpctc_pytorch": "pytorch",
    "warprnnt_pytorch": "pytorch",
}


def __getattr__(name: str) -> ModuleType:
    if name not in _NEEDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if framework := _NEEDS[name]:
        registry.import_framework(framework)
    return importlib.import_module(f"{__name__}.{name}")
