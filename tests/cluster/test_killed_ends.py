"""Either end of a stand-in's traffic is killed, and each row is stored once all the same."""

import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from links import Link
from support import assert_same, dead, exhaustive, finish, numbers, strike_at_line

from shmreplay import Field, TrajectoryBuffer

WHOLE = Field((), "int64")
ENVS = 16


def carry(line, until=lambda: False):
    """In a child, which has both ends."""
    line.restart_outbox()
    line.restart_inbox()
    while not until():
        line.turn()
    line.flush()


def write_a_little(buffer):
    with buffer.writer(defer_priority=True) as first:
        second = buffer.writer()
        first.reset(0), second.reset(100)
        ids = [first.step(0, x + 1, 1, False, False) for x in range(4)]
        second.step(0, 101, 1, False, False)
        buffer.update_priorities(ids[:2], [1, 0.5])
        second.discard()
        second.reset(200)
        second.step(0, 201, 1, False, False)
    return second


@pytest.mark.slow
def test_a_death_at_any_line_changes_nothing():
    modules = [f"_forwarding/{each}" for each in ("depositing", "inbox", "outbox")]

    def contents(buffer):
        ids = buffer.ids()
        return (
            buffer.get(ids, n_step=2, partial=True),
            buffer.priorities(ids),
            buffer.episode_table(),
        )

    with TrajectoryBuffer.create(WHOLE, WHOLE, 100, alpha=1) as here:
        with write_a_little(here):
            expected = contents(here)
        for nth in itertools.count(1):
            with (
                TrajectoryBuffer.create(WHOLE, WHOLE, 100, alpha=1) as buffer,
                Link(buffer) as line,
            ):
                line.drop_inbox()
                with write_a_little(line.far):
                    killed = strike_at_line(lambda: carry(line, lambda: True), nth, 9, modules)
                    carry(line, lambda: True)
                    assert_same(contents(buffer), expected)
                assert buffer.collected == here.collected
            if not killed:
                break
    assert nth > 200


def write_rows(far, count):
    for start in range(0, count, 500):
        far.extend(np.arange(start, start + 500))


def write_steps(far, count):
    """Each environment counts up, in episodes of 7 steps."""
    with far.vector_writer(ENVS, autoreset_mode="Disabled") as writer:
        for t in range(count // ENVS):
            now = np.arange(ENVS) + t * ENVS
            if t % 7 == 0:
                writer.reset(now)
            writer.step(now, now + ENVS, [1] * ENVS, [t % 7 == 6] * ENVS, [False] * ENVS, note=now)


@pytest.mark.timeout(450)  # the longer run writes eight million rows
@pytest.mark.parametrize("kills", [40, exhaustive(1000)])
@pytest.mark.parametrize("has_steps", [False, True], ids=["rows", "steps"])
def test_random_kills_in_the_middle_of_writes(closing, start, has_steps, kills):
    """Each kill comes just after the cursor has moved, with most of a call's rows to do."""
    count, rng = 8000 * kills, random.Random(0)
    extras = {"note": Field((), "int64", compress="lz4")}
    buffer = closing(
        TrajectoryBuffer.create(WHOLE, WHOLE, 2 * count, extras=extras, alpha=1)
        if has_steps
        else numbers(2 * count)
    )
    line = closing(Link(buffer, 1 << 22))
    line.drop_inbox()
    writer = start(write_steps if has_steps else write_rows, line.far, count)
    for _ in range(kills):
        end, carrier = buffer._ring.end(), start(carry, line)
        deadline = time.monotonic() + 0.1
        while buffer._ring.end() < end + 1 + rng.randrange(500) and time.monotonic() < deadline:
            pass
        os.kill(carrier.pid, signal.SIGKILL)
        dead(carrier)
    carry(line, lambda: not writer.is_alive())
    finish(writer)
    batch = buffer.get(buffer.ids(), **({"n_step": 7} if has_steps else {}))
    np.testing.assert_array_equal(batch["obs" if has_steps else "x"], np.arange(count))
    if has_steps:
        t = np.arange(count) // ENVS
        ahead = np.minimum(7 - t % 7, count // ENVS - t)
        assert_same((batch["next_obs"], batch["note"]), (batch["obs"] + ENVS * ahead, batch["obs"]))
    buffer.check()
