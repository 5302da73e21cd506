"""Each way to install works in a clean environment, outside the checkout. Needs a package index."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, exhaustive, snippets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
OLDEST_NUMPY = "numpy==1.26.1" if sys.version_info < (3, 13) else "numpy"
NEWEST = "python3.14"  # for which every dependency has a wheel


def run(*command, **options):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    env |= options.pop("env", {})
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=800, env=env, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of what the build needs, with an sdist and a wheel made from it."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "shmreplay",
        source / "shmreplay",
        ignore=shutil.ignore_patterns("*.so", "__pycache__"),
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            *arguments,
            cwd=source,
        )
    run(sys.executable, "-m", "build", cwd=source)
    return source


@pytest.mark.parametrize(
    ("form", "interpreter", "numpy"),
    [
        exhaustive("wheel", sys.executable, OLDEST_NUMPY, id="wheel with the oldest NumPy"),
        pytest.param("sdist", NEWEST, "numpy", id="sdist on the newest Python"),
        exhaustive("git", sys.executable, "numpy", id="git URL"),
        *[exhaustive("sdist", f"python3.{n}", "numpy", id=f"3.{n}") for n in (12, 13)],
    ],
)
def test_the_package_installs_and_runs(form, interpreter, numpy, source, tmp_path):
    if subprocess.run(["env", interpreter, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs {interpreter}")
    pattern = "dist/*.whl" if form == "wheel" else "dist/*.tar.gz"
    target = f"git+file://{source}" if form == "git" else next(source.glob(pattern))
    run(interpreter, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    light = [each for each in declared if not each.startswith("torch")]  # nothing here needs it
    run(programs / "pip", "install", "--no-compile", numpy, *light)
    run(programs / "pip", "install", "--no-deps", target)
    (tmp_path / "readme.py").write_text(snippets(ROOT / "README.md"))
    run(programs / "python", "readme.py", cwd=tmp_path)
    for mode in ([], ["--trajectories"]):
        run(programs / "shmreplay", "stress", "--seconds", "1", *mode, cwd=tmp_path)
    if interpreter != sys.executable:  # Collectors lean on multiprocessing, which changes often
        tools = "gymnasium hypothesis pytest pytest-timeout pytest-xdist scipy"
        run(programs / "pip", "install", "--no-compile", *tools.split())
        tests = ROOT.glob("tests/collectors/test_*.py")
        run(programs / "pytest", "-p", "no:cacheprovider", *tests, cwd=tmp_path)


def test_a_missing_compiler_gets_a_plain_message(source):
    with pytest.raises(AssertionError, match="needs a C compiler to build"):
        run(
            sys.executable,
            "-m",
            "build",
            "--wheel",
            "--outdir",
            source / "none",
            cwd=source,
            env={"CC": "no-such-cc"},
        )
