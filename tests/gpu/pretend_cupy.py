"""A CuPy whose arrays live on the simulator's two GPUs.

It is as strict as CuPy: no array turns into a NumPy array unasked, none mixes with one, and an
operation needs its operands on the current device. real_cupy_checks.py holds it to CuPy's names.
"""

import functools
import os
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
from gpu import elementwise, pretend_driver, simulator
from numpy.lib.mixins import NDArrayOperatorsMixin

downloads = []  # the shape of each array that was copied to the host
awaited = []  # each stream that has waited for an event, and the stream of that event


class Device:
    def __init__(self, device=None):
        self.id = simulator.state.device if device is None else int(device)
        self._guards = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        self._guards.append(simulator.on_device(self.id))
        self._guards[-1].__enter__()
        return self

    def __exit__(self, *error):
        self._guards.pop().__exit__(None, None, None)

    def use(self):
        simulator.state.device = self.id

    def synchronize(self):
        pass

    @property
    def compute_capability(self):
        return str(pretend_driver.card.architecture)


def unwrap(obj, *, any_device=False):
    if isinstance(obj, ndarray):
        if not any_device and obj.device.id != simulator.state.device:
            raise ValueError(
                f"The array is on device {obj.device.id}, "
                f"and the current device is {simulator.state.device}."
            )
        return obj.values
    if isinstance(obj, np.ndarray) and obj.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(obj, list | tuple):
        return type(obj)(unwrap(each, any_device=any_device) for each in obj)
    if isinstance(obj, dict):
        return {key: unwrap(each, any_device=any_device) for key, each in obj.items()}
    return obj


def _index(index):
    """An index may hold NumPy arrays."""
    if isinstance(index, tuple):
        return tuple(map(_index, index))
    return index if isinstance(index, np.ndarray) else unwrap(index)


def wrap(obj, device=None):
    if isinstance(obj, np.ndarray | np.generic):
        return ndarray(np.asarray(obj), Device(device))
    if isinstance(obj, list | tuple):
        return type(obj)(wrap(each, device) for each in obj)
    return obj


def on_current_device(function):
    return lambda *args, **kwargs: wrap(function(*unwrap(args), **unwrap(kwargs)))


class ndarray(NDArrayOperatorsMixin):
    _DESCRIPTIONS = frozenset(["dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size"])
    _VIEWS = frozenset(["ravel", "reshape", "squeeze", "swapaxes", "transpose", "view"])
    __hash__ = object.__hash__

    def __init__(self, values, device):
        self.values, self.device = values, device

    def __getattr__(self, name):
        if name.startswith("_") or name == "values":
            raise AttributeError(name)
        found = getattr(self.values, name)
        if name in self._DESCRIPTIONS or name == "strides":
            return found
        if not callable(found):
            return wrap(found, self.device.id)
        if name in self._VIEWS:
            return lambda *args, **kwargs: wrap(found(*args, **kwargs), self.device.id)
        return functools.partial(on_current_device(getattr(np.ndarray, name)), self)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if self.dtype.kind == "f":  # a number never widens an array; in NumPy 1 it widens a 0-d one
            inputs = [self.dtype.type(x) if type(x) in (int, float) else x for x in inputs]
        result = on_current_device(getattr(ufunc, method))(*inputs, **kwargs)
        return kwargs["out"][0] if "out" in kwargs else result

    def __array_function__(self, function, types, args, kwargs):
        return on_current_device(function)(*args, **kwargs)

    def __getitem__(self, index):
        return wrap(self.values[_index(index)], self.device.id)

    def __setitem__(self, index, value):
        unwrap(self)[_index(index)] = unwrap(value)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __deepcopy__(self, memo):
        return wrap(self.values.copy(), self.device.id)

    def reduced_view(self):
        return self

    def scatter_add(self, slices, value):
        np.add.at(unwrap(self), _index(slices), unwrap(value))

    def item(self):
        return self.get().item()

    def copy(self, order="C"):
        return wrap(self.values.copy(order))  # onto the current device, from any

    def get(self, stream=None):
        downloads.append(self.shape)
        return self.values.copy()

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        self.values[...] = values

    @property
    def data(self):
        whole = self.values
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        simulator.allow(whole, self.device.id, whole.ctypes.data, whole.nbytes)
        return SimpleNamespace(ptr=self.values.ctypes.data)


def array(data, dtype=None, copy=True, order="K"):
    if not isinstance(data, ndarray):
        return wrap(np.array(data, dtype, order=order))
    if not copy and data.device == Device() and np.dtype(dtype or data.dtype) == data.dtype:
        return data
    return wrap(np.array(data.values, dtype, order=order))


def copyto(target, source):
    np.copyto(target.values, unwrap(source, any_device=True))


def ElementwiseKernel(*definition, **options):
    return on_current_device(functools.partial(elementwise.run, *definition, **options))


class RandomState:
    def __init__(self, seed=None, method=None):
        self.seed(seed)

    def seed(self, seed=None):
        self._numpy = np.random.default_rng(seed)

    def rand(self, *shape, dtype=float):
        return wrap(self._numpy.random(shape, dtype))

    def normal(self, loc=0.0, scale=1.0, size=None, dtype=float):
        return wrap(self._numpy.normal(loc, scale, size).astype(dtype))

    def uniform(self, low=0.0, high=1.0, size=None, dtype=float):
        return wrap(self._numpy.uniform(low, high, size).astype(dtype))


def _module(name, **members):
    module = MODULES[name] = ModuleType(name)
    module.__path__ = []
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(MODULES.get(parent) or _module(parent), child, module)
    return module


def _from_numpy(name):
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(np, name)
    return on_current_device(found) if callable(found) and type(found) is not type else found


MODULES = {}
cupy = _module(
    "cupy",
    __version__="14.0.0",
    __getattr__=_from_numpy,
    ndarray=ndarray,
    add=np.add,  # with its `at`
    array=array,
    asarray=functools.partial(array, copy=False),
    asnumpy=lambda data: data.get() if isinstance(data, ndarray) else np.asarray(data),
    copyto=copyto,
    split=lambda whole, at, axis=0: wrap(np.split(whole.values, at, axis), whole.device.id),
    ElementwiseKernel=ElementwiseKernel,
    empty=lambda *args, **kwargs: wrap(simulator.unwritten(np.empty(*args, **kwargs))),
    empty_like=lambda like: wrap(simulator.unwritten(np.empty_like(like.values))),
    zeros_like=lambda like, **kwargs: wrap(np.zeros_like(like.values, **kwargs)),
    ones_like=lambda like, **kwargs: wrap(np.ones_like(like.values, **kwargs)),
    get_array_module=lambda *args: cupy if any(isinstance(a, ndarray) for a in args) else np,
    get_default_memory_pool=object,
    get_default_pinned_memory_pool=object,
    memoize=lambda for_each_device=False: functools.cache,
    fuse=lambda *function, **options: function[0] if function else lambda later: later,
)
_generators = [RandomState() for _ in range(simulator.GPUS)]
_module(
    "cupy.random",
    __getattr__=lambda name: getattr(_generators[simulator.state.device], name),
    RandomState=RandomState,
    reset_states=lambda: [each.seed(int(os.environ["CUPY_SEED"])) for each in _generators],
    get_random_state=lambda: _generators[simulator.state.device],
    set_random_state=lambda state: _generators.__setitem__(simulator.state.device, state),
)
_module("cupy._util", PerformanceWarning=RuntimeWarning)
_module(
    "cupy.cuda",
    Device=Device,
    Event=object,
    Stream=object,
    get_current_stream=lambda device_id=-1: SimpleNamespace(
        ptr=(handle := simulator.state.streams[Device(None if device_id < 0 else device_id).id]),
        record=lambda: handle,
        wait_event=lambda event: awaited.append((handle, event)),
    ),
)
_module("cupy.cuda.cublas")
_module("cupy.cuda.curand", CURAND_RNG_PSEUDO_PHILOX4_32_10=161)
_module("cupy.cuda.driver", get_build_version=lambda: 12080)
_module("cupy.cuda.runtime", getDeviceCount=lambda: simulator.GPUS, is_hip=False)
_module("cupyx", rsqrt=lambda x, dtype=None: x.astype(dtype) ** -0.5)
_module("cupyx.scipy.linalg")
_module("cupyx.scipy.special")
_module(
    "cupy_backends.cuda.libs.nvrtc",
    getVersion=lambda: (12, 8),
    getSupportedArchs=lambda: (70, 75, 80, 86, 90),
)


def install():
    """For a process of its own, before Chainer is imported. It brings the pretend driver along."""
    sys.modules.update(MODULES)
    pretend_driver.card.present = pretend_driver.install()
