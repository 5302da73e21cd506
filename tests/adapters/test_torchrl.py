"""Importing TorchRL sets the start method for good, so torchrl_cases.py runs in a process apart."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT

SAVED = ROOT / "tests" / "data" / "torchrl-v1"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_with_torchrls_collectors_losses_and_trainers():
    cases = ROOT / "tests" / "adapters" / "torchrl_cases.py"
    subprocess.run([sys.executable, "-m", "pytest", cases], cwd=ROOT, check=True, timeout=550)


@pytest.mark.parametrize("form", ["directory", "state dict"])
def test_a_checkpoint_of_each_version_still_opens(form, closing):
    from tensordict import TensorDict

    from shmreplay.torchrl import SharedReplayBuffer

    x = torch.arange(2, 6)
    expected = TensorDict({"x": x, "next": {"y": x / 2}, "_hidden": x > 3}, [4])
    buffer = SharedReplayBuffer(expected, 4, alpha=1, eps=0)
    closing(buffer.shared)
    if form == "directory":
        buffer.loads(SAVED)
    else:
        rows = torch.from_numpy(np.fromfile(SAVED / "rows.h5", np.uint8))
        buffer.load_state_dict(json.loads((SAVED / "shmreplay.json").read_text()) | {"rows": rows})
    assert (buffer[:].exclude("index") == expected).all() and buffer.write_count == 6
    np.testing.assert_allclose(buffer.shared[:].probabilities, x / 14, rtol=1e-5)
