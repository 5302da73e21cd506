"""What does not fit is refused at once, with the place, the size and the remedy."""

import pytest
from support import python, with_tmpfs

from shmreplay import Field, ReplayBuffer

MB = 10**6
FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@pytest.mark.parametrize("controller", FILES, ids=["cgroup v2", "cgroup v1"])
def test_create_keeps_within_the_memory_limit_of_any_cgroup_above_it(
    controller, tmp_path, monkeypatch
):
    limit, usage, cache = FILES[controller]
    (own := (job := tmp_path / controller / "job") / "step").mkdir(parents=True)
    (tmp_path / "membership").write_text(f"9:pids:/\n4:{controller}:/job/step\n")
    (own / limit).write_text("max\n" if not controller else f"{2**63 - 4096}\n")
    (job / limit).write_text(f"{64 * MB}\n")
    (job / usage).write_text(f"{60 * MB}\n")
    (job / "memory.stat").write_text(f"anon 1\n{cache} {16 * MB}\n")
    monkeypatch.setattr("shmreplay._shm.room._CGROUPS", tmp_path)
    monkeypatch.setattr("shmreplay._shm.room._MEMBERSHIP", tmp_path / "membership")
    fields = {"x": Field(MB, "uint8")}
    ReplayBuffer.create(fields, 19).close()
    with pytest.raises(OSError, match=f"only 20 MB are left of .*job/{limit}, 64,000,000 bytes"):
        ReplayBuffer.create(fields, 21)
    ReplayBuffer.create(fields, 21, path=tmp_path / "ring").close()


def test_create_keeps_within_the_machines_memory_however_large_dev_shm_is():
    code = """
        import os, shmreplay
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        os.ftruncate = shmreplay._core.allocate = None  # so that a failure of this test is harmless
        shmreplay.ReplayBuffer.create({"x": shmreplay.Field(memory // 100)}, 1000)
    """
    errors = python(code, before=with_tmpfs("/dev/shm", "900t"), check=False).stderr
    assert "are left of this machine's memory" in errors


def test_a_place_that_is_quite_full_is_named_and_nothing_is_left_there():
    code = """
        import os, shmreplay
        fields = {"x": shmreplay.Field()}
        buffer = shmreplay.ReplayBuffer.create(fields, 9)
        with open("/dev/shm/filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, os.statvfs("/dev/shm").f_bavail * 4096)
        for call in (
            lambda: shmreplay.ReplayBuffer.create(fields, 9),
            lambda: shmreplay.ReplayBuffer.create(fields, 9, path="/dev/shm/ring"),
            lambda: buffer.save("/dev/shm/a.h5"),
            lambda: buffer.record("/dev/shm/a.log").__enter__(),
        ):
            try:
                call()
            except OSError as error:
                print(error, len(os.listdir("/dev/shm")))
    """
    messages = python(code, before=with_tmpfs("/dev/shm", "1m")).stdout.splitlines()
    assert len(messages) == 4
    for message in messages:
        assert "needs" in message and "/dev/shm has 0 bytes free" in message and message[-1] == "2"


def test_the_lower_of_a_cgroups_two_limits_counts(tmp_path, monkeypatch):
    files = {
        "membership": "0::/",
        "memory.max": 64 * MB,
        "memory.high": 20 * MB,
        "memory.current": 0,
    }
    for file, text in files.items():
        (tmp_path / file).write_text(f"{text}\n")
    monkeypatch.setattr("shmreplay._shm.room._CGROUPS", tmp_path)
    monkeypatch.setattr("shmreplay._shm.room._MEMBERSHIP", tmp_path / "membership")
    with pytest.raises(OSError, match="memory.high, 20,000,000 bytes"):
        ReplayBuffer.create({"x": Field(MB, "uint8")}, 21)
