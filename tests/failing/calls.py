"""Every public call: a case for each that changes shared state or a file, and a list of the rest.

A case sets a world up, and returns the call to make in it.
"""

import contextlib
import functools
import os
from typing import NamedTuple

import numpy as np
from world import LARGE, World

from shmreplay import (
    Field,
    InferenceChannel,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
    load_state,
)
from shmreplay._ring.steps import DROPPING


class Case(NamedTuple):
    calls: tuple[str, ...]
    set_up: object
    has_fields: bool  # whether the kinds of field matter to it
    may_stop: bool  # after some rows, which its error counts
    only: tuple[str, ...] | None  # the failures that apply, if not all do

    @property
    def counts_rows(self):
        """Whether each of its errors must have `stored`."""
        kind, _, name = self.calls[0].rpartition(".")
        writes = name in ("add", "extend", "update", "restore", "add_episode", "step")
        return writes and kind.startswith(("Replay", "Traject", "SharedQ", "Episode", "Vector"))


CASES = {}


def case(*calls, has_fields=True, may_stop=False, only=None):
    def note(set_up):
        CASES[set_up.__name__] = Case(calls, set_up, has_fields, may_stop, only)
        return set_up

    return note


def of_both_buffers(*calls, **options):
    """The case gets a function that makes its buffer."""

    def note(set_up):
        for kind, make in ("ReplayBuffer", "rows"), ("TrajectoryBuffer", "episodes"):

            def of_one(world, make=make):
                return set_up(world, getattr(world, make))

            of_one.__name__ = f"{set_up.__name__}_{make}"
            case(*(f"{kind}.{call}" for call in calls), **options)(of_one)

    return note


def each(kinds, *calls):
    return [f"{kind}.{call}" for kind in kinds.split() for call in calls]


# Writing


@case("ReplayBuffer.add")
def add(world):
    return functools.partial(world.rows().add, **world.given_one(LARGE), priority=9)


@case("ReplayBuffer.extend", may_stop=True)
def extend(world):
    return functools.partial(
        world.rows().extend, **world.given(7, LARGE, LARGE), priority=[7, 8, 9]
    )


@case("ReplayBuffer.update")
def update(world):
    return functools.partial(world.rows().update, [1, 2, 4], **world.given(7, LARGE, LARGE))


@case("TrajectoryBuffer.update")
def update_steps(world):
    return functools.partial(
        world.episodes().update, [1, 2, 5], action=world.given(7, LARGE, LARGE)
    )


@of_both_buffers("update_priorities", has_fields=False)
def update_priorities(world, make):
    return functools.partial(make().update_priorities, [1, 2], world.spoiled([7, 8]))


@case("Mixture.update_priorities", has_fields=False)
def update_a_mixtures_priorities(world):
    mixture = Mixture([(world.rows(), 0.5), (world.rows(), 0.5)])
    return functools.partial(mixture.update_priorities, mixture.sample(4), world.spoiled([7] * 4))


@of_both_buffers("remove")
def remove(world, make):
    return functools.partial(make().remove, world.spoiled([1, 2, 5]))


@case("Writer.discard", has_fields=False)
def discard(world):
    buffer = world.watch(TrajectoryBuffer.create(Field(), Field(), 8, alpha=1))
    (writer := world.enter_context(buffer.writer())).reset(0)
    writer.step(0, 1, 0, False, False)
    world.looks["dropping"] = writer._chains.state[:, DROPPING].tolist
    return writer.discard


@case("VectorWriter.discard", has_fields=False)
def discard_some(world):
    buffer = world.watch(TrajectoryBuffer.create(Field(), Field(), 8, alpha=1))
    (writer := world.enter_context(buffer.vector_writer(2, autoreset_mode="NextStep"))).reset(
        [0, 0]
    )
    writer.step([0, 0], [1, 1], [0, 0], [False, False], [False, False])
    world.looks["dropping"] = writer._chains.state[:, DROPPING].tolist
    return functools.partial(writer.discard, world.spoiled([False, True]))


@of_both_buffers("clear")
def clear(world, make):
    return make().clear


@of_both_buffers("limiter", has_fields=False)
def set_the_limiter(world, make):
    buffer = make()
    world.looks["limiter"] = lambda: buffer.limiter
    return functools.partial(setattr, buffer, "limiter", RateLimiter(1, 1, 100))


@case("TrajectoryBuffer.add_episode")
def add_episode(world):
    obs, action = world.values(7, 8, LARGE), world.given(9, LARGE)
    return functools.partial(world.episodes().add_episode, obs, action, [1, 1], terminated=True)


@case("Writer.reset")
def start_an_episode(world):
    writer = world.enter_context(world.episodes().writer())
    return functools.partial(writer.reset, world.given_one(LARGE))


@case("Writer.step")
def step(world):
    writer, obs = world.enter_context(world.episodes().writer()), world.values(7, LARGE)
    writer.reset({name: column[0] for name, column in obs.items()})
    next_obs = {name: column[1] for name, column in obs.items()}
    return functools.partial(writer.step, world.given_one(LARGE), next_obs, 1, False, False)


@case("VectorWriter.reset")
def start_episodes(world):
    writer = world.enter_context(world.episodes().vector_writer(3, autoreset_mode="NextStep"))
    return functools.partial(writer.reset, world.given(7, LARGE, LARGE))


@case("VectorWriter.step")
def vector_step(world):
    writer = world.enter_context(world.episodes().vector_writer(2, autoreset_mode="SameStep"))
    writer.reset(world.values(7, 8))
    final = {name: column[0] for name, column in world.values(LARGE).items()}
    results = world.values(9, LARGE), [1, 1], [False, True], [False, False]
    info = {"final_obs": np.array([None, final])}
    return functools.partial(writer.step, world.given(9, LARGE), *results, info)


@case("VectorWriter.step", has_fields=False)
def vector_step_of_stacks(world):
    buffer = world.watch(TrajectoryBuffer.create(Field(2), Field(), 8, frame_stack=2))
    writer = world.enter_context(buffer.vector_writer(2, autoreset_mode="NextStep"))
    writer.reset([[0, 1], [0, 1]])
    writer.step([0, 0], [[1, 2], [1, 2]], [1, 1], [False, True], [False, False])
    results = [[2, 3], [7, 8]], [1, 1], [False, False], world.spoiled([False, False])
    return functools.partial(writer.step, [0, 0], *results)


def _open_episodes(world, buffer):
    world.looks["open"] = lambda: buffer.get(range(99), n_step=2, partial=True).ids.tolist()


@case(
    *each("TrajectoryBuffer", "writer", "vector_writer"),
    *each("Writer VectorWriter", "close"),
    has_fields=False,
)
def open_and_close_writers(world):
    buffer = world.watch(TrajectoryBuffer.create(Field(), Field(), 8, alpha=1))
    writer = world.enter_context(buffer.writer(defer_priority=True))
    writer.reset(0), writer.step(0, 1, 0, False, False)
    _open_episodes(world, buffer)

    def call():
        buffer.writer(defer_priority=True).close()
        buffer.vector_writer(2, True, autoreset_mode="NextStep").close()
        writer.close()

    return call


# Reading that others can see: it counts for the rate limiter, holds rows, or joins other ranks


def _counted(world, buffer):
    world.looks["sampled"] = lambda: buffer.stats()["sampled"]
    return buffer


@of_both_buffers("sample")
def sample(world, make):
    return functools.partial(_counted(world, make()).sample, 3, replace=False)


@case(*each("Selection", "sample", "refresh"), has_fields=False)
def sample_a_selection(world):
    """After a failure it must come to the same rows, with the same odds."""
    buffer = _counted(world, world.episodes())
    selection = buffer.select(
        lambda rows: rows.step < rows.episode_length - 1, balance="terminated", half_life=9
    )

    def require_the_same_rows():
        batch = selection.sample(9, n_step=2, replace=False, partial=True)
        assert sorted(batch.ids) == [1, 2, 5, 6] and np.isclose(batch.probabilities.sum(), 1)

    def call():
        selection.refresh()
        selection.sample(3, n_step=2, replace=False)

    world.callback(require_the_same_rows)
    return call


@case("TrajectoryBuffer.sample_sequences", has_fields=False)
def sample_sequences(world):
    return functools.partial(_counted(world, world.episodes()).sample_sequences, 2, 2)


@case("TrajectoryBuffer.sample_pairs", has_fields=False)
def sample_pairs(world):
    return functools.partial(_counted(world, world.episodes()).sample_pairs, 2, 1, 2)


@case("ReplayBuffer.draw", has_fields=False)
def draw(world):
    return functools.partial(_counted(world, world.rows()).draw, 2)


@case("ReplayBuffer.view", has_fields=False)
def view(world):
    buffer = world.rows()
    world.looks["free"] = lambda: buffer.update(range(6), timeout=0, **world.values(*range(6)))

    def call():
        with buffer.view(2), buffer.view(1, spread=True):
            pass

    return call


@of_both_buffers("epoch", has_fields=False)
def join_an_epoch(world, make):
    """A rank whose call has failed gets the same list when it asks again."""
    buffer = make()
    world.enter_context(buffer.epoch(1, seed=0, world_size=2))
    buffer.clear()

    def call():
        epoch = buffer.epoch(1, seed=0, rank=1, world_size=2)
        world.got = epoch._batches.count  # with no call, in which Ctrl-C could land
        world.epoch = epoch

    world.callback(lambda: hasattr(world, "epoch") and world.epoch.close())
    return call


@case(*each("Epoch Loader", "__next__"), has_fields=False, only=("Ctrl-C",))
def take_from_an_epoch(world):
    epoch = world.enter_context(world.rows().epoch(2, seed=0, world_size=2, workers=2))
    next(epoch)

    def call():
        for world.got in epoch:
            break

    return call


# These are written as users write them. A `partial` or `**` would let Ctrl-C in before the `=`.


@case("Reader.take")
def take_from_a_reader(world):
    reader = world.rows().reader("oldest")

    def call():
        world.got = reader.take(4, timeout=0)

    return call


@case("EpisodeReader.take")
def take_from_a_reader_of_steps(world):
    reader = world.episodes().reader("oldest")

    def call():
        world.got = reader.take(4, n_step=2, timeout=0)

    return call


# Queues


@case("SharedQueue.add")
def append(world):
    return functools.partial(world.queue().add, number=5, **world.given_one(LARGE), timeout=0)


@case("SharedQueue.extend", may_stop=True)
def append_several(world):
    values = world.given(7, LARGE, LARGE)
    return functools.partial(world.queue().extend, number=[5, 6, 7], **values, timeout=0)


@case("SharedQueue.take")
def take(world):
    queue = _counted(world, world.queue())

    def call():
        world.got = queue.take(3, device="cpu")

    return call


@case("SharedQueue.take")
def take_by_minimum(world):
    queue = world.queue()

    def call():
        world.got = queue.take(2, minimum={"number": 2})

    return call


@case("SharedQueue.take", has_fields=False)
def take_into_a_batch(world):
    out = (queue := world.queue()).take(2, fields=["number"])
    out["number"].flags.writeable = not world.spoiled([None])[0]

    def call():
        world.got = queue.take(2, fields=["number"], out=out)

    return call


def _beside_rivals(world):
    """Its consumer reserves rows, and so puts them back at the queue's end."""
    queue = world.queue()
    for _ in range(3):
        queue._consumer.note_loss()
    in_order = world.looks["rows 1"]
    world.looks["rows 1"] = lambda: sorted(in_order())
    return queue


@case("SharedQueue.take")
def take_beside_rivals(world):
    queue = _beside_rivals(world)

    def call():
        world.got = queue.take(5)

    return call


@case("SharedQueue.view", has_fields=False)
def view_a_queue(world):
    queue = world.queue()

    def call():
        with queue.view(3, fields=["number"]) as world.got:
            pass

    return call


@case("SharedQueue.loader", *each("Loader", "close"))
def load_from_a_queue(world):
    queue = world.queue()

    def call():
        with queue.loader(2) as batches:
            for world.got in batches:
                break

    return call


# Files


@of_both_buffers("save")
def save(world, make):
    buffer, file = make(), world.folder / "a.h5"
    buffer.save(file)
    buffer.update([1], **world.values(7) if type(buffer) is ReplayBuffer else {"reward": [7]})
    return functools.partial(buffer.save, file)


def _learner(world, number):
    """Arrays, a plain number, and an object that loads itself."""

    class Tally:
        def state_dict(self):
            return {"counts": self.counts}

        def load_state_dict(self, state):
            self.counts = state["counts"]

    (tally := Tally()).counts = np.full(3, number)
    return {"tally": tally, "updates": number, "weights": world.spoiled([np.full(9999, number)])}


def _numbers_in(state):
    tally = state["tally"] if type(state["tally"]) is dict else state["tally"].state_dict()
    return tally["counts"].tolist(), state["updates"], str(state["weights"])[:9]


@case("ReplayBuffer.save", has_fields=False)
def save_with_a_state(world):
    buffer, file = world.rows(), world.folder / "a.h5"
    buffer.save(file, state={"tally": {"counts": np.ones(3)}, "updates": 1, "weights": []})
    buffer.update([1], **world.values(7))
    world.looks["state"] = lambda: _numbers_in(load_state(file))
    return functools.partial(buffer.save, file, state=_learner(world, 2))


@case("load_state", has_fields=False, only=("an allocation", "no descriptor", "Ctrl-C"))
def load_a_state(world):
    world.rows().save(file := world.folder / "a.h5", state=_learner(world, 1))
    learner = _learner(world, 2)
    world.looks["state"] = lambda: (_numbers_in(learner), learner["weights"][0][0])
    return functools.partial(load_state, file, into=learner)


@functools.cache
def _saved(kinds, make):
    """With a large row last, in a block of its own."""
    with World(kinds) as world:
        buffer = getattr(world, make)()
        if type(buffer) is ReplayBuffer:
            buffer.add(**world.given_one(LARGE))
        else:
            buffer.add_episode(world.values(7, LARGE), world.values(8), [1], terminated=True)
        buffer.save(file := world.folder / "a.h5")
        return type(buffer), file.read_bytes()


def _checkpoint(world, make):
    kind, data = _saved(tuple(world.kinds), make.__name__)
    (file := world.folder / "a.h5").write_bytes(data)
    return kind, file


@of_both_buffers("restore")
def restore(world, make):
    return functools.partial(make().restore, _checkpoint(world, make)[1])


def _abandon(world):
    """Leaves rows under the world's name."""
    with ReplayBuffer.create({"old": Field()}, 2, name=world.name, persist=True) as old:
        old.extend([1, 2])


def _kept(world, make, *arguments, **options):
    """What a call that fails has made must go, so the one that succeeds keeps its handle."""

    def call():
        world.handle = make(*arguments, **options)

    def close():
        with contextlib.suppress(AttributeError, MemoryError, OSError):  # what a log's thread met
            world.handle.close()

    world.callback(close)
    return call


@of_both_buffers("load")
def load_over_old_rows(world, make):
    _abandon(world)
    kind, file = _checkpoint(world, make)
    return _kept(world, kind.load, file, name=world.name, persist=True, overwrite=True)


@case("ReplayBuffer.load", has_fields=False)
def load_over_a_file(world):
    kind, file = _checkpoint(world, world.rows)
    with kind.create({"old": Field()}, 2, path=(ring := world.folder / "ring")) as old:
        old.extend([1, 2])
    return _kept(world, kind.load, file, path=ring, overwrite=True)


@case("ReplayBuffer.load", has_fields=False)
def load_a_dataset(world):
    np.savez(file := world.folder / "a.npz", x=np.arange(5))
    return _kept(world, ReplayBuffer.load, file, name=world.name)


@of_both_buffers("open", has_fields=False)
def open_a_file(world, make):
    kind, file = _checkpoint(world, make)
    kind.load(file, path=(ring := world.folder / "ring")).close()
    return _kept(world, kind.open, ring)


@case("TrajectoryBuffer.from_config", has_fields=False)
def resume_from_a_config(world):
    _abandon(world)
    kind, _ = _checkpoint(world, world.episodes)
    text = f"name: {world.name}\nload: a.h5\npersist: true\noverwrite: true\n"
    (world.folder / "buffer.yaml").write_text(text)
    return _kept(world, kind.from_config, world.folder / "buffer.yaml")


@case("ReplayBuffer.from_config", has_fields=False)
def record_from_a_config(world):
    text = f"name: {world.name}\nfields: {{x: }}\ncapacity: 4\nrecord: run.log\n"
    (world.folder / "buffer.yaml").write_text(text)
    return _kept(world, ReplayBuffer.from_config, world.folder / "buffer.yaml")


@of_both_buffers("record", has_fields=False)
def record(world, make):
    buffer = make()

    def call():
        with buffer.record(world.folder / "run.log"):
            world.got = "the block has begun"

    return call


# Names

MODEL = {"a": np.zeros(2), "b": np.zeros(3)}
ARGUMENTS = {
    ReplayBuffer: ({"x": Field()}, 4),
    TrajectoryBuffer: (Field(), Field(), 4),
    SharedQueue: ({"x": Field()}, 4),
    RolloutBuffer: (Field(), Field(), 2, 2),
    SharedWeights: (MODEL,),
    InferenceChannel: ({"x": Field()}, {"y": Field()}, 2),
}


def _of_each_kind(kind, arguments):
    def create(world):
        if kind in (ReplayBuffer, TrajectoryBuffer, SharedQueue):
            _abandon(world)
            options = {"overwrite": True, "persist": True}
        else:
            options = {}
        return _kept(world, kind.create, *arguments, name=world.name, **options)

    def attach_and_close(world):
        handle = world.enter_context(kind.create(*arguments, name=world.name))
        world.looks["handles"] = lambda: handle._segment.totals()["handles"]
        return lambda: kind.attach(world.name).close()

    def shut_down(world):
        handle = world.enter_context(kind.create(*arguments))
        world.looks["shut down"] = handle._segment.core.is_shut_down
        return handle.shutdown

    def unlink(world):
        return world.enter_context(kind.create(*arguments, name=world.name)).unlink

    calls = {create: ["create"], attach_and_close: ["attach", "close"], shut_down: ["shutdown"]}
    for set_up, names in (calls | {unlink: ["unlink"]}).items():
        set_up.__name__ += f"_{kind.__name__}"
        case(*each(kind.__name__, *names), has_fields=False)(set_up)


for _pair in ARGUMENTS.items():
    _of_each_kind(*_pair)


# Weights, rollouts and channels


@case("SharedWeights.publish", has_fields=False)
def publish(world):
    weights = world.enter_context(SharedWeights.create(MODEL, store_as="float16"))
    world.looks["weights"] = lambda: (weights.version, repr(weights.read()))
    last = np.full(3, 1e9 if world.spoiled([None])[0] else 1.0)
    return functools.partial(weights.publish, {"a": np.ones(2), "b": last})


def _rollout(world):
    rollout = world.enter_context(RolloutBuffer.create(Field(), Field(), 2, 1))

    def finished():
        block = rollout.arrays() if len(rollout) else {}
        return rollout.stats()["rollouts"], {name: array.tolist() for name, array in block.items()}

    world.looks["rollout"] = finished
    return rollout


def _fill(writer, log_prob=(1, 1)):
    writer.add([1, 2], [1, 2], [1, 2], [0, 1], [0, 0], value=[3, 4], log_prob=log_prob)


@case(*each("RolloutWriter", "add", "reset"), has_fields=False)
def add_to_a_rollout(world):
    """Nobody sees a step before `finish`, so that shows what the call has left."""
    writer = world.enter_context(_rollout(world).writer([0, 1], autoreset_mode="NextStep"))
    world.looks["steps"] = lambda: writer._steps
    log_prob = world.spoiled([1, 1])

    def call():
        writer.reset()
        _fill(writer, log_prob)

    return call


@case("RolloutWriter.finish", has_fields=False)
def finish_a_rollout(world):
    _fill(writer := world.enter_context(_rollout(world).writer([0, 1], autoreset_mode="NextStep")))
    return functools.partial(writer.finish, world.spoiled([1, 1]))


@case("RolloutBuffer.reset", "RolloutBuffer.wait_full", has_fields=False)
def reset_a_rollout(world):
    rollout = _rollout(world)
    _fill(writer := world.enter_context(rollout.writer([0, 1], autoreset_mode="NextStep")))
    writer.finish([1, 1])
    return lambda: (rollout.wait_full(0), rollout.reset())


@case("RolloutBuffer.writer", "RolloutWriter.close", has_fields=False)
def claim_lanes(world):
    rollout = _rollout(world)

    def call():
        with rollout.writer([0, 1], autoreset_mode="NextStep"):
            pass

    world.looks["lanes are free"] = call
    return call


def _channel(world):
    channel = world.enter_context(InferenceChannel.create(*ARGUMENTS[InferenceChannel]))
    counts = "waiting", "free_lanes", "servers", "sampled"
    world.looks["channel"] = lambda: [channel.stats()[count] for count in counts]
    return channel


@case(
    *each("InferenceChannel", "client", "requests"),
    *each("Client Requests", "close"),
    has_fields=False,
)
def join_a_channel(world):
    channel = _channel(world)

    def call():
        with channel.client(2), channel.requests():
            pass

    return call


@case("Client.submit", has_fields=False)
def submit(world):
    return functools.partial(
        world.enter_context(_channel(world).client(2)).submit, world.spoiled([1, 2])
    )


@case("Client.cancel", has_fields=False)
def cancel(world):
    (client := world.enter_context(_channel(world).client(2))).submit([1, 2])
    return client.cancel


@case("Request.reply", "Requests.__next__", has_fields=False)
def serve(world):
    channel, answers = _channel(world), world.spoiled([3, 4])
    world.enter_context(channel.client(2)).submit([1, 2])
    requests = world.enter_context(channel.requests(timeout=5))
    return lambda: next(requests).reply(answers)


@case("Client.result", "Client.__call__", has_fields=False)
def get_an_answer(world):
    channel = _channel(world)
    (client := world.enter_context(channel.client(2))).submit([1, 2])
    next(world.enter_context(channel.requests())).reply([3, 4])
    answers = {}
    world.looks["answer"] = lambda: answers.get("last", {"y": np.zeros(0)})["y"].tolist()

    def call():
        answers["last"] = client.result(0)

    return call


# Adapters


def _sb3(world, **options):
    from gymnasium.spaces import Box

    from shmreplay.sb3 import SharedReplayBuffer

    adapter = SharedReplayBuffer(6, Box(0, 9), Box(0, 9), "cpu", n_envs=2, **options)
    world.watch(adapter.shared)

    def add(t, reward=(1, 1)):
        adapter.add([[t]] * 2, [[t + 1]] * 2, [[t]] * 2, reward, [0, 0], [{}, {}])

    add(0), add(1), add(2)
    return adapter, add


@case("sb3.SharedReplayBuffer.add", has_fields=False)
def add_through_sb3(world):
    return functools.partial(_sb3(world)[1], 3, world.spoiled([1, 1]))


@case("sb3.SharedReplayBuffer.add", has_fields=False)
def add_a_step_through_sb3(world):
    return functools.partial(_sb3(world, optimize_memory_usage=True)[1], 3, world.spoiled([1, 1]))


@case("sb3.SharedReplayBuffer.update_priorities", has_fields=False)
def update_priorities_through_sb3(world):
    buffer = _sb3(world, alpha=1)[0]
    return functools.partial(
        buffer.update_priorities, buffer.shared.ids()[:2], world.spoiled([7, 8])
    )


@case("sb3.SharedReplayBuffer.reset", has_fields=False)
def reset_through_sb3(world):
    return _sb3(world)[0].reset


def _torchrl(world):
    import torch
    from tensordict import TensorDict

    from shmreplay.torchrl import SharedReplayBuffer

    def rows(*numbers):
        x = torch.tensor(numbers, dtype=torch.float32)
        return TensorDict({"x": x, "td_error": x + 1}, [len(x)])

    adapter = SharedReplayBuffer(rows(0), 4, alpha=1, seed=0)
    world.watch(adapter.shared)
    adapter.extend(rows(0, 1, 2, 3))
    return adapter, rows


def _torchrl_case(*calls):
    return case(*each("torchrl.SharedReplayBuffer", *calls), has_fields=False)


@_torchrl_case("add", "extend")
def extend_through_torchrl(world):
    adapter, rows = _torchrl(world)
    return functools.partial(adapter.add, rows(5, 6))


@_torchrl_case("update_priority", "update_tensordict_priority")
def update_through_torchrl(world):
    batch = (adapter := _torchrl(world)[0]).sample(2)
    return functools.partial(
        adapter.update_tensordict_priority, batch.set("td_error", batch["x"] + 9)
    )


@_torchrl_case("empty")
def empty_through_torchrl(world):
    return _torchrl(world)[0].empty


@_torchrl_case("dump", "dumps")
def save_through_torchrl(world):
    adapter, rows = _torchrl(world)
    adapter.dump(world.folder / "saved")
    adapter.extend(rows(5))
    return functools.partial(adapter.dump, world.folder / "saved")


@_torchrl_case("load", "loads", "load_state_dict")
def load_through_torchrl(world):
    adapter, rows = _torchrl(world)
    adapter.dump(world.folder / "saved")
    adapter.extend(rows(5))
    return functools.partial(adapter.load, world.folder / "saved")


def _minari(world):
    import shmreplay.minari

    os.environ["MINARI_DATASETS_PATH"] = str(world.folder)
    buffer = world.enter_context(TrajectoryBuffer.create(Field(1), Field(1), 8))
    buffer.add_episode([[0], [1]], [[0]], [1], terminated=True)
    return shmreplay.minari, buffer


# Minari's HDF5 writer crashes if a write fails, so `save` looks for room first: see test_minari.py.
@case("minari.save", has_fields=False, only=("an allocation", "no descriptor", "Ctrl-C"))
def save_to_minari(world):
    minari, buffer = _minari(world)
    return functools.partial(minari.save, buffer, "swept-v0")


@case("minari.load", has_fields=False)
def load_from_minari(world):
    minari, buffer = _minari(world)
    minari.save(buffer, "swept-v0")
    return _kept(world, minari.load, "swept-v0", name=world.name)


def _robot(world):
    import shmreplay.lerobot

    camera = Field((32, 32, 3), "uint8")
    buffer = world.enter_context(TrajectoryBuffer.create(camera, Field(1), 8))
    buffer.add_episode(np.zeros((3, *camera.shape)), [[0], [1]], [0, 1], terminated=True)
    return functools.partial(shmreplay.lerobot.save, buffer, world.folder / "robot", fps=30)


# Their 500 allocations would take minutes, and end in the same clean-up as these failures.
_OF_ROBOTS = "a full disk", "no descriptor", "Ctrl-C"


@case("lerobot.save", has_fields=False, only=_OF_ROBOTS)
def save_to_lerobot(world):
    return _robot(world)


@case("TrajectoryBuffer.load", has_fields=False, only=_OF_ROBOTS)
def load_from_lerobot(world):
    _robot(world)()
    options = {"name": world.name, "compress": "jpeg", "workers": 1}
    return _kept(world, TrajectoryBuffer.load, world.folder / "robot", **options)


# The calls that change nothing which another process or a later run could see.
_BATCHES = "Batch SequenceBatch MixedBatch MixedSequences Request"
ONLY_READ = {
    *each(_BATCHES, "concatenate", "items", "rows", "take", "to", "to_arrow", "update", "values"),
    *each("Ragged", "mask", "nested", "padded", "reshape"),
    *each("ReplayBuffer TrajectoryBuffer", "metrics", "priorities", "reader", "select"),
    *each("ReplayBuffer TrajectoryBuffer Selection", "get", "ids", "statistics", "wait_for"),
    *each("TrajectoryBuffer Selection", "episodes", "episode_table"),
    *each("ReplayBuffer TrajectoryBuffer SharedQueue", "check", "describe", "stats"),
    *each("ReplayBuffer RolloutBuffer", "arrays", "tensors"),
    *each("RolloutBuffer", "describe", "minibatches", "sample", "stats"),
    *each("SharedWeights", "pull", "read", "wait"),
    *each("sb3.SharedReplayBuffer", "size"),
    *each("torchrl.SharedReplayBuffer", "append_transform", "insert_transform", "share"),
    *("torchrl.SharedReplayBuffer.state_dict", "Draw.intact"),
    *("Field.like", "InferenceChannel.stats", "Mixture.wait_for", "RolloutWriter.wait_reset"),
    *("Epoch.close", "read_log"),
}
# Those that change only the count of sampled rows, through a buffer's own calls.
ONLY_SAMPLE = {
    *each("ReplayBuffer TrajectoryBuffer Mixture", "loader"),
    *each("Selection", "epoch", "loader", "sample_pairs", "sample_sequences"),
    *each("Mixture", "sample", "sample_pairs", "sample_sequences"),
    *each("sb3.SharedReplayBuffer torchrl.SharedReplayBuffer", "sample"),
}
# Those that start, watch or call other processes, in which the calls above do the changing.
OF_OTHER_PROCESSES = {
    *each("Collectors ray.Collectors", "check", "join", "reports", "stop"),
    "Worker.report",
    *each("ray.ShardedBuffer", "close", "create", "create_trajectories", "load", "loader", "local"),
    *each("ray.ShardedBuffer", "sample", "sample_sequences", "sample_pairs", "save"),
    *each("ray.ShardedBuffer", "shutdown", "stats", "update_priorities", "wait_for"),
}
