import json
import pickle

import pytest
from support import NUMBER, dead, die, finish, numbers, path_of, python, with_tmpfs

from shmreplay import Field, FormatError, ReplayBuffer, TrajectoryBuffer
from shmreplay._cli import main


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ring"


def test_the_rows_live_in_the_file_and_outlast_every_process(file, name, start, capsys):
    with numbers(100_000, 3, name=name, path=file, alpha=1) as buffer:
        finish(start(ReplayBuffer.add, buffer, 3, method="spawn"))
        assert pickle.loads(pickle.dumps(buffer))[-1]["x"] == 3
        assert path_of(name).stat().st_size < 200_000 < 2_400_000 < file.stat().st_size
        main(["info", name, "--json"])
        assert json.loads(capsys.readouterr().out).items() >= {"size": 4, "path": str(file)}.items()
        buffer.update_priorities([0], [5])
        buffer.shutdown()
    assert not path_of(name).exists()
    for reopen in (
        lambda: ReplayBuffer.open(file),
        lambda: ReplayBuffer.create(NUMBER, 100_000, alpha=1, path=file, exist_ok=True),
    ):
        with reopen() as buffer:
            assert buffer[:4]["x"].tolist() == [0, 1, 2, 3]
            assert buffer[0].probabilities / buffer[1].probabilities == pytest.approx(5)
            buffer.add(9)
            buffer.unlink()
    assert file.exists()


def test_a_file_backed_buffer_recovers_after_everyone_was_killed(file, name, start):
    def write_and_die():
        buffer = TrajectoryBuffer.create(Field(), Field(), 9, name=name, path=file, alpha=1)
        writer = buffer.writer(defer_priority=True)
        writer.reset(0)
        writer.step(0, 1, 1, False, False)
        die()

    dead(start(write_and_die))
    with TrajectoryBuffer.open(file, name=name) as buffer:
        assert buffer.sample(1, n_step=3)["next_obs"] == 1
        buffer.check()


def test_a_file_is_never_replaced_by_accident(file, name):
    with numbers(4, 2, path=file) as buffer, pytest.raises(ValueError, match="the buffer itself"):
        buffer.save(file)
    with pytest.raises(FileExistsError, match="exist_ok"):
        numbers(4, name=name, path=file)
    with pytest.raises(ValueError, match="capacity"):
        numbers(5, path=file, exist_ok=True)
    with pytest.raises(FormatError, match=r"use open\(\)"):
        ReplayBuffer.load(file)
    assert len(ReplayBuffer.open(file)) == 2
    file.write_text("my thesis")
    with pytest.raises(FileExistsError, match="not a shmreplay segment"):
        numbers(4, path=file)
    for missing in (
        lambda: numbers(4, path=file.parent / "no" / "ring"),
        lambda: ReplayBuffer.open(file.parent / "no"),
    ):
        with pytest.raises(FileNotFoundError):
            missing()
    assert file.read_text() == "my thesis" and not path_of(name).exists()


def test_a_disk_that_is_too_small_is_an_error_at_create(tmp_path):
    code = """
        import os, sys, shmreplay
        os.chdir(sys.argv[1])
        try: shmreplay.ReplayBuffer.create({"x": shmreplay.Field(1000)}, 1000, path="ring")
        except OSError as error: print(error, os.listdir(sys.argv[1]))
    """
    output = python(code, tmp_path, before=with_tmpfs(tmp_path, "1m")).stdout
    assert "bytes free" in output and output.endswith("[]\n")


@pytest.fixture
def reboot(monkeypatch):
    return lambda: monkeypatch.setattr(
        "shmreplay._shm.segment.boot_id", lambda: b"another boot id."
    )


@pytest.mark.parametrize("reopened", [False, True])
def test_a_file_that_was_open_when_its_machine_went_down_is_refused(reopened, file, reboot):
    if reopened:
        numbers(4, path=file).close()
    with numbers(4, 2, path=file, exist_ok=reopened) as buffer:
        ReplayBuffer.attach(buffer.name).close()  # who is not the last
        on_the_disk = file.read_bytes()
    file.write_bytes(on_the_disk)
    reboot()
    for reopen in lambda: ReplayBuffer.open(file), lambda: numbers(4, path=file, exist_ok=True):
        with pytest.raises(FormatError, match="still open.*force=True"):
            reopen()
    assert file.read_bytes() == on_the_disk
    ReplayBuffer.open(file, force=True).close()
    assert len(ReplayBuffer.open(file)) == 2


def test_a_file_that_was_closed_outlasts_its_machine(file, reboot):
    numbers(4, 2, path=file).close()
    reboot()
    assert len(ReplayBuffer.open(file)) == 2
