"""The framework-neutral name of a device, and its spellings."""

import re
from dataclasses import dataclass

from xbackend.errors import DeviceError

_CPU = re.compile(r"cpu(:\d+)?|@numpy|-1")
_GPU = re.compile(r"(?:cuda|gpu|@cupy)(?::(\d+))?|(\d+)")


@dataclass(frozen=True)
class Device:
    """A device of either framework. `str()` gives "cpu" or "cuda:1". Make one with `device`."""

    type: str
    index: int | None = None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"Device('{self}')"


CPU = Device("cpu")


def parse_device(spec: str) -> Device:
    """Read a device's name. This does not check that the device is present."""
    text = spec.strip().lower()
    if _CPU.fullmatch(text):
        return CPU
    if match := _GPU.fullmatch(text):
        return Device("cuda", int(match[1] or match[2] or 0))
    raise DeviceError(
        f"{spec!r} is not a device. Write 'cpu' (or -1, '@numpy'), "
        "'cuda:1' (or 1, 'gpu:1', '@cupy:1') or 'auto'."
    )
