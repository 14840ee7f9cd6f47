"""Builds the kernels. The metadata is in setup.cfg."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("xbackend")
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Free-threaded Python has none.

kernel = Extension(
    "xbackend._native._extension",
    sources=sorted(path.as_posix() for path in PACKAGE.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in PACKAGE.rglob("*.*h")),
    include_dirs=[PACKAGE.as_posix()],
    language="c++",
    extra_compile_args=[
        "-std=c++17",
        "-O2",
        "-g0",
        "-pthread",
        "-fvisibility=hidden",
        # The kernel says itself where to fuse, and must see NaN and infinity.
        "-fno-fast-math",
        "-ffp-contract=off",
        "-Wno-psabi",
        # GCC 12 says so of its own AVX-512 header.
        "-Wno-maybe-uninitialized",
        "-Wno-uninitialized",
    ],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if HAS_STABLE_ABI else [],
    py_limited_api=HAS_STABLE_ABI,
    optional=True,  # with no compiler, the NumPy kernel runs and says so
)


class ParallelBuild(build_ext):
    """setuptools compiles the sources of one extension in turn, which takes minutes."""

    def build_extensions(self):
        compile_in_turn = self.compiler.compile

        def compile_together(sources, **options):
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as compilers:
                objects = compilers.map(lambda each: compile_in_turn([each], **options), sources)
                return [each for (each,) in objects]

        self.compiler.compile = compile_together
        super().build_extensions()


wheel = {"py_limited_api": "cp310"} if HAS_STABLE_ABI else {}
setup(ext_modules=[kernel], cmdclass={"build_ext": ParallelBuild}, options={"bdist_wheel": wheel})
