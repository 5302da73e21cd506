"""Death and suspension at every step, and the evidence that these tests can fail."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cores import build
from support import PATIENCE, ROOT, slow

from shmreplay import _core

FAULTS = ROOT / "tests" / "faults"
SANITIZERS = ("-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


def with_fault_points(directory, *flags, edits=()):
    env = build(
        directory, "-DSHMREPLAY_FAULTS", *flags, extra_sources=[FAULTS / "faults.c"], edits=edits
    )
    return {**env, "PYTHONPATH": f"{env['PYTHONPATH']}:{FAULTS}:{ROOT / 'tests'}"}


def drive(env, mode, timeout=150):
    def run(share):
        command = [sys.executable, FAULTS / "driver.py", mode, share, "2"]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, "01"))
    return SimpleNamespace(
        returncode=any(result.returncode for result in results),
        stderr="".join(result.stderr for result in results),
        points={point for result in results for point in json.loads(result.stdout or "[]")},
    )


def stress(*arguments, env=None, timeout=150):
    command = [sys.executable, "-m", "shmreplay", "stress", "--json", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


@pytest.mark.slow
def test_others_carry_on_after_a_kill_or_a_stop_at_every_point(tmp_path):
    result = drive(with_fault_points(tmp_path), "once")
    assert result.returncode == 0, result.stderr
    sources = "".join(path.read_text() for path in ROOT.glob("shmreplay/csrc/*/*.c"))
    assert result.points == set(re.findall(r'FAULT\("(.*?)"\)', sources))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_they_do_too_when_the_recoverer_is_struck_at_every_point_of_every_recovery(tmp_path):
    result = drive(with_fault_points(tmp_path), "twice", timeout=1700)
    assert result.returncode == 0, result.stderr


def test_the_real_core_has_no_fault_points():
    with open(_core.__file__, "rb") as library:
        assert b"claim: ids taken" not in library.read()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "edit",
    [
        ("csrc/ring/recover.c", "ring_finish_commit(ring, seat);", ""),
        ("csrc/ring/recover.c", "tree_touch_all(&ring->tree);", "(void)0;"),
        ("csrc/ring/recover.c", "if (ring->episodes) undefer", "if (!ring) undefer"),
        ("csrc/ring/recover.c", "pool_sweep(&ring->pool, slot);", ""),
        ("csrc/ring/recover.c", "if (unfinished) pool_forget_full(&ring->pool);", ""),
        ("csrc/ring/priority.c", " || slot_of(ring, id) != slot", ""),
        ("csrc/ring/write.c", " || load_relaxed(&row->id) < floor) return false", ") return false"),
        ("csrc/queue/mend.c", "whole ? READY : EMPTY", "whole ? EMPTY : EMPTY"),
        ("csrc/queue/mend.c", "whole ? READY : EMPTY", "whole ? READY : READY"),
    ],
    ids=[
        "no journal replay",
        "no tree repair",
        "no undeferring",
        "no sweep of blocks",
        "keeps full marks",
        "sweeps a new leaf",
        "replaces a cleared row without counting",
        "empties a queued row",
        "keeps a row that was never queued",
    ],
)
def test_the_fault_points_expose_a_broken_recovery(edit, tmp_path):
    result = drive(with_fault_points(tmp_path, edits=[edit]), "once")
    assert re.search("InvariantError|AssertionError", result.stderr)


MODES = {
    "rows": [],
    "lapped": ["--capacity", "64", "--row-bytes", "28000", "--uniform"],
    "trajectories": ["--trajectories", "--capacity", "500"],
    "compressed": ["--compress", "--capacity", "2000"],
    "fitting its ratio": ["--compress", "--capacity", "500", "--row-bytes", "1024", "--ratio", "8"],
    "compressed episodes": ["--trajectories", "--compress", "--capacity", "2000"],
}
SOAKS = [60, pytest.param(2000, marks=[pytest.mark.slow, pytest.mark.exhaustive])]


@pytest.mark.parametrize("faults", SOAKS)
@pytest.mark.parametrize("mode", [m if m == "rows" else slow(m) for m in MODES])
@pytest.mark.timeout(1200)
def test_a_soak_of_random_kills_and_stops(mode, faults):
    report = stress(
        *MODES[mode], "--faults", str(faults), "--kills", "200", "--stops", "200", timeout=1100
    )
    assert report["violations"] == []
    assert [report[key] for key in ("hangs", "torn", "lost", "leaked")] == [0, 0, 0, 0]
    assert report["kills"] + report["stops"] == faults
    assert report["audited"] == report["acknowledged"] > 0 and report["sampled"] > 0
    assert report["checkpoints"] > 0 and report["updated"] > 0


QUEUES = {
    "small rows": ["--queue", "--capacity", "1000"],
    "long copies": ["--queue", "--capacity", "64", "--row-bytes", "28000"],
}
FAST_FAULTS = ("--kills", "200", "--stops", "200")


@pytest.mark.parametrize("faults", SOAKS)
@pytest.mark.parametrize("mode", ["small rows", slow("long copies")])
@pytest.mark.timeout(1200)
def test_a_soak_of_a_queue(mode, faults):
    report = stress(*QUEUES[mode], "--faults", str(faults), *FAST_FAULTS, timeout=1100)
    assert report["violations"] == [] and report["kills"] + report["stops"] == faults
    assert not any(report[key] for key in ("hangs", "torn", "lost", "repeated", "misordered"))
    assert report["acknowledged"] > report["dropped"] and report["sampled"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "violation"),
    [
        (
            (
                "python/py_queue.c",
                "if (!order_remove(queue, first, n)) continue;",
                "order_remove(queue, first, n);",
            ),
            "repeated",
        ),
        (
            ("queue/order.c", "&first, first + n)", "&first, first + n + (order_size(queue) > n))"),
            "lost",
        ),
        (("queue/room.c", "(state_of(*stamp) == READY &&", "(is_readable(*stamp) &&"), "torn"),
        (
            (
                "read/copy.c",
                "rows[i].row = row_at(ring, slots[start + i]);",
                "rows[i].row = row_at(ring, slots[n - 1 - start - i]);",
            ),
            "misordered",
        ),
    ],
    ids=["an unchecked removal", "a removal too many", "no respect for holds", "backwards"],
)
def test_stress_catches_a_broken_queue(edit, violation, tmp_path):
    env = build(tmp_path, edits=[(f"csrc/{edit[0]}", *edit[1:])])
    report = stress(
        *QUEUES["long copies"], "--seconds", "4", "--kills", "0", "--stops", "200", env=env
    )
    assert report[violation] > 0 and not report["ok"]


@pytest.mark.slow
def test_stress_catches_a_core_without_its_stamp_check(tmp_path):
    edit = (
        "csrc/ring/ring.h",
        "return same_count(load_relaxed(&row->stamp), stamp);",
        "return true;",
    )
    report = stress(
        *MODES["lapped"],
        "--faults",
        "150",
        "--kills",
        "0",
        "--stops",
        "500",
        env=build(tmp_path, edits=[edit]),
    )
    assert report["torn"] > 0 and not report["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "violation"),
    [
        (
            (
                "csrc/ring/pooled.c",
                "if (!changes) continue;",
                "if (!changes || (slot == 7 && version % 2)) continue;",
            ),
            "torn",
        ),
        (
            (
                "csrc/ring/pooled.c",
                "if (pool_push(",
                "if ((slot != 7 || *count % 2 || ring_evict_oldest(ring)) && pool_push(",
            ),
            "lost",
        ),
        (("_storage/saving.py", "yield block\n", "yield block[1:]\n"), "checkpoint"),
    ],
    ids=["stale bytes", "needless eviction", "a short checkpoint"],
)
def test_stress_catches_broken_updates_and_checkpoints(edit, violation, tmp_path):
    # The oldest row of a full ring is about to go anyway, so its loss shows only in the first lap.
    one_lap = ["--capacity", "1000000", "--seconds", "1"]
    extent = one_lap if violation == "lost" else ["--seconds", "3"]
    report = stress(*MODES["fitting its ratio"], *extent, env=build(tmp_path, edits=[edit]))
    assert any(violation in text for text in report["violations"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_core_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    env = with_fault_points(tmp_path, *SANITIZERS)
    env |= {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",
        "PYTEST_PLUGINS": "patient_fork",
    }
    names = "values model sampling zero_copy concurrency waiting weights damage episodes"
    names += " episode_model rollout compression checkpoints logs devices rows limiter batch"
    names += " interrupts futures hindsight shaping queue readers spread skewed"
    names += " vector_step bfloat16"
    slow_names = "concurrency damage episode_model compression sampling"
    for marks, files in (("not slow", names), ("slow", slow_names)):
        tests = [next(ROOT.glob(f"tests/**/test_{name}.py")) for name in files.split()]
        command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--capture=sys"]
        selection = ["-m", marks, "-k", "not killing and not large and not portable", *tests]
        subprocess.run([*command, *selection], env=env, check=True, timeout=1000)
    result = drive(env, "once", timeout=700)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not shutil.which("spin"), reason="needs the spin model checker")
@pytest.mark.parametrize(
    ("model", "bug"),
    [
        *[
            ("ring", bug)
            for bug in (None, "NO_STAMP_CHECK", "NO_JOURNAL", "NEVER_JOURNAL", "RECOVER_THE_LIVING")
        ],
        *[
            ("queue", bug)
            for bug in (None, "UNCHECKED_REMOVAL", "HOLD_AFTER_REMOVAL", "NO_LOOKUP", "LATE_ID")
        ],
    ],
)
@pytest.mark.slow
@pytest.mark.timeout(700)
def test_the_protocol_models_are_safe_and_each_safeguard_is_needed(model, bug, tmp_path):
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
