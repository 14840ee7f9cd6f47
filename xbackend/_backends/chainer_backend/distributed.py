"""The `Distributed` protocol for Chainer: ChainerMN's communicator, over MPI."""

from typing import Any

import chainer
import numpy as np

from xbackend._backends.chainer_backend.arrays import native_device
from xbackend._core import cupy_arrays, mpi
from xbackend._core.devices import Device
from xbackend._core.host import host_array
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.distributed import Job
from xbackend.errors import TrainingError

_NCCL_SYSTEM_ERROR, _NCCL_REMOTE_ERROR = 2, 6


def bind(device: Device) -> None:
    if device.type == "cuda":
        native_device(device).use()


def set_threads(count: int) -> int:
    """Chainer has no threads besides those of NumPy's BLAS."""
    return count


def other_accelerator() -> None:
    """Chainer runs on CPUs and CUDA alone."""


def abandon(job: Job) -> None:
    mpi.abort_at_exit()


def foreign_size() -> int:
    return 1


class MpiTransport:
    host = "MPI"

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._mpi = communicator.mpi_comm
        self._side_channel = self._mpi.Dup()
        self._notices = [b""] * communicator.size
        self._sends: list[Any] = []

    def start(self) -> None:
        """MPI has connected the ranks already."""

    def is_connection_error(self, error: RuntimeError) -> bool:
        from mpi4py import MPI

        if type(error).__name__ == "NcclError":
            return getattr(error, "status", None) in (_NCCL_SYSTEM_ERROR, _NCCL_REMOTE_ERROR)
        return isinstance(error, MPI.Exception)

    def sum(self, array: Array) -> Array:
        """Only ChainerMN's mean of a link's gradients takes both host and GPU arrays."""
        carrier = chainer.Link()
        with carrier.init_scope():
            carrier.packed = chainer.Parameter()
        carrier.packed.array = carrier.packed.grad = array
        with chainer.using_config("dtype", array.dtype):  # NCCL sends in this dtype.
            self._communicator.multi_node_mean_grad(carrier)
        return carrier.packed.grad * self._communicator.size

    def all_to_all(self, vector: Array) -> Array:
        """This goes through the host, since ChainerMN's needs an MPI that is built for CUDA."""
        sent = np.pad(host_array(vector), (0, -len(vector) % self._mpi.size))
        rows = np.empty_like(sent)
        self._mpi.Alltoall(sent, rows)
        return cupy_arrays.convert(rows.reshape(self._mpi.size, -1), cupy_arrays.device_of(vector))

    def share_rows(self, rows: Array) -> None:
        gathered = self.all_gather(host_array(rows[self._mpi.rank]))
        rows[...] = cupy_arrays.convert(gathered, cupy_arrays.device_of(rows))

    def all_gather(self, row: HostArray) -> HostArray:
        rows = np.empty((self._mpi.size, *row.shape), row.dtype)
        self._mpi.Allgather(row, rows)
        return rows

    def broadcast(self, array: HostArray, root: int) -> None:
        self._mpi.Bcast(array, root)

    def post(self, notice: bytes) -> None:
        self._notices[self._mpi.rank] = notice
        self._sends = [request for request in self._sends if not request.Test()]
        self._sends += [
            self._side_channel.isend((self._mpi.rank, notice), rank)
            for rank in range(self._mpi.size)
            if rank != self._mpi.rank
        ]

    def notices(self) -> list[bytes]:
        while (message := self._side_channel.improbe()) is not None:
            rank, self._notices[rank] = message.recv()
        return list(self._notices)

    def close(self) -> None:
        self._mpi.Barrier()
        self.notices()
        self._communicator.finalize()

    def abort(self) -> None:
        mpi.let_output_arrive()
        self._mpi.Abort(1)


def connect(job: Job, device: Device, timeout: float) -> MpiTransport:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise TrainingError(
            f"Chainer joins a job through mpi4py, which does not import ({error}). "
            "Run `pip install mpi4py mpich`."
        ) from error
    if MPI.COMM_WORLD.size != job.size:
        raise TrainingError(
            f"{job.launcher} started {job.size} ranks, but MPI sees {MPI.COMM_WORLD.size}. Start "
            "Chainer with the mpiexec of the MPI that mpi4py loads, or with `srun --mpi=pmi2`."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise TrainingError(
            "This MPI lacks MPI_THREAD_MULTIPLE, which the time-out needs. Leave "
            "mpi4py.rc.thread_level at its default, or use another build (`pip install mpich`)."
        )
    import chainermn

    return MpiTransport(
        chainermn.create_communicator("pure_nccl" if device.type == "cuda" else "naive")
    )
