"""Makes Chainer 7.8.1 run on current NumPy, CuPy and setuptools.

An import hook mends a few of Chainer's modules as they load. Nothing changes on disk, `numpy`
is untouched, and nothing happens until Chainer is imported. This module must not import it.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from xbackend._core.import_hooks import NotifyingLoader, edit_on_import, find_spec_after

_REQUIREMENTS = ("import pkg_resources", f"from {__package__} import requirements as pkg_resources")
# CuPy 14 defines float16 only in kernels that have an argument of that type.
_FLOAT16 = '#if __has_include("cupy/float16.cuh")\n#include "cupy/float16.cuh"\n#endif\n'

EDITS: dict[str, list[tuple[str, str]]] = {
    # These checks only warn, about versions of optional packages that are long gone.
    "chainer._environment_check": [
        ("import numpy.distutils.system_info", ""),
        ("import pkg_resources", ""),
        ("    _check_osx_numpy_backend()\n    _check_optional_dependencies()", "\n"),
    ],
    # CuPy 14 has no cuDNN, so the warning that asks to install it cannot be followed.
    "chainer.backends.cuda": [
        ("    if (not cudnn_enabled and\n", "    if (not cudnn_enabled and _cupy_major < 14 and\n")
    ],
    "chainer.functions.array.as_strided": [
        ("np.sctypes['int']", "(np.int8, np.int16, np.int32, np.int64)"),
        ("np.sctypes['float']", "(np.float16, np.float32, np.float64, np.longdouble)"),
    ],
    # ESPnet passes one variable, as the sequence of its rows.
    "chainer.functions.array.pad_sequence": [
        (".apply((xs))", ".apply(chainer.functions.separate(xs) if hasattr(xs, 'node') else xs)")
    ],
    "chainer.functions.array.resize_images": [("numpy.float)", "numpy.float64)")],
    # Its backward pass crashes when the input needs no gradient.
    "chainer.functions.connection.deconvolution_2d": [
        ("self._set_cover_all(x, W)", "self._set_cover_all(x.shape, W.shape)")
    ],
    # cuDNN's dropout is seeded from the system's entropy, so a run could not be repeated.
    "chainer.functions.noise.dropout": [("chainer.should_use_cudnn('>=auto', 5000)", "False")],
    # NumPy 2 no longer widens `0.0 + float32`, so long sums would drift.
    "chainer.reporter": [
        ("self._x = 0.0", "self._x = numpy.float64(0)"),
        ("self._x2 = 0.0", "self._x2 = numpy.float64(0)"),
        ("+= weight * value * value", "+= numpy.float64(1) * weight * value * value"),
    ],
    "chainer.testing.doctest_helper": [_REQUIREMENTS],
    "chainer.testing.helper": [_REQUIREMENTS],
    "chainer.training.updaters.multiprocess_parallel_updater": [
        ("loop_prep=", f"preamble={_FLOAT16!r}, loop_prep=")
    ],
    # Chainer 7 made `device` read-only, and subclasses such as ESPnet's set it.
    "chainer.training.updaters.standard_updater": [
        (
            "        return self._device\n\n",
            "        return self._device\n"
            "    device = device.setter(lambda self, to: setattr(self, '_device', to))\n",
        )
    ],
    # NumPy 2 arrays have a `.device`, which would show in `Variable.summary()`.
    "chainer.variable": [
        (
            "getattr(array, 'device', 'CPU')",
            "'CPU' if isinstance(array, numpy.ndarray) else getattr(array, 'device', 'CPU')",
        )
    ],
    # The kernels of pure_nccl use `half`, which CuPy 14's own header no longer brings.
    "chainermn.communicators._memory_utility": [("<cupy/carray.cuh>", "<cuda_fp16.h>")],
}


class _InstallOnUnpickle:
    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_child, ()


def _install_in_child() -> _InstallOnUnpickle:
    install()
    return _InstallOnUnpickle()


def _pass_on_to_spawned_children() -> None:
    """A spawned child unpickles its parent's `_config` before its target and arguments."""
    import multiprocessing

    process: Any = multiprocessing.current_process()
    process._config[__name__] = _InstallOnUnpickle()


def _purge_failed_import() -> None:
    """A failed `import chainer` leaves submodules that point at the dead package."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("chainer", "chainerx"):
            del sys.modules[name]


class _ChainerFinder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "chainer":
            return None
        spec = find_spec_after(self, name, path)
        if spec is not None and spec.origin is not None and name not in sys.modules:
            if any(module.startswith("chainer.") for module in list(sys.modules)):
                _purge_failed_import()
            spec.loader = NotifyingLoader(spec.loader, _pass_on_to_spawned_children)
        return spec


def install() -> None:
    edit_on_import(EDITS)
    if not any(isinstance(finder, _ChainerFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ChainerFinder())
