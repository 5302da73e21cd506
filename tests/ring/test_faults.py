"""Death and suspension at every step, and the evidence that these tests can fail."""

import json
import re
import subprocess
import sys

import pytest
from cores import LONG_RUN, build, drive, long_run, with_fault_points
from support import ROOT, exhaustive, slow

from shmreplay import _core


def stress(*arguments, env=None, timeout=150):
    command = [sys.executable, "-m", "shmreplay", "stress", "--json", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def assert_caught(violation, *arguments, env):
    """A bug shows only if a stop lands on it, so it gets several short runs."""
    reports = (stress(*arguments, env=env) for _ in range(10))
    assert any(
        not report["ok"] and report.get(violation, violation in str(report["violations"]))
        for report in reports
    )


@pytest.mark.slow
@long_run
def test_others_carry_on_after_a_kill_or_a_stop_at_every_point(tmp_path):
    result = drive(with_fault_points(tmp_path), "once")
    assert result.returncode == 0, result.stderr
    sources = "".join(path.read_text() for path in ROOT.glob("shmreplay/csrc/*/*.c"))
    assert result.points == set(re.findall(r'FAULT\("(.*?)"\)', sources))


@pytest.mark.slow
@pytest.mark.exhaustive
@long_run
def test_others_carry_on_when_the_recoverer_is_struck_at_every_point_of_every_recovery(tmp_path):
    result = drive(with_fault_points(tmp_path), "twice")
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
        ("csrc/ring/recover.c", "stored_forget(ring, slot);", ""),
        ("csrc/ring/stored.c", "count_up(&seat->mends, 1);", ""),
        ("csrc/store/store.c", "atomic_fetch_add(&store->head->audits, 1);", ""),
        ("csrc/ring/priority.c", " || slot_of(ring, id) != slot", ""),
        ("csrc/ring/write.c", " || load_relaxed(&row->id) < floor) return false", ") return false"),
        ("csrc/queue/mend.c", "whole ? READY : EMPTY", "whole ? EMPTY : EMPTY"),
        ("csrc/queue/mend.c", "whole ? READY : EMPTY", "whole ? READY : READY"),
    ],
    ids=[
        "no journal replay",
        "no tree repair",
        "no undeferring",
        "keeps half-freed chains",
        "keeps a dead seat's marks",
        "no audit",
        "sweeps a new leaf",
        "replaces a cleared row without counting",
        "empties a queued row",
        "keeps a row that was never queued",
    ],
)
@long_run
def test_the_fault_points_expose_a_broken_recovery(edit, tmp_path):
    result = drive(with_fault_points(tmp_path, edits=[edit]), "once", shares=1)  # stops sooner
    assert re.search("InvariantError|AssertionError", result.stderr)


MODES = {
    "rows": [],
    "lapped": ["--capacity", "64", "--row-bytes", "28000", "--uniform"],
    "trajectories": ["--trajectories", "--capacity", "500"],
    "growing": ["--compress", "--capacity", "2000", "--row-bytes", "4000"],
    "out of memory": ["--compress", "--capacity", "2000", "--row-bytes", "4000", "--memory", "1e6"],
    "episodes out of memory": [
        "--trajectories",
        "--ragged",
        "--row-bytes",
        "9000",
        "--memory",
        "2e6",
    ],
    "missing its ratio": ["--compress", "--row-bytes", "4000", "--ratio", "999"],
    "fitting its ratio": ["--compress", "--capacity", "500", "--row-bytes", "1024", "--ratio", "8"],
    "compressed episodes": ["--trajectories", "--compress", "--capacity", "2000"],
    "any length": ["--ragged", "--capacity", "500", "--row-bytes", "20000"],
    "megabytes": ["--ragged", "--capacity", "100", "--row-bytes", "3e6"],
    "episodes of any length": ["--ragged", "--trajectories", "--capacity", "2000", "--compress"],
}
FAST_FAULTS = ("--kills", "200", "--stops", "200")
SOAKS = [60, pytest.param(2000, marks=[pytest.mark.slow, pytest.mark.exhaustive])]


@pytest.mark.parametrize("faults", SOAKS)
@pytest.mark.parametrize("mode", [m if m == "rows" else slow(m) for m in MODES])
@long_run
def test_a_soak_of_random_kills_and_stops(mode, faults):
    report = stress(*MODES[mode], "--faults", str(faults), *FAST_FAULTS, timeout=LONG_RUN)
    assert report["violations"] == []
    assert [report[key] for key in ("hangs", "torn", "lost", "leaked")] == [0, 0, 0, 0]
    assert report["kills"] + report["stops"] == faults
    assert report["audited"] == report["acknowledged"] > 0 and report["sampled"] > 0
    assert report["checkpoints"] > 0 and report["updated"] > 0
    assert bool(report.get("evicted_early")) == ("memory" in mode or mode == "missing its ratio")
    assert bool(report["loaded"]) == ("memory" in mode)


QUEUES = {
    "small rows": ["--queue", "--capacity", "1000"],
    "long copies": ["--queue", "--capacity", "64", "--row-bytes", "28000"],
    "out of memory": ["--queue", "--compress", "--row-bytes", "4000", "--memory", "1e6"],
    "any length": ["--queue", "--ragged", "--row-bytes", "20000", "--memory", "1e6"],
    "megabytes": ["--queue", "--ragged", "--capacity", "64", "--row-bytes", "3e6"],
}


@pytest.mark.parametrize("faults", SOAKS)
@pytest.mark.parametrize("mode", [m if m == "small rows" else slow(m) for m in QUEUES])
@long_run
def test_a_soak_of_a_queue(mode, faults):
    report = stress(*QUEUES[mode], "--faults", str(faults), *FAST_FAULTS, timeout=LONG_RUN)
    assert report["violations"] == [] and report["kills"] + report["stops"] == faults
    assert not any(report[key] for key in ("hangs", "torn", "lost", "repeated", "misordered"))
    assert report["acknowledged"] > report["dropped"] and report["sampled"] > 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("edit", "violation"),
    [
        (
            (
                "queue/order.c",
                "&first, first + n)) return false;",
                "&first, first + n)) return true;",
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
    faults = "--seconds", "2", "--kills", "0", "--stops", "200"
    assert_caught(violation, *QUEUES["long copies"], *faults, env=env)


@pytest.mark.slow
def test_stress_catches_a_core_without_its_stamp_check(tmp_path):
    edit = (
        "csrc/ring/ring.h",
        "acquire);\n    return same_count(load_relaxed(&row->stamp), stamp);",
        "acquire);\n    return true;",
    )
    faults = "--faults", "30", "--kills", "0", "--stops", "500"
    assert_caught("torn", *MODES["lapped"], *faults, env=build(tmp_path, edits=[edit]))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("edit", "violation"),
    [
        (
            (
                "csrc/ring/stored.c",
                "if (!staged[field].version && ",
                "if ((slot == 7 || !staged[field].version) && ",
            ),
            "torn",
        ),
        (
            (
                "csrc/python/py_staging.c",
                "== piece.bytes) return true;",
                "== piece.bytes) return done % 7 || ring_evict_oldest(&self->ring, -1) | 1;",
            ),
            "lost",
        ),
        (
            (
                "_storage/saving.py",
                "block\n                    adv",
                "block[1:]\n                    adv",
            ),
            "checkpoint",
        ),
    ],
    ids=["stale bytes", "needless eviction", "a short checkpoint"],
)
def test_stress_catches_broken_updates_and_checkpoints(edit, violation, tmp_path):
    # The oldest row of a full ring is about to go anyway, so its loss shows only in the first lap.
    one_lap = ["--capacity", "1000000", "--seconds", "1"]
    extent = one_lap if violation == "lost" else ["--seconds", "3"]
    assert_caught(
        violation, *MODES["fitting its ratio"], *extent, env=build(tmp_path, edits=[edit])
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_stress_catches_a_save_that_falls_behind_early_eviction(tmp_path):
    edit = "_storage/saving.py", "return min(self._evicted, ", "return min(0, "
    env = build(tmp_path, edits=[edit])
    assert_caught("fewer rows", *MODES["out of memory"], "--seconds", "2", *FAST_FAULTS, env=env)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_stress_catches_values_that_are_fetched_without_a_second_look(tmp_path):
    edit = "csrc/read/unpack.c", "row_unchanged(row, stamp);", "true;"
    options = "--ragged", "--capacity", "16", "--row-bytes", "60000", "--kills", "0"
    assert_caught(
        "torn", *options, "--stops", "500", "--seconds", "3", env=build(tmp_path, edits=[edit])
    )


CHANNELS = {"small": ["--channel"], "long copies": ["--channel", "--row-bytes", "200000"]}


@pytest.mark.parametrize("faults", SOAKS)
@pytest.mark.parametrize("mode", ["small", slow("long copies")])
@long_run
def test_a_soak_of_a_channel(mode, faults):
    report = stress(*CHANNELS[mode], "--faults", str(faults), *FAST_FAULTS, timeout=LONG_RUN)
    assert report["violations"] == [] and report["kills"] + report["stops"] == faults
    assert not any(report[key] for key in ("hangs", "torn", "wrong", "lanes_lost", "leaked"))
    assert report["acknowledged"] > 0 and report["recovered"] > 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("edit", "violation"),
    [
        (("channel/server.c", "call_of(state) == (u64)call && ", "call >= 0 && "), "wrong"),
        (("python/py_channel.c", "if (server_confirm(", "if (1 | server_confirm("), "torn"),
        exhaustive(
            ("channel/server.c", "return survey->lapsed >> desk & 1;", "return 0;"), "hangs"
        ),
    ],
    ids=["answers any call", "never confirms", "never takes over"],
)
def test_stress_catches_a_broken_channel(edit, violation, tmp_path):
    env = build(tmp_path, edits=[(f"csrc/{edit[0]}", *edit[1:])])
    assert_caught(violation, *CHANNELS["long copies"], "--seconds", "3", *FAST_FAULTS, env=env)
