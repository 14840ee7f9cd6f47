"""Who this process is, from the variables that torchrun, mpiexec and srun set."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

from xbackend._core.protocols.distributed import Job
from xbackend.errors import TrainingError

# SLURM numbers the batch script and an interactive shell as steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# These lie below Linux's ephemeral ports, so no outgoing connection has taken one.
_SLURM_PORTS = range(10000, 30000)
# Each launcher's variables for the rank, the size, the local rank and the local size.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")

Variables = Mapping[str, str]


def _text(variables: Variables, *names: str) -> str:
    for name in names:
        if variables.get(name):
            return variables[name]
    raise TrainingError(
        f"This process looks like one rank of a job, but ${names[0]} is not set. "
        "Set it, or start the script with torchrun, srun or mpiexec."
    )


def _number(variables: Variables, *names: str) -> int:
    text = _text(variables, *names)
    if not text.isdecimal():
        raise TrainingError(f"${names[0]} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)


def _optional_number(variables: Variables, name: str) -> int | None:
    return _number(variables, name) if variables.get(name) else None


def _job(launcher: str, variables: Variables, names: Sequence[str]) -> Job | None:
    rank, size = _number(variables, names[0]), _number(variables, names[1])
    local = _optional_number(variables, names[2]), _optional_number(variables, names[3])
    if size <= 1 and launcher == "torchrun":
        return None
    if "MASTER_ADDR" not in variables and launcher == "mpiexec":  # MPI needs no address.
        return Job(launcher, rank, size, *local)
    address = _text(variables, "MASTER_ADDR"), _number(variables, "MASTER_PORT")
    return Job(launcher, rank, size, *local, address)


def first_host(node_list: str) -> str:
    """The first name in a SLURM list such as `gpu[03-05,09],login1`."""
    expanded = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return expanded.partition(",")[0]


def _tasks_on_node(tasks_per_node: str, node: int) -> int:
    """Read a list such as `2(x3),1`."""
    counts = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node)
        for _ in range(int(repeats or 1))
    ]
    if node >= len(counts):
        raise TrainingError(
            f"$SLURM_STEP_TASKS_PER_NODE is {tasks_per_node!r}, which has no node {node}. "
            "Start the script with srun, and leave its variables as they are."
        )
    return counts[node]


def _is_typed_in_a_shell(variables: Variables) -> bool:
    """The shell of `srun --pty` is a task of an ordinary step, whose other tasks never join.

    The tasks of an srun that is typed there inherit its variables, but not its terminal.
    """
    is_below_the_task = variables.get("SLURM_TASK_PID", str(os.getpid())) != str(os.getpid())
    return "SLURM_PTY_PORT" in variables and is_below_the_task and os.isatty(0)


def _slurm_step(variables: Variables) -> Job | None:
    """A batch script has $SLURM_NTASKS too, but only the tasks of a step are ranks."""
    step_names = ("SLURM_STEP_ID", "SLURM_STEPID")
    numbered = any(variables.get(name, "").isdecimal() for name in step_names)
    if not (numbered or "SLURM_STEP_NUM_TASKS" in variables) or _is_typed_in_a_shell(variables):
        return None
    step = _number(variables, *step_names) if numbered else 0
    size = _number(variables, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if step >= _FIRST_SPECIAL_STEP or size == 1:
        return None
    layout = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE")
    node = _number(variables, "SLURM_NODEID") if "SLURM_NODEID" in variables else 0
    host = variables.get("MASTER_ADDR") or first_host(
        _text(variables, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    )
    if "MASTER_PORT" in variables:
        port = _number(variables, "MASTER_PORT")
    else:
        job = _number(variables, "SLURM_JOB_ID", "SLURM_JOBID")
        port = _SLURM_PORTS[(job * 37 + step) % len(_SLURM_PORTS)]
    rank, local_rank = _number(variables, "SLURM_PROCID"), _number(variables, "SLURM_LOCALID")
    local_size = _tasks_on_node(layout, node) if layout else None
    return Job("srun", rank, size, local_rank, local_size, (host, port))


def _mpi_or_slurm_job(variables: Variables) -> Job | None:
    for names in (_OPEN_MPI, _MPICH):
        if names[2] in variables:
            return _job("mpiexec", variables, names)
    if step := _slurm_step(variables):
        return step
    return _job("mpiexec", variables, _MPICH) if "PMI_RANK" in variables else None


def _innermost_job(variables: Variables) -> Job | None:
    """torchrun and mpiexec may run inside a SLURM step, so they are asked first."""
    if "RANK" not in variables or "WORLD_SIZE" not in variables:
        return _mpi_or_slurm_job(variables)
    job = _job("torchrun", variables, _TORCHRUN)
    if job and job.local_size is None:
        # A container's hook, or the user's script, may have copied another launcher's numbers.
        with contextlib.suppress(TrainingError):
            outer = _mpi_or_slurm_job(variables)
            if outer and (outer.rank, outer.size) == (job.rank, job.size):
                local_rank = outer.local_rank if job.local_rank is None else job.local_rank
                return dataclasses.replace(outer, local_rank=local_rank, address=job.address)
    return job


def find_job(variables: Variables = os.environ) -> Job | None:
    """The job of several processes that another launcher has made this one part of."""
    job = _innermost_job(variables)
    if job is None or job.size == 1:
        return None
    if job.rank >= job.size:
        raise TrainingError(
            f"The variables of {job.launcher} make this process rank {job.rank} of {job.size}. "
            "Ranks count from 0; correct them."
        )
    return job
