"""The sum of vectors that the ranks produce in rounds."""

from xbackend._core.protocols import Array
from xbackend._core.protocols.distributed import Communicator


class Total:
    """Every rank adds as many vectors, all of one length.

    `in_order` adds them round by round and rank by rank, so the bits depend only on that sequence
    and not on how many ranks there are. Each rank then owns a slice of the sum, and gets that slice
    of every vector. With one round, that is the traffic of an all-reduce.
    """

    def __init__(self, communicator: Communicator, label: str, *, in_order: bool) -> None:
        self._communicator, self._label, self._in_order = communicator, label, in_order
        self._rows: Array = None  # The first row holds this rank's part of the sum.
        self._length = 0

    def add(self, vector: Array) -> None:
        """The vector may be written to."""
        self._length = len(vector)
        rows = (
            self._communicator.all_to_all(vector, self._label) if self._in_order else vector[None]
        )
        addends = [*rows]
        if self._rows is None:
            # Adding 0 turns -0 into 0, so the zeros of an idle rank change no bit.
            self._rows, addends[0] = rows, 0
        own = self._rows[0]
        for each in addends:
            own += each

    def result(self) -> Array:
        rows, self._rows = self._rows, None
        if not self._in_order:
            return self._communicator.sum(rows[0], self._label)
        if rank := self._communicator.rank:
            rows[rank] = rows[0]
        self._communicator.share_rows(rows, self._label)
        return rows.reshape(-1)[: self._length]
