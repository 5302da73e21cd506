"""Runs cluster_cases.py, whose nodes it makes within a network of its own."""

import os
import subprocess
import sys

import pytest
from support import ROOT, exhaustive, on_loopback, slow


@pytest.mark.timeout(5400)
@pytest.mark.parametrize(
    ("marks", "patience"), [slow("not exhaustive", 600), exhaustive("exhaustive", 5300)]
)
def test_collectors_pass_their_cases_on_real_nodes(marks, patience):
    here = ROOT / "tests" / "cluster"
    command = [*on_loopback(), sys.executable, "-m", "pytest", "-x", "-m", marks]
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{here}"}
    subprocess.run(
        [*command, here / "cluster_cases.py"], check=True, timeout=patience, env=environment
    )
