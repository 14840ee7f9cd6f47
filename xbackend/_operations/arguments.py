"""Finds the logits' backend, and checks an operation's arguments on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from xbackend._core import cupy_arrays, registry
from xbackend._core.arguments import check_choice, whole_number
from xbackend._core.host import host_array, to_numpy
from xbackend._core.protocols import Array, HostArray
from xbackend._core.protocols.operations import Operation, Operations
from xbackend._kernels.problem import Int32Array, Problem, widened
from xbackend._native.extension import native
from xbackend.errors import ArgumentError, DeviceError, UnsupportedTypeError, XBackendError

Logits = TypeVar("Logits")
Layout = Literal["BTV", "TBV"]
LAYOUTS = get_args(Layout)
LONGEST_AXIS = 2**29
_OWNERS: dict[type, Operations | None] = {np.ndarray: None}  # who fetches each type of argument
_NAMES: dict[type, str] = {}
_MODULES: dict[str, Operations] = {}


def _load(kind: type, name: str) -> str:
    if kind in _NAMES:
        return _NAMES[kind]
    for backend in ("numpy", *registry.imported_backends()):
        _MODULES[backend] = registry.for_arrays(backend).operations
        if _MODULES[backend].takes(kind):
            return _NAMES.setdefault(kind, backend)
    raise UnsupportedTypeError(
        f"{name} is a {kind.__qualname__}. Pass a torch.Tensor, a chainer.Variable, or "
        "a NumPy or CuPy array; stack or pad a list of them first."
    )


# This is torch.compiler.assume_constant_result without the import. The compiler then runs the
# function, whose lazy imports it could not trace.
_load._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001


def backend_for(array: object, name: str = "logits") -> Operations:
    backend = _load(type(array), name)  # before _MODULES is read, since the compiler copies it then
    return _MODULES[backend]


def backend_of_all(operation: Operation, inputs: Sequence[object]) -> Operations:
    """Chainer takes bare arrays beside its variables, as constants."""
    names = [_load(type(each), name) for name, each in zip(operation.inputs, inputs, strict=True)]
    chosen = "chainer" if "chainer" in names else names[0]
    for name, own in zip(operation.inputs, names, strict=True):
        if own != chosen and (chosen, own) != ("chainer", "numpy"):
            raise UnsupportedTypeError(
                f"{name} is an array of {own}, but {operation.inputs[names.index(chosen)]} is one "
                f"of {chosen}. Pass all of {', '.join(operation.inputs)} in one framework."
            )
    return _MODULES[chosen]


def wrong_dtype(dtype: object, name: str) -> ArgumentError:
    verb = "have" if name == "logits" else "has"
    return ArgumentError(
        f"{name} {verb} dtype {dtype}. Pass scores in float16, bfloat16, float32 or float64."
    )


def check_dtype(dtype: Any, name: str = "logits") -> None:
    if dtype.char not in "efd":
        raise wrong_dtype(dtype, name)


def check_one_device(operation: Operation, devices: Sequence[object]) -> None:
    if any(each != devices[0] for each in devices):
        where = ", ".join(
            f"{name} on {each}" for name, each in zip(operation.inputs, devices, strict=True)
        )
        raise DeviceError(f"The arrays are on different devices: {where}. Move them to one.")


def host_logits(logits: Array) -> HostArray:
    """For the operations that run only on the CPU: the logits in float32 or float64."""
    fetched = logits if type(logits) is np.ndarray else to_numpy(logits)
    check_dtype(fetched.dtype)
    return widened(fetched)


@dataclass(slots=True)
class Shape:
    """The logits' axes, by meaning."""

    batch: int
    frames: int
    classes: int
    layout: str

    @classmethod
    def of(cls, shape: Sequence[int], layout: str) -> "Shape":
        check_choice("layout", layout, LAYOUTS)
        if len(shape) != 3 or shape[2] == 0 or max(shape) > LONGEST_AXIS:
            single = " Give a single utterance a batch axis." if len(shape) == 2 else ""
            raise ArgumentError(
                f"logits have shape {tuple(shape)}, but layout={layout!r} needs three axes, "
                f"({', '.join(layout)}), with at least one class and none above 2**29.{single}"
            )
        time_major = layout == "TBV"
        return cls(shape[time_major], shape[not time_major], shape[2], layout)

    def __str__(self) -> str:
        sizes = {"B": self.batch, "T": self.frames, "V": self.classes}
        named = ", ".join(f"{axis}={sizes[axis]}" for axis in self.layout)
        return f"logits of shape {tuple(sizes[axis] for axis in self.layout)} have {named}"

    def other_layout(self, fits: bool) -> str:
        other = LAYOUTS[self.layout == "BTV"]
        return f" If the logits are ({', '.join(other)}), pass layout={other!r}." if fits else ""

    def check_batch(self, name: str, shape: tuple[int, ...]) -> None:
        if shape[0] != self.batch:
            raise ArgumentError(
                f"{name} has shape {shape}, for {shape[0]} utterances, but {self}. "
                f"Give one for each utterance.{self.other_layout(shape[0] == self.frames)}"
            )

    def check_tokens(self, count: int) -> None:
        if count != self.classes:
            raise ArgumentError(
                f"There are {count} tokens, but {self}. Give a token for each class, the blank's "
                "included."
            )

    def read_blank(self, blank: int) -> int:
        if type(blank) is int and blank == 0:  # a default needs no check
            return 0
        index = whole_number("blank", blank)
        if not -self.classes <= index < self.classes:
            raise ArgumentError(
                f"blank is {blank}, but {self}. Use 0 to {self.classes - 1}, or -1 for the last."
            )
        return index % self.classes

    def read_frame_counts(self, input_lengths: Any) -> Int32Array:
        if input_lengths is None:
            return np.full(self.batch, self.frames, np.int32)
        lengths = self.read_lengths("input_lengths", input_lengths)
        if (index := _first_outside(lengths, self.frames)) is not None:
            raise ArgumentError(
                f"input_lengths[{index}] is {lengths[index]}, but {self}. Lengths go from 0 to "
                f"{self.frames}; if the model subsamples, pass the lengths after it."
            )
        return lengths.astype(np.int32)

    def read_lengths(self, name: str, given: Any) -> HostArray:
        lengths = read_integers(name, given)
        if lengths.ndim != 1:
            raise ArgumentError(
                f"{name} has shape {lengths.shape}, but {self}. Pass shape ({self.batch},)."
            )
        self.check_batch(name, lengths.shape)
        return lengths


def batch_major(array: Array, layout: str) -> Array:
    """A (B, T, ...) view of an array in `layout`, or the reverse."""
    return array.swapaxes(0, 1) if layout == "TBV" else array


def read_integers(name: str, given: Any) -> HostArray:
    try:
        (array,) = on_host([given])
        if not isinstance(array, np.ndarray):
            plain = type(given) is list and set(map(type, given)) == {int}
            array = np.asarray(given) if plain else host_array(given)
    except XBackendError as error:
        raise ArgumentError(f"{name} is no array of integers: {error}") from error
    if array.dtype.kind in "iu":
        return array
    if array.size == 0:
        return np.empty(array.shape, np.int64)
    raise ArgumentError(
        f"{name}, of shape {array.shape}, has dtype {array.dtype}. Pass integers: "
        "nothing is rounded for you."
    )


def _first_outside(values: HostArray, highest: int) -> int | None:
    listed = values.tolist()
    if not listed or (min(listed) >= 0 and max(listed) <= highest):
        return None
    return next(index for index, value in enumerate(listed) if not 0 <= value <= highest)


def is_list_of_rows(targets: Any) -> bool:
    return isinstance(targets, (list, tuple)) and any(
        isinstance(row, Sequence) or getattr(row, "ndim", 0) for row in targets[:1]
    )


def _pad_rows(rows: Sequence[Any]) -> tuple[HostArray, HostArray]:
    arrays = [read_integers(f"targets[{index}]", row) for index, row in enumerate(rows)]
    for index, row in enumerate(arrays):
        if row.ndim != 1:
            raise ArgumentError(
                f"targets[{index}] has shape {row.shape}. Each target is a sequence of labels."
            )
    sizes = np.array([len(row) for row in arrays])
    padded = np.zeros((len(arrays), sizes.max()), np.int64)
    for index, row in enumerate(arrays):
        padded[index, : len(row)] = np.minimum(row, 2**63 - 1) if row.dtype == np.uint64 else row
    return padded, sizes


def _read_flat(shape: Shape, flat: HostArray, target_lengths: Any) -> tuple[HostArray, HostArray]:
    counts = shape.read_lengths("target_lengths", target_lengths)
    if _first_outside(counts, len(flat)) is not None or counts.sum() != len(flat):
        raise ArgumentError(
            f"The flat targets have shape {flat.shape}, but target_lengths is {counts}. "
            f"The lengths must be 0 or more and add up to {len(flat)}."
        )
    return flat, counts


def _read_targets(
    shape: Shape, targets: Any, target_lengths: Any, ignore_id: int
) -> tuple[HostArray, HostArray]:
    """The labels end to end, and the number in each target."""
    padded, sizes = (
        _pad_rows(targets)
        if is_list_of_rows(targets)
        else (read_integers("targets", targets), None)
    )
    if padded.ndim == 1 and target_lengths is not None:
        return _read_flat(shape, padded, target_lengths)
    if padded.shape == (0,) and shape.batch == 0:
        return padded, padded
    if padded.ndim != 2:
        raise ArgumentError(
            f"targets has shape {padded.shape}, and {shape}. Pass a padded (B, L) array, "
            "a list of B sequences, or flat labels together with target_lengths."
        )
    shape.check_batch("targets", padded.shape)
    width = padded.shape[1]
    positions = np.arange(width)
    if target_lengths is None:
        given = padded != ignore_id
        if sizes is not None:
            given &= positions < sizes[:, None]
        counts = (given * (positions + 1)).max(axis=1, initial=0)
    else:
        counts = shape.read_lengths("target_lengths", target_lengths)
        index = _first_outside(counts, width)
        if index is None and sizes is not None and (counts > sizes).any():
            index = int((counts > sizes).argmax())
        if index is not None:
            room = width if sizes is None else sizes[index]
            raise ArgumentError(
                f"target_lengths[{index}] is {counts[index]}, but that row of targets, of shape "
                f"{padded.shape}, has {room} entries. Its length goes from 0 to {room}."
            )
    return padded[positions < counts[:, None]], counts


def _bad_label(
    shape: Shape, labels: HostArray, index: int, counts: Int32Array, blank: int, ignore_id: int
) -> ArgumentError:
    utterance = int(np.searchsorted(np.cumsum(counts), index, side="right"))
    label, position = labels[index], index - counts[:utterance].sum()
    if label == blank:
        fault = "which is the blank"
        fix = "Leave blanks out of targets, or set `blank` to the class that your model uses."
    else:
        fault = f"which is outside 0 to {shape.classes - 1}"
        fix = "Give the model one output for each label, and one for the blank."
    if label < 0 or (labels[index : index - position + counts[utterance]] == blank).all():
        padding = f"Padding must follow the labels and equal ignore_id ({ignore_id}), "
        padding += "or lie past target_lengths."
        fix = padding if label < 0 else f"{fix} {padding}"
    return ArgumentError(
        f"The target of utterance {utterance} has label {label} at position {position}, {fault} "
        f"({shape}). {fix}"
    )


def with_parts(objects: list[Any], parts: list[Array], joined: HostArray) -> list[Any]:
    """`objects` with host arrays in place of `parts`, which `joined` holds flat and end to end."""
    fetched, start = {}, 0
    for part in parts:
        end = start + math.prod(part.shape)
        fetched[id(part)], start = joined[start:end].reshape(part.shape), end
    return [fetched.get(id(each), each) for each in objects]


def fetch_bare_arrays(objects: list[Any]) -> list[Any]:
    """`Operations.fetch` for NumPy and CuPy arrays."""
    away = list(filter(cupy_arrays.is_cupy_array, objects))
    alike = [each for each in away if each.dtype.kind == "i" and each.device == away[0].device]
    if len(alike) > 1:
        with cupy_arrays.on_device_of(alike[0]):
            joined = np.concatenate([each.ravel() for each in alike])  # CuPy takes this call
        objects = with_parts(objects, alike, cupy_arrays.to_numpy(joined))
    return [each.get() if cupy_arrays.is_cupy_array(each) else each for each in objects]


def on_host(objects: list[Any]) -> list[Any]:
    """Arrays of any framework become NumPy arrays, and anything else stays as it is."""
    for index in range(len(objects)):
        kind = type(objects[index])
        if kind not in _OWNERS:
            owner = registry.array_backend(objects[index])
            _OWNERS[kind] = registry.for_arrays(owner).operations if owner else None
        if backend := _OWNERS[kind]:
            objects = backend.fetch(objects)
    return objects


def read_problem(
    shape: Shape,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    ignore_id: int,
    wildcard: int | None = None,
) -> Problem:
    """The checked problem. Its targets may not fit their frames, and no kernel takes those.

    A `wildcard` passes as a label, and the caller must take it out before any kernel runs.
    """
    blank = shape.read_blank(blank)
    if type(ignore_id) is not int or ignore_id != -1:  # a default needs no check
        ignore_id = whole_number("ignore_id", ignore_id)
    if is_list_of_rows(targets):
        *targets, input_lengths, target_lengths = on_host([*targets, input_lengths, target_lengths])
    else:
        given = on_host([targets, input_lengths, target_lengths])
        batch = shape.batch
        sizes = batch, shape.frames, shape.classes, blank, ignore_id
        if native and (packed := native.plain_problem(*sizes, *given)):
            return Problem.unpacked(packed, batch, blank)
        targets, input_lengths, target_lengths = given
    labels, counts = _read_targets(shape, targets, target_lengths, ignore_id)
    frame_counts, label_counts = shape.read_frame_counts(input_lengths), counts.astype(np.int32)
    if labels.size and (labels.min() < 0 or labels.max() >= shape.classes or blank in labels):
        bad = (labels < 0) | (labels >= shape.classes) | (labels == blank)
        if wildcard is not None:
            bad &= labels != wildcard
        if bad.any():
            raise _bad_label(shape, labels, int(bad.argmax()), label_counts, blank, ignore_id)
    return Problem(frame_counts, label_counts, labels.astype(np.int32), blank)
