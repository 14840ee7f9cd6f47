"""Reads the pickles of `torch.save` without importing or calling anything that they name.

Tensors, NumPy arrays and ordered dicts are rebuilt by the functions here. Every other global
becomes an inert `Foreign`, so a snapshot's weights can be read whatever else it holds.
"""

import collections
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np

from xbackend._checkpoints.formats import limits, opcodes

_STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ShortStorage": "int16",
    "UntypedStorage": "uint8",
}
_PLAIN_DTYPES = {*_STORAGE_DTYPES.values(), "uint16", "uint32", "uint64"}


class Foreign:
    """Stands for a class or function, and for what it would have made. It takes anything."""

    label = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any, **kwargs: Any) -> "Foreign":
        return self

    __call__ = __setstate__ = __setitem__ = add = append = extend = _ignore


def _foreign(label: str) -> type[Foreign]:
    return type("Foreign", (Foreign,), {"label": label})


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    offset: int = 0  # in elements; old files have storages that are views of others


@dataclass(frozen=True)
class Tensor:
    """A view of a storage; the offset and strides count elements."""

    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool


class _NumpyType:
    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code
        self.byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def array(self, data: Any) -> Any:
        """None unless the type is numeric."""
        if self.code[0] not in "biufc":
            return None
        raw = data.encode("latin1") if isinstance(data, str) else data
        dtype = np.dtype(f"{self.code[0]}{int(self.code[1:])}").newbyteorder(self.byte_order)
        return np.frombuffer(raw, dtype).astype(dtype.newbyteorder("="))


class NumpyArray:
    """`values` is None unless the array is numeric."""

    def __init__(self, *args: Any) -> None:
        self.values: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran_order, data = state[-4:]
        self.fill(data, dtype, shape, "F" if fortran_order else "C")

    def fill(self, data: Any, dtype: _NumpyType, shape: Any, order: str) -> "NumpyArray":
        flat = dtype.array(data)
        self.values = None if flat is None else flat.reshape(shape, order=order)
        return self


def _numpy_scalar(dtype: _NumpyType, data: Any = None) -> Any:
    flat = dtype.array(data)
    return _foreign("numpy.generic")() if flat is None else flat[0]


def _tensor(
    storage: Any, offset: int, shape: Any, strides: Any, *rest: Any, dtype: str | None = None
) -> Any:
    dtype = dtype or storage.dtype
    if dtype not in _PLAIN_DTYPES:
        return _foreign(f"tensor of {dtype}")()
    flags = rest[2] if len(rest) > 2 and rest[2] else {}  # after requires_grad and the hooks
    numbers = [storage.offset, offset, *shape, *strides]
    if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
        raise ValueError("a tensor's offset, shape or strides are not sizes")
    view = (storage.offset + offset, tuple(shape), tuple(strides))
    return Tensor(storage.key, dtype, *view, bool(flags.get("conj")), bool(flags.get("neg")))


def _tensor_with_dtype(*args: Any) -> Any:
    return _tensor(*args[:6], *args[7:], dtype=args[6].label.removeprefix("torch."))


def _latin1_bytes(text: str = "", encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "__builtin__.bytes": _latin1_bytes,
    "_codecs.encode": _latin1_bytes,
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.core.multiarray._reconstruct": NumpyArray,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.core.numeric._frombuffer": lambda *args: NumpyArray().fill(*args[:4]),
    "numpy.dtype": _NumpyType,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, cls, args, state: rebuild(*args),
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
}


class _Function:
    """A rebuilder as a pickle gets it: something to call, and nothing more."""

    def __init__(self, rebuild: Callable[..., Any], budget: limits.Budget) -> None:
        self._rebuild, self._budget = rebuild, budget

    def __call__(self, *args: Any) -> Any:
        # A list can grow after it was counted, and the rebuilder may copy it.
        self._budget.spend(sum(len(each) for each in args if isinstance(each, list | dict)))
        return self._rebuild(*args)


def _load_build(unpickler: Any) -> None:
    """Python's own BUILD opcode would set any attribute of any object, even of this module's."""
    state, target = unpickler.stack.pop(), unpickler.stack[-1]
    if isinstance(target, _NumpyType | NumpyArray):
        target.__setstate__(state)
    elif isinstance(target, collections.OrderedDict) and isinstance(state, dict):
        vars(target)["_metadata"] = state.get("_metadata")


def _count_reuse(unpickler: "Unpickler") -> None:
    """A few references can double an object again and again, so each counts all that it holds."""
    unpickler.budget.spend_on(unpickler.stack[-1])


def _measure_depth(unpickler: "Unpickler") -> None:
    """Python hashes a tuple by recursion in C, so a deep one as a key would crash the process."""
    made, depths = unpickler.stack[-1], unpickler.depths
    inner = [depths.get(id(item), 1) for item in made if type(item) in (tuple, frozenset)]
    depths[id(made)] = depth = 1 + max(inner, default=0)
    limits.check_depth(depth, unpickler.budget.path)


_CHECKS = {
    **dict.fromkeys((pickle.DUP, pickle.GET, pickle.BINGET, pickle.LONG_BINGET), _count_reuse),
    **dict.fromkeys(opcodes.TUPLES, _measure_depth),
}


def _loader(opcode: bytes, load: Callable[[Any], None]) -> Callable[[Any], None]:
    if opcode not in _CHECKS:
        return _load_build if opcode == pickle.BUILD else load

    def load_and_check(unpickler: "Unpickler") -> None:
        load(unpickler)
        _CHECKS[opcode](unpickler)

    return load_and_check


# The C unpickler's memo is an array, which one damaged index grows to gigabytes.
class Unpickler(pickle._Unpickler):
    """`storages` gathers the dtype of each storage that the pickle refers to."""

    dispatch: ClassVar = {
        code: _loader(bytes([code]), load) for code, load in pickle._Unpickler.dispatch.items()
    }
    stack: list[Any]

    def __init__(self, file: IO[bytes], budget: limits.Budget) -> None:
        content = io.BytesIO(opcodes.read_pickle(file, budget))
        super().__init__(content, encoding="latin1")  # Python 2 wrote bytes as strings.
        self.budget = budget
        self.depths: dict[int, int] = {}  # of each tuple, by its id
        self.storages: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        label = f"{module}.{name}"
        rebuild = _REBUILDERS.get(label.replace("numpy._core.", "numpy.core."))
        return _Function(rebuild, self.budget) if rebuild else _foreign(label)

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the older format's record of a module's source
            return identity[1]
        _, storage_type, key, _device, _size, *view = identity
        if not isinstance(key, str | int):
            raise ValueError("a storage's key is no string")
        name = storage_type.label.rpartition(".")[2]
        dtype = self.storages[str(key)] = _STORAGE_DTYPES.get(name, name)
        return Storage(str(key), dtype, view[0][1] if view and view[0] else 0)
