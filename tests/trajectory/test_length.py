"""`len` counts the steps that can be read, however their chains have been broken."""

import numpy as np
import pytest
from support import dead, die

from shmreplay import Field, TrajectoryBuffer, _core
from shmreplay._ring.layout import STAMP

pytestmark = pytest.mark.filterwarnings("ignore:.* evicts rows before it is full")


def assert_counts_what_can_be_read(buffer):
    readable = buffer.get(range(buffer._ring.end()), partial=True).size
    assert len(buffer) == buffer.stats()["size"] == readable
    assert f": {readable:,} /" in repr(buffer)


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("compress", [None, "lz4"], ids=["roomy", "evicting early"])
def test_through_laps_slow_writers_clears_and_restores(stack, compress, tmp_path):
    rng = np.random.default_rng(stack)
    frame = rng.integers(256, size=64, dtype=np.uint8)
    obs = np.tile(frame, (stack, 1)) if stack > 1 else frame
    field = Field(obs.shape, "uint8", compress=compress, ratio=compress and 4)
    with TrajectoryBuffer.create(field, Field(), 1500, frame_stack=stack) as buffer:
        writers = [buffer.writer() for _ in range(4)]
        for writer in writers:
            writer.reset(obs)
        for turn in range(60):
            for which in rng.choice(4, rng.integers(400), p=[0.6, 0.39, 0.009, 0.001]):
                writers[which].step(0, obs, 0, ends := rng.random() < 0.05, False)
                if ends:
                    writers[which].reset(obs)
            if turn == 20:
                buffer.save(tmp_path / "a.h5")
                with TrajectoryBuffer.load(tmp_path / "a.h5", capacity=5000) as loaded:
                    assert_counts_what_can_be_read(loaded)
            elif turn == 30:
                buffer.restore(tmp_path / "a.h5")
            elif turn == 45:
                buffer.clear()
            assert_counts_what_can_be_read(buffer)
        assert buffer.reader("oldest").take(len(buffer), timeout=0).size == len(buffer)


def test_after_a_row_in_the_middle_has_gone_with_a_killed_updater(start, closing):
    def leave_it_half_updated():
        stamps = buffer._layout.view(buffer._segment.body(), STAMP)
        buffer._core.begin_deferring()  # so that its seat is recovered
        seat = _core.token_seat(buffer._core.token(0))
        stamps[700] = stamps[700] & ~0xFFF7 | seat << 4 | 4
        die()

    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 2000, alpha=1))
    buffer.add_episode(np.zeros(2501), np.zeros(2500), np.zeros(2500), terminated=True)
    assert len(buffer) == 1999
    dead(start(leave_it_half_updated))
    buffer.check()
    assert len(buffer) == 1997
    assert_counts_what_can_be_read(buffer)
