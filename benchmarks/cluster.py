"""Two Ray nodes on one machine: collectors on the other node, and `ShardedBuffer`."""

import contextlib
import os
import statistics
import time
import timeit
from pathlib import Path

import numpy as np

from shmreplay import Field, ReplayBuffer, SharedWeights, TrajectoryBuffer
from shmreplay.ray import Collectors

from . import rivals
from .measure import FLOOR, OURS, Row, race
from .rivals.serving import ADD
from .workloads import KEYWORDS, VECTOR, NumpyBuffer, breakout

HERE, THERE = {"here": 1}, {"there": 1}
ROUNDS, SECONDS, ENVS = 5, 1.5, 16
WHOLE = Field((), "int64")


@contextlib.contextmanager
def two_nodes():
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 3 * 10**8, "node_ip_address": "127.0.0.1"}
    head = {**node, "include_dashboard": False, "resources": {"here": 9}}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    try:
        ray.init(nodes.address, runtime_env={"env_vars": {"PYTHONPATH": os.getcwd()}})
        nodes.add_node(**node, resources={"there": 9})
        yield ray
    finally:
        ray.shutdown()
        nodes.shutdown()


class BareStore:
    """Copies each block into a private ring."""

    def __init__(self, row_bytes, capacity):
        self.ring, self.rows = np.ones((capacity, row_bytes), np.uint8), 0

    def extend(self, block):
        start = min(self.rows % len(self.ring), len(self.ring) - len(block))
        self.ring[start : start + len(block)] = block
        self.rows += len(block)


def send_blocks(store, rows, row_bytes):
    """Returns the rows a second, with two blocks on their way at a time."""
    import ray

    block, calls, start = np.ones((rows, row_bytes), np.uint8), [], time.monotonic()
    while time.monotonic() < start + SECONDS:
        calls.append(store.extend.remote(block))
        ray.get(calls[-3:-2])
    ray.get(calls)
    return len(calls) * rows / (time.monotonic() - start)


def extend_for_ever(worker, buffer):
    rows = VECTOR.rows(4096)
    while True:
        buffer.extend(**rows)


def step_for_ever(worker, buffer, stacks):
    obs = [np.repeat(stack[None], ENVS, 0) for stack in stacks]
    writer = buffer.vector_writer(ENVS, autoreset_mode="Disabled")
    actions, rewards, flags = np.zeros(ENVS, int), np.zeros(ENVS), np.zeros(ENVS, bool)
    while True:
        writer.reset(obs[0])
        for each in obs[1:]:
            writer.step(actions, each, rewards, flags, flags)


def rate_of(function, buffer, *rest):
    with Collectors(function, 1, args=(buffer, *rest), resources=THERE):
        time.sleep(1)
        start, before = time.monotonic(), buffer.collected
        time.sleep(SECONDS)
        return (buffer.collected - before) / (time.monotonic() - start)


def beside_a_bare_actor(ray, name, row_bytes, function, buffer, *rest):
    """The bare actor has the best of three sizes of block."""
    store = ray.remote(BareStore).options(resources=HERE).remote(row_bytes, buffer.capacity)
    send, rates = ray.remote(send_blocks).options(resources=THERE), ([], [], [], [])
    for _ in range(ROUNDS):
        rates[0].append(rate_of(function, buffer, *rest))
        for nbytes, its in zip((1 << 20, 4 << 20, 8 << 20), rates[1:], strict=True):
            its.append(ray.get(send.remote(store, nbytes // row_bytes, row_bytes)))
    ours, *bare = map(statistics.median, rates)
    return Row(name, {OURS: ours, FLOOR: max(bare)}).compared_with("A bare actor")


def time_calls(worker, rows, steps):
    """In bursts that the link can take, so that no call waits."""
    writer, row = steps.writer(), VECTOR.row()
    writer.reset(row["obs"])
    names = {"rows": rows, "writer": writer, **row}
    calls = f"rows.add({KEYWORDS})", "writer.step(action, obs, reward, False, False)"
    timers = [timeit.Timer(call, globals=names) for call in calls]
    for _ in range(100):
        time.sleep(0.01)
        worker.report(times=[timer.timeit(1000) * 1e3 for timer in timers])


def calls_of_a_worker(rows):
    times = {OURS: [], FLOOR: []}
    with TrajectoryBuffer.create(Field(17), Field(6), 10**6) as steps:
        for _ in range(ROUNDS):
            for key, where in (OURS, THERE), (FLOOR, HERE):
                with Collectors(time_calls, 1, args=(rows, steps), resources=where) as workers:
                    workers.join()
                    times[key] += [report["times"] for report in workers.reports()]
    for column, call in enumerate(("add", "writer.step")):
        values = {key: float(np.median(each, 0)[column]) for key, each in times.items()}
        yield Row(f"A worker's {call} (µs)", values).compared_with("On the learner's node")


def add_steadily(worker, buffer):
    """50,000 rows a second."""
    rows = VECTOR.rows(100)
    while True:
        buffer.extend(**rows)
        time.sleep(0.002)


def sampling(buffer):
    times = {OURS: [], FLOOR: []}
    for _ in range(ROUNDS):
        for key, where in (OURS, THERE), (FLOOR, HERE):
            with Collectors(add_steadily, 1, args=(buffer,), resources=where):
                time.sleep(1)
                times[key].append(race({key: "buffer.sample(256)"}, 30, buffer=buffer)[key])
    values = {key: statistics.median(each) for key, each in times.items()}
    return Row("The learner's sample(256) (µs)", values).compared_with("With a local collector")


def on_the_wire():
    """Everything that crosses loopback counts, Ray's own calls too."""
    line = next(x for x in Path("/proc/net/dev").read_text().splitlines() if " lo:" in x)
    return int(line.split(":")[1].split()[0])


def record_on_a_sign(worker, buffer, sign, obs, episodes):
    sign.read(), sign.wait()
    for _ in range(episodes):
        buffer.add_episode(
            obs, np.zeros(len(obs) - 1, int), np.zeros(len(obs) - 1), terminated=True
        )


def bytes_sent(name, field, obs, episodes, **options):
    steps = episodes * (len(obs) - 1)
    with (
        TrajectoryBuffer.create(field, WHOLE, steps + 4 * episodes, **options) as buffer,
        SharedWeights.create({"go": 0}) as sign,
        Collectors(record_on_a_sign, 1, args=(buffer, sign, obs, episodes), resources=THERE) as one,
    ):
        time.sleep(1)
        before = on_the_wire()
        sign.publish({"go": 1})
        one.join()
        values = {OURS: on_the_wire() - before, FLOOR: buffer.stats()["used_bytes"]}
    values = {key: nbytes / steps for key, nbytes in values.items()}
    return Row(f"Bytes sent for a step: {name}", values).compared_with("Stored")


def pull_once(worker, weights):
    weights.read(), weights.wait()


def weights_sent(nbytes=50 * 10**6):
    model = {"w": np.ones(nbytes, np.uint8)}
    with (
        SharedWeights.create(model) as weights,
        Collectors(pull_once, 4, args=(weights,), resources=THERE) as workers,
    ):
        time.sleep(2)
        before = on_the_wire()
        weights.publish(model)
        workers.join()
        values = {OURS: (on_the_wire() - before) / 1e6, FLOOR: nbytes / 1e6}
    return Row("Weights sent to 4 workers on a node (MB)", values).compared_with("One copy")


def step_at_30_hz(worker, buffer):
    (writer := buffer.writer()).reset(0)
    for _ in range(300):
        time.sleep(1 / 30)
        writer.step(0, time.monotonic_ns(), 0, False, False)


def delay():
    medians = {}
    for key, where in (OURS, THERE), (FLOOR, HERE):
        with (
            TrajectoryBuffer.create(WHOLE, WHOLE, 1000) as buffer,
            Collectors(step_at_30_hz, 1, args=(buffer,), resources=where),
        ):
            delays = []
            for count in range(1, 301):
                buffer.wait_for(count, timeout=60)
                written_at = buffer.sample(1, newest=1)["next_obs"][0]
                delays.append((time.monotonic_ns() - written_at) / 1e6)
        medians[key] = statistics.median(delays)
    row = Row("From a step at 30 Hz until it is drawn (ms)", medians)
    return row.compared_with("With a local collector")


def cluster():
    """Collectors on the other of two Ray nodes, on this machine's loopback"""
    from .rivals import robot

    stacks, atari = breakout(120), Field((4, 84, 84), "uint8")
    with two_nodes() as ray, VECTOR.ours() as rows:
        row_bytes = sum(array.nbytes for array in VECTOR.rows(1).values())
        yield (
            row := beside_a_bare_actor(
                ray, "Vector rows a second", row_bytes, extend_for_ever, rows
            )
        )
        with rivals.running({"Reverb": "reverb"}) as (turns, _):
            for microseconds in race(turns.get(ADD, {}), round_seconds=0.3).values():
                values = {OURS: row.values[OURS], FLOOR: 1e6 / microseconds}
                yield Row("The same", values).compared_with("Reverb's client")
        with TrajectoryBuffer.create(atari, WHOLE, 100_000, frame_stack=4) as steps:
            given = step_for_ever, steps, stacks
            yield beside_a_bare_actor(ray, "Atari steps a second", 84 * 84, *given)
        yield from calls_of_a_worker(rows)
        yield sampling(rows)
        yield bytes_sent("Atari's stacks", atari, stacks, 200, frame_stack=4)
        packed = Field(atari.shape, "uint8", compress="lz4")
        yield bytes_sent("with LZ4", packed, stacks, 2000, frame_stack=4)
        views = robot.filmed(0, 101)[robot.CAMERAS[0]]
        yield bytes_sent("a JPEG", Field(views.shape[1:], "uint8", compress="jpeg"), views, 100)
        yield weights_sent()
        yield delay()


def shards():
    """Ray: two nodes on this machine's loopback (µs a call)"""
    with two_nodes() as ray:
        from shmreplay.ray import ShardedBuffer

        actor = (
            ray.remote(NumpyBuffer).options(resources=THERE).remote(VECTOR.fields, VECTOR.capacity)
        )
        ray.get(actor.extend.remote(**VECTOR.rows(VECTOR.capacity // 10)))
        with ShardedBuffer.create(
            VECTOR.fields, VECTOR.capacity // 2, name=f"bench-{os.getpid()}"
        ) as ours:
            for number in range(2):
                VECTOR.fill(ReplayBuffer.attach(f"bench-{os.getpid()}.{number}").extend)
            names = {"ours": ours, "local": ours.local(), "actor": actor, "get": ray.get}
            # The actor's adds are sent a hundred at a time, without waiting for each.
            calls = {
                OURS: f"for _ in range(100): local.add({KEYWORDS})",
                "one actor": f"get([actor.add.remote({KEYWORDS}) for _ in range(100)])",
            }
            times = race(calls, **names, **VECTOR.row())
            yield Row("add", {key: us / 100 for key, us in times.items()}).faster("one actor")
            times = race(
                {OURS: "ours.sample(256)", "one actor": "get(actor.sample.remote(256))"},
                rounds=45,
                **names,
            )
            yield Row("sample(256)", times).faster("one actor")
