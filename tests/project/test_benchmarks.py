import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_every_section_can_be_imported():
    """Publishing one section imports them all."""
    code = "import benchmarks.__main__ as b; assert all(b.find(s).__doc__ for s in b.SECTIONS)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=100)
