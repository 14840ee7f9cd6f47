"""Ending an MPI job from one rank."""

import atexit
import contextlib
import time


def let_output_arrive() -> None:
    """An abort makes mpiexec drop what it has not yet forwarded, such as the reason."""
    time.sleep(1)


def abort_at_exit() -> None:
    """Else the other ranks would wait for this one for ever, in MPI_Init or MPI_Finalize."""
    with contextlib.suppress(ImportError, RuntimeError):  # the rank's own error says more
        from mpi4py import MPI
        from mpi4py.run import set_abort_status

        if MPI.COMM_WORLD.size > 1:
            set_abort_status(1)
            atexit.register(let_output_arrive)
