import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest
from support import PATIENCE, ROOT, eventually, on_loopback

from shmreplay._cli.report import all_reports


def command(example, *arguments):
    return [sys.executable, ROOT / "examples" / f"{example}.py", *map(str, arguments)]


def run(example, *arguments, status=0, before=(), timeout=170):
    result = subprocess.run(
        [*before, *command(example, *arguments)], capture_output=True, text=True, timeout=timeout
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "example",
    [
        "apex_cartpole",
        "her_bit_flip",
        "impala_cartpole",
        "ppo_cartpole",
        "recurrent_burn_in",
        "sac_pendulum",
        "torchrl_sac",
    ],
)
def test_it_learns_its_task(example):
    assert re.search("solved|100 of 100|return -", run(example, timeout=390).splitlines()[-1])


@pytest.mark.slow
def test_bit_flipping_is_not_learned_without_relabelling():
    output = run("her_bit_flip", "--share", 0, "--seconds", 20, status=1)
    assert max(map(int, re.findall(r"(\d+)%", output))) < 10


def collectors_of(learner):
    """The pids beside the learner's on its buffer or queue, once it has begun to learn."""
    for report in all_reports():
        pids = {seat["pid"] for seat in report.get("attached", ())}
        if learner.pid in pids and report["kind"] != "SharedWeights" and report["sampled"]:
            return sorted(pids - {learner.pid})
    return []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "kills"), [("apex_cartpole", 30), ("impala_cartpole", 1), ("ppo_cartpole", 1)]
)
def test_it_learns_while_collectors_are_killed(example, kills):
    arguments = command(example, "--seconds", 120)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as learner:
        try:
            eventually(lambda: collectors_of(learner))
            for _ in range(kills):
                for pid in collectors_of(learner)[:1]:
                    os.kill(pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    learner.wait(2)
            assert learner.communicate(timeout=130)[0].endswith("solved\n")
        finally:
            learner.kill()


@pytest.mark.slow
def test_apex_stops_cleanly_on_ctrl_c_and_resumes(tmp_path):
    options = "--resume", tmp_path, "--plot", tmp_path / "curve.png"
    arguments = ["env", "--default-signal", *command("apex_cartpole", *options)]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as apex:
        try:
            eventually(lambda: collectors_of(apex))
            os.killpg(apex.pid, signal.SIGINT)  # as a terminal does
            output, errors = apex.communicate(timeout=PATIENCE)
        finally:
            apex.kill()
    assert (apex.returncode, b"Traceback" in errors) == (130, False) and b"interrupted" in output
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert re.match(
        r"resumed with \d{4,} steps",
        run("apex_cartpole", "--resume", tmp_path, "--seconds", 0, status=1),
    )


def test_a_restarted_learner_rejoins():
    *starts, stored, added = map(int, re.findall(r"(\d+) (?:rows|added)", run("rejoin")))
    assert 100 <= starts[1] < starts[2] < stored == added


@pytest.mark.slow
def test_relabelling_improves_the_rows():
    before, after = map(float, re.findall(r"\d\.\d+", run("relabel")))
    assert after < before / 5


@pytest.mark.slow
def test_atari_trains_for_a_bounded_number_of_steps():
    output = run(
        "apex_atari",
        "--steps",
        700,
        "--warm-up",
        200,
        "--capacity",
        2000,
        "--batch-size",
        32,
        "--collectors",
        1,
    )
    assert int(re.findall(r"(\d+) steps,", output)[-1]) >= 700


@pytest.mark.slow
def test_ray_runs_on_two_local_nodes():
    assert "on 2 shards" in run("apex_ray", "--seconds", 3, before=on_loopback())
