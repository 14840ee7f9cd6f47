"""What a backend supplies for CTC and for checking its GPUs."""

from typing import Any, NamedTuple, Protocol

from xbackend._core.cuda_support import Build
from xbackend._core.devices import Device
from xbackend._core.protocols import Array, HostArray, Model


class LossArguments(NamedTuple):
    """The arguments of `ctc_loss` after the logits, unchecked."""

    targets: Any
    input_lengths: Any
    target_lengths: Any
    blank: int
    layout: str
    reduction: str
    infeasible: str
    ignore_id: int
    normalize: bool = True
    posteriors: bool = False  # `ctc_posteriors` is the caller
    # A drop-in for PyTorch's is. "batch_mean" and "zero" then mean its "mean" and zero_infinity.
    as_pytorch: bool = False


class Threads(NamedTuple):
    limit: int
    shares_openmp: bool = False  # run on the OpenMP workers that the caller's framework keeps


class DeviceMemory(Protocol):
    """A framework's arrays on one device. Dtypes go by NumPy's names, plus "bfloat16"."""

    device: Device
    platform: str  # "cuda" for NVIDIA's GPUs; else "ROCm", "mps", ...
    out_of_memory: type[BaseException]

    def stream(self) -> int:
        """The handle of the framework's current stream on this device."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def empty_like(self, array: Array) -> Array: ...

    def from_host(self, data: HostArray, dtype: str) -> Array: ...

    def to_host(self, array: Array) -> HostArray: ...

    def dtype(self, array: Array) -> str: ...

    def address(self, array: Array) -> int: ...

    def strides(self, array: Array) -> tuple[int, ...]:
        """In elements."""


class Ctc(Protocol):
    """`<backend>/ctc.py`."""

    def takes(self, kind: type) -> bool: ...

    def loss(self, logits: Array, call: LossArguments) -> Array: ...

    def posteriors(self, logits: Array, call: LossArguments) -> Array: ...

    def fetch(self, objects: list[Any]) -> list[Any]:
        """With NumPy arrays in place of this backend's. Integers on one GPU come in one copy."""

    def constant(self, data: HostArray, device: Device) -> Array:
        """`data` as this backend's logits are, outside autograd. It may share the memory."""

    def best_classes(self, logits: Array) -> tuple[HostArray, HostArray]:
        """Along the last axis, the first index of the largest logit, and that logit or NaN."""

    def threads(self) -> Threads:
        """The threads that the framework wants used."""


class Gpu(Protocol):
    """`<backend>/gpu.py`. Nothing here creates a CUDA context."""

    def build(self) -> Build: ...

    def memory(self, array: Array) -> DeviceMemory: ...

    def trial_model(self, values: HostArray) -> Model:
        """A model for the doctor to train, whose one parameter is `logits`."""
