"""`describe` against NumPy on the same data, and what `episodes(newest=, fields=)` gives."""

import json
import time
from html.parser import HTMLParser

import numpy as np
import pytest
from support import (
    ANY_LENGTH,
    assert_same,
    numbers,
    of_any_length,
    of_any_lengths,
    picture,
    python,
)

from shmreplay import (
    Description,
    Field,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    TrajectoryBuffer,
)


@pytest.fixture(params=["whole", "in small parts"])
def parts(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr("shmreplay._summary.rows._SLOTS_AT_ONCE", 37)
        monkeypatch.setattr("shmreplay._summary.rows._BYTES_AT_ONCE", 500)
        monkeypatch.setattr("shmreplay._summary.tally._AT_ONCE", 50)
        monkeypatch.setattr("shmreplay._reading.whole_episodes._FIRST_LOOK", 2)


def assert_figures(found, values):
    values = np.asarray(values, float).ravel()
    finite = values[np.isfinite(values)]
    expected = {
        "count": len(values),
        "nan": np.isnan(values).sum(),
        "inf": np.isinf(values).sum(),
        "min": finite.min(),
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("count", [70, 250])
def test_each_fields_figures_are_numpys(count, parts):
    rng = np.random.default_rng(0)
    fields = {
        "obs": {"far": Field(3, "float64"), "half": Field(2, store_as="bfloat16")},
        "reward": Field(),
        "flag": Field((), "bool"),
    }
    reward = rng.normal(size=count)
    reward[-5:] = np.nan, np.inf, -np.inf, np.nan, 9
    obs = {"far": 1e9 + rng.normal(size=(count, 3)), "half": rng.normal(size=(count, 2))}
    with ReplayBuffer.create(fields, 100, alpha=0.5) as buffer:
        priorities = rng.random(count) * 10
        buffer.extend(obs, reward, reward > 0, priority=priorities)
        found, rows, before = buffer.describe(), buffer[:], buffer.stats()
        assert isinstance(found, Description) and json.dumps(dict(found), allow_nan=False)
        assert list(buffer.describe(fields=["flag", "obs.half"])["fields"]) == ["flag", "obs.half"]
        assert buffer.stats() == before
    assert found["rows"] == rows.size and "episodes" not in found
    for name, values, each in [
        ("obs.far", rows["obs"]["far"], 24),
        ("obs.half", rows["obs"]["half"], 4),
        ("reward", rows["reward"], 4),
        ("flag", rows["flag"], 1),
    ]:
        assert_figures(found["fields"][name], values)
        assert found["fields"][name]["bytes"] == each * rows.size
    assert_figures(found["priorities"], priorities[-100:])
    assert found["priorities"]["effective_rows"] == pytest.approx(1 / (rows.probabilities**2).sum())


def test_an_empty_or_cleared_buffer_has_no_range():
    with numbers(8, 8, alpha=1) as rows, TrajectoryBuffer.create(Field(), Field(), 9) as episodes:
        rows.clear()
        for found in rows.describe(), episodes.describe():
            assert found["rows"] == 0 and "0 rows" in str(found)
            assert {(f["count"], f["min"], f["bytes"]) for f in found["fields"].values()} == {
                (0, None, 0)
            }


def test_large_integers_keep_their_exact_range():
    with numbers(4) as buffer:
        buffer.extend([2**62 + 1, 2**62 + 3])
        found = buffer.describe()["fields"]["x"]
    assert (found["min"], found["max"]) == (2**62 + 1, 2**62 + 3)


def test_values_of_any_length_have_their_lengths_too(parts):
    with of_any_lengths(40, 100) as buffer:
        found, rows = buffer.describe()["fields"], buffer[:]
    for name in "points", "group":
        assert_figures(found[name], rows[name].values)
        assert_figures(found[name]["length"], rows[name].lengths)
    sizes = [len(text.encode()) for text in rows["text"]]
    assert_figures(found["text"]["length"], sizes)
    assert found["text"]["bytes"] == sum(sizes) and "mean" not in found["text"]
    assert found["points"]["bytes"] == rows["points"].values.size * 2


@pytest.mark.parametrize("codec", ["lz4", "jpeg"])
def test_a_compressed_field_shows_the_bytes_that_it_takes(codec, parts):
    with ReplayBuffer.create({"x": Field((32, 40, 3), "uint8", compress=codec)}, 50) as buffer:
        buffer.extend([picture(i) // 64 * 64 for i in range(60)])
        found, pixels = buffer.describe()["fields"]["x"], buffer[:]["x"]
    assert_figures(found, pixels)
    assert pixels.nbytes / 100 < found["bytes"] < pixels.nbytes / 2


def test_a_queue_describes_what_is_waiting_and_keeps_it(parts):
    with SharedQueue.create(ANY_LENGTH, 20) as queue:
        for start in range(0, 60, 12):
            queue.extend(**of_any_length(range(start, start + 12)))
            queue.take(10)
            queue.describe()
            queue.take(min(1, len(queue)))
        found, rows = queue.describe(), queue.take(5)
    assert found["rows"] == 5
    assert_figures(found["fields"]["x"], range(55, 60))
    assert_figures(found["fields"]["group"], rows["group"].values)


def test_a_rollout_describes_its_finished_lanes():
    with RolloutBuffer.create(Field(2), Field(), 2, 5) as rollout:
        writer = rollout.writer(1, "SameStep")
        for t in range(5):
            writer.add([t, -t], 0, np.nan if t == 2 else t, False, False, value=0, log_prob=0)
        assert rollout.describe()["rows"] == 0
        writer.finish(0)
        found = rollout.describe(fields=["reward", "obs"])
    assert found["rows"] == 5 and found["fields"]["obs"]["bytes"] == 40
    assert_figures(found["fields"]["reward"], [0, 1, np.nan, 3, 4])


def interleaved(buffer, steps, reward_shape=()):
    """Five writers of different paces. Returns each finished episode's ids and rewards, by end."""
    rng, finished = np.random.default_rng(0), []
    writers, open_ones = [buffer.writer() for _ in range(5)], [None] * 5
    for t in range(steps):
        if open_ones[w := rng.choice(5, p=[0.4, 0.3, 0.2, 0.07, 0.03])] is None:
            writers[w].reset([t, t])
            open_ones[w] = [], [], [t, t]
        ids, rewards, obs = open_ones[w]
        obs[:], ends = (obs[1], t), rng.random() < 0.15
        rewards.append(rng.normal(size=reward_shape).astype(np.float32))
        ids.append(writers[w].step(7, obs, rewards[-1], ends and t % 2 == 0, ends and t % 2 == 1))
        if ends:
            finished.append((ids, rewards))
            open_ones[w] = None
    return finished, writers


@pytest.mark.parametrize("capacity", [1000, 150])
@pytest.mark.parametrize("reward", [(), (2,)])
def test_episodes_have_lengths_and_returns_and_openings_hold_only_frames(capacity, reward, parts):
    options = {"frame_stack": 2, "reward": Field(reward)}
    with TrajectoryBuffer.create(Field(2), Field(), capacity, **options) as buffer:
        finished, _writers = interleaved(buffer, 500, reward)
        found, span, size = buffer.describe(), buffer._ring.span(), buffer._core.size()
    whole = [np.array(rewards) for ids, rewards in finished if ids[0] >= span.first]
    assert_figures(found["episodes"]["length"], list(map(len, whole)))
    returns = np.array([rewards.sum(0, float) for rewards in whole])
    assert_figures(
        found["episodes"]["return.1" if reward else "return"],
        returns[..., -1] if reward else returns,
    )
    assert found["rows"] == size
    assert_figures(found["fields"]["action"], [7] * size)
    assert found["fields"]["obs"]["count"] == span.end - span.first


@pytest.mark.parametrize("capacity", [1000, 150])
def test_the_newest_episodes_are_those_that_finished_last(capacity, parts):
    with TrajectoryBuffer.create(Field(2), Field(), capacity, frame_stack=2) as buffer:
        _, _writers = interleaved(buffer, 500)
        every_one = list(buffer.episodes())
        for n in 1, 2, 5, 11, 1000:
            last = sorted(episode.ids[-1] for episode in every_one)[-n:]
            expected = [episode for episode in every_one if episode.ids[-1] in last]
            found = list(buffer.episodes(newest=n, fields=["truncated", "obs"]))
            assert [e.ids.tolist() for e in found] == [e.ids.tolist() for e in expected]
            for ours, whole in zip(found, expected, strict=True):
                assert_same(ours, {key: whole[key] for key in ("truncated", "obs")})
        for wrong in {"newest": 0}, {"fields": ["next_obs"]}:
            with pytest.raises(ValueError, match=next(iter(wrong))):
                buffer.episodes(**wrong)


def test_the_newest_episode_is_found_without_a_pass_over_the_ring(monkeypatch):
    with TrajectoryBuffer.create(Field(), Field(), 100_000) as buffer:
        for _ in range(100):
            ids = buffer.add_episode(np.zeros(901), np.zeros(900), np.ones(900), terminated=True)
        monkeypatch.delattr("shmreplay._ring.ring.Ring.stored_ids")
        assert [e.ids.tolist() for e in buffer.episodes(newest=1)] == [ids.tolist()]


def test_beside_writers_it_sees_only_whole_rows_and_episodes(start, closing):
    extras = {"tokens": Field((None,), "int32")}
    buffer = closing(TrajectoryBuffer.create(Field(64), Field(), 50_000, extras=extras))

    def write():
        while True:
            tokens = [[3, 3]] * 10
            buffer.add_episode(
                np.ones((11, 64)), [5] * 10, [2] * 10, terminated=True, tokens=tokens
            )

    start(write), start(write)
    buffer.wait_for(1000, 60)
    end = time.monotonic() + 1
    while time.monotonic() < end:
        found = buffer.describe()
        figures = {**found["fields"], **found["episodes"]}
        for name, value in {"obs": 1, "action": 5, "tokens": 3, "length": 10, "return": 20}.items():
            assert figures[name]["min"] == figures[name]["max"] == value, name


def test_the_memory_of_describe_does_not_grow_with_the_buffer():
    code = """
    import tracemalloc
    import numpy as np
    from shmreplay import Field, TrajectoryBuffer

    extras = {"cloud": Field((None,), "uint8")}
    buffer = TrajectoryBuffer.create(Field(300, "uint8"), Field(), 400_000, extras=extras, alpha=1)
    for i in range(40):
        zeros = np.zeros(9999)
        cloud = [np.ones(3_000_000, np.uint8)] + [np.ones(0, np.uint8)] * 9998
        obs = np.ones((10_000, 300), np.uint8)
        buffer.add_episode(obs, zeros, zeros, terminated=True, cloud=cloud)
    tracemalloc.start()
    assert buffer.describe()["fields"]["cloud"]["count"] == 120_000_000
    print(tracemalloc.get_traced_memory()[1] >> 20)
    """
    assert int(python(code).stdout) < 24  # of 260


def test_a_name_stays_text_in_a_terminal_and_a_notebook():
    name = "<img src=x>&[bold]$a$\x1b[2J\n"
    with ReplayBuffer.create({name: Field(), "a.b": Field(), "a": {"b": Field()}}, 4) as buffer:
        buffer.add(1.5, 2, {"b": 3})
        found, batch = buffer.describe(), buffer.sample(1)
    assert [figures["max"] for figures in found["fields"].values()] == [1.5, 2, 3]
    shown = r"<img src=x>&[bold]$a$\x1b[2J\n"
    assert shown in repr(found) and shown in repr(batch) and "\x1b" not in f"{found}{batch}"
    tags, texts, page = set(), [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), texts.append
    page.feed(found._repr_html_())
    assert tags == {"table", "caption", "tr", "th", "td", "code"} and shown in texts


def test_episodes_keep_their_buffer_open_and_a_pair_stands_for_its_first_steps():
    buffer = TrajectoryBuffer.create(Field(), Field(), 9, alpha=1)
    buffer.add_episode([0, 1, 2], [0, 0], [0, 0], terminated=True)
    buffer.update_priorities(buffer.sample_pairs(1, 1, 1), 3)
    episodes = buffer.episodes()
    del buffer
    assert [e.probabilities.tolist() for e in episodes] == [pytest.approx([0.75, 0.25])]
