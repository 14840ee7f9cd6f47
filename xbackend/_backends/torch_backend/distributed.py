"""The `Distributed` protocol for PyTorch: torch.distributed, with gloo on CPUs and NCCL on GPUs."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from xbackend._core import mpi
from xbackend._core.devices import Device
from xbackend._core.protocols import HostArray
from xbackend._core.protocols.distributed import Job
from xbackend._distributed import network
from xbackend.errors import TrainingError

_NO_LIMIT = timedelta(days=20)  # The store counts milliseconds in 32 bits.
_BACKSTOP_MARGIN = 60.0
_REMINDER = 60.0
# gloo raises plain RuntimeErrors, which only their text tells from others.
_GLOO_ERROR = re.compile(r"gloo.transport|Connection (closed|reset) by peer|caused pair closure")
_OWN_NCCL_ERROR = re.compile(r"out of memory|ncclUnhandledCudaError|ncclInvalid")
_log = logging.getLogger("xbackend")


def bind(device: Device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device.index)


def set_threads(count: int) -> int:
    if (before := torch.get_num_threads()) != count:  # Setting it also empties oneDNN's cache.
        torch.set_num_threads(count)
    return before


def other_accelerator() -> str | None:
    return next((name for name in ("mps", "xpu") if getattr(torch, name).is_available()), None)


def abandon(job: Job) -> None:
    if job.address is None:
        mpi.abort_at_exit()


def foreign_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _serve(host: str, port: int) -> dist.TCPStore:
    serve = functools.partial(dist.TCPStore, host, is_master=True, timeout=_NO_LIMIT)
    if sys.platform == "win32":  # PyTorch is built without libuv's server there.
        return serve(port, use_libuv=False)
    if not re.fullmatch(r"127(\.\d+){3}", host):
        return serve(port)
    # Left to itself, the store would listen on every interface. In PyTorch 2.7, only the older
    # server takes a socket.
    listener = socket.create_server((host, port))
    return serve(listener.getsockname()[1], master_listen_fd=listener.detach(), use_libuv=False)


def _agent_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _store_through_mpi(job: Job) -> dist.TCPStore:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise TrainingError(
            "Under mpiexec the ranks find one another through mpi4py, which does not import "
            f"({error}). Run `pip install mpi4py`, or set MASTER_ADDR and MASTER_PORT."
        ) from error
    if MPI.COMM_WORLD.size != job.size:
        raise TrainingError(
            f"mpiexec started {job.size} ranks, but mpi4py sees {MPI.COMM_WORLD.size}. Use the "
            "mpiexec of the MPI that mpi4py loads, or set MASTER_ADDR and MASTER_PORT."
        )
    machines = set(MPI.COMM_WORLD.allgather(socket.gethostname()))
    if job.rank != 0:
        return dist.TCPStore(*MPI.COMM_WORLD.bcast(None), timeout=_NO_LIMIT)
    is_one_machine = len(machines) == 1 and job.local_size in (None, job.size)
    host = "127.0.0.1" if is_one_machine else socket.gethostname()
    store = _serve(host, 0)
    MPI.COMM_WORLD.bcast((host, store.port))
    return store


def _tcp_store(job: Job) -> dist.TCPStore:
    if job.address is None:
        return _store_through_mpi(job)
    host, port = job.address
    try:
        if job.rank == 0 and not _agent_serves():
            return _serve(host, port)
        return dist.TCPStore(host, port, timeout=_NO_LIMIT)
    except (RuntimeError, OSError) as error:
        raise TrainingError(
            f"Rank {job.rank} cannot meet the others at {host}:{port} ({error}). Set MASTER_ADDR "
            "to rank 0's machine and MASTER_PORT to a free port there."
        ) from error


@functools.cache  # A second launch uses the same store.
def _connections(job: Job) -> tuple[dist.Store, dist.Store]:
    """One to the job's store for the collectives, and one for the board.

    A connection is locked while it waits for a key, as NCCL's does in its first collective.
    """
    if job.folder is None:
        store = _tcp_store(job)
        return store, dist.TCPStore(store.host, store.port, timeout=_NO_LIMIT)
    store, second = (dist.FileStore(os.path.join(job.folder, "store")) for _ in range(2))
    store.set_timeout(_NO_LIMIT)
    for each in (store, second):
        # It must never be destroyed: that writes to the file, and crashes if the disk is full.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
    return store, second


def _pauses(awaited: Callable[[], str]) -> Iterator[None]:
    """Start-up has no time limit, so say now and then who is awaited."""
    reminded, pause = time.monotonic(), 0.002
    while True:
        yield
        time.sleep(pause := min(2 * pause, 0.1))
        if time.monotonic() - reminded > _REMINDER:
            reminded = time.monotonic()
            _log.warning("Still waiting for %s to start.", awaited())


def _rendezvous(store: dist.Store, job: Job) -> str:
    """Wait for every rank, and return a prefix for the keys of this launch alone.

    A store outlives a launch, and torchrun's outlives a restart, so old keys prove nothing.
    """
    token = uuid.uuid4().hex
    if job.rank == 0:
        absent = list(range(1, job.size))
        for _ in _pauses(lambda: f"ranks {absent}"):
            for rank in absent:
                if store.check([f"hello/{rank}"]):
                    store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", token)
            absent[:] = [rank for rank in absent if not store.check([f"{token}/here/{rank}"])]
            if not absent:
                break
        store.set(f"{token}/complete", "1")
    else:
        store.set(f"hello/{job.rank}", token)
        token = _await(store, f"welcome/{token}", "rank 0")
        store.set(f"{token}/here/{job.rank}", "1")
        _await(store, f"{token}/complete", "the other ranks")
    return token


def _await(store: dist.Store, key: str, awaited: str) -> str:
    return next(store.get(key).decode() for _ in _pauses(lambda: awaited) if store.check([key]))


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that are started in this block do not pre-empt others when they wake.

    gloo's reader spins while the sender holds its lock. Where every core is busy, it would pre-empt
    that very thread and spin out its time slice, which triples the time of a small collective.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


_watched_group: dist.ProcessGroup | None = None


def watched_group() -> dist.ProcessGroup | None:
    """The group for tensors' collectives that the watchdog times. None is the default group."""
    return _watched_group


class TorchTransport:
    """The default group is the program's. Host arrays have a gloo group of their own.

    The watchdog keeps the time, since only it can say who is late, and it does not count a
    suspension. The default group has a longer limit of its own, for the collectives that nothing
    watches. NCCL's are all made there: one may block the host later, outside any watched wait.
    """

    def __init__(self, job: Job, device: Device, timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._uses_nccl = device.type == "cuda" and not job.shares_gpu  # NCCL refuses to share.
        self.host = "torchrun's agent beside rank 0" if _agent_serves() else "rank 0"
        store, second = _connections(job)
        self._master = getattr(store, "host", None)
        prefix = f"xbackend/{_rendezvous(dist.PrefixStore('xbackend', store), job)}"
        self._store, self._board = dist.PrefixStore(prefix, store), dist.PrefixStore(prefix, second)
        self._keys = [f"notice/{rank}" for rank in range(job.size)]
        self.post(b"{}")

    def _choose_interface(self) -> None:
        if self._master is None:
            if name := network.loopback():
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
            return
        self._store.set(f"address/{self._job.rank}", network.source_address(self._master))
        if not os.environ.get("GLOO_SOCKET_IFNAME"):
            posted = self._store.multi_get([f"address/{rank}" for rank in range(self._job.size)])
            addresses = [address.decode() for address in posted]
            if name := network.choose_interface(
                addresses, os.environ.get("NCCL_SOCKET_IFNAME", "")
            ):
                os.environ["GLOO_SOCKET_IFNAME"] = name

    def start(self) -> None:
        global _watched_group
        self._choose_interface()
        try:
            dist.init_process_group(
                "nccl" if self._uses_nccl else "gloo",
                store=self._store,
                rank=self._job.rank,
                world_size=self._job.size,
                timeout=min(timedelta(seconds=2 * self._timeout + _BACKSTOP_MARGIN), _NO_LIMIT),
            )
            with _batch_scheduling():
                self._host_group = dist.new_group(backend="gloo", timeout=_NO_LIMIT)
                _watched_group = None if self._uses_nccl else dist.new_group(timeout=_NO_LIMIT)
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            setting = os.environ.get("GLOO_SOCKET_IFNAME")
            raise TrainingError(
                f"Rank {self._job.rank} cannot connect to the others through "
                f"{setting or 'the address of its host name'} ({error}). Set GLOO_SOCKET_IFNAME "
                "to the network interface that leads to them; `ip address` lists the interfaces."
            ) from error

    def is_connection_error(self, error: RuntimeError) -> bool:
        if isinstance(error, dist.DistStoreError):
            return self._job.folder is None  # A file is no connection.
        if isinstance(error, dist.DistError):
            return not _OWN_NCCL_ERROR.search(str(error))
        return bool(_GLOO_ERROR.search(str(error)))

    def all_gather(self, row: HostArray) -> HostArray:
        """Plain messages take half the time of gloo's own, which passes through a worker thread."""
        rows, own, group = (
            np.empty((self._job.size, *row.shape), row.dtype),
            self._job.rank,
            self._host_group,
        )
        rows[own] = row
        tensors, others = torch.from_numpy(rows), [x for x in range(len(rows)) if x != own]
        requests = [group.recv([tensors[rank]], rank, 0) for rank in others]
        requests += [group.send([tensors[own]], rank, 0) for rank in others]
        for each in requests:
            each.wait()
        return rows

    def broadcast(self, array: HostArray, root: int) -> None:
        dist.broadcast(torch.from_numpy(array), root, group=self._host_group)

    def sum(self, array: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(array, group=_watched_group)
        return array

    def all_to_all(self, vector: torch.Tensor) -> torch.Tensor:
        if missing := -len(vector) % self._job.size:
            vector = torch.cat([vector, vector.new_zeros(missing)])
        rows = torch.empty_like(vector)
        # As bytes, every dtype can travel.
        dist.all_to_all_single(
            rows.view(torch.uint8), vector.view(torch.uint8), group=_watched_group
        )
        return rows.view(self._job.size, len(rows) // self._job.size)

    def share_rows(self, rows: torch.Tensor) -> None:
        """gloo's all-gather would go through a copy of the whole array."""
        sends = [
            dist.broadcast(row, rank, group=_watched_group, async_op=True)
            for rank, row in enumerate(rows.view(torch.uint8))
        ]
        for each in sends:
            each.wait()

    def post(self, notice: bytes) -> None:
        self._board.set(self._keys[self._job.rank], notice)

    def notices(self) -> list[bytes]:
        return list(self._board.multi_get(self._keys))

    def close(self) -> None:
        global _watched_group
        _watched_group = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def abort(self) -> None:
        """The others notice that the connections close."""


def connect(job: Job, device: Device, timeout: float) -> TorchTransport:
    if dist.is_initialized():
        raise TrainingError(
            "torch.distributed is initialised already. Remove the call of init_process_group: "
            "launch makes the default group, and the program can use it."
        )
    return TorchTransport(job, device, timeout)
