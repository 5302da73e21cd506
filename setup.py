"""Builds the C core. Everything else about the package is in pyproject.toml."""

import shutil
import sys
from glob import glob

import numpy as np
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux" or sys.maxsize < 2**32:
    sys.exit("shmreplay needs 64-bit Linux: it is built on futexes, OFD locks and /dev/shm.")


class BuildCore(build_ext):
    def build_extensions(self):
        compiler = self.compiler.compiler_so[0]
        if not shutil.which(compiler):
            sys.exit(
                f"shmreplay needs a C compiler to build, and {compiler!r} was not found. "
                "Install one (on Debian or Ubuntu: apt install gcc python3-dev), or set CC. "
                "A wheel from .ci/wheels needs none."
            )
        super().build_extensions()


core = Extension(
    "shmreplay._core",
    sources=sorted(glob("shmreplay/csrc/*/*.c")),
    depends=sorted(glob("shmreplay/csrc/*/*.h")),
    include_dirs=["shmreplay/csrc", np.get_include()],
    libraries=["m", "dl"],
    extra_compile_args=[
        "-std=c11",
        "-O3",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",  # rows are bytes, read as whatever their fields are
        "-fno-math-errno",
        "-ffp-contract=off",  # so that every compiler and machine rounds alike
        "-Wall",
        "-Wextra",
        "-Wno-unused-parameter",
    ],
)

setup(ext_modules=[core], cmdclass={"build_ext": BuildCore})
