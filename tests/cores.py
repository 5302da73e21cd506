"""Copies of the package whose core is built differently: with fault points, sanitizers or a bug."""

import os
import shutil
import subprocess
import sysconfig

import numpy as np
from support import ROOT


def build(directory, *flags, extra_sources=(), edits=()):
    """Returns the environment in which `import shmreplay` finds the copy."""
    package = directory / "shmreplay"
    shutil.copytree(ROOT / "shmreplay", package, ignore=shutil.ignore_patterns("*.so"))
    for file, old, new in edits:
        text = (package / file).read_text()
        assert text.count(old) == 1
        (package / file).write_text(text.replace(old, new))
    subprocess.run(
        [
            *("cc", "-std=c11", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", *flags),
            *("-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"),
            *(f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"),
            f"-I{package / 'csrc'}",
            *(*sorted(package.glob("csrc/*/*.c")), *extra_sources, "-lm"),
            *("-o", package / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}"),
        ],
        check=True,
        timeout=150,
    )
    # A safe path keeps the working directory, and the real package in it, from coming first.
    return {**os.environ, "PYTHONPATH": str(directory), "PYTHONSAFEPATH": "1"}
