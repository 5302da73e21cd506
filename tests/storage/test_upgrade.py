"""Segments of earlier releases, whose compressed fields lay in a heap or a pool."""

import os
import signal
import struct

import numpy as np
import pytest
from support import DATA, assert_same, finish, path_of, strike_at_line, unzipped

from shmreplay import Field, FormatError, ReplayBuffer, TrajectoryBuffer, _core
from shmreplay._cli.report import report
from shmreplay._shm.header import OPEN_SINCE
from shmreplay._shm.names import Name
from shmreplay._values.nesting import with_paths

FILES = [f"{kind}-v{version}" for kind in ("frames", "frames-and-extras") for version in (1, 2)]


def assert_whole(buffer, name):
    """Beside each file lies what `get` gave in the release that wrote it."""
    expected = dict(np.load(DATA / f"{name}.npz"))
    counts = buffer.describe()["rows"], buffer.stats()["added"]
    assert counts == (expected.pop("size"), expected.pop("added"))
    batch = buffer.get(np.arange(200), n_step=2, partial=True)
    found = {".".join(path): array for path, array in with_paths(dict(batch))}
    found |= {"ids": batch.ids, "probabilities": batch.probabilities}
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))
    buffer.check()


def opens_whole(path):
    with TrajectoryBuffer.open(path) as buffer:
        assert_whole(buffer, path.name)


def version_of(path):
    return struct.unpack_from("<I", path.read_bytes(), 8)[0]


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_compressed_episodes_opens_whole_and_keeps_its_mode(name, tmp_path):
    (path := unzipped(name, tmp_path)).chmod(0o640)
    opens_whole(path), opens_whole(path)
    assert version_of(path) == _core.LAYOUT_VERSION and path.stat().st_mode & 0o777 == 0o640
    assert os.listdir(tmp_path) == [name]


def test_a_program_that_gave_no_ratio_joins_its_old_file(tmp_path):
    observation = {"image": Field((2, 96), "uint8", compress="lz4"), "state": Field((2, 1))}
    path = unzipped("frames-v2", tmp_path)
    with TrajectoryBuffer.create(
        observation, Field((), "int64"), 40, frame_stack=2, alpha=1, eps=0, path=path, exist_ok=True
    ) as buffer:
        assert_whole(buffer, "frames-v2")


def test_one_in_shared_memory_is_listed_and_then_attached(name, tmp_path):
    path_of(name).write_bytes(unzipped("frames-v2", tmp_path).read_bytes())
    try:
        assert report(Name.of(name))["size"] == 20 and version_of(path_of(name)) == 2
        with TrajectoryBuffer.attach(name) as buffer:
            assert_whole(buffer, "frames-v2")
    finally:
        path_of(name).unlink()


def test_a_kill_at_any_line_leaves_a_file_that_opens_whole(tmp_path):
    name, modules = "frames-and-extras-v2", ("_storage/upgrade", "_storage/atomic")
    versions = set()
    for nth in range(1, 1000):
        path = unzipped(name, tmp_path)
        if not strike_at_line(lambda path=path: opens_whole(path), nth, signal.SIGKILL, modules):
            break
        versions.add(version_of(path))
        opens_whole(path)
    assert nth > 60 and versions == {2, _core.LAYOUT_VERSION}


def test_processes_that_open_it_at_once_all_get_it(start, tmp_path):
    path = unzipped("frames-v1", tmp_path)
    finish(*[start(opens_whole, path) for _ in range(4)])


def test_an_old_file_is_left_alone_while_it_is_open_elsewhere_or_may_be_torn(tmp_path):
    path = unzipped("frames-v2", tmp_path)
    with open(path, "r+b") as file:
        _core.byte_lock(file.fileno(), _core.PRESENCE_BYTE, _core.SHARED)
        with pytest.raises(OSError, match="open in an earlier shmreplay"):
            TrajectoryBuffer.open(path)
        OPEN_SINCE.write(file.fileno(), b"another boot")
    with pytest.raises(FormatError, match="machine went down"):
        TrajectoryBuffer.open(path)
    assert version_of(path) == 2
    with TrajectoryBuffer.open(path, force=True) as buffer:
        assert_whole(buffer, "frames-v2")


def test_a_row_whose_bytes_a_stalled_writer_had_overwritten_is_dropped(tmp_path):
    path = unzipped("rows-v1", tmp_path)
    data = path.read_bytes()
    block = b"\x1f\x04\x01\x00"  # how LZ4 begins forty 4s
    assert data.count(block) == 1
    path.write_bytes(data.replace(block, b"\x1f\x07\x01\x00"))
    with ReplayBuffer.open(path) as buffer:
        assert buffer[:]["image"][:, 0].tolist() == [2, 3, 5]
        buffer.check()
