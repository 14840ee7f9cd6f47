"""Arrays on the host: fetching them from any framework, and padding."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from xbackend._core import nested, registry
from xbackend._core.protocols import BFLOAT16_BITS, HostArray
from xbackend.errors import ArgumentError, UnsupportedTypeError


def is_numeric(array: Any) -> bool:
    """False for NumPy arrays of strings or objects, such as ids, which no device can hold."""
    return not isinstance(array, np.ndarray) or array.dtype.kind in "biufc"


def host_array(data: Any) -> HostArray:
    if type(data) is np.ndarray and is_numeric(data):
        return data
    is_flat = isinstance(data, list | tuple) and all(isinstance(x, int | float) for x in data)
    try:
        array = np.asarray(data if is_flat else to_numpy(data))
    except ValueError as error:
        raise ArgumentError(
            f"The data is no rectangular array ({error}). Use pad() for unequal lengths."
        ) from error
    if not is_numeric(array):
        raise UnsupportedTypeError(
            f"A {type(data).__qualname__} of dtype {array.dtype} cannot become a numeric array. "
            "Pass numbers, nested lists of numbers, or an array."
        )
    return array


def bfloat16_widened(values: HostArray) -> HostArray:
    """`BFLOAT16_BITS` as float32, and any other array as it is."""
    if values.dtype != BFLOAT16_BITS:
        return values
    return np.asarray(np.left_shift(values.view(np.uint16), 16, dtype=np.uint32)).view(np.float32)


def to_numpy(obj: Any) -> Any:
    """Fetch arrays of any framework, detached, as NumPy arrays on the host.

    Args:
        obj: An array, or mappings, lists, tuples and dataclasses that hold arrays.

    Returns:
        `obj`, rebuilt with NumPy arrays; other values are kept. bfloat16 widens to float32. An
        array that is on the host already may share its memory with the result.

    Example:
        >>> import torch
        >>> import xbackend as xb
        >>> xb.to_numpy({"id": "a", "x": torch.ones(2, requires_grad=True)})
        {'id': 'a', 'x': array([1., 1.], dtype=float32)}
    """

    def fetch(leaf: Any) -> Any:
        backend = registry.array_backend(leaf)
        return registry.for_arrays(backend).arrays.to_numpy(leaf) if backend else leaf

    return nested.map_leaves(fetch, obj)


def pad(sequences: Iterable[Any], value: float = 0) -> tuple[HostArray, HostArray]:
    """Stack sequences of unequal lengths into one NumPy array.

    Args:
        sequences: B lists, or arrays of any framework, of shapes (T_i, ...). Arrays keep their
            dtype, and Python floats become float32.
        value: What fills the end of the shorter ones. It must fit the dtype.

    Returns:
        The padded sequences, (B, max T, ...), and their lengths, (B,) in int64.

    Example:
        >>> import xbackend as xb
        >>> targets, lengths = xb.pad([[1, 2], [3]], value=-1)
        >>> targets.tolist(), lengths.tolist()
        ([[1, 2], [3, -1]], [2, 1])
    """
    given = list(sequences)
    rows = [host_array(sequence) for sequence in given]
    if not rows:
        raise ArgumentError("pad got no sequences. Pass at least one.")
    # An empty list says nothing of the dtype or the trailing shape.
    typed = [
        (index, row) for index, row in enumerate(rows) if row.size or hasattr(given[index], "dtype")
    ]
    first, reference = typed[0] if typed else (0, np.empty(0, np.int64))
    for index, row in typed:
        if row.ndim == 0:
            raise ArgumentError(f"pad: sequence {index} is a scalar. Pass a list of sequences.")
        if row.shape[1:] != reference.shape[1:]:
            raise ArgumentError(
                f"pad: sequence {index} has shape {row.shape} and sequence {first} has "
                f"{reference.shape}. They may differ in the first axis only."
            )
    dtype = np.result_type(reference.dtype, *{row.dtype for _, row in typed})
    if dtype == np.float64 and not any(hasattr(sequence, "dtype") for sequence in given):
        dtype = np.dtype(np.float32)
    if dtype.kind in "biu" and not _holds(dtype, value):
        raise ArgumentError(
            f"pad: the value {value} does not fit the sequences' dtype, {dtype}. "
            "Convert the sequences, or pad with another value."
        )
    lengths = np.array([len(row) for row in rows], np.int64)
    padded = np.full((len(rows), lengths.max(), *reference.shape[1:]), value, dtype)
    for index, row in typed:
        padded[index, : len(row)] = row
    return padded, lengths


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
