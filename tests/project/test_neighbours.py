"""The test suite shares /dev/shm with other programs."""

import shutil
import subprocess
import sys

from support import PATIENCE, ROOT, path_of

VISITED = """
import subprocess, sys
def test_while_another_program_leaves_a_buffer():
    code = "from shmreplay import *; "
    code += "ReplayBuffer.create({{'x': Field()}}, 1, name={!r}, persist=True)"
    subprocess.run([sys.executable, "-c", code], check=True)
"""


def test_the_tests_remove_only_their_own_segments(name, tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_visited.py").write_text(VISITED.format(name))
    try:
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=PATIENCE)
        assert path_of(name).exists()
    finally:
        path_of(name).unlink(missing_ok=True)
