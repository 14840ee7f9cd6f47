"""Finds the backend's CTC module by the type of the logits."""

from typing import Protocol

from xbackend._core import registry
from xbackend._core.protocols import Array, HostArray
from xbackend._kernels.cpu import Team
from xbackend._kernels.objective import Request
from xbackend.errors import UnsupportedTypeError


class Ctc(Protocol):
    """`<backend>/ctc.py`."""

    def takes(self, kind: type) -> bool: ...

    def loss(self, logits: Array, request: Request) -> Array: ...

    def best_classes(self, logits: Array) -> tuple[HostArray, HostArray]:
        """Along the last axis, the first index of the largest logit, and that logit or NaN."""

    def team(self) -> Team:
        """The threads that the framework wants used."""


_NAMES: dict[type, str] = {}
_MODULES: dict[str, Ctc] = {}


def _load(kind: type) -> str:
    if kind in _NAMES:
        return _NAMES[kind]
    for name in ("numpy", *registry.imported_backends()):
        _MODULES[name] = registry.part(name, "ctc")
        if _MODULES[name].takes(kind):
            return _NAMES.setdefault(kind, name)
    raise UnsupportedTypeError(
        f"logits is a {kind.__qualname__}. Pass a torch.Tensor, a chainer.Variable, or "
        "a NumPy or CuPy array with three axes; stack or pad a list of them first."
    )


# This is torch.compiler.assume_constant_result without the import. The compiler then runs the
# function, whose lazy imports it could not trace.
_load._dynamo_marked_constant = True  # type: ignore[attr-defined]


def backend_for(logits: object) -> Ctc:
    name = _load(type(logits))  # before _MODULES is read, because the compiler copies it then
    return _MODULES[name]
