"""A config's run goes on from what it left, and overwrites nothing of another run's."""

import signal

import pytest
from support import abandon, dead, die, numbers, path_of

from shmreplay import ReplayBuffer
from shmreplay._cli import main


@pytest.fixture
def config(tmp_path, monkeypatch):
    def config(*lines):
        text = "\n".join(["capacity: 8", "fields: {x: int64}", "autosave: a.h5", *lines])
        (tmp_path / "buffer.yaml").write_text(text)
        return tmp_path / "buffer.yaml"

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return config


def saved_rows(folder):
    with ReplayBuffer.load(folder / "a.h5") as saved:
        return saved[:]["x"].tolist()


def run_and_die(start, path, rows, saves=False):
    def run():
        buffer = ReplayBuffer.from_config(path)
        if saves:
            buffer.save(path.parent / "a.h5")
        buffer.extend(rows)
        die()

    dead(start(run))


def test_a_second_start_is_refused_unless_it_resumes_or_overwrites(config, tmp_path):
    with ReplayBuffer.from_config(config()) as first:
        first.extend([1, 2])
    with pytest.raises(FileExistsError, match="earlier one.*`load`.*overwrite: true"):
        ReplayBuffer.from_config(config())
    with ReplayBuffer.from_config(config("load: a.h5")) as resumed:
        resumed.add(3)
    assert saved_rows(tmp_path) == [1, 2, 3]
    ReplayBuffer.from_config(config("overwrite: true")).close()
    assert saved_rows(tmp_path) == []


def test_a_config_that_resumes_rejoins_its_rows_however_often_it_is_killed(config, name, start):
    path = config(f"name: {name}", "load: a.h5")
    for rows, saves in ([1], False), ([2], True), ([3], False):
        run_and_die(start, path, rows, saves)
    with ReplayBuffer.from_config(path) as resumed:
        assert resumed[:]["x"].tolist() == [1, 2, 3]
        with pytest.raises(FileExistsError, match="in use"):
            ReplayBuffer.from_config(path)
    assert not path_of(name).exists()


def test_a_config_with_exist_ok_rejoins_its_rows(config, name, start, tmp_path):
    run_and_die(start, path := config(f"name: {name}", "exist_ok: true"), [1], saves=True)
    ReplayBuffer.from_config(path).close()
    assert saved_rows(tmp_path) == [1]


def test_a_config_does_not_take_another_programs_rows_for_its_own(config, name, start):
    abandon(start, name=name)
    with pytest.raises(FileExistsError, match="3 rows"):
        ReplayBuffer.from_config(config(f"name: {name}", "load: a.h5"))
    assert main(["rm", name]) == 0


def test_of_two_runs_at_once_the_later_save_keeps_its_rows_in_memory(config, tmp_path):
    buffer = ReplayBuffer.from_config(config())
    buffer.add(7)
    with numbers(8, 3) as rival:
        rival.save(tmp_path / "a.h5")
    with pytest.raises(FileExistsError, match="another run") as caught:
        buffer.close()
    kept = caught.value.__notes__[0].split("shmreplay rm ")[1].split("`")[0]
    with ReplayBuffer.attach(kept) as rescued:
        assert rescued[0]["x"] == 7
        rescued.unlink()
    assert saved_rows(tmp_path) == [0, 1, 2]
