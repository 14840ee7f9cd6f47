"""Builds the kernel with AddressSanitizer and UBSan, and runs the tests that need no framework.

The AVX-512 build is compiled for the baseline instruction set, so its 16 lanes run anywhere.
Arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = ["test_loss_on_cpu.py", "test_alignment.py", "test_extension.py"]
TESTS += ["test_alignment_with_gaps.py", "test_ngram.py"]
TESTS += ["test_beam_search.py", "test_beam_search_words.py", "test_beam_search_models.py"]
TESTS += ["test_prefix_scoring.py", "test_transducer_on_cpu.py", "test_transducer_search.py"]
COMPILER = os.environ.get("CXX", "g++")
FLAGS = [
    *("-std=c++17", "-O1", "-g1", "-fPIC", "-pthread", "-ffp-contract=off", "-Wno-psabi"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    *("-DXB_EMULATE", f"-I{sysconfig.get_paths()['include']}"),
]


def compile_source(source):
    package = f"-I{source.parents[2]}"
    subprocess.run(
        [COMPILER, *FLAGS, package, "-c", source, "-o", source.with_suffix(".o")], check=True
    )
    return source.with_suffix(".o")


def runtime(name):
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "xbackend")
        shutil.copytree(
            HERE.parents[1] / "xbackend", package, ignore=shutil.ignore_patterns("*.so")
        )
        with ThreadPoolExecutor(os.cpu_count()) as compilers:
            objects = list(compilers.map(compile_source, sorted(package.rglob("*.cpp"))))
        library = package / "_native" / "_extension.abi3.so"
        subprocess.run([COMPILER, *FLAGS, "-shared", *objects, "-o", library, "-ldl"], check=True)
        environment = {
            **os.environ,
            # The C++ runtime must be there from the start for the sanitizer to follow exceptions.
            "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
            "PYTHONPATH": folder,
        }
        # With its output captured, pytest would lose a sanitizer's report. The fallback has no C++.
        pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys", f"--confcutdir={HERE}"]
        selection = ["-k", "not numpy", *sys.argv[1:], *(HERE / name for name in TESTS)]
        return subprocess.run([*pytest, *selection], cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
