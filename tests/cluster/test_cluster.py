"""Runs cluster_cases.py, whose nodes it makes within a network of its own."""

import os
import subprocess
import sys

import pytest
from support import ROOT, exhaustive, on_loopback, slow

HASTY = {"RAY_health_check_period_ms": "500"}  # Ray then notices a dead node in seconds
# By default it may give up a node that was cut off for half a minute, as one of the cases does.
PATIENT = {"RAY_health_check_timeout_ms": "60000"}


@pytest.mark.timeout(5400)
@pytest.mark.parametrize(
    ("marks", "settings", "patience"),
    [slow("not exhaustive", HASTY, 600), exhaustive("exhaustive", PATIENT, 5300)],
)
def test_collectors_pass_their_cases_on_real_nodes(marks, settings, patience, tmp_path):
    """In another folder, since Ray puts the current one first on every node's path."""
    here = ROOT / "tests" / "cluster"
    command = [*on_loopback(), sys.executable, "-m", "pytest", "-x", "-m", marks]
    environment = os.environ | settings | {"PYTHONPATH": f"{ROOT / 'tests'}:{here}"}
    command.append(here / "cluster_cases.py")
    subprocess.run(command, check=True, timeout=patience, env=environment, cwd=tmp_path)
