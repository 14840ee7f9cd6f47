"""The simulator catches the faults that it is there to catch."""

import ctypes

import numpy as np
import pytest
from gpu import pretend_driver, simulator

from xbackend._kernels.ctc import cuda
from xbackend._kernels.problem import Problem
from xbackend._native.bare_memory import CupyMemory
from xbackend.errors import KernelError

# The body of a kernel of 2 blocks of 64 threads, and its fault. `data` and `shared` hold 128 ints.
KERNELS = {
    "sound": (
        "shared[t] = t; __syncthreads(); data[i] = __shfl_xor_sync(~0u, shared[63 - t], 1);",
        None,
    ),
    "read_too_soon": ("shared[t] = t; data[i] = shared[t / 2];", "race on .* shared"),
    "write_too_soon": (
        "shared[t] = t; __syncthreads(); data[i] = shared[t < 63 ? t + 1 : t]; shared[t] = 0;",
        "race on .* shared",
    ),
    "blocks_collide": ("data[t] = 1;", "race on .* global"),
    "handed_over_without_a_fence": (
        "if (i == 0) data[1] = 1, data[0] = 0; if (i == 64) __threadfence(), data[2] = data[1];",
        "race on .* global",
    ),
    "past_the_end": ("data[i + 1] = 1;", "out of bounds"),
    "before_the_start": ("data[i - 1] = 1;", "out of bounds"),
    "past_shared": ("shared[t + 65] = 1;", "out of bounds"),
    "past_static": ("__shared__ int few[8]; few[t] = 1; data[i] = few[t];", "out_of_bounds"),
    "unwritten_global": ("shared[t] = data[i];", "never written"),
    "unwritten_shared": ("data[i] = shared[t];", "never written"),
    "some_skip_a_barrier": ("if (t < 40) __syncthreads();", "not all at one barrier"),
    "some_skip_a_shuffle": ("if (t < 40) data[i] = __shfl_xor_sync(~0u, t, 1);", "only 8 threads"),
    "misaligned": ("if (i == 0) *(long long*)(data + 1) = 1;", "misaligned|type_mismatch"),
    "overflow": ("data[i] = i * 100000000;", "mul_overflow"),
}
SOURCE = "".join(
    f'extern "C" __global__ void {name}(int* data) {{ extern __shared__ int shared[];'
    f" const int t = threadIdx.x, i = 64 * blockIdx.x + t; {body} }}\n"
    for name, (body, _) in KERNELS.items()
)

pytestmark = pytest.mark.simulated


def launch(cupy, name, data):
    library = ctypes.CDLL(simulator.build(SOURCE, {}, []))
    pointer = ctypes.c_void_p(data.data.ptr)
    arguments = ctypes.pointer(pointer)
    simulator.Function(library, 0, name).launch((2, 1), 64, ctypes.addressof(arguments), 512)


def test_a_sound_kernel_runs(cupy):
    data = cupy.empty(128, "int32")
    launch(cupy, "sound", data)
    assert data.get().tolist() == [63 - (t ^ 1) for t in range(64)] * 2


@pytest.mark.parametrize("name", list(KERNELS)[1:])
def test_a_faulty_kernel_is_caught(cupy, name):
    with pytest.raises(simulator.KernelFault, match=KERNELS[name][1]):
        launch(cupy, name, cupy.empty(128, "int32"))


def test_another_gpus_memory_is_out_of_bounds(cupy):
    with cupy.cuda.Device(1):
        data = cupy.empty(128, "int32")
    with pytest.raises(simulator.KernelFault, match="no live array of this device"):
        launch(cupy, "sound", data)


def test_a_workspace_one_cell_short_is_caught(cupy, monkeypatch):
    plan = cuda._plan
    monkeypatch.setattr(cuda, "_plan", lambda problem: (plan(problem)[0], 6 * 4 - 1, 2))
    logits = cupy.zeros((1, 6, 5), "float32")
    problem = Problem(*(np.array(each, np.int32) for each in ([6], [2], [1, 2])), blank=0)
    with pytest.raises(KernelError, match="LAUNCH_FAILED"):
        cuda.CudaLoss(cuda.load(0, "float32"), CupyMemory(logits), problem).forward(logits, True)
    assert "out of bounds" in str(pretend_driver.faults.pop())
