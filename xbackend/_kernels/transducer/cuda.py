"""The transducer's steps on a GPU: it launches the kernels of `transducer.cu`."""

import array
import struct
from pathlib import Path

import numpy as np

from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import DeviceMemory
from xbackend._kernels.transducer.problem import TransducerProblem, dropout_levels
from xbackend._native.cuda.module import LOGIT_TYPES, Module, check_incoming, loss_dtype
from xbackend.errors import TooLargeError

SOURCE = Path(__file__).with_name("transducer.cu")
KERNELS = ("transducer_reduce", "transducer_lattice", "transducer_expand", "transducer_mask")

_THREADS = 128
_ROWS_IN_A_BLOCK = _THREADS // 32
_MOST_BLOCKS = 2**31 - 1
# `Launch` of transducer.cu, after its options.
_FIELDS = (
    *("plan", "records", "cells", "rows", "logits", "batch", "frame", "state", "token", "output"),
    *("incoming", "incoming_stride", "factor", "workspace", "wants_gradient", "seed", "least"),
    "units",
)


def macros(dtype: str) -> tuple[str, ...]:
    return f"-DXB_LOGIT={LOGIT_TYPES[dtype]}", f"-DXB_THREADS={_THREADS}"


def load(gpu: int, dtype: str) -> Module:
    return Module(SOURCE, macros(dtype), KERNELS, gpu)


def workspace_doubles(problem: TransducerProblem) -> HostArray:
    """Each utterance's, as `workspace_size` of lattice.cuh has it."""
    frames = problem.targets.frame_counts.astype(np.int64)
    labels, slots = problem.targets.label_counts, len(problem.durations) or 1
    ring = np.minimum(max(problem.durations, default=0) + 2, frames + labels + 1)
    planes = 2 * slots + 4 + len(problem.durations)
    return (4 * slots * ring + (frames + labels + 1) * planes) * np.minimum(frames, labels + 1)


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


class CudaSteps:
    """The `Steps` protocol, for logits of `dtype`. Only `cells_with_gradient` waits for the GPU."""

    def __init__(
        self, problem: TransducerProblem, memory: DeviceMemory, dtype: str, module: Module
    ) -> None:
        self._problem, self._memory, self._module = problem, memory, module
        self._real, self._options = loss_dtype(dtype), array.array("q", problem.fields())
        self.records: Array | None = None
        plan = problem.plan()
        self._plan = memory.empty(plan.shape, "int32")
        module.queue(memory.stream(), [], [], plan.tobytes(), memory.address(self._plan))

    def _launch(self, kernel: str, blocks: int, upload: bytes = b"", **fields: int) -> None:
        if blocks > _MOST_BLOCKS:
            raise TooLargeError(
                f"There are {np.prod(self._problem.cells):,} cells, more than a GPU's grid "
                "holds. Split the batch."
            )
        memory = self._memory
        fields |= {"plan": memory.address(self._plan), "records": memory.address(self.records)}
        values = [*self._options, *(fields.get(name, 0) for name in _FIELDS)]
        launches = [(f"transducer_{kernel}", blocks, 1, _THREADS, 0)] if blocks else []
        self._module.queue(memory.stream(), launches, values, upload, fields.get("workspace", 0))

    def _on_rows(
        self, kernel: str, logits: Array | None, cells: Array | None, **fields: int
    ) -> None:
        rows = int(np.prod(self._problem.cells)) if cells is None else len(cells)
        if cells is not None:
            fields["cells"] = self._memory.address(cells)
        if logits is not None:
            strides = reversed(self._memory.strides(logits))
            fields |= dict(zip(("token", "state", "frame", "batch"), strides, strict=False))
            fields["logits"] = self._memory.address(logits)
        self._launch(kernel, -(-rows // _ROWS_IN_A_BLOCK), b"", rows=rows, **fields)

    def start(self, has_all_rows: bool) -> None:
        self.records = self._memory.empty(self._problem.records_shape, self._real)
        if not has_all_rows:
            self.records[...] = np.inf

    def reduce(self, logits: Array, cells: Array | None = None) -> None:
        self._on_rows("reduce", logits, cells)

    def lattice(self, want_gradient: bool) -> Array:
        batch = self._problem.cells[0]
        starts = np.cumsum([batch, *workspace_doubles(self._problem).tolist()], dtype=np.int64)
        workspace = self._memory.empty((int(starts[-1]),), "int64")
        losses = self._memory.empty((batch,), self._real)
        fields = {
            "workspace": self._memory.address(workspace),
            "output": self._memory.address(losses),
        }
        self._launch(
            "lattice", batch, starts[:-1].tobytes(), wants_gradient=want_gradient, **fields
        )
        return losses

    def expand(
        self, logits: Array, incoming: Array, weight: float, cells: Array | None = None
    ) -> Array:
        memory = self._memory
        stride = check_incoming(memory, incoming, self._real, self._problem.cells[0])
        gradient = memory.empty(tuple(logits.shape), memory.dtype(logits))
        fields = {"output": memory.address(gradient), "incoming": memory.address(incoming)}
        self._on_rows(
            "expand", logits, cells, incoming_stride=stride, factor=_bits(weight), **fields
        )
        return gradient

    def mask(self, cells: Array, units: int, seed: int, probability: float) -> Array:
        mask, (least, kept) = (
            self._memory.empty((len(cells), units), self._real),
            dropout_levels(probability),
        )
        fields = {"seed": seed, "least": least, "units": units, "factor": _bits(kept)}
        self._on_rows("mask", None, cells, output=self._memory.address(mask), **fields)
        return mask

    def cells_with_gradient(self) -> HostArray:
        assert self.records is not None
        return np.flatnonzero(self._memory.to_host(self.records[..., 0] != np.inf))
