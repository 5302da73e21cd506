"""Spin's verdict on the protocols' models. It cannot change while a model does not."""

import hashlib
import shutil
import subprocess

import pytest
from cores import FAULTS
from support import PATIENCE, exhaustive, slow

SAFEGUARDS = {
    "ring": ["NO_STAMP_CHECK", "NO_JOURNAL", "NEVER_JOURNAL", "RECOVER_THE_LIVING"],
    "queue": [
        "UNCHECKED_REMOVAL",
        "HOLD_AFTER_REMOVAL",
        "NO_LOOKUP",
        "LATE_ID",
        "PUT_BACK_WHILE_HELD",
    ],
    "store": ["AUDIT_WITHOUT_SWAP", "MARK_BEFORE_REFERENCE", "AUDIT_TOO_EARLY", "NO_VOIDING"],
    "removal": [
        "NO_SECOND_LOOK",
        "NO_RECOVERY_OF_THE_STEP",
        "NO_NOTICE_ON_A_REPEAT",
        "REUSE_UNDER_A_NOTICE",
    ],
    "channel": ["ANY_CALL", "ONE_DESK", "NO_WITHDRAWAL", "NO_CONFIRMATION"],
}


def has_passed(model):
    """Once a changed model has, record that: `sha256sum *.pml > passed.sha256`, beside it."""
    digest = hashlib.sha256((FAULTS / f"{model}.pml").read_bytes()).hexdigest()
    return f"{digest}  {model}.pml" in (FAULTS / "passed.sha256").read_text()


@pytest.mark.skipif(not shutil.which("spin"), reason="needs the spin model checker")
@pytest.mark.parametrize(
    ("model", "bug"),
    [
        (exhaustive if has_passed(model) else slow)(model, bug)
        for model, bugs in SAFEGUARDS.items()
        for bug in (None, *bugs)
    ],
)
@pytest.mark.timeout(700)
def test_a_model_is_safe_and_each_safeguard_is_needed(model, bug, tmp_path):
    command = [
        "spin",
        *[f"-D{bug}"] * bool(bug),
        "-run",
        "-O1",
        "-DCOLLAPSE",
        "-DMEMLIM=4000",  # MB; the queue's 34 million states take a third of it
        "-m100000",
        FAULTS / f"{model}.pml",
    ]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=10 * PATIENCE
    ).stdout
    assert ("assertion violated" if bug else "errors: 0") in output
    assert bug or (
        "Search not completed" not in output and "max search depth too small" not in output
    )
