"""Two pretend GPUs, which run CUDA source on the CPU through `shim/` and check its accesses."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

SHIM = Path(__file__).resolve().parent / "shim"
GPUS = 2
UNWRITTEN = 0xFB
CHECKS = (
    "-fsanitize=thread,bounds-strict,signed-integer-overflow,float-cast-overflow,alignment",
    "--param=tsan-instrument-func-entry-exit=0",
)
KERNEL = re.compile(
    r'extern "C" __global__ void(?: __launch_bounds__\((\w+)\))?\s+(\w+)\(([^)]*)\)'
)


class KernelFault(AssertionError):
    pass


class _State(threading.local):
    device = 0

    def __init__(self):
        self.streams = [100 + index for index in range(GPUS)]


state = _State()
launched = []  # (kernel, device, stream)
_arrays = {}  # id of the owner -> (device, address, bytes)
_one_launch = threading.Lock()


@contextlib.contextmanager
def on_device(index):
    assert 0 <= index < GPUS, f"invalid device ordinal {index}"
    before, state.device = state.device, index
    try:
        yield
    finally:
        state.device = before


def allow(owner, device, address, size):
    """Let kernels on `device` use that memory for as long as `owner` lives."""
    if id(owner) not in _arrays:
        weakref.finalize(owner, _arrays.pop, id(owner))
    _arrays[id(owner)] = device, address, size


def is_allowed(device, address, size):
    live = list(_arrays.values())
    return any(on == device and at <= address <= at + whole - size for on, at, whole in live)


def unwritten(array):
    ctypes.memset(array.ctypes.data, UNWRITTEN, array.nbytes)
    return array


def _entry_points(source):
    """For each kernel, a function that unpacks its arguments, and its limit on threads."""
    for bound, name, parameters in KERNEL.findall(source):
        types = [each.split()[-2] for each in parameters.split(",")]
        values = ", ".join(f"unpack<{kind}>(values, {i})" for i, kind in enumerate(types))
        yield f'extern "C" void enter_{name}(void** values) {{ {name}({values}); }}'
        yield f'extern "C" {{ long most_threads_{name} = {bound or 1024}; }}'


@functools.cache
def _own_builds():
    return tempfile.TemporaryDirectory(prefix="simulator-")


def builds():
    """Builds are kept in $SIMULATOR_BUILDS, which the tests' child processes share."""
    return Path(os.environ.get("SIMULATOR_BUILDS") or _own_builds().name)


def _once(name, ingredients, make):
    folder = builds()
    folder.mkdir(exist_ok=True)
    shim = [path.read_text() for path in sorted(SHIM.iterdir())]
    path = folder / f"{hashlib.sha256(repr((ingredients, shim)).encode()).hexdigest()[:16]}-{name}"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            make(Path(work))
            Path(work, name).replace(path)
    return path


def _compile(work, *arguments):
    flags = ["-std=c++17", "-O1", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
    done = subprocess.run(["g++", *flags, *arguments], cwd=work, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build(source, headers, macros):
    """Compile CUDA `source` for the CPU, and return the library's path."""
    runtime = _once("runtime.o", (), lambda work: _compile(work, "-O2", "-c", SHIM / "runtime.cpp"))
    dynamic = r'extern \1 asm("dynamic_block_memory");'
    unpack = (
        "template <class T> __attribute__((noinline, no_sanitize_thread))"
        " T unpack(void** values, int i) { return *static_cast<T*>(values[i]); }"
    )
    text = "\n".join(
        [re.sub(r"extern __shared__ ([^;]+);", dynamic, source), unpack, *_entry_points(source)]
    )

    def make(work):
        for name, content in {**headers, "kernel.cpp": text}.items():
            (work / name).write_text(content)
        _compile(work, *CHECKS, *macros, "-include", SHIM / "cuda.h", "-c", "kernel.cpp")
        _compile(work, "-shared", "-Wl,-Bsymbolic,-z,defs", "kernel.o", runtime, "-o", "kernel.so")

    return _once("kernel.so", (text, headers, macros), make)


def build_plain(source):
    """Compile ordinary C++, unchecked."""

    def make(work):
        (work / "plain.cpp").write_text(source)
        _compile(work, "-O0", "-w", "-shared", "plain.cpp", "-o", "plain.so")

    return _once("plain.so", source, make)


def build_driver():
    def make(work):
        _compile(work, "-shared", "-Wl,-soname,libcuda.so.1", SHIM / "libcuda.cpp", "-o", "libcuda")

    return _once("libcuda", (), make)


class Function:
    """A kernel on one of the GPUs."""

    def __init__(self, library, device, name):
        self.library, self.name, self.device = library, name, device
        self.library.launch.restype = ctypes.c_char_p
        self.most_threads = ctypes.c_long.in_dll(library, f"most_threads_{name}").value

    def launch(self, grid, threads, arguments, shared_bytes=0, stream=0):
        """`arguments` is the address of a list of pointers, as the driver takes it."""
        assert min(grid) > 0
        assert threads <= self.most_threads, "more threads than __launch_bounds__ allows"
        launched.append((self.name, self.device, stream))
        live = list(_arrays.values())
        arrays = [at for device, *span in live if device == self.device for at in span]
        with _one_launch:
            fault = self.library.launch(
                self.library[f"enter_{self.name}"],
                ctypes.c_void_p(arguments),
                *grid,
                threads,
                ctypes.c_size_t(shared_bytes),
                (ctypes.c_size_t * len(arrays))(*arrays),
                len(arrays) // 2,
            )
        if fault:
            raise KernelFault(f"{self.name}: {fault.decode()}")
