import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PATIENCE, ROOT, eventually, exhaustive, processes_with, signal_all

from shmreplay import TrajectoryBuffer, load_state
from shmreplay._cli.report import all_reports
from shmreplay._shm.names import sweep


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
        *("apex_cartpole", "her_bit_flip", "recurrent_burn_in", "sac_pendulum", "action_chunks"),
        exhaustive("torchrl_sac"),  # the adapter's own tests train with TorchRL too
        *map(exhaustive, ["impala_cartpole", "ppo_cartpole"]),  # which learn under kills, below
    ],
)
def test_an_example_learns_its_task(example):
    assert re.search("solved|100 of 100|return -", run(example, timeout=390).splitlines()[-1])


@pytest.mark.slow
def test_balanced_tasks_are_learned_in_fewer_updates():
    updates = int(re.search(r"(\d+) updates", run("balanced_tasks"))[1])
    assert "not solved" in run("balanced_tasks", "--uniform", "--updates", 2 * updates, status=1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_bit_flipping_is_not_learned_without_relabelling():
    output = run("her_bit_flip", "--share", 0, "--seconds", 20, status=1)
    assert max(map(int, re.findall(r"(\d+)%", output))) < 10


def collectors_of(learner):
    """The pids beside the learner's on its buffer or queue, once it has begun to learn."""
    for report in all_reports():
        pids = {seat["pid"] for seat in report.get("attached", ())}
        has_rows = report["kind"] not in ("SharedWeights", "InferenceChannel")
        if learner.pid in pids and has_rows and report["sampled"]:
            return sorted(pids - {learner.pid})
    return []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "kills"),
    [exhaustive("apex_cartpole", 30), ("impala_cartpole", 1), ("ppo_cartpole", 1)],
)
def test_an_example_learns_while_collectors_are_killed(example, kills):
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


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_apex_solves_its_task_though_it_is_preempted_every_few_seconds(name, tmp_path):
    mark, resumed_after = f"TEST_JOB={name}", []
    arguments = ["env", mark, *command("apex_cartpole", "--resume", tmp_path)]
    for attempt in range(40):
        number = signal.SIGKILL if attempt % 4 == 2 else signal.SIGTERM
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as apex:
            try:
                eventually(lambda apex=apex: collectors_of(apex) or apex.poll() is not None)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    apex.wait(min(attempt, 4))  # of learning, after the seconds of its start
                signal_all(processes_with(mark), number)
                output = apex.communicate(timeout=PATIENCE)[0]
            finally:
                apex.kill()
        resumed_after += map(int, re.findall(r"after (\d+) updates", output))
        if output.endswith("solved\n"):
            break
        assert apex.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert (
        output.endswith("solved\n")
        and resumed_after == sorted(resumed_after)
        and resumed_after[0] > 0
    )
    eventually(lambda: not processes_with(mark))
    sweep()  # in case a kill came just as it had finished


@pytest.mark.slow
def test_a_whole_run_resumes_after_signals_and_tensorboard_reads_it(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options, file = (
        ("--steps", 5400, "--every", 50, "--folder", tmp_path),
        tmp_path / "checkpoint.h5",
    )
    updates = 0
    for number in signal.SIGTERM, signal.SIGKILL:
        with subprocess.Popen(command("sac_mujoco", *options), stdout=subprocess.DEVNULL) as job:
            try:
                eventually(lambda n=updates: file.exists() and load_state(file)["updates"] > n)
                job.send_signal(number)
                assert job.wait(PATIENCE) == -number
            finally:
                job.kill()
        updates = load_state(file)["updates"]
    assert re.match(r"step 54[0-4]\d: score \d", run("sac_mujoco", *options).splitlines()[-1])
    with TrajectoryBuffer.load(file) as buffer:
        assert buffer.stats()["sampled"] == 256 * load_state(file)["updates"]
        assert abs(buffer.collected - 5000 - load_state(file)["updates"]) <= 22
    board, scores = (EventAccumulator(str(tmp_path / n)).Reload() for n in ("", "evaluator"))
    steps = [event.step for event in board.Scalars("replay_ratio")]
    assert steps == sorted(steps) and len(steps) >= 5 and scores.Scalars("score")[-1].step >= 5400
    assert board.Scalars("episodes") and board.Scalars("episode_return")[0].value > 1
    sweep()


def test_a_restarted_learner_rejoins():
    *starts, stored, added = map(int, re.findall(r"(\d+) (?:rows|added)", run("rejoin")))
    assert 100 <= starts[1] < starts[2] < stored == added


@pytest.mark.slow
def test_relabelling_improves_the_rows():
    before, after = map(float, re.findall(r"\d\.\d+", run("relabel")))
    assert after < before / 5


@pytest.mark.slow
def test_atari_trains_for_a_bounded_number_of_steps_and_its_collectors_have_no_torch():
    def has_library(pid, name):
        return name in Path(f"/proc/{pid}/maps").read_text()

    sizes = "--steps", 1500, "--warm-up", 200, "--capacity", 2000, "--batch-size", 32
    arguments = command("apex_atari", *sizes, "--collectors", 1)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as learner:
        try:
            eventually(lambda: collectors_of(learner))
            (collector,) = collectors_of(learner)
            assert has_library(collector, "_ale_py") and not has_library(collector, "libtorch")
            output = learner.communicate(timeout=150)[0]
        finally:
            learner.kill()
    assert learner.returncode == 0 and int(re.findall(r"(\d+) steps,", output)[-1]) >= 1500


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_grpo_makes_a_few_updates_with_the_smallest_model():
    output = run("grpo", "--model", "distilbert/distilgpt2", "--updates", 3, timeout=390)
    assert len(re.findall(r"update +\d  [1-9]\d* groups", output)) == 3


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_grpos_reward_rises():
    first, last = map(float, re.findall(r"[\d.]{4}", run("grpo", timeout=1190).splitlines()[-1]))
    assert last > first + 0.3
