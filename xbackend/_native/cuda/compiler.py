"""Compiles CUDA source with NVRTC, through NVIDIA's `cuda-bindings`, and keeps it on disk."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xbackend._core.cuda_support import Build, Version, nvrtc_targets
from xbackend.errors import KernelError

INSTALL = (
    "Install NVIDIA's bindings and NVRTC for your CUDA: pip install 'cuda-bindings[all]==12.*' "
    "(13.* for CUDA 13)."
)
_FOLDER = Path(__file__).resolve().parent
_RUNTIME_HEADERS = (_FOLDER / "runtime.cuh", _FOLDER.parent / "scaled.h")
_DIGEST_BYTES = hashlib.sha256().digest_size


def _ask(function: Any, *arguments: Any) -> list[Any]:
    status, *answers = function(*arguments)
    if status:
        raise KernelError(f"{function.__name__} gave {status.name}.")
    return answers


def capabilities() -> tuple[Version, list[int]]:
    """NVRTC's version, and the architectures that it has machine code for."""
    from cuda.bindings import nvrtc

    major, minor = _ask(nvrtc.nvrtcVersion)
    return (major, minor), _ask(nvrtc.nvrtcGetSupportedArchs)[0]


def build() -> Build | None:
    """What NVRTC can do, for the doctor. None without the bindings."""
    try:
        version, known = capabilities()
    except ImportError:
        return None
    except Exception as error:
        return Build("NVRTC").broken("it does not load", error, INSTALL)
    return Build("NVRTC {}.{}".format(*version), version, nvrtc_targets(known), INSTALL)


def choose_target(architecture: int) -> str:
    """Machine code for a card that NVRTC knows; else PTX, which the card's driver translates."""
    _, known = capabilities()
    if architecture in known:
        return f"sm_{architecture}"
    if older := [each for each in known if each < architecture]:
        return f"compute_{max(older)}"
    raise KernelError(
        f"The card is sm_{architecture}, and this NVRTC starts at sm_{min(known)}. "
        "Install an older one: pip install 'cuda-bindings[all]==12.*'"
    )


def _compile(files: dict[str, bytes], options: list[str], target: str) -> bytes:
    from cuda.bindings import nvrtc

    def fetch(what: str) -> bytes:
        (size,) = _ask(getattr(nvrtc, f"nvrtcGet{what}Size"), program)
        _ask(getattr(nvrtc, f"nvrtcGet{what}"), program, content := bytearray(size))
        return bytes(content)

    (name, *names), (source, *headers) = map(str.encode, files), files.values()
    (program,) = _ask(nvrtc.nvrtcCreateProgram, source, name, len(headers), headers, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(str.encode, options)))
        if status:
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
            raise KernelError(f"NVRTC cannot compile for {target} ({status.name}): {log}")
        return fetch("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cache_path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "xbackend", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin")


def _read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write_cached(path: Path, code: bytes) -> None:
    # Without a cache, as in a read-only home, each process only compiles again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            whole = Path(folder, path.name)
            whole.write_bytes(hashlib.sha256(code).digest() + code)
            whole.replace(path)


def compiled(source: Path, macros: Sequence[str], target: str) -> bytes:
    """The code that the driver loads. `source` may include its folder's headers, and ours."""
    paths = source, *sorted(source.parent.glob("*.cuh")), *_RUNTIME_HEADERS
    files = {path.name: path.read_bytes() for path in paths}
    options = ["--std=c++17", f"--gpu-architecture={target}", *macros]
    path = _cache_path(repr((capabilities()[0], options, files)))
    code = _read_cached(path)
    if code is None:
        code = _compile(files, options, target)
        _write_cached(path, code)
    return code
