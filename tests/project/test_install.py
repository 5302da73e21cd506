"""Each way to install works in a clean environment, outside the checkout. Needs a package index."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
import torch
from support import ROOT, exhaustive, snippets

from shmreplay import Field, SharedWeights, TrajectoryBuffer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
OURS, NEWEST = f"3.{sys.version_info.minor}", "3.14"
OLDEST_NUMPY = "numpy==1.26.1" if sys.version_info < (3, 13) else "numpy"
ALL_BUT_TORCH = re.findall('"(.*?)"', snippets(ROOT / "docs" / "quickstart.md", "sh"))


def run(*command, **options):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    env |= options.pop("env", {})
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=800, env=env, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Installation:
    """A virtual environment. Its programs run with no others on the path, so with no compiler."""

    def __init__(self, version, folder):
        python = sys.executable if version == OURS else f"python{version}"
        if subprocess.run(["env", python, "-V"], capture_output=True).returncode:
            pytest.skip(f"needs {python}")
        run(python, "-m", "venv", folder / "venv")
        self.version, self.folder, self.programs = version, folder, folder / "venv" / "bin"

    def run(self, program, *arguments):
        env = {"PATH": str(self.programs)}
        return run(self.programs / program, *arguments, cwd=self.folder, env=env)

    def install(self, form, source):
        options = "install", "--no-compile", "--no-deps", "--ignore-installed"
        if form == "wheel":
            run(ROOT / ".ci" / "wheels", self.folder / "dist", self.version)
            (wheel,) = self.folder.glob("dist/shmreplay*")
            assert "manylinux_2_17" in wheel.name
            with zipfile.ZipFile(wheel) as files:  # see .ci/has_avx2.c
                (core,) = (files.read(name) for name in files.namelist() if name.endswith(".so"))
            assert b"tree_descend" in core and b"compiler_rt" not in core
            return self.run("pip", *options, "--no-index", "--find-links", "dist", "shmreplay")
        if form == "sdist":
            run(sys.executable, "-m", "build", "--sdist", "--outdir", self.folder, source)
        target = f"git+file://{source}" if form == "git" else next(self.folder.glob("*.tar.gz"))
        return run(self.programs / "pip", *options, target)


@pytest.fixture
def source(tmp_path):
    """A git repository of what the build needs."""
    source, ignored = tmp_path / "source", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "shmreplay", source / "shmreplay", ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", *author, *arguments, cwd=source)
    return source


def test_the_manual_lists_every_dependency_but_torch():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [each for each in declared if not each.startswith("torch")] == ALL_BUT_TORCH


@pytest.mark.parametrize(
    ("form", "version", "numpy"),
    [
        ("wheel", NEWEST, "numpy"),
        exhaustive("wheel", OURS, OLDEST_NUMPY),
        *[exhaustive("wheel", version, "numpy") for version in ("3.12", "3.13")],
        exhaustive("sdist", NEWEST, "numpy"),
    ],
)
def test_the_package_installs_and_runs_without_torch(form, version, numpy, source, tmp_path):
    installed = Installation(version, tmp_path)
    installed.install(form, source)
    others = "install", "--no-compile", numpy, *ALL_BUT_TORCH
    if form == "wheel":  # and pip's cache may have one that a compiler made
        installed.run("pip", *others, "--find-links", "dist", "--only-binary", ":all:")
    else:
        run(installed.programs / "pip", *others)
    (tmp_path / "readme.py").write_text(snippets(ROOT / "README.md"))
    installed.run("python", "readme.py")
    for mode in ([], ["--trajectories"]):
        installed.run("shmreplay", "stress", "--seconds", "1", *mode)
    assert_collects_for_a_learner(installed)
    if version != OURS:  # Collectors lean on multiprocessing, which changes often
        tools = "gymnasium hypothesis pytest pytest-timeout pytest-xdist scipy"
        installed.run("pip", "install", "--no-compile", *tools.split())
        tests = ROOT.glob("tests/collectors/test_*.py")
        run(installed.programs / "pytest", "-p", "no:cacheprovider", *tests, cwd=tmp_path)


def assert_collects_for_a_learner(installed):
    model = torch.nn.Linear(2, 1)
    obs = {"camera": Field((32, 32, 3), "uint8", compress="jpeg"), "state": Field(2)}
    with (
        TrajectoryBuffer.create(obs, Field(1), 100) as buffer,
        SharedWeights.create(model, store_as="float16") as weights,
    ):
        buffer.save(installed.folder / "run.h5", state={"model": model})
        installed.run("python", ROOT / "tests/project/without_torch.py", buffer.name, weights.name)
        batch = buffer.sample(8, device="cpu")
        assert len(buffer) == 20
        assert torch.allclose(batch["action"], model(batch["obs"]["state"]), atol=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_package_runs_the_main_job(form, source, tmp_path):
    installed = Installation(OURS, tmp_path)
    installed.install(form, source)
    # It borrows our other libraries, since torch may be gigabytes.
    (own,) = tmp_path.glob("venv/lib/*/site-packages")
    (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(own) in installed.run("python", "-c", "import shmreplay; print(shmreplay.__file__)")
    script = shutil.copy(ROOT / "examples" / "apex_cartpole.py", tmp_path)
    assert "solved" in installed.run("python", script).splitlines()[-1]


def test_a_missing_compiler_gets_a_plain_message(source):
    with pytest.raises(AssertionError, match="needs a C compiler to build"):
        run(sys.executable, "setup.py", "build_ext", cwd=source, env={"CC": "no-such-cc"})
