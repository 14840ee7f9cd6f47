"""What Chainer can do on a GPU, which is what its CuPy can. Asking creates no CUDA context."""

import dataclasses
import os
import warnings

import chainer
from chainer.backends import cuda

from xbackend._core.cuda_support import Build, cupy_build
from xbackend._core.protocols import HostArray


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


def _as_chainer_uses_it(build: Build) -> Build:
    if build.failure or build.runtime is None:
        return build
    if not cuda.available:  # Chainer also imports cuBLAS and parts of cupyx
        return build.broken("Chainer cannot use it", cuda._resolution_error)
    if os.environ.get("CUPY_COMPILE_WITH_PTX") == "1":
        return build
    # Unless told otherwise, CuPy gives a card that is too new the machine code of an older one.
    return dataclasses.replace(
        build,
        targets=tuple(target for target in build.targets if target.startswith("sm_")),
        replace=f"{build.replace} For a newer card, CUPY_COMPILE_WITH_PTX=1 also works.",
    )


def build() -> Build:
    title = f"Chainer {chainer.__version__}"
    of_cupy = cupy_build()
    if of_cupy is None:
        return Build(title)
    major = of_cupy.runtime[0] if of_cupy.runtime else 12
    return dataclasses.replace(
        _as_chainer_uses_it(of_cupy),
        title=f"{title} on {of_cupy.title}",
        nccl=_nccl_version(),
        install_nccl=f"Install it: pip install nvidia-nccl-cu{major}",
    )


def trial_model(values: HostArray) -> chainer.Link:
    """A model for the doctor to train, whose one parameter is `logits`."""
    model = chainer.Link()
    with model.init_scope():
        model.logits = chainer.Parameter(values.copy())
    return model
