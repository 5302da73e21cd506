"""After a caught Ctrl-C at any point of any call, every handle works and nothing has leaked."""

import contextlib
import os
import pickle
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from interrupting import at_every_point
from support import NUMBER, PATIENCE, eventually, exhaustive, numbers, path_of, python, slow

from shmreplay import (
    Collectors,
    Field,
    InferenceChannel,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
    WriterDiedError,
)

MODEL = {"a": np.zeros(2), "b": np.zeros(2)}


def resources():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


def leaves_nothing(call, check=lambda: None, prepare=lambda: None):
    prepare()
    call()  # so that imports and caches are done with
    check()
    before = resources()

    def afterwards():
        check()
        eventually(lambda: resources() == before)

    assert at_every_point(call, afterwards, prepare) > 2


MAKERS = {
    "rows": lambda name, folder: ReplayBuffer.create(NUMBER, 4, name=name),
    "episodes": lambda name, folder: TrajectoryBuffer.create(Field(), Field(), 4, name=name),
    "rollout": lambda name, folder: RolloutBuffer.create(Field(), Field(), 1, 1, name=name),
    "weights": lambda name, folder: SharedWeights.create(MODEL, name=name),
    "channel": lambda name, folder: InferenceChannel.create(NUMBER, NUMBER, 2, name=name),
    "file": lambda name, folder: ReplayBuffer.create(
        NUMBER, 4, name=name, path=folder / "new", exist_ok=True
    ),
    "open": lambda name, folder: ReplayBuffer.open(folder / "ring", name=name),
    "load": lambda name, folder: ReplayBuffer.load(folder / "a.h5", name=name),
    "config": lambda name, folder: ReplayBuffer.from_config(folder / "buffer.yaml"),
}
# These hold signals back throughout, and tests/failing interrupts them wherever they answer one.
LONG = ("config", "load", "open", "restore", "save")


@pytest.mark.parametrize(
    "maker",
    [key if key == "rows" else (exhaustive if key in LONG else slow)(key) for key in MAKERS],
)
def test_ctrl_c_leaks_nothing_while_making_and_closing(maker, name, tmp_path, closing):
    with numbers(4, 4, path=tmp_path / "ring") as saved:
        saved.save(tmp_path / "a.h5")
    text = f"name: {name}\ncapacity: 4\nfields: {{x: }}\nautosave: auto.h5\noverwrite: true"
    (tmp_path / "buffer.yaml").write_text(text)
    closing(contextlib.ExitStack()).callback(
        signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM)
    )

    def make():
        with MAKERS[maker](name, tmp_path):
            pass

    def check():
        assert not path_of(name).exists()

    leaves_nothing(make, check)


@pytest.mark.parametrize("way", ["attach", slow("exist_ok"), slow("pickle"), slow("dropped")])
def test_ctrl_c_leaks_nothing_while_joining_and_leaving(way, closing):
    buffer = closing(numbers(4))
    join = {
        "attach": lambda: ReplayBuffer.attach(buffer.name).close(),
        "exist_ok": lambda: ReplayBuffer.create(NUMBER, 4, name=buffer.name, exist_ok=True).close(),
        "pickle": lambda: pickle.loads(pickle.dumps(buffer)).close(),
        "dropped": lambda: ReplayBuffer.attach(buffer.name),
    }

    def check():
        assert buffer.stats()["handles"] == 1

    leaves_nothing(join[way], check)


def test_ctrl_c_leaks_nothing_while_unlinking(name):
    made = []

    def check():
        made.pop().close()
        numbers(4, name=name).close()

    leaves_nothing(lambda: made[0].unlink(), check, lambda: made.append(numbers(4, name=name)))


def hold(buffer):
    with buffer.view(4):
        pass


def record(buffer, folder):
    with buffer.record(folder / "run.log"):
        pass


def load_ahead(buffer):
    with buffer.loader(2, prefetch=1) as loader:
        next(loader)


ROW_CALLS = {
    "add": lambda buffer, folder: buffer.add((1, 1), range(2)),
    "extend": lambda buffer, folder: buffer.extend([(1, 1)] * 3, [(1, 1)] * 3, priority=2),
    "update": lambda buffer, folder: buffer.update(buffer[-2:].ids, b=[(1, 1)] * 2),
    "sample": lambda buffer, folder: buffer.update_priorities(
        buffer.sample(8, replace=False).ids, 1
    ),
    "mixture": lambda buffer, folder: Mixture([(buffer, 1)]).sample(2),
    "view": lambda buffer, folder: hold(buffer),
    "loader": lambda buffer, folder: load_ahead(buffer),
    "save": lambda buffer, folder: buffer.save(folder / "a.h5"),
    "restore": lambda buffer, folder: buffer.restore(folder / "a.h5"),
    "record": record,
}


@pytest.mark.parametrize("call", [exhaustive(key) if key in LONG else key for key in ROW_CALLS])
def test_ctrl_c_leaks_nothing_while_using_rows(call, closing, tmp_path):
    fields = {"a": Field(2), "b": Field(2, compress="lz4", ratio=1)}
    buffer = closing(ReplayBuffer.create(fields, 8, alpha=1, limiter=RateLimiter(1, 1, 1e9)))
    other = closing(ReplayBuffer.attach(buffer.name))
    buffer.extend(np.ones((8, 2)), np.ones((8, 2)))
    buffer.save(tmp_path / "a.h5")

    def check():
        for handle in buffer, other:
            ids = handle.extend(np.ones((8, 2)), np.ones((8, 2)), timeout=0)
            assert (np.diff(ids) == 1).all() and len(handle) == 8, "a slot is still taken"
            with handle.view(4, timeout=0):
                handle.sample(2, timeout=0)
        buffer.check()
        (tmp_path / "run.log").unlink(missing_ok=True)
        assert os.listdir(tmp_path) == ["a.h5"]
        assert call != "save" or len(ReplayBuffer.load(tmp_path / "a.h5")) == 8

    leaves_nothing(lambda: ROW_CALLS[call](buffer, tmp_path), check)


def test_taking_a_batch_from_a_loader(closing):
    loader = closing(closing(numbers(4, 4)).loader(2, prefetch=1))

    def check():
        taker = threading.Thread(target=lambda: (next(loader), next(loader)), daemon=True)
        taker.start()
        taker.join(5)
        assert not taker.is_alive(), "the loader has stopped sampling"

    leaves_nothing(lambda: next(loader), check)


def view_queue(queue):
    with queue.view(2):
        pass


QUEUE_CALLS = {
    "extend": lambda queue: queue.extend([(1, 1)] * 2),
    "take": lambda queue: queue.take(2),
    "view": view_queue,
}


@pytest.mark.parametrize("call", QUEUE_CALLS)
def test_ctrl_c_leaks_nothing_while_using_a_queue(call, closing):
    queue = closing(SharedQueue.create({"x": Field(2)}, 4))

    def check():
        queue.take(4, partial=True)
        queue.extend(np.ones((4, 2)), timeout=0)
        queue.take(4, timeout=0)
        queue.check()

    leaves_nothing(lambda: QUEUE_CALLS[call](queue), check, lambda: queue.extend(np.ones((2, 2))))


def test_a_reader_that_is_interrupted_while_it_waits_loses_nothing(closing):
    buffer = closing(TrajectoryBuffer.create(Field(2), Field(), 32, frame_stack=2))
    reader = buffer.reader()

    def wait():
        with contextlib.suppress(TimeoutError):
            reader.take(3, timeout=0)

    def check():
        assert reader.take(9, partial=True).size == 2

    leaves_nothing(wait, check, lambda: add_episode(buffer))


def play(buffer):
    with buffer.writer(defer_priority=True) as writer:
        writer.reset([0, 1])
        writer.step(0, [1, 2], 0, False, False)


def play_several(buffer):
    envs = SimpleNamespace(num_envs=2, autoreset_mode="SameStep")
    with buffer.vector_writer(envs, defer_priority=True) as writer:
        writer.reset([[0, 1]] * 2)
        writer.step([0, 0], [[1, 2]] * 2, [0, 0], [1, 0], [0, 0], {"final_obs": [[1, 2]] * 2})


def add_episode(buffer):
    buffer.add_episode([[0, 1], [1, 2], [2, 3]], [0, 0], [0, 0], terminated=True)


@pytest.mark.parametrize("call", [play, play_several, add_episode])
def test_ctrl_c_leaks_nothing_while_writing_episodes(call, closing):
    buffer = closing(TrajectoryBuffer.create(Field(2), Field(), 32, frame_stack=2, alpha=1))

    def check():
        """No episode is left open, and no step deferred."""
        drawn = buffer.sample(32, n_step=9, replace=False, partial=True)
        assert drawn.size == len(buffer)
        buffer.check()

    leaves_nothing(lambda: call(buffer), check, buffer.clear)


@pytest.mark.parametrize("call", ["publish", "pull"])
def test_ctrl_c_leaks_nothing_while_sharing_weights(call, closing):
    weights, mine = closing(SharedWeights.create(MODEL)), {key: np.zeros(2) for key in MODEL}
    other = closing(SharedWeights.attach(weights.name))

    def publish(handle=weights):
        handle.publish(dict.fromkeys(MODEL, np.full(2, float(handle.version))), timeout=0)

    def check():
        assert (mine["a"] == mine["b"]).all()
        for handle in (other, weights) * 2:
            publish(handle)

    leaves_nothing(publish if call == "publish" else lambda: weights.pull(mine), check)


def test_ctrl_c_leaks_nothing_while_filling_a_rollout(closing):
    rollout, ones = closing(RolloutBuffer.create(Field(), Field(), 2, 1)), np.ones(2)

    def fill():
        with rollout.writer([0, 1], "Disabled") as writer:
            writer.add(ones, ones, ones, ones, 0 * ones, value=ones, log_prob=ones)
            writer.finish(ones)
        rollout.wait_full(timeout=0)

    def check():
        assert len(rollout) in (0, 2)
        with contextlib.suppress(WriterDiedError, TimeoutError):
            rollout.wait_full(timeout=0)
        rollout.reset()
        fill()

    leaves_nothing(fill, check, rollout.reset)


def join_briefly(collectors):
    with contextlib.suppress(TimeoutError):
        collectors.join(timeout=0.001)


@pytest.mark.parametrize("call", [join_briefly, slow(Collectors.reports), slow(Collectors.stop)])
def test_collectors_can_still_be_stopped(call):
    made = []

    def start():
        made.append(Collectors(lambda worker: time.sleep(100), 1, start_method="fork"))

    def check():
        stopper = threading.Thread(target=made[0].stop, daemon=True)
        stopper.start()
        stopper.join(5)
        assert not stopper.is_alive() and not made.pop().pids

    leaves_nothing(lambda: call(made[0]), check, start)


@pytest.mark.parametrize("call", ["attach", "view", "wait_full", "add_episode"])
def test_a_call_that_holds_signals_back_still_answers_them_while_it_waits(call, name, closing):
    limiter = RateLimiter(1, 1, 1)
    episodes = closing(TrajectoryBuffer.create(Field(), Field(), 9, limiter=limiter))
    for _ in range(2):
        episodes.add_episode([0, 1], [0], [0], terminated=True)
    calls = {
        "attach": lambda: ReplayBuffer.attach(name, timeout=PATIENCE),
        "view": closing(numbers(4, limiter=limiter)).view(1, timeout=PATIENCE).__enter__,
        "wait_full": lambda: closing(RolloutBuffer.create(Field(), Field(), 1, 1)).wait_full(
            PATIENCE
        ),
        "add_episode": lambda: episodes.add_episode(
            [0, 1], [0], [0], terminated=True, timeout=PATIENCE
        ),
    }
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        calls[call]()
    assert time.monotonic() - start < PATIENCE / 2
    assert signal.signal(signal.SIGUSR1, handler) is signal.default_int_handler


def test_a_handler_that_c_code_has_chained_stays():
    code = """
        import faulthandler, signal, shmreplay
        signal.signal(signal.SIGUSR1, lambda *_: print("ours"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 4).close()
        signal.raise_signal(signal.SIGUSR1)
    """
    result = python(code)
    assert result.stdout == "ours\n" and "most recent call first" in result.stderr


def test_ctrl_c_leaks_nothing_while_using_a_channel(closing):
    channel = closing(InferenceChannel.create(NUMBER, NUMBER, 2, servers=1))

    def call(first=0):
        with channel.client(2) as client, channel.requests(timeout=0) as requests:
            client.submit([first, first + 1])
            (request := next(requests)).reply(-request["x"])
            assert client.result(0)["x"].tolist() == [-first, -first - 1]

    leaves_nothing(call, lambda: call(5))


@pytest.mark.slow
def test_going_through_an_epoch_with_other_ranks(closing):
    buffer = closing(numbers(4, 4))

    def call():
        with buffer.epoch(1, seed=0, world_size=2) as epoch:
            next(epoch)

    leaves_nothing(call)


@pytest.mark.parametrize("kind", ["list", "tensor"])
def test_no_interrupt_is_lost_while_the_core_converts_a_value(kind):
    code = """
        import contextlib, signal, sys, time
        from shmreplay import Field, ReplayBuffer
        value, mode = [1.0] * 500, contextlib.nullcontext()
        if sys.argv[1] == "tensor":
            import torch
            value, mode = torch.ones(500), torch.device("cpu")  # which runs Python for each call
        buffer, caught = ReplayBuffer.create({"x": Field(500)}, 8), 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with mode:
            for _ in range(50):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        buffer.add(value)
                    time.sleep(0.05)
                except KeyboardInterrupt:
                    caught += 1
        print(caught)
    """
    assert python(code, kind).stdout == "50\n"


def test_an_interrupt_that_comes_during_a_write_counts_its_rows(closing):
    buffer, rows = closing(numbers(2_000_000, 0)), np.zeros(2_000_000, np.int64)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            for _ in range(100):
                buffer.extend(rows)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0), signal.signal(signal.SIGVTALRM, handler)
    assert caught.value.stored == len(buffer) == len(rows)


def test_a_life_that_is_lost_at_an_interrupt_still_starts_the_next(closing):
    buffer = closing(TrajectoryBuffer.create(Field(1), Field(), 16))
    envs = SimpleNamespace(num_envs=1, autoreset_mode="NextStep", ale=None)
    writer = closing(buffer.vector_writer(envs))

    def step(n, ends=False):
        info = {"frame_number": np.array([n]), "episode_frame_number": np.array([n])}
        writer.step([0], [[n]], [0], [ends], [False], info)

    def prepare():
        buffer.clear(), writer.reset([[0]]), step(1)

    def go_on():
        if len(buffer) == 1:
            step(2, True)
        step(3)
        assert buffer.reader(start="oldest").take(9, partial=True)["obs"].tolist() == [
            [0],
            [1],
            [2],
        ]

    assert at_every_point(lambda: step(2, True), go_on, prepare) > 10
