"""Ending an MPI job from one rank."""

import atexit
import contextlib
import time


def let_output_arrive() -> None:
    """Wait before an abort, which makes mpiexec drop the output that it has not yet forwarded."""
    time.sleep(1)


def abort_at_exit() -> None:
    """Abort the job when this rank exits, or the others wait for it in MPI_Init or MPI_Finalize."""
    with contextlib.suppress(ImportError, RuntimeError):  # The rank's own error says more.
        from mpi4py import MPI
        from mpi4py.run import set_abort_status

        if MPI.COMM_WORLD.size > 1:
            set_abort_status(1)
            atexit.register(let_output_arrive)
