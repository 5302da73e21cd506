"""A TrajectoryBuffer and whole episodes in lists, given the same interleaved writers."""

import itertools
import multiprocessing

import numpy as np
import pytest
from episode_model import AnyLength, Model, Numbers, in_numbers, play
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_distributed, assert_same, dead, die, exhaustive

from shmreplay import Batch, EmptyError, Field, TrajectoryBuffer

EVERYTHING = 200
CERTAIN = {"replace": False, "partial": True}


def assert_windows(batch, expected):
    assert sorted(batch.ids) == sorted(expected)
    for row_id, row in zip(batch.ids, in_numbers(batch).rows(), strict=True):
        assert_same(row._asdict(), expected[row_id])


def compare_streams(buffer, model, options):
    shape = {key: options[key] for key in ("length", "burn_in", "stride")}
    expected = model.streams(*shape.values())
    for batch in (
        buffer.sample_sequences(EVERYTHING, same_episode=False, replace=False, **options),
        buffer.get(range(model.rows), same_episode=False, **options),
    ):
        assert_windows(batch, {i: values for i, (values, _) in expected.items()})
        assert batch.step_ids.tolist() == [expected[i][1] for i in batch.ids]
    listed = [
        i
        for batch in buffer.epoch(1, same_episode=False, **shape)
        for i in batch.ids.tolist() or [-1]
    ]
    assert sorted(listed) == sorted(expected)


def compare_futures(buffer, model, n, future):
    batch = buffer.sample(EVERYTHING, n_step=n, gamma=0.5, future=future, **CERTAIN)
    futures, transitions, expected = model.futures(future, n), model.transitions(n, 0.5), {}
    assert sorted(batch.ids) == sorted(futures)
    for row_id, gap in zip(batch.ids, batch["gap"], strict=True):
        later, chances = futures[row_id]
        assert gap >= 1 and chances[gap - 1] > 0
        expected[row_id] = transitions[row_id] | {"future_obs": later[gap - 1], "gap": gap}
    assert_windows(batch, expected)


def compare_offsets(buffer, model, n, rng):
    keys = rng.permutation(["obs", "action", "reward", "memory"])[: rng.integers(1, 4)].tolist()
    offsets = {key: rng.integers(-4, 5, rng.integers(1, 4)).tolist() for key in keys}
    options = {"n_step": n, "gamma": 0.5, "offsets": offsets}
    expected = model.at_offsets(n, 0.5, offsets)
    assert_windows(buffer.sample(EVERYTHING, **options, **CERTAIN), expected)
    assert_windows(buffer.get(range(model.rows), partial=True, **options), expected)
    assert_epoch(buffer, expected, **options)
    batch, futures = (
        buffer.sample(EVERYTHING, future=0.7, **options, **CERTAIN),
        model.futures(0.7, n),
    )
    gaps = dict(zip(batch.ids, batch["gap"], strict=True))
    for i, row in expected.items():
        mask = row.pop("mask")
        row |= {"future_obs": futures[i][0][gaps[i] - 1], "gap": gaps[i], "mask": mask}
    assert_windows(batch, expected)


def assert_epoch(buffer, expected, **options):
    """Two ranks see each window once between them."""
    if len(expected) == 1:
        with pytest.raises(EmptyError, match="none empty"):
            buffer.epoch(7, seed=1, world_size=2, **options)
        return
    ranks = [buffer.epoch(7, seed=1, rank=rank, world_size=2, **options) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1]) == -(-len(expected) // 14)
    batches = [*ranks[0], *ranks[1]]
    assert len(batches) == 2 * len(ranks[0]) and all(batch.size <= 7 for batch in batches)
    if batches:
        assert_windows(Batch.concatenate(batches), expected)


def compare_edges(buffer, model, options):
    expected = model.sequences(options["length"], options["burn_in"], options["stride"], "edge")
    assert_epoch(buffer, expected, pad="edge", first_only=["memory"], **options)
    first_only = ["obs", "next_obs", "action", "memory"]
    batch = buffer.sample_sequences(
        EVERYTHING, pad="edge", first_only=first_only, **options, **CERTAIN
    )
    for row in expected.values():
        row |= {key: row[key][0] for key in first_only[:3]}
    assert_windows(batch, expected)


def compare_joined(buffer, model, options, pad):
    expected = model.sequences(options["length"], options["burn_in"], options["stride"], pad, True)
    options = options | {"pad": pad, "joined": True, "first_only": ["memory"]}
    assert_windows(buffer.sample(EVERYTHING, **options, **CERTAIN), expected)
    assert_windows(buffer.reader("oldest").take(EVERYTHING, partial=True, **options), expected)
    assert_epoch(buffer, expected, **options)


def compare_distributions(buffer, model, rng):
    """Steps are drawn by mass among those that can be, and their futures as each kind says."""
    masses = np.ones(model.rows)
    if buffer._layout.alpha is not None:
        masses = rng.uniform(1, 4, model.rows)
        buffer.update_priorities(range(model.rows), masses ** (1 / 0.6))

    def assert_by_mass(ids, drawable):
        assert_distributed(ids, masses * np.isin(np.arange(model.rows), list(drawable)))

    if len(streams := model.streams(3, 1, 1)) > 1:
        assert_by_mass(buffer.sample_sequences(3000, 3, burn_in=1, same_episode=False).ids, streams)
    if len(recent := model.transitions(1, 1).keys() & model.newest(7)) > 1:
        batch = buffer.sample(100, newest=7, batches=30)
        assert_by_mass(batch.ids, recent)
        np.testing.assert_allclose(
            batch.probabilities, masses[batch.ids] / masses[model.newest(7)].sum(), rtol=1e-4
        )
    for future in "uniform", "final", 0.8:
        if len(futures := model.futures(future, 1)) > 1:
            batch = buffer.sample(20_000, future=future, fields=["gap"])
            joint = np.zeros((model.rows, model.rows))
            for row_id, (_, chances) in futures.items():
                joint[row_id, : len(chances)] = masses[row_id] * chances
            common = joint.ravel() / joint.sum() * 20_000 > 5  # as a chi-square test needs
            drawn = batch.ids * model.rows + batch["gap"] - 1
            assert joint.ravel()[drawn].all()
            assert_distributed(drawn[common[drawn]], joint.ravel() * common)


def compare(buffer, model, n, burn_in, stride, flag):
    buffer.check()
    assert len(buffer) == sum(model.stored(e, t) for e, t in model.all_steps())
    expected = model.transitions(n, 0.5)
    assert_windows(buffer.sample(EVERYTHING, n_step=n, gamma=0.5, **CERTAIN), expected)
    assert_windows(buffer.get(range(model.rows), n_step=n, gamma=0.5, partial=True), expected)
    if expected:
        assert set(buffer.sample(50, n_step=n).ids) <= set(expected)
    else:
        with pytest.raises(EmptyError):
            buffer.sample(1, n_step=n)
    batch = buffer.sample_sequences(
        EVERYTHING, n, burn_in=burn_in, stride=stride, pad=flag, first_only=["memory"], **CERTAIN
    )
    assert_windows(batch, sequences := model.sequences(n, burn_in, stride, flag))
    assert batch.step_ids.tolist() == [model.step_ids(i, n, burn_in) for i in batch.ids]
    options = {"length": n, "burn_in": burn_in, "stride": stride, "partial": True}
    assert_windows(
        buffer.get(range(model.rows), pad=flag, first_only="memory", **options), sequences
    )
    compare_streams(buffer, model, options)
    compare_edges(buffer, model, shape := {"length": n, "burn_in": burn_in, "stride": stride})
    compare_joined(buffer, model, shape, [False, True, "edge", "terminated"][model.rows % 4])
    compare_futures(buffer, model, n, ["uniform", "final", 0.7][stride - 1])
    newest = buffer.sample(EVERYTHING, n_step=n, newest=3 * stride, fields=["action"], **CERTAIN)
    assert_windows(
        newest,
        {i: {"action": expected[i]["action"]} for i in model.newest(3 * stride) if i in expected},
    )
    first, second = buffer.sample_pairs(
        EVERYTHING, n - 1, n - 1, same_episode=flag, gamma=0.5, **CERTAIN
    )
    assert dict(zip(first.ids, second.ids, strict=True)) == model.pairs(n - 1, flag)
    single = model.transitions(1, 0.5)
    for batch in first, second:
        assert_windows(batch, {i: single[i] for i in batch.ids})
    whole = [e for e in model.episodes if e.over and e.steps and model.stored(e, 0)]
    for found, e in zip(buffer.episodes(), sorted(whole, key=lambda e: e.steps[0][0]), strict=True):
        assert in_numbers(found)["obs"].tolist() == [
            model.obs(e, t) for t in range(len(e.steps) + 1)
        ]
        assert found["truncated"].tolist() == [model.timestep(e, t)[5] for t in range(len(e.steps))]
        assert found.ids.tolist() == [step[0] for step in e.steps]


EVENTS = ["step"] * 12 + ["terminate", "truncate", "reset", "close", "visitor", "update", "look"]


@pytest.mark.parametrize("examples", [30, exhaustive(200)])
@pytest.mark.parametrize("spelling", [Numbers, AnyLength])
def test_every_window_agrees_with_lists_of_episodes(examples, spelling):
    histories = given(
        capacity=st.sampled_from([1, 5, 8, 23, 200]),
        spelling=st.just(spelling),
        stack=st.sampled_from([1, 3] if spelling is Numbers else [1]),
        rewards=st.sampled_from([(), (2,)]),
        alpha=st.sampled_from([None, 0.6]),
        seed=st.integers(0, 2**32),
        events=st.integers(0, 70),
    )
    settings(max_examples=examples)(histories(play_and_compare))()


def play_and_compare(capacity, spelling, stack, rewards, alpha, seed, events):
    rng, model, keys = (
        np.random.default_rng(seed),
        Model(capacity, stack, rewards, spelling),
        itertools.count(),
    )
    observation = Field((stack,), "int64") if stack > 1 else spelling.field
    with TrajectoryBuffer.create(
        observation,
        spelling.field,
        capacity,
        extras={"memory": spelling.memory_field},
        reward=Field(rewards),
        frame_stack=stack,
        alpha=alpha,
        seed=seed,
    ) as buffer:

        def visit(writer, key):
            for _ in range(4):
                play(model, writer, key, "step")
            return die() if writer else model.end(key)

        writers = [(next(keys), buffer.writer()) for _ in range(rng.integers(1, 4))]
        for event in [*rng.choice(EVENTS, events).tolist(), "look"]:
            key, writer = writers[which := rng.integers(len(writers))]
            if event == "look":
                compare(
                    buffer, model, *rng.integers([1, 0, 1], [6, 4, 4]).tolist(), rng.random() < 0.5
                )
                compare_offsets(buffer, model, rng.integers(1, 4), rng)
            elif event == "update":
                ids, values = rng.integers(-1, model.rows + 2, (2, 2, 3))
                reward = np.multiply.outer(values, model.per_entry)
                action, memory = spelling.spell(values), spelling.spell_memory(values)
                changed = buffer.update(ids, action=action, reward=reward, memory=memory)
                assert changed == sum(map(model.update, ids.flat, values.flat, values.flat))
            elif event == "close":
                writer.close()
                model.end(key)
                writers[which] = next(keys), buffer.writer()
            elif event == "visitor":  # another process, which is killed in mid-episode
                key = next(keys)
                process = multiprocessing.get_context("fork").Process(
                    target=lambda k=key: visit(buffer.writer(), k)
                )
                process.start()
                dead(process)
                visit(None, key)
            else:
                play(model, writer, key, event)
        if seed % 4 == 0:
            compare_distributions(buffer, model, rng)
