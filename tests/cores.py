"""Copies of the package whose core is built differently: with fault points, sanitizers or a bug."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

FAULTS, FAILING = ROOT / "tests" / "faults", ROOT / "tests" / "failing"
# The fault driver and `shmreplay stress` end at a hang by themselves, within a minute. How long all
# their work takes depends on the host and on the test beside them, so this is only a backstop.
LONG_RUN = 3500
long_run = pytest.mark.timeout(LONG_RUN + 100)
COMPILER = [
    *("cc", "-std=c11", "-O1", "-fPIC", "-fno-strict-aliasing"),
    *("-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"),
    *(f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"),
]


def build(directory, *flags, extra_sources=(), edits=(), link_flags=()):
    """Returns the environment in which `import shmreplay` finds the copy."""
    package = directory / "shmreplay"
    shutil.copytree(ROOT / "shmreplay", package, ignore=shutil.ignore_patterns("*.so"))
    for file, old, new in edits:
        text = (package / file).read_text()
        assert text.count(old) == 1
        (package / file).write_text(text.replace(old, new))
    sources = [*sorted(package.glob("csrc/*/*.c")), *extra_sources]
    objects = [compiled(source, package / "csrc", flags, directory.parent) for source in sources]
    library = package / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(
        ["cc", "-shared", *flags, *link_flags, *objects, "-lm", "-ldl", "-o", library],
        check=True,
        timeout=60,
    )
    # A safe path keeps the working directory, and the real package in it, from coming first.
    return {**os.environ, "PYTHONPATH": str(directory), "PYTHONSAFEPATH": "1"}


def compiled(source, headers, flags, cache):
    """Only once for the same text, so that a copy with one bug costs one file and the linking."""
    texts = [source.read_text()]
    for text in texts:  # which grows
        included = [(headers / name).read_text() for name in re.findall('#include "(.*)"', text)]
        texts += [header for header in included if header not in texts]
    file = cache / f"{hashlib.sha1(repr((flags, texts)).encode()).hexdigest()}.o"
    if not file.exists():
        command = [*COMPILER, *flags, f"-I{headers}", "-c", source, "-o", file]
        subprocess.run(command, check=True, timeout=150)
    return file


def with_fault_points(directory, *flags, edits=()):
    env = build(
        directory, "-DSHMREPLAY_FAULTS", *flags, extra_sources=[FAULTS / "faults.c"], edits=edits
    )
    return {**env, "PYTHONPATH": f"{env['PYTHONPATH']}:{FAULTS}:{ROOT / 'tests'}"}


def drive(env, mode, shares=2):
    """Runs faults/driver.py in such a copy."""

    def run(share):
        command = [sys.executable, FAULTS / "driver.py", mode, str(share), str(shares)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=LONG_RUN)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, range(shares)))
    return SimpleNamespace(
        returncode=any(result.returncode for result in results),
        stderr="".join(result.stderr for result in results),
        points={point for result in results for point in json.loads(result.stdout or "[]")},
    )


def with_failures(directory, edits=()):
    """A copy in which failing/sweep.py can make allocations and system calls fail."""
    wrapped = "malloc", "calloc", "realloc", "PyMem_Malloc", "PyMem_Calloc", "mmap", "mmap64"
    env = build(directory, edits=edits, link_flags=[f"-Wl,--wrap={name}" for name in wrapped])
    source, library = FAILING / "failures.c", directory / "failures.so"
    command = ["cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", source, "-ldl", "-o", library]
    subprocess.run(command, check=True, timeout=60)
    path = f"{env['PYTHONPATH']}:{FAILING}:{ROOT / 'tests'}"
    return {**env, "PYTHONPATH": path, "LD_PRELOAD": str(library)}
