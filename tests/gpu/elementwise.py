"""CuPy's ElementwiseKernel on NumPy arrays, so that Chainer's own GPU branches can run."""

import ctypes

import numpy as np
from gpu import simulator

C_TYPES = {"f": "float", "d": "double", "i": "int", "l": "long", "?": "bool", "b": "signed char"}
PRELUDE = """
#include <math.h>
#include <stddef.h>
#define __device__
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> void atomicAdd(T* sum, T x) { *sum += x; }
struct Indexer { long count; long size() const { return count; } };
template <class T> struct Raw {
  T* data; const long* sizes;
  const long* shape() const { return sizes; }
  T& operator[](long i) const { return data[i]; }
  template <class I, int n> T& operator[](const I (&index)[n]) const {
    long i = 0;
    for (int axis = 0; axis < n; ++axis) i = i * sizes[axis] + index[axis];
    return data[i];
  }
};
"""


def _parse(parameters):
    """(is raw, type, name) for each."""
    words = [each.split() for each in parameters.split(",") if each.strip()]
    return [(each[0] == "raw", *each[-2:]) for each in words]


def _dtypes(parameters, values):
    """As in CuPy, arrays decide the placeholders and must agree; scalars are cast."""
    dtypes = {kind: np.dtype(kind) for _, kind, _ in parameters if len(kind) > 1}
    for (_, kind, name), value in zip(parameters, values, strict=False):
        if isinstance(value, np.ndarray) and dtypes.setdefault(kind, value.dtype) != value.dtype:
            raise TypeError(f"Type is mismatched. {name} {value.dtype} {dtypes[kind]}")
    for (_, kind, _), value in zip(parameters, values, strict=False):
        dtypes.setdefault(kind, np.result_type(value))
    return dtypes


def run(inputs, outputs, operation, name, *values, preamble="", size=None, **ignored):
    parameters, first_output = _parse(f"{inputs},{outputs}"), len(_parse(inputs))
    dtypes = _dtypes(parameters, values)
    shapes = [np.shape(v) for (raw, _, _), v in zip(parameters, values, strict=False) if not raw]
    shape = np.broadcast_shapes(*shapes) if size is None else (size,)
    values = [*values, *(np.empty(shape, dtypes[kind]) for _, kind, _ in parameters[len(values) :])]
    copies = [
        np.array(value if raw else np.broadcast_to(value, shape), dtypes[kind], order="C")
        for (raw, kind, _), value in zip(parameters, values, strict=True)
    ]
    types = "".join(f"typedef {C_TYPES[d.char]} {t};" for t, d in dtypes.items() if t != "bool")
    names = "".join(
        f"Raw<{kind}> {each}{{({kind}*)_data[{k}], _shapes[{k}]}};"
        if raw
        else f"{kind}& {each} = (({kind}*)_data[{k}])[i];"
        for k, (raw, kind, each) in enumerate(parameters)
    )
    source = (
        f'{PRELUDE}{types}\n{preamble}\nextern "C" void run(Indexer _ind, void** _data, '
        "long** _shapes) { for (long i = 0; i < _ind.size(); ++i) "
        f"{{ {names}{{{operation};}} }} }}"
    )
    sizes = [np.array(each.shape, np.int64) for each in copies]
    ctypes.CDLL(simulator.build_plain(source)).run(
        ctypes.c_long(int(np.prod(shape))),
        *(
            (ctypes.c_void_p * len(group))(*(a.ctypes.data for a in group))
            for group in (copies, sizes)
        ),
    )
    results = values[first_output:]
    for result, copy in zip(results, copies[first_output:], strict=True):
        result[...] = copy
    return results[0] if len(results) == 1 else tuple(results)
