"""Counts a pickle's objects before any is made, so that one past the limit is refused quickly."""

import os
import pickle
import pickletools
from typing import IO

from xbackend._checkpoints.formats import limits

TUPLES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET)

_BYTES_OF_THE_SIZE = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# The size of each opcode's argument. A negative one is pickletools' code for how to find it.
_SIZES = {op.code.encode("latin1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
# These take the time or the memory of this many plain objects.
_COSTS = {
    **{code: 2 if size in _BYTES_OF_THE_SIZE else 5 for code, size in _SIZES.items() if size < 0},
    **dict.fromkeys((pickle.MARK, pickle.EMPTY_LIST, pickle.EMPTY_DICT), 2),
    **dict.fromkeys(TUPLES, 3),
    pickle.EMPTY_SET: 4,
    **dict.fromkeys((pickle.GLOBAL, pickle.STACK_GLOBAL, pickle.INST), 50),
}
_OPCODES = {code: (_COSTS.get(code, 1), _SIZES[code]) for code in _SIZES if code != pickle.STOP}


def read_pickle(file: IO[bytes], budget: limits.Budget) -> bytes:
    """The next pickle in `file`. Each size that it declares lies within it."""
    start, read, count, most = file.tell(), file.read, 0, budget.left
    try:
        while count <= most:
            cost, size = _OPCODES[code := read(1)]
            count += cost
            if size > 0:
                read(size)
            elif size == 0:
                continue
            elif size in _BYTES_OF_THE_SIZE:
                file.seek(int.from_bytes(read(_BYTES_OF_THE_SIZE[size]), "little"), os.SEEK_CUR)
            else:
                file.readline()
                if code in (pickle.GLOBAL, pickle.INST):  # These have a module and a name.
                    file.readline()
    except KeyError:
        if code != pickle.STOP:
            raise pickle.UnpicklingError(
                f"{code!r} is no opcode" if code else "the pickle ends early"
            ) from None
    budget.spend(count)
    size = file.tell() - start
    file.seek(start)
    return read(size)
