"""Builds the CTC kernel. The metadata is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, setup

PACKAGE = Path("xbackend")

kernel = Extension(
    "xbackend._native._extension",
    sources=sorted(path.as_posix() for path in PACKAGE.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in PACKAGE.rglob("*.h")),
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
    py_limited_api=True,
    optional=True,  # with no compiler, the NumPy kernel runs and says so
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})
