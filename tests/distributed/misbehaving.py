"""A script whose last rank misbehaves as told: misbehaving.py FOLDER BACKEND DEVICES HOW."""

import fcntl
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from builders import toys

import xbackend as xb

DATA = toys.examples(8)


def misbehave(world, how):
    if how.startswith("raise"):
        raise KeyError("no such utterance")
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "stick":
        worker = multiprocessing.Process(target=time.sleep, args=(600,))
        worker.start()
        (Path(sys.argv[1]) / "worker").write_text(str(worker.pid))
        time.sleep(600)
    if how == "hang":
        time.sleep(600)
    if how == "barrier":
        world.barrier()
    if how == "sigterm":
        os.kill(os.getpid(), signal.SIGTERM)


def spoil_output(how):
    """Leave a line in the buffer of a stdout that cannot take it."""
    if how == "closed":
        sys.stdout = None
        return
    reader, writer = os.pipe()
    if how == "broken":
        os.close(reader)
        os.dup2(writer, 2)
    if how == "unread":
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    sys.stdout = open("/dev/full" if how == "full" else writer, "w")  # noqa: SIM115
    print("a line")


def prepare(world, how):
    """What every rank does before the last one misbehaves."""
    if world.is_main and "OUTPUT" in os.environ:
        spoil_output(os.environ["OUTPUT"])
    if how == f"freeze rank {world.rank}":
        time.sleep(0.1)  # The barrier's last message must have left.
        os.kill(os.getpid(), signal.SIGSTOP)


def main(world, folder, how):
    (folder / f"interface{world.rank}").write_text(os.environ.get("GLOO_SOCKET_IFNAME", ""))
    updater = toys.updater(world)
    last = world.rank == world.size - 1
    try:
        while True:
            step = updater.update(DATA)
            if step.step == 3:
                (folder / f"partial{world.rank}").write_text(str(os.getpid()))
                (folder / f"partial{world.rank}").rename(folder / f"pid{world.rank}")
                world.barrier()
                prepare(world, how)
                if how == "finish" or (how == "return" and last):
                    break
                if how == "sleep" or (how == "raise beside a sleeper" and not last):
                    time.sleep(600)
                if last:
                    misbehave(world, how)
            if step.stop_requested and how != "ignore":
                break
            if step.step > 3:
                time.sleep(0.02)  # A job that trains until it is stopped need not fill the cores.
    finally:
        (folder / f"unwound{world.rank}").touch()
    facts = {
        "rank": world.rank,
        "replicas": world.replicas,
        "step": step.step,
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "weight": toys.state(updater.model)["first.weight"].tolist(),
    }
    (folder / f"facts{world.rank}").write_text(json.dumps(facts))
    if how == "finish" and world.is_main:
        time.sleep(float(os.environ.get("LINGER", 0)))
    return f"result of rank {world.rank}"


if __name__ == "__main__":
    # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder, backend, devices, how = sys.argv[1:]
    if how == "lack a device" and os.environ["PMI_RANK"] == "1":
        devices = "cuda:63"
    timeout, grace = float(os.environ.get("TIMEOUT", 100)), float(os.environ.get("GRACE", 25))
    try:
        for _ in range(int(os.environ.get("LAUNCHES", 1))):
            result = xb.launch(
                main,
                args=(Path(folder), how),
                backend=backend,
                devices=devices,
                timeout=timeout,
                grace=grace,
            )
            print(result, flush=True)
    except xb.XBackendError as error:
        sys.exit(f"caught: {error}")
