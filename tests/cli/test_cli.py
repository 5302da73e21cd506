import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import PATIENCE, abandon, dead, die, eventually, numbers, path_of

from shmreplay import (
    Field,
    InferenceChannel,
    ReplayBuffer,
    RolloutBuffer,
    SharedWeights,
    TrajectoryBuffer,
)
from shmreplay._cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def test_ls_and_info_show_every_kind(run, closing):
    handles = [
        closing(numbers(10, 3, alpha=0.6)),
        closing(TrajectoryBuffer.create(Field(), Field(), 10)),
        closing(RolloutBuffer.create(Field(), Field(), 2, 5)),
        closing(SharedWeights.create({"w": np.ones(3)})),
    ]
    listed = {entry["name"]: entry for entry in json.loads(run("ls", "--json"))}
    for handle in handles:
        kind = type(handle).__name__
        assert (listed[handle.name]["kind"], listed[handle.name]["state"]) == (kind, "in use")
        assert re.search(f"{handle.name} +{kind} +in use", run("ls"))
        assert str(os.getpid()) in run("info", handle.name)
    info = json.loads(run("info", handles[0].name, "--json"))
    assert (info["size"], info["capacity"], info["options"]["alpha"]) == (3, 10, 0.6)
    assert info["fields"] == [{"name": "x", "shape": [], "dtype": "int64"}]
    assert [seat["pid"] for seat in info["attached"]] == [os.getpid()]


def test_looking_changes_nothing_and_keeps_nothing_alive(run, name, start):
    def hold_and_die():
        with numbers(8, 8, name=name, alpha=1) as buffer, buffer.view(2):
            die()

    dead(start(hold_and_die))
    before = path_of(name).read_bytes()
    assert re.search(f"{name} +ReplayBuffer +abandoned +8 / 8", run("ls"))
    assert "nobody is attached" in run("info", name)
    run("top", name, "--count", "1", "--interval", "0.01")
    assert path_of(name).read_bytes() == before
    run("rm", name)


def test_top_shows_each_process_and_the_replay_ratio(run, start, closing):
    buffer = closing(numbers(100))

    def work():
        while True:
            buffer.add(1)
            buffer.sample(4)

    worker = start(work)
    eventually(lambda: len(buffer))
    shown = run("top", "--count", "1", "--interval", "0.5")
    assert re.search(rf"{buffer.name} .*replay ratio (3\.9|4\.0)\d +recovered 0", shown)
    assert re.search(rf"{worker.pid} +[1-9][\d,]* +[1-9]", shown)


def test_rm_refuses_a_buffer_in_use_unless_forced(run):
    with numbers(4) as buffer:
        assert "--force" in run("rm", buffer.name, status=1)
        run("rm", "--force", buffer.name)
        assert not path_of(buffer.name).exists() and buffer.add(1) == 0
        assert "No such file" in run("rm", buffer.name, status=1)


def test_gc_removes_only_the_abandoned(run, name, start, monkeypatch):
    monkeypatch.setattr(
        "shmreplay._shm.names.PREFIX", f"shmreplay.{name}."
    )  # spare this machine's own
    dead(start(lambda: (numbers(4, name="lost"), die())))
    path_of(f"{name}.foreign").write_bytes(b"not ours")
    numbers(4, name="kept", persist=True).close()
    with numbers(4, name="live"):
        assert run("gc") == "removed lost\n"
        states = {entry["name"]: entry["state"] for entry in json.loads(run("ls", "--json"))}
        assert states == {"foreign": "unreadable", "kept": "persistent", "live": "in use"}
    assert "not a shmreplay segment" in run("info", "foreign", status=1)
    run("rm", "foreign", "kept")
    assert run("ls") == "no buffers\n"


def test_users_text_stays_text(run, name):
    with ReplayBuffer.create({"\x1b[2J[/bold]:smile:": Field()}, 4, name=f"[red]{name}") as buffer:
        shown = run("info", buffer.name)
    assert f"[red]{name}" in shown and r"\x1b[2J[/bold]:smile:" in shown and "\x1b" not in shown


def test_the_module_runs_as_a_command():
    command = [sys.executable, "-m", "shmreplay", "stress", "--seconds", "0.3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0 and "p99.9" in result.stdout and "no violations" in result.stdout


def test_a_bad_option_is_named(run):
    assert "--writers" in run("stress", "--writers", "0", status=1)


def test_info_describes_the_data_and_leaves_an_abandoned_buffer_there(run, name, start, closing):
    abandon(start, name=name)
    assert re.search(r"(?m)^x +3 +0 +2 +1 +0.8165 +0 +0 +24 B", run("info", name, "--data"))
    assert json.loads(run("info", name, "--data", "--json"))["data"]["fields"]["x"]["max"] == 2
    run("rm", name)
    weights = closing(SharedWeights.create({"w": np.ones(3)}))
    assert "is a SharedWeights, not a" in run("info", weights.name, "--data", status=1)


def test_top_shows_who_waits_and_the_version_of_weights(run, start, closing):
    buffer, weights = closing(numbers(8)), closing(SharedWeights.create({"w": [1.0]}, version=41))
    channel = closing(InferenceChannel.create({"x": Field()}, {"y": Field()}, 1))
    waits = {buffer: lambda: buffer.wait_for(1), channel: lambda: channel.client()(1)}
    for handle, wait in waits.items():
        waiter = start(wait)
        eventually(lambda: handle.stats()["processes"] == 2)  # noqa: B023
        shown = run("top", handle.name, "--count", "1", "--interval", "0.5")
        shares = dict(re.findall(r"(?m)^(\d+) .* (\d+)%", shown))
        assert int(shares[str(waiter.pid)]) > 50 and shares[str(os.getpid())] == "0"
    assert "version 41" in run("top", weights.name, "--count", "1", "--interval", "0.01")
