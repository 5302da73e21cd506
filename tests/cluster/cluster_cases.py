"""Run by test_cluster.py, on real nodes."""

import contextlib
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import nodes
import numpy as np
import pytest
import ray
import tasks
from packaging.version import Version
from support import (
    ANY_LENGTH,
    NUMBER,
    PATIENCE,
    ROOT,
    assert_of_any_length,
    eventually,
    in_thread,
    numbers,
    signal_all,
)
from tasks import EPISODE, LIFE

from shmreplay import (
    CollectorError,
    Field,
    NoWriterError,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
)
from shmreplay.ray import Collectors

WHOLE = Field((), "int64")
SMALL = {"stand_in_bytes": 1 << 20}


@pytest.fixture(scope="module")
def whole_cluster():
    with contextlib.closing(nodes.Cluster()) as cluster:
        first = cluster.add(options=["--num-gpus", "2"])
        ray.init(nodes.ADDRESS)
        first.await_joining()
        yield cluster


@pytest.fixture(autouse=True)
def cluster(whole_cluster):
    """Each test leaves the first node alone, and nothing on it or here."""
    yield whole_cluster
    whole_cluster.nodes[0].assert_clean(), whole_cluster.assert_clean()
    for node in whole_cluster.nodes[1:]:
        node.kill()
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
    del whole_cluster.nodes[1:]


def by_life(values):
    """Each life's counts, in their order."""
    return {life: values[values // LIFE == life] % LIFE for life in np.unique(values // LIFE)}


def assert_each_row_once(values, folder):
    lives = by_life(values)
    for file in folder.iterdir():
        counts = lives.get(int(file.name), [])
        np.testing.assert_array_equal(counts, np.arange(len(counts)))
        assert len(counts) - np.fromfile(file, np.int64)[0] in (0, 1)


@pytest.mark.parametrize("resources", [{"GPU": 1}, {"head": 1}], ids=["there", "here"])
def test_rows_weights_and_reports_cross_and_join_waits_for_them(closing, resources):
    buffer, queue = (closing(kind.create(ANY_LENGTH, 600)) for kind in (ReplayBuffer, SharedQueue))
    weights = closing(SharedWeights.create({"w": np.zeros(10**5)}, version=5))
    options = {"args": (buffer, weights, queue), "resources": resources, "seed": 0}
    with Collectors(tasks.tell_of_itself, 2, **options) as collectors:
        assert len(collectors.pids) == 2
        buffer.wait_for(600, PATIENCE)
        eventually(lambda: len(queue) == 20)
        time.sleep(0.2)
        weights.publish({"w": np.ones(10**5)})
        collectors.join(PATIENCE)
        reports = collectors.reports()
    assert sorted(buffer[:]["x"].tolist()) == list(range(600)) and buffer.collected == 600
    assert_of_any_length(buffer[:]), assert_of_any_length(queue.take(20))
    assert [report["weights"] for report in reports] == [(0, 6, 1)] * 2
    assert len({report["seed"] for report in reports}) == 2
    if "GPU" in resources:
        assert sorted(report["gpus"] for report in reports) == ["0", "1"]
        assert [report["names"] for report in reports] == [[], []]


@pytest.mark.exhaustive
def test_workers_that_find_no_room_start_when_others_return(closing, caplog):
    buffer = closing(numbers(1000))
    with Collectors(tasks.add_some, 5, args=(buffer, 10), **SMALL) as collectors:
        with pytest.raises(NoWriterError):
            buffer.wait_for(51, PATIENCE)
        assert sorted(report["index"] for report in collectors.reports()) == list(range(5))
    assert len(buffer) == 50 and "3 collectors are waiting for a node" in caplog.text


def test_finding_no_room_for_long_is_an_error(monkeypatch):
    monkeypatch.setattr("shmreplay._cluster.crew.STRANDED_FOR", 0.5)
    others = ray.util.placement_group([{"CPU": 2}])
    assert others.wait(PATIENCE)
    with pytest.raises(TimeoutError, match="no node has had .* free"):
        Collectors(tasks.hang, 1, args=(None,))
    ray.util.remove_placement_group(others)


@pytest.mark.exhaustive
def test_a_node_whose_two_actors_die_at_once_starts_afresh(cluster, closing, tmp_path, caplog):
    buffer, node = closing(numbers(10**6)), cluster.nodes[0]
    with Collectors(tasks.count_for_ever, 1, args=(buffer, tmp_path, 0.001), **SMALL):
        buffer.wait_for(10, PATIENCE)
        signal_all([*node.actors("Host"), *node.actors("Forwarder"), *node.workers()], 9)
        eventually(lambda: len(by_life(buffer[:]["x"])) == 2)
    assert "lost its stand-ins" in caplog.text
    for counts in by_life(buffer[:]["x"]).values():
        np.testing.assert_array_equal(counts, np.arange(len(counts)))


def test_a_limiter_holds_across_nodes_and_stop_delivers_what_it_held_up(closing, tmp_path):
    buffer, sampled = closing(numbers(10**5, limiter=RateLimiter(4, 100, 400))), 0
    with Collectors(tasks.count_for_ever, 2, args=(buffer, tmp_path), **SMALL):
        for _ in range(200):
            sampled += buffer.sample(100, timeout=PATIENCE).size
            written = sum(np.fromfile(file, np.int64).sum() for file in tmp_path.iterdir())
            assert abs((buffer.collected - 100) * 4 - sampled) <= 400 + 4
            assert (written - 100) * 4 - sampled <= 2 * 400 + 3 * 4
    assert_each_row_once(buffer[:]["x"], tmp_path)


def test_a_shutdown_ends_the_workers_and_loses_no_row(closing, tmp_path):
    buffer = closing(numbers(10**6))
    with Collectors(tasks.count_for_ever, 2, args=(buffer, tmp_path, 1e-5), **SMALL) as collectors:
        buffer.wait_for(1000, PATIENCE)
        buffer.shutdown()
        collectors.join(PATIENCE)
    assert_each_row_once(buffer[:]["x"], tmp_path)


def test_stop_does_not_wait_for_a_full_queue_whose_last_rows_follow_as_it_empties(
    closing, tmp_path
):
    with SharedQueue.create(NUMBER, 50) as queue:
        consumers = closing(SharedQueue.attach(queue.name))
        with Collectors(tasks.count_for_ever, 1, args=(queue, tmp_path), **SMALL):
            eventually(
                lambda: [np.fromfile(f, np.int64).sum() for f in tmp_path.iterdir()] == [100]
            )
        queue.shutdown()
    taken = [batch["x"] for batch in consumers.loader(10, timeout=PATIENCE)]
    assert_each_row_once(np.concatenate(taken), tmp_path)


def test_rows_cross_a_slow_link_once(cluster, closing):
    buffer, node = closing(ReplayBuffer.create({"x": Field(10**6, "uint8")}, 8)), cluster.nodes[0]
    before = node.bytes_sent()
    with node.sending_at("20mbit"), Collectors(tasks.add_blanks, 1, args=(buffer, 8)) as collectors:
        collectors.join(PATIENCE)
    assert len(buffer) == 8 and node.bytes_sent() - before < 10**7


SCRIPT = """
import pathlib, sys, ray, sibling
from shmreplay.ray import Collectors

def collect(worker):
    near = pathlib.Path(__file__).with_name("sibling.py")
    worker.report(read=(pathlib.Path("asset").read_text(), near.read_text(), sibling.NAME))

if __name__ == "__main__":
    ray.init("auto", runtime_env={"working_dir": "."} if sys.argv[1:] else None)
    with Collectors(collect, 1, restarts=0) as collectors:
        collectors.join(60)
    print(collectors.reports())
"""


@pytest.mark.exhaustive
def test_files_that_a_node_lacks_come_with_rays_working_dir():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # which no other node sees
        (scripts := Path(folder, "scripts")).mkdir()
        (scripts / "run.py").write_text(SCRIPT), (scripts / "sibling.py").write_text("NAME = 7")
        Path(folder, "asset").write_text("sent")
        options = {"cwd": folder, "capture_output": True, "text": True, "timeout": PATIENCE}
        without, given = (
            subprocess.run([sys.executable, "scripts/run.py", *flag], **options)
            for flag in ("", "1")
        )
    assert re.search(r"(?s)ran on node 10\.99.*'sibling'.*working_dir", without.stderr)
    assert "('sent', 'NAME = 7', 7)" in given.stdout, given.stderr


@pytest.mark.exhaustive
def test_errors_and_stacks_of_other_nodes_reach_the_owner(closing, name):
    buffer = closing(numbers(8, name=name))
    for task, argument, message in [
        (tasks.sample, buffer, "sample works only on the learner's node"),
        (tasks.attach, name, "pass its handle in args"),
    ]:
        with (
            pytest.raises(CollectorError, match=message),
            Collectors(task, 1, args=(argument,), restarts=0, **SMALL) as collectors,
        ):
            collectors.join(PATIENCE)
    with (
        Collectors(tasks.hang, 1, args=(buffer,), **SMALL),
        pytest.raises(TimeoutError, match=r"(?s)on node 10\.99.*collector 0.* in hang"),
    ):
        buffer.wait_for(1, timeout=3)


def test_what_cannot_work_is_refused_before_anything_starts(closing):
    rollout = closing(RolloutBuffer.create(WHOLE, WHOLE, 1, 2))
    event = multiprocessing.get_context("forkserver").Event()
    for options, kind, message in [
        ({"resources": {"CPU": 64}}, ValueError, "no node has .* the most that any has is"),
        ({"resources": {"TPU": 1}}, ValueError, "no node has"),
        ({"resources": {"CPU": 0}}, ValueError, "above 0"),
        ({"resources": 1}, TypeError, "expected a dict"),
        ({"start_method": "fork"}, ValueError, "cannot be a fork"),
        ({"args": (rollout,)}, TypeError, "a RolloutBuffer cannot reach other nodes"),
        ({"args": (event,)}, TypeError, "only within one machine"),
    ]:
        with pytest.raises(kind, match=message):
            Collectors(tasks.hang, 1, **{"args": (None,)} | options)


@pytest.mark.exhaustive
def test_a_node_that_cannot_serve_is_named_with_the_cause(cluster, closing, tmp_path):
    for copy in "newer", "older":
        shutil.copytree(ROOT / "shmreplay", tmp_path / copy / "shmreplay")
    with (tmp_path / "newer" / "shmreplay" / "_errors.py").open("a") as file:
        file.write("\n")
    (tmp_path / "older" / "shmreplay" / "_cluster" / "host.py").write_text("")
    path = os.environ["PYTHONPATH"]
    unfit = {
        "small": ({"shm": "16m"}, OSError, "lower stand_in_bytes"),
        "newer": (
            {"environment": {"PYTHONPATH": f"{tmp_path}/newer:{path}"}},
            RuntimeError,
            "same",
        ),
        "older": (
            {"environment": {"PYTHONPATH": f"{tmp_path}/older:{path}"}},
            RuntimeError,
            "same",
        ),
    }
    buffer = closing(ReplayBuffer.create({"x": Field(100)}, 10**5))
    for label, (options, kind, message) in unfit.items():
        resources = ["--resources", f'{{"{label}": 1}}']
        node = cluster.add(cpus=0, options=resources, **options).await_joining()
        with pytest.raises(kind, match=f"(?s){message}.* on node {node.address}"):
            Collectors(tasks.hang, 1, args=(buffer,), resources={label: 1})
        node.assert_clean()


DRIVER = """
import sys, time, pathlib, ray, tasks
from support import numbers
from shmreplay.ray import Collectors

buffer = numbers(1000)
collectors = Collectors(tasks.count_for_ever, 2, args=(buffer, pathlib.Path(sys.argv[1]), 0.001))
buffer.wait_for(10)
print("running", flush=True)
if sys.stdin.readline():
    ray.shutdown()
"""


@pytest.mark.parametrize(
    "how",
    [
        "SIGKILL",
        "shutdown",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("SIGTERM", "SIGINT", "exit")),
    ],
)
def test_nothing_is_left_however_the_owner_ends(cluster, tmp_path, how):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path], text=True, **pipes) as driver:
        assert in_thread(driver.stdout.readline).result(PATIENCE) == "running\n"
        assert cluster.nodes[0].leftovers()
        if how.startswith("SIG"):
            driver.send_signal(getattr(signal, how))
        else:
            driver.communicate("\n" * (how == "shutdown"), PATIENCE)
        assert bool(driver.wait(PATIENCE)) == how.startswith("SIG")


class Storm:
    """Kills at random. It spares a node's actor while the other has yet to take over the memory."""

    def __init__(self, cluster):
        self.cluster, self.rng, self.kills = cluster, random.Random(0), 0

    def kill(self, count):
        goal, deadline = self.kills + count, time.monotonic() + PATIENCE + 5 * count
        while self.kills < goal:
            assert time.monotonic() < deadline
            time.sleep(self.rng.uniform(0, 0.5))
            node = self.rng.choice([node for node in self.cluster.nodes if not node.is_killed])
            actors = [self._keeping(node.actors(kind)) for kind in ("Forwarder", "Host")]
            receivers = self.cluster.actors("Receiver")
            choices = [node.workers()] * 2 + [receivers] + [actors[0], *actors] * all(actors)
            if victims := self.rng.choice(choices):
                signal_all([self.rng.choice(victims)], signal.SIGKILL)
                self.kills += 1

    @staticmethod
    def _keeping(pids):
        def has_all(pid):
            with contextlib.suppress(OSError):
                return (
                    len(set(re.findall(r"stand-in\S+", Path(f"/proc/{pid}/maps").read_text()))) == 7
                )

        return list(filter(has_all, pids))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("kills", "cut"), [(10, 1), pytest.param(200, 30, marks=pytest.mark.exhaustive)]
)
def test_each_row_arrives_once_through_kills_a_cut_link_and_lost_and_new_nodes(
    cluster, closing, tmp_path, kills, cut
):
    rows, queue = closing(numbers(10**7)), closing(SharedQueue.create(NUMBER, 1000))
    extras = {"said": Field((), str)}
    steps = closing(TrajectoryBuffer.create(WHOLE, WHOLE, 10**7, extras=extras, alpha=1, eps=0))
    weights, storm = closing(SharedWeights.create({"w": np.zeros(10)})), Storm(cluster)
    taking = in_thread(lambda: [batch["x"] for batch in queue.loader(500, at_least=1)])
    first, doomed = cluster.nodes[0], cluster.add(cpus=1).await_joining()

    def await_rows_from(node):
        def written():
            files = tmp_path.glob(f"*-{node.network}")
            return sum(np.fromfile(file, np.int64)[0] for file in files)

        goal = written() + 3000  # which is more than a stand-in lets it be ahead by
        eventually(lambda: written() > goal)

    options = {"args": (rows, steps, queue, weights, tmp_path), "restarts": 1000, **SMALL}
    with Collectors(tasks.write_all_kinds, 3, **options) as collectors:
        storm.kill(kills // 2)
        await_rows_from(doomed)
        with first.cut_off():
            time.sleep(cut)
        await_rows_from(first)
        doomed.kill()
        await_rows_from(cluster.add(cpus=1).await_joining())
        storm.kill(kills // 2)
        assert collectors.restarted
    queue.shutdown()

    windows = steps.get(steps.ids(), n_step=EPISODE)
    arrived = by_life(rows[:]["x"]), by_life(np.concatenate(taking.result(PATIENCE)))
    stepped = by_life(windows["obs"])
    for file in tmp_path.glob("*[0-9]"):
        life, network = map(int, file.name.split("-"))
        least = 0 if network == doomed.network else np.fromfile(file, np.int64)[0]
        for counts in (each.get(life, []) for each in arrived):
            np.testing.assert_array_equal(counts, np.arange(max(least, len(counts))))
        counts = stepped.get(life, np.arange(0))
        end = max(least, counts.max(initial=-1) + 1)
        kept = np.flatnonzero(np.arange(end) // EPISODE % 5 != 4)
        np.testing.assert_array_equal(counts[counts // EPISODE % 5 != 4], kept)
        assert (counts[counts // EPISODE % 5 == 4] // EPISODE >= (end - 4) // EPISODE).all()
        own = windows["obs"] // LIFE == life
        last = np.minimum(counts // EPISODE * EPISODE + EPISODE, counts.max(initial=0) + 1)
        np.testing.assert_array_equal(windows["next_obs"][own] % LIFE, last)
        is_sure = counts < least
        priorities = steps.priorities(windows.ids[own])
        np.testing.assert_array_equal(priorities[is_sure], 1 + counts[is_sure] % EPISODE)
        assert not np.isnan(priorities).any()
    assert windows["said"].tolist() == list(map(str, windows["obs"].tolist()))
    assert steps.episode_table()["finished"].all()
    rows.check(), steps.check()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seeds", [0, pytest.param(10, marks=pytest.mark.exhaustive)])
@pytest.mark.skipif(Version(version("torch")) < Version("2.4"), reason="its optimizer is fused")
def test_the_example_learns_with_its_collectors_on_another_node(seeds):
    """With no seeds, it only has to run."""
    example = [sys.executable, ROOT / "examples" / "apex_cartpole.py", "--ray"]
    runs = [["--seed", str(seed)] for seed in range(seeds)] or [["--seconds", "1"]]
    outputs = [
        subprocess.run([*example, *run], capture_output=True, text=True, timeout=400)
        for run in runs
    ]
    print(*(output.stdout.splitlines()[-2:] for output in outputs), sep="\n")
    for output in outputs:  # even its first update needs 1,000 steps to have arrived
        assert re.search("solved|out of time", output.stdout), output.stderr
    assert sum(output.returncode == 0 for output in outputs) >= 0.9 * seeds
