"""Ending an MPI job from one rank."""

import contextlib


def abort_at_exit() -> None:
    """Else the other ranks would wait for this one for ever, in MPI_Init or MPI_Finalize."""
    with contextlib.suppress(ImportError, RuntimeError):  # the rank's own error says more
        from mpi4py import MPI
        from mpi4py.run import set_abort_status

        if MPI.COMM_WORLD.size > 1:
            set_abort_status(1)
