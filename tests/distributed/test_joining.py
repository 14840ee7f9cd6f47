"""Jobs that torchrun, mpiexec or srun has started."""

import os
import sys

import numpy as np
import pytest
from builders import toys
from jobs import mpiexec
from processes import LOOPBACK, free_port
from watching import joined, weight_after

import xbackend as xb
from xbackend._core.protocols.distributed import Job
from xbackend._distributed import assignment
from xbackend._distributed.environment import find_job, first_host
from xbackend._distributed.world import communicator_of

PROMPTLY = 10


def assert_trained_together(script, backend):
    for rank, facts in enumerate(script.facts(2)):
        assert (facts["rank"], facts["replicas"]) == (rank, 2)
        np.testing.assert_allclose(facts["weight"], weight_after(backend, 3), atol=1e-12)


@pytest.mark.pytorch
def test_two_torchrun_agents(start):
    port = free_port()
    agents = [
        start(
            *("pytorch", "auto", "finish"),
            prefix=[
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
                *(f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"),
            ],
            LAUNCHES="2",
            CUDA_VISIBLE_DEVICES="",
            **LOOPBACK,
        )
        for node in range(2)
    ]
    for agent in agents:
        assert agent.end(120) == 0, agent.output
        assert agent.output.count("result of rank 0") == 2
    assert_trained_together(agents[0], "pytorch")


def under_mpiexec(start, backend, how, **variables):
    prefix = [*mpiexec(2), sys.executable]
    return start(backend, "cpu", how, prefix=prefix, **LOOPBACK, **variables)


def test_mpiexec_and_a_rank_0_that_outlasts_the_timeout(start, backend):
    script = under_mpiexec(start, backend, "finish", TIMEOUT="3", LINGER="4.5")
    assert script.end(120) == 0, script.output
    assert script.output.count("result of rank 0") == 2
    assert_trained_together(script, backend)


@pytest.mark.chainer
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "KeyError: 'no such utterance'"),
        ("kill", "signal 9"),
        ("stick", "Timed out: rank 1 did not arrive"),
        ("freeze rank 0", "Timed out: rank 0 did not arrive"),
        ("return", "rank 1: at the end of its function"),
    ],
)
def test_a_fault_under_mpiexec_stops_the_job(start, how, words):
    script = under_mpiexec(start, "chainer", how, TIMEOUT="2").wait_until_training(2)
    assert script.end(2 + PROMPTLY) != 0
    assert words in script.output


@pytest.mark.chainer
def test_an_error_inside_a_wait_keeps_its_type_unless_it_is_mpis(open_job):
    assert (
        open_job("chainer", 2, "mpi")(errors_inside_a_wait) == [["RuntimeError", "PeerError"]] * 2
    )


def errors_inside_a_wait(world):
    from mpi4py import MPI

    caught = []
    for error in (RuntimeError("out of memory"), MPI.Exception(MPI.ERR_OTHER)):
        with pytest.raises(RuntimeError) as raised, communicator_of(world).waiting("update"):
            raise error
        caught.append(raised.type.__name__)
    return caught


def test_a_rank_that_cannot_start_ends_an_mpi_job(start, backend):
    script = under_mpiexec(start, backend, "lack a device")
    assert script.end(60) != 0
    assert "cuda:63 was asked for" in script.output


def slurm_step(rank, **more):
    return {
        "SLURM_JOB_ID": "4242",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
        "SLURM_NODEID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        **more,
    }


@pytest.mark.pytorch
@pytest.mark.parametrize("how", ["finish", "raise beside a sleeper"])
def test_srun_by_its_variables(start, how):
    port = str(free_port())
    tasks = [
        start("pytorch", "cpu", how, **slurm_step(rank, MASTER_PORT=port), **LOOPBACK)
        for rank in range(2)
    ]
    tasks[0].wait_until_training(2)
    assert [task.end(PROMPTLY) for task in tasks] == [how != "finish"] * 2
    if how == "finish":
        assert_trained_together(tasks[0], "pytorch")
    else:
        assert all("KeyError: 'no such utterance'" in task.output for task in tasks)


@pytest.mark.chainer
def test_chainer_refuses_a_job_that_is_not_mpis(start):
    script = start("chainer", "cpu", "finish", **slurm_step(0), **LOOPBACK)
    assert script.end(60) == 1
    assert "srun started 2 ranks, but MPI sees 1" in script.output


def test_an_updater_outside_launch_refuses_to_be_one_rank_of_a_job(backend, monkeypatch):
    for name, value in slurm_step(0).items():
        monkeypatch.setenv(name, value)
    model = toys.model(backend)
    with pytest.raises(xb.XBackendError, match="would train without the others"):
        xb.Updater(model, xb.make_optimizer(model, "sgd", lr=1), toys.loss_fn)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("gpu[03-05,09],login1", "gpu03"),
        ("a1,b[2-3]", "a1"),
        ("r[1,4]n[07-9]x", "r1n07x"),
    ],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_a_step_over_unequal_nodes():
    layout = {"SLURM_STEP_NUM_TASKS": "9", "SLURM_STEP_TASKS_PER_NODE": "4(x2),1"}
    layout |= {"SLURM_STEP_NODELIST": "gpu[03-05]", "SLURM_LOCALID": "0"}
    second = find_job(slurm_step(4, **layout, SLURM_NODEID="1"))
    last = find_job(slurm_step(8, **layout, SLURM_NODEID="2"))
    assert (second.rank, second.size, second.local_rank, second.local_size) == (4, 9, 0, 4)
    assert (last.local_size, last.address, last.address[0]) == (1, second.address, "gpu03")
    assert find_job(slurm_step(4, **layout, SLURM_STEP_ID="1")).address != second.address


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"},
        slurm_step(0, SLURM_STEP_ID="4294967290"),
        slurm_step(0, SLURM_STEP_NUM_TASKS="1"),
        {"RANK": "0", "WORLD_SIZE": "1"},
    ],
    ids=["nothing", "sbatch", "salloc", "one task", "one rank"],
)
def test_what_is_no_job_of_several(variables):
    assert find_job(variables) is None


@pytest.mark.parametrize("has_terminal", [False, True])
def test_a_step_that_is_typed_in_an_interactive_shell_is_a_job(monkeypatch, has_terminal):
    monkeypatch.setattr(os, "isatty", lambda descriptor: has_terminal)
    inherited = {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(os.getpid())}
    assert find_job(slurm_step(0, **inherited)) == find_job(slurm_step(0)) is not None
    below_a_shell = find_job(slurm_step(0, **inherited | {"SLURM_TASK_PID": "1"}))
    assert (below_a_shell is None) == has_terminal


def test_the_innermost_launcher_counts():
    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    torchrun |= {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    assert find_job(slurm_step(1, **torchrun)) == Job("torchrun", 5, 8, 1, 4, ("head", 1234))
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    open_mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in zip(names, "3412", strict=True)}
    assert find_job(slurm_step(1, **open_mpi)) == Job("mpiexec", 3, 4, 1, 2)
    assert find_job(slurm_step(1, PMI_RANK="1", PMI_SIZE="2")).launcher == "srun"
    with pytest.raises(xb.XBackendError, match="MASTER_ADDR"):
        find_job({"RANK": "0", "WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("launcher", "gpus", "devices", "expected"),
    [
        ("torchrun", 4, "auto", "cuda:1"),
        ("srun", 1, "auto", "cuda:0"),
        ("torchrun", 4, "2,3", "cuda:3"),
        ("mpiexec", 0, "auto", "cpu"),
        ("torchrun", 1, "auto", None),
        ("torchrun", 4, "0,1,2", None),
    ],
)
def test_the_device_of_a_joined_rank(backend, monkeypatch, launcher, gpus, devices, expected):
    monkeypatch.setattr(assignment.registry.for_arrays(backend).arrays, "gpu_count", lambda: gpus)
    job = Job(launcher, rank=3, size=4, local_rank=1, local_size=2)
    if expected:
        assert str(assignment.for_rank(devices, backend, job)) == expected
    else:
        with pytest.raises(xb.XBackendError, match="one process for each device"):
            assignment.for_rank(devices, backend, job)


def device_from(variables, gpus, backend, monkeypatch, devices="auto"):
    monkeypatch.setattr(assignment.registry.for_arrays(backend).arrays, "gpu_count", lambda: gpus)
    job = find_job({**joined(9, 16, 1234), **variables})
    device = assignment.for_rank(devices, backend, job)
    return str(device), assignment.ranks_on_this_machine(job, backend, device)


SECOND_OF_TWO_NODES = slurm_step(
    9,
    SLURM_LOCALID="1",
    SLURM_NODEID="1",
    SLURM_STEP_NUM_TASKS="16",
    SLURM_STEP_TASKS_PER_NODE="8(x2)",
)


@pytest.mark.parametrize(
    ("variables", "gpus", "devices", "expected"),
    [
        ({"LOCAL_RANK": "1"}, 8, "auto", ("cuda:1", 8)),
        ({"LOCAL_RANK": "1"}, 8, "4,5,6,7", ("cuda:5", 8)),
        ({"LOCAL_RANK": "1"}, 1, "auto", ("cuda:0", 2)),
        ({}, 1, "auto", ("cuda:0", 1)),
        ({}, 16, "auto", ("cuda:9", 16)),
        ({}, 0, "auto", ("cpu", 16)),
        (SECOND_OF_TWO_NODES, 8, "auto", ("cuda:1", 8)),
        (SECOND_OF_TWO_NODES | {"LOCAL_RANK": "1"}, 1, "auto", ("cuda:0", 8)),
        (slurm_step(1, LOCAL_RANK="3"), 8, "auto", ("cuda:3", 8)),
    ],
)
def test_a_launcher_that_omits_local_numbers(
    backend, monkeypatch, variables, gpus, devices, expected
):
    assert device_from(variables, gpus, backend, monkeypatch, devices) == expected


@pytest.mark.parametrize(
    ("variables", "words"), [({}, "Set LOCAL_RANK"), ({"LOCAL_RANK": "8"}, "the local rank 8")]
)
def test_a_rank_whose_gpu_is_unknown_is_refused(backend, monkeypatch, variables, words):
    with pytest.raises(xb.errors.DeviceError, match=words):
        device_from(variables, 8, backend, monkeypatch)
