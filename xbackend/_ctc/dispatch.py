"""Finds the backend's CTC module by the type of the logits."""

from typing import Protocol

from xbackend._core import registry
from xbackend._core.protocols import Array, HostArray
from xbackend._kernels.cpu import Team
from xbackend._kernels.objective import Request
from xbackend.errors import UnsupportedTypeError


class Ctc(Protocol):
    """`<backend>/ctc.py`."""

    def loss(self, logits: Array, request: Request) -> Array: ...

    def best_classes(self, logits: Array) -> tuple[HostArray, HostArray]:
        """Along the last axis, the first index of the largest logit, and that logit or NaN."""

    def team(self) -> Team:
        """The threads that the framework wants used."""


def backend_for(logits: object) -> Ctc:
    backend = registry.array_backend(logits)
    if backend is None:
        raise UnsupportedTypeError(
            f"logits is a {type(logits).__qualname__}. Pass a torch.Tensor, a chainer.Variable, or "
            "a NumPy or CuPy array with three axes; stack or pad a list of them first."
        )
    return registry.part(backend, "ctc")
