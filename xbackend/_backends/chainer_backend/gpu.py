"""What Chainer can do on a GPU, which is what its CuPy can. Asking creates no CUDA context."""

import dataclasses
import warnings

import chainer
from chainer.backends import cuda

from xbackend._kernels.cuda.build import Build, cupy_build


def _nccl_version() -> str | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy warns when there is none
        try:
            # CuPy 14 has the module whether or not the library loads.
            from cupy.cuda import nccl

            number = nccl.get_version()
        except Exception:
            return None
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def build() -> Build:
    title = f"Chainer {chainer.__version__}"
    if not cuda.available:
        return Build(title)
    of_cupy = cupy_build()
    return dataclasses.replace(of_cupy, title=f"{title} on {of_cupy.title}", nccl=_nccl_version())
