"""What a framework's build can do on a GPU. Each backend's `gpu.py` supplies one."""

import dataclasses
import re
from collections.abc import Sequence

Version = tuple[int, int]

INSTALL_CUPY = (
    "Install one CuPy, with CUDA's libraries: pip install 'cupy-cuda12x[ctk]' "
    "(cupy-cuda13x for CUDA 13)."
)
_TARGET = re.compile(r"(sm|compute)_(\d+)([a-z]?)")


@dataclasses.dataclass(frozen=True)
class Build:
    title: str  # "PyTorch 2.6.0"
    runtime: Version | None = None  # its CUDA; None for a build that does not use CUDA
    targets: tuple[str, ...] = ()  # "sm_80" is machine code, "compute_90" is PTX; () if unknown
    replace: str = ""  # how to get a build for another CUDA version
    failure: str = ""  # why it can compile or run nothing
    nccl: str | None = None  # the version of the NCCL that loads
    install_nccl: str = ""

    def broken(self, what: str, error: BaseException, fix: str = INSTALL_CUPY) -> "Build":
        """This build, which lacks one of CUDA's libraries."""
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return dataclasses.replace(self, failure=f"{what} ({cause})", replace=fix)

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


def decode_version(number: int) -> Version:
    """CUDA writes 12.8 as 12080."""
    return number // 1000, number % 1000 // 10


def nvrtc_targets(architectures: Sequence[int]) -> tuple[str, ...]:
    return *(f"sm_{each}" for each in architectures), f"compute_{max(architectures)}"


def cupy_build() -> Build | None:
    """None without CuPy. It compiles its kernels at run time, so its targets are its NVRTC's."""
    try:
        import cupy
        from cupy_backends.cuda.libs import nvrtc
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return None
        return Build("CuPy").broken("it fails to import", error)
    title = f"CuPy {cupy.__version__}"
    if cupy.cuda.runtime.is_hip:
        return Build(f"{title} for ROCm")
    runtime = decode_version(cupy.cuda.driver.get_build_version())
    try:
        major, minor = nvrtc.getVersion()
        known = nvrtc.getSupportedArchs()
    except Exception as error:
        return Build(title, runtime).broken("it cannot load NVRTC", error)
    replace = "Install the CuPy of another CUDA version: cupy-cuda12x or cupy-cuda13x."
    return Build(f"{title} with NVRTC {major}.{minor}", runtime, nvrtc_targets(known), replace)
