"""What a framework's build can do on a GPU. Each backend's `gpu.py` supplies one."""

import re
from dataclasses import dataclass

from xbackend._kernels.cuda.driver import Version, decode_version

_TARGET = re.compile(r"(sm|compute)_(\d+)([a-z]?)")


@dataclass(frozen=True)
class Build:
    title: str  # "PyTorch 2.6.0"
    runtime: Version | None = None  # its CUDA; None for a build that does not use CUDA
    targets: tuple[str, ...] = ()  # "sm_80" is machine code, "compute_90" is PTX; () if unknown
    replace: str = ""  # how to get a build for another CUDA version
    failure: str = ""  # why it can compile or run nothing
    uses_nccl: bool = False  # whether several GPUs combine gradients through NCCL
    nccl: str | None = None  # the version of the NCCL that loads

    def runs_natively(self, architecture: int) -> bool:
        """Machine code serves later minor versions, unless it is marked `a`."""
        return any(
            built == architecture
            or (suffix != "a" and built // 10 == architecture // 10 and built < architecture)
            for built, suffix in self._built("sm")
        )

    def runs_through_ptx(self, architecture: int) -> bool:
        return any(
            built == architecture or (not suffix and built < architecture)
            for built, suffix in self._built("compute")
        )

    def _built(self, kind: str) -> list[tuple[int, str]]:
        matches = filter(None, map(_TARGET.fullmatch, self.targets))
        return [(int(match[2]), match[3]) for match in matches if match[1] == kind]


def cupy_build() -> Build:
    """CuPy compiles its kernels at run time, so its targets are those of its NVRTC."""
    import cupy
    from cupy_backends.cuda.libs import nvrtc

    title = f"CuPy {cupy.__version__}"
    if cupy.cuda.runtime.is_hip:
        return Build(title)
    runtime = decode_version(cupy.cuda.driver.get_build_version())
    replace = "Install the CuPy of another CUDA version: cupy-cuda12x or cupy-cuda13x."
    try:
        major, minor = nvrtc.getVersion()
        architectures = nvrtc.getSupportedArchs()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return Build(
            title,
            runtime,
            replace=f"Install NVRTC: pip install 'cuda-toolkit[nvrtc,cudart]=={runtime[0]}.*'",
            failure=f"it cannot load NVRTC ({cause})",
        )
    targets = (*(f"sm_{each}" for each in architectures), f"compute_{max(architectures)}")
    return Build(f"{title} with NVRTC {major}.{minor}", runtime, targets, replace)
