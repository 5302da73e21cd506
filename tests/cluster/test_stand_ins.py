"""What a worker on another node may do, and that the buffer ends up as if it had done it here."""

import os
import signal
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from links import Link, another
from support import (
    ANY_LENGTH,
    NUMBER,
    PATIENCE,
    assert_of_any_length,
    assert_same,
    blocked,
    dead,
    die,
    in_thread,
    numbers,
    of_any_length,
)

from shmreplay import (
    ClosedError,
    EmptyError,
    Field,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
)
from shmreplay._forwarding.messages import Stage
from shmreplay._forwarding.shared import Shared, outbox_of
from shmreplay._forwarding.weights import Copies, WeightsInbox

WHOLE = Field((), "int64")


@pytest.fixture
def link(closing):
    return lambda buffer, *given, **named: closing(Link(closing(buffer), *given, **named))


def steps(capacity=1000, **options):
    return TrajectoryBuffer.create(WHOLE, WHOLE, capacity, **options)


def walk(writer, first, count, ends=False):
    """An episode whose observations count up from `first`."""
    writer.reset(first)
    last = first + count - 1
    return [writer.step(x, x + 1, 1, ends and x == last, False) for x in range(first, last + 1)]


def stored(buffer, **window):
    return buffer.get(buffer.ids(), partial=True, **window)


def pictures(count, *shape):
    """Smooth enough to compress."""
    ramp = np.indices((count, *shape)).sum(0) // 3
    return (ramp + np.random.default_rng(0).integers(0, 2, ramp.shape)).astype(np.uint8)


@pytest.mark.parametrize("kind", [ReplayBuffer, SharedQueue])
def test_values_of_any_length_arrive_in_order_through_a_small_stand_in(link, kind):
    line = link(kind.create(ANY_LENGTH, 3000), 1 << 16)
    writing = in_thread(line.far.extend, **of_any_length(range(3000)))
    line.pump(writing.done)
    batch = line.buffer[:] if kind is ReplayBuffer else line.buffer.take(3000)
    assert_of_any_length(batch)
    assert batch["x"].tolist() == list(range(3000)) and line.far._layout.capacity < 1000
    line.buffer.check()


@pytest.mark.parametrize("ratio", [None, 2])
@pytest.mark.parametrize("compress", [None, "lz4", "jpeg"])
def test_stacks_cross_as_they_are_stored(link, closing, compress, ratio):
    frame = Field((3, 48, 48, 3), "uint8", compress=compress, ratio=compress and ratio)
    observation = {"camera": frame, "pose": Field(2, store_as="float16")}
    extras = {"said": Field((), str), "flags": Field(3, "bool")}
    create = partial(TrajectoryBuffer.create, observation, Field(2), 400, extras=extras)
    line, here = link(create(frame_stack={"camera": 3}), 1 << 18), create(frame_stack={"camera": 3})
    frames = pictures(303, 48, 48, 3)

    def record(buffer):
        with buffer.writer() as writer:
            for t in range(300):
                if t % 50 == 0:
                    writer.reset({"camera": frames[t : t + 3], "pose": [t, 0]})
                obs = {"camera": frames[t + 1 : t + 4], "pose": [t + 1, 0]}
                writer.step([t, t], obs, t, t % 50 == 49, False, said="é" * t, flags=[t % 2] * 3)

    record(closing(here))
    line.pump(in_thread(record, line.far).done)
    assert_same(stored(line.buffer, n_step=2), stored(here, n_step=2))
    assert len(line.buffer) == 300
    used = (
        here.stats()["used_bytes"]
        - closing(create(frame_stack={"camera": 3})).stats()["used_bytes"]
    )
    assert line.sent <= 1.02 * (used + 318 * here._layout.stride)
    line.buffer.check()


def test_writers_wait_for_the_link_and_a_call_that_times_out_adds_nothing(link):
    line = link(numbers(10_000), 1 << 16)
    with pytest.raises(TimeoutError, match="the learner or the network is behind"):
        for count in range(10_000):
            line.far.add(count, timeout=0)
    waiting = blocked(line.far.extend, np.arange(count, 9000))
    line.pump(waiting.done)
    assert 0 < count < 2000 and line.buffer[:]["x"].tolist() == list(range(9000))


def test_a_stand_in_stays_small_under_large_values(link):
    line = link(ReplayBuffer.create({"blob": Field((), bytes)}, 1000), 1 << 20)
    blobs = [bytes([i]) * 100_000 for i in range(200)]
    line.pump(in_thread(lambda: [line.far.add(blob) for blob in blobs]).done)
    assert line.buffer[:]["blob"].tolist() == blobs
    assert line.far._segment.totals()["nbytes"] < 3 << 20


OPERATIONS = st.lists(
    st.tuples(
        st.sampled_from(
            [*["step"] * 6, "reset", "discard", "close", "rank", "episode", "turn", "two", "kill"]
        ),
        st.integers(0, 1),
        st.lists(st.booleans(), min_size=3, max_size=3),
    ),
    max_size=60,
)


FIRST = [True, False, False]
TWICE = [("step", 0, FIRST), *[("discard", 0, FIRST), ("step", 0, FIRST)] * 6]


class Script:
    """Two vector writers, whose observations never repeat."""

    def __init__(self, buffer, mode):
        self.buffer, self.mode, self.writers, self.next, self.ids = buffer, mode, {}, 0, []

    def fresh(self, count=3):
        self.next += count
        return np.arange(self.next - count, self.next)

    def do(self, operation, which, flags):
        if which not in self.writers:
            self.writers[which] = self.buffer.vector_writer(3, which == 1, autoreset_mode=self.mode)
            self.writers[which].reset(self.fresh())
        writer = self.writers[which]
        if operation == "step":
            ends = np.array(flags) & (self.next % 5 < 2)
            info = {"final_obs": self.fresh().astype(object)}
            self.ids += writer.step(
                [0] * 3, self.fresh(), [1] * 3, ends, [False] * 3, info
            ).tolist()
        elif operation == "reset":
            writer.reset(self.fresh(), flags)
        elif operation == "discard":
            return writer.discard(flags, ended=flags[0])
        elif operation == "close":
            self.writers.pop(which).close()
        elif operation == "rank":
            self.buffer.update_priorities(np.array(self.ids[-4:], np.int64), 1)
        elif operation == "episode":
            self.buffer.add_episode(self.fresh(), [0, 0], [1, 2], terminated=flags[0], priority=1)
        return None


@settings(max_examples=150)
@example(TWICE, "NextStep")
@example(TWICE, "SameStep")
@given(OPERATIONS, st.sampled_from(["NextStep", "SameStep"]))
def test_random_calls_leave_the_buffer_as_the_same_calls_do_here(operations, mode):
    with steps(alpha=1) as here, steps(alpha=1) as buffer, Link(buffer) as line:
        ours, theirs = Script(here, mode), Script(line.far, mode)
        for operation, which, flags in operations:
            assert theirs.do(operation, which, flags) == ours.do(operation, which, flags)
            if operation == "turn":
                line.turn() if flags[0] else line.fetch()
            if operation == "two":
                line.inbox._most_bytes = 200
                line.fetch_two(*flags[:2])
            if operation == "kill":
                line.restart_inbox() if which else line.restart_outbox()
        line.flush()
        assert_same(buffer.ids(), here.ids())
        assert_same(stored(buffer, n_step=3), stored(here, n_step=3))
        assert_same(buffer.priorities(buffer.ids()), here.priorities(here.ids()))
        assert_same(buffer.episode_table(), here.episode_table())
        assert buffer.collected == line.far.collected == here.collected
        figures = ("episodes", "episode_return", "episode_length")
        assert list(map(buffer.metrics().get, figures)) == list(map(here.metrics().get, figures))
        buffer.check()


def test_deferred_steps_are_drawn_once_they_have_a_priority(link):
    line = link(steps(alpha=1, eps=0))
    ids = walk(writer := line.far.writer(defer_priority=True), 0, 6)
    line.flush()
    with pytest.raises(EmptyError):
        line.buffer.sample(1)
    assert line.far.get(ids[:3], n_step=3)["next_obs"].tolist() == [3, 4, 5]
    assert line.far.update_priorities([*ids[:3], -1], [5, 6, 7, 8]) == 3
    line.flush()
    assert set(line.buffer.sample(100)["obs"].tolist()) == {0, 1, 2}
    writer.close()
    line.flush()
    assert line.buffer.priorities(line.buffer.ids()).tolist() == [5, 6, 7, 7, 7, 7]


def test_a_deferred_step_that_is_forgotten_gets_the_default_and_a_warning(link):
    line = link(steps(10_000, alpha=1), 1 << 16)
    walk(slow := line.far.writer(defer_priority=True), 0, 2)
    line.pump(in_thread(walk, line.far.writer(), 10, 3000).done)
    assert line.buffer.priorities(line.buffer.ids()[:2]).tolist() == [1, 1]
    assert "stand_in_bytes" in line.inbox.warning
    slow.step(2, 3, 1, True, False)  # its episode goes on, though the stand-in has none of it
    line.flush()
    assert line.buffer.get(line.buffer.ids()[:1], n_step=3)["next_obs"].tolist() == [3]


def test_an_episode_is_discarded_whole_long_after_its_start_has_left_the_stand_in(link):
    line = link(steps(10_000), 1 << 16)
    walk(writer := line.far.writer(), 0, 3, ends=True)
    line.pump(in_thread(walk, writer, 10, 3000).done)
    assert writer.discard() == 3000
    writer.step(0, 0, 0, False, False)
    walk(writer, 5000, 2, ends=True)
    line.flush()
    assert stored(line.buffer)["obs"].tolist() == [0, 1, 2, 5000, 5001]


def test_the_learner_removes_an_episode_that_is_still_being_written(link):
    line = link(steps())
    walk(writer := line.far.writer(), 0, 3)
    line.flush()
    assert line.buffer.remove(line.buffer.ids()[:1]) == 3
    line.restart_inbox()
    writer.step(3, 4, 1, False, False)
    walk(writer, 10, 2)
    line.flush()
    assert stored(line.buffer)["obs"].tolist() == [10, 11]


def test_a_dead_workers_episode_ends_as_truncated(link, start):
    line = link(steps(alpha=1))

    def collect():
        walk(writer := line.far.writer(defer_priority=True), 0, 3)
        os.kill(os.getpid(), signal.SIGSTOP)
        return writer

    os.waitpid((worker := start(collect)).pid, os.WUNTRACED)
    line.flush()
    assert line.buffer.episode_table()["finished"].tolist() == [False]
    worker.kill()
    dead(worker)
    line.flush()
    assert line.buffer.episode_table()["finished"].tolist() == [True]
    batch = line.buffer.sample(3, n_step=5, replace=False)
    assert batch["discount"].all() and set(batch["next_obs"].tolist()) == {3}


def test_ids_that_a_dead_writer_took_hold_nobody_up(link, start):
    line = link(numbers(1000))

    def take_ids_and_die():
        at = line.far._segment.header.body_at  # the cursor
        line.far._core.compare_swap(at, cursor := line.far._core.load(at), cursor + 100)
        die()

    line.far.add(1)
    dead(start(take_ids_and_die))
    line.far.add(2)
    line.flush()
    assert line.buffer[:]["x"].tolist() == [1, 2]


def test_a_limiter_holds_in_the_buffer_and_each_node_leads_by_its_tolerance(link, closing):
    limiter = RateLimiter(samples_per_insert=4, min_size=100, tolerance=400)
    lines = [link(buffer := numbers(10_000, limiter=limiter)), closing(Link(buffer, node=1))]
    written = sampled = 0
    for _ in range(12):
        for line in lines * 2:
            line.turn()
            with pytest.raises(TimeoutError):
                for _ in range(1000):
                    line.far.add(0, timeout=0)
                    written += 1
        assert abs((buffer.collected - 100) * 4 - sampled) <= 400
        assert written - buffer.collected <= 2 * 100
        sampled += buffer.sample(400, timeout=0).size
    assert buffer.collected > 1000
    for line in lines:
        line.flush(Stage.FINISHING)
    assert buffer.collected == written


def test_rows_wait_for_room_in_a_queue_and_come_before_their_workers_shutdown(link):
    line = link(SharedQueue.create(NUMBER, 8))
    line.far.extend(np.arange(20))
    line.far.shutdown()
    line.turn()
    assert len(line.buffer) == 8
    taking = in_thread(lambda: [x for b in line.buffer.loader(3) for x in b["x"].tolist()])
    line.pump(taking.done)
    assert taking.result(PATIENCE) == list(range(20))


def test_rows_that_were_acknowledged_before_a_shutdown_was_known_still_arrive(link):
    line = link(numbers(100, limiter=RateLimiter(1, 1, 1)))
    line.buffer.shutdown()
    line.far.extend(np.arange(10))
    line.flush()
    assert len(line.buffer) == 10
    with pytest.raises(ClosedError, match="shut down"):
        line.far.add(0)


@pytest.mark.parametrize("kind", [SharedQueue, ReplayBuffer])
def test_consumers_get_the_rows_that_are_on_their_way_before_they_hear_of_a_shutdown(link, kind):
    line = link(kind.create(NUMBER, 8 if kind is SharedQueue else 100))
    source = line.buffer if kind is SharedQueue else line.buffer.reader()
    line.far.extend(np.arange(20))
    line.buffer.shutdown()
    assert not source.take(4, partial=True).size
    first = blocked(source.take, 8)
    line.turn()
    taken = first.result(PATIENCE)["x"].tolist()
    for _ in range(2):
        line.turn()
        taken += source.take(8, timeout=PATIENCE)["x"].tolist()
    assert taken == list(range(20))
    with pytest.raises(ClosedError):
        source.take(1, partial=True)


def test_a_discard_is_refused_beside_a_log_and_one_that_was_too_early_to_know_is_done(
    link, tmp_path
):
    line = link(steps())
    walk(writer := line.far.writer(), 0, 3)
    with line.buffer.record(tmp_path / "steps.log"):
        assert writer.discard() == 3
        walk(writer, 10, 2)
        line.flush()
        with pytest.raises(ValueError, match="while a log is recorded"):
            writer.discard()
    assert stored(line.buffer)["obs"].tolist() == [10, 11] and "the log" in line.inbox.warning
    line.flush()
    assert writer.discard() == 2


def test_a_buffer_that_was_sized_to_its_dataset_refuses_rows_there_too(link, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.arange(4))
    with pytest.raises(ValueError, match="sized to its dataset"):
        link(ReplayBuffer.load(tmp_path / "rows.npz")).far.add(0)


def test_a_stand_in_gives_the_buffers_figures(link):
    line = link(numbers(10**6, 5))
    assert (line.far.capacity, len(line.far), line.far.fields) == (10**6, 5, line.buffer.fields)
    line.far.add(0)
    assert line.far.collected == 6
    line.buffer.add(0)
    line.flush()
    assert line.far.collected == len(line.far) == 7 and isinstance(line.far, ReplayBuffer)


def test_what_needs_the_whole_buffer_is_refused(link):
    far, queue = link(numbers(10)).far, link(SharedQueue.create(NUMBER, 4)).far
    ids = far.extend([1, 2])
    for call in (
        partial(far.sample, 1),
        partial(far.loader, 1),
        partial(far.update, ids, x=[0, 0]),
        partial(far.get, ids, count=True),
        partial(setattr, far, "limiter", None),
        lambda: far[0],
        lambda: Mixture([(far, 1)]).sample(1),
        far.clear,
        partial(queue.take, 1),
    ):
        with pytest.raises(TypeError, match="only on the learner's node"):
            call()


def test_an_id_means_no_row_at_the_other_end(link):
    line = link(numbers(10, 5))
    theirs = line.far.add(7)
    line.flush()
    with pytest.raises(ValueError, match="no row has had the id"):
        line.buffer.remove([theirs])
    with pytest.raises(KeyError):
        line.far.get([0])


def test_a_stand_in_has_no_name_and_is_found_while_anyone_has_it(closing):
    shared = Shared.of(closing(steps()), 0, 1 << 20)
    before = os.listdir("/dev/shm")
    with shared.create() as made, shared.find() as found:
        assert os.listdir("/dev/shm") == before and found.name == made.name
    with pytest.raises(FileNotFoundError):
        shared.find()


def test_weights_cross_once_for_each_version_and_keep_its_number(closing):
    weights = closing(SharedWeights.create({"w": np.zeros(3)}, version=7))
    far, copies = closing(Shared.of(weights, 0, 0).create()), []
    inbox = WeightsInbox(Copies(weights, lambda data: copies.append(data) or data))
    outbox = outbox_of(closing(another(far)))

    def turn():
        for _ in range(3):
            inbox.take(outbox.answer(*inbox.question(Stage.FLOWING)))

    turn()
    assert far.version == 7
    weights.publish({"w": np.ones(3)})
    weights.publish({"w": np.full(3, 2.0)})
    turn()
    assert far.read()["w"].tolist() == [2] * 3 and (far.pulled_version, len(copies)) == (9, 2)
    with pytest.raises(TypeError, match="only on the learner's node"):
        far.publish({"w": np.ones(3)})
    weights.shutdown()
    turn()
    with pytest.raises(ClosedError):
        far.wait(PATIENCE)
