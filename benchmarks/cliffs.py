"""Uses in which a call could become far slower, beside its ordinary cost."""

import contextlib
import resource
import warnings

import numpy as np

from shmreplay import Field, ReplayBuffer, RolloutBuffer, TrajectoryBuffer

from .contention import running, write_rows
from .measure import OURS, Row, race
from .workloads import VECTOR, vector_episodes

ORDINARY = "ordinarily"


def _cliff(name, call, hard, easy, **names):
    calls = {OURS: call.format("hard"), ORDINARY: call.format("easy")}
    return Row(name, race(calls, hard=hard, easy=easy, **names)).within(ORDINARY)


def _collecting(lanes, steps, **step_options):
    """A full prioritized buffer, and a function that adds a step from another handle."""
    buffer = TrajectoryBuffer.create(Field(17), Field(6), VECTOR.capacity, alpha=1, eps=0)
    writer = buffer.attach(buffer.name).vector_writer(lanes, autoreset_mode="NextStep")
    rows, never = VECTOR.rows(lanes), np.zeros(lanes, bool)
    writer.reset(rows["obs"])

    def step(**options):
        return writer.step(rows["action"], rows["obs"], rows["reward"], never, never, **options)

    return buffer, step, np.array([step(**step_options) for _ in range(steps)])


def _skewed():
    (easy, *_), (hard, step, ids) = (_collecting(16, VECTOR.capacity // 16) for _ in range(2))
    hard.update_priorities(ids[:-80:40], 1e-3)
    name = "Sequences with stride 40, whose TD errors are 1e-3 of the default"
    yield _cliff(name, "{}.sample_sequences(64, 80, burn_in=40, stride=40)", hard, easy)

    (easy, *_), (hard, step, _) = (_collecting(4096, 250, priority=1e-6) for _ in range(2))
    for _ in range(4):
        step(priority=1.0)
    name = "4,096 lanes and n_step=5, with old priorities 1e-6 of the newest"
    yield _cliff(name, "{}.sample(256, n_step=5)", hard, easy)


def _pairs():
    hard, easy = (vector_episodes(VECTOR.capacity, length) for length in (1000, 10_000))
    for gap in (999, 1100):
        name = f"Pairs up to {gap:,} apart in episodes of 1,000, not 10,000"
        yield _cliff(name, f"{{}}.sample_pairs(256, 1, {gap})", hard, easy)
    rows = VECTOR.rows(1001)
    hard.clear()
    for steps in np.random.default_rng(0).geometric(1 / 100, 9900).clip(max=1000).tolist():
        action, reward = rows["action"][:steps], rows["reward"][:steps]
        hard.add_episode(rows["obs"][: steps + 1], action, reward, terminated=True)
    name = "Pairs up to 999 apart in episodes of 100 on average, a few of them that long"
    yield _cliff(name, "{}.sample_pairs(256, 1, 999)", hard, easy)


def _every_sequence():
    buffer = vector_episodes(VECTOR.capacity, 100, alpha=0.6)
    call = "buffer.sample_sequences({}, 16, replace={}, partial=True, fields=['reward'])"
    calls = {OURS: call.format(len(buffer), False), ORDINARY: call.format(len(buffer), True)}
    name = "Every prioritized sequence of 16 once, in one batch, not with replacement"
    yield Row(name, race(calls, rounds=3, buffer=buffer)).within(ORDINARY)


def _newest_row():
    hard, easy = VECTOR.ours(), VECTOR.ours()
    with running([(write_rows, hard, VECTOR.row())]):
        yield _cliff("buffer[-1] beside a writer", "{}[-1]", hard, easy)
    fields = {"x": Field(128, "uint8", compress="lz4", ratio=8)}
    hard = ReplayBuffer.create(fields, VECTOR.capacity)
    noise = np.random.default_rng(0).integers(0, 256, (1000, 128), np.uint8)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(VECTOR.capacity // 1000):
            hard.extend(noise)
    yield _cliff("buffer[-1], compressed and short of room", "{}[-1]", hard, easy)


def _rollout(lanes, steps):
    rollout = RolloutBuffer.create(Field(17), Field(6), lanes, steps)
    rows, never = VECTOR.rows(lanes), np.zeros(lanes, bool)
    with rollout.writer(range(lanes), "NextStep") as writer:
        for step in range(steps):
            ends, zeros = np.arange(lanes) % 100 == step % 100, rows["reward"]
            writer.add(rows["obs"], rows["action"], zeros, ends, never, value=zeros, log_prob=zeros)
        writer.finish(zeros)
    return rollout


def _rollouts():
    easy = _rollout(1000, 100)
    for millions in (1, 4):  # beyond a million, it may grow in proportion
        hard = _rollout(1000, 1000 * millions)
        for call in ("{}.sample(256)", "len({})"):
            name = f"{call.format('rollout')} on {millions},000,000 steps, not 100,000"
            yield _cliff(name, call, hard, easy)


def _deferring():
    hard, easy = (vector_episodes(VECTOR.capacity, 500, alpha=0.6) for _ in range(2))
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with contextlib.ExitStack() as stack:
        for buffer in [hard, easy] * 500:
            stack.enter_context(buffer.attach(buffer.name).writer(defer_priority=buffer is hard))
        for call in ("len({})", "{}.sample(32, replace=False)"):
            yield _cliff(f"{call.format('buffer')} if 500 writers defer", call, hard, easy)


def cliffs():
    """Hard cases, on a million rows (µs a call)"""
    for cases in (_skewed, _pairs, _every_sequence, _newest_row, _rollouts, _deferring):
        yield from cases()
