"""Datasets whose arrays run through all their episodes."""

import tracemalloc

import h5py
import numpy as np
import pytest
from recorded import (
    CUT,
    D4RL,
    EPISODES,
    STEPS,
    WHOLE,
    assert_episodes,
    flat,
    joined,
    loaded,
    transitions,
    warns_of,
    write,
)
from support import ROOT, assert_same

from shmreplay import Field, FormatError, ReplayBuffer, TrajectoryBuffer, read_log
from shmreplay._datasets.names import LISTS, NAMES, SETTINGS

LOST = "last row of 4 truncated episodes"
BASICS = {"obs": "obs", "action": "act", "reward": "rew"}
NEXT = {"reward": "next/reward", "next_obs": "next/observation", "done": "next/done"}

LAYOUTS = {
    "D4RL": (WHOLE, EPISODES, []),
    "D4RL without next observations": (D4RL | {"truncated": "timeouts"}, CUT, [LOST]),
    "dones beside both": (WHOLE | {"done": "dones"}, EPISODES, []),
    "dones beside terminals": (D4RL | {"done": "dones"}, CUT, [LOST]),
    "Stable-Baselines3": (
        BASICS | {"next_obs": "next_observations", "done": "dones", "truncated": "timeouts"},
        EPISODES,
        [],
    ),
    "d3rlpy 1": (D4RL | {"done": "episode_terminals"}, CUT, [LOST]),
    "episode_starts": (D4RL | {"first": "episode_starts"}, CUT, [LOST]),
    "is_first": (D4RL | {"first": "is_first"}, CUT, [LOST]),
    "only jumps show time limits": (D4RL | {"next_obs": "next_obs"}, EPISODES, ["at 4 rows"]),
    "a flattened TensorDict": (
        {"obs": "observation", "action": "action", "terminated": "next/terminated"} | NEXT,
        EPISODES,
        [],
    ),
}


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_writers_episodes(layout, suffix, tmp_path, any_blocks):
    names, expected, phrases = LAYOUTS[layout]
    assert_episodes(loaded(write(tmp_path / f"d{suffix}", flat(**names)), *phrases), expected)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_a_large_file_streams(suffix, tmp_path):
    obs = np.broadcast_to(np.arange(20_001, dtype="u2")[:, None], (20_001, 10_000))  # 400 MB
    path = write(tmp_path / f"d{suffix}", {"obs": obs, "action": obs[1:, 0], "rew": obs[1:, 0]})
    tracemalloc.start()
    with warns_of("truncated"), TrajectoryBuffer.load(path, keys={"episodes": "one"}) as buffer:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        batch = buffer.sample(100)
    assert peak < 32 << 20 and (batch["next_obs"] == batch["action"][:, None]).all()


def test_a_zero_mask_tells_which_dones_are_terminal(tmp_path):
    arrays = flat(**BASICS, next_obs="next_obs", done="dones", terminated="masks")
    arrays["masks"] = 1.0 - arrays["masks"]
    assert_episodes(loaded(write(tmp_path / "d.npz", arrays)), EPISODES)


def test_episode_numbers_divide_episodes_and_stay_an_extra(tmp_path, any_blocks):
    numbers = np.concatenate([np.full(len(e["action"]), i % 2) for i, e in enumerate(EPISODES)])
    found = loaded(write(tmp_path / "d.npz", flat(**D4RL) | {"episode_id": numbers}), LOST)
    assert_episodes(found, CUT)
    assert [set(e["episode_id"]) for e in found] == [{0}, {1}] * 6


def test_one_episode_may_have_one_more_observation(tmp_path, any_blocks):
    path = write(tmp_path / "d.npz", EPISODES[1])
    assert_episodes(loaded(path), EPISODES[1:2])
    with ReplayBuffer.load(path) as rows:
        assert_same(rows[:]["next_obs"], EPISODES[1]["obs"][1:])


def test_nan_and_a_wider_dtype_do_not_break_an_episode(tmp_path):
    obs = np.array([[0.1, np.nan]] * 5).cumsum(axis=0)
    arrays = {"obs": obs[:-1].astype(np.float32), "next_obs": obs[1:], "action": np.ones(4)}
    path = write(tmp_path / "d.npz", arrays | {"reward": np.ones((4, 2)), "terminals": np.zeros(4)})
    (found,) = loaded(path)
    assert_same((found["obs"], found["reward"]), (obs.astype(np.float32), np.ones((4, 2))))


@pytest.mark.parametrize("kind", [ReplayBuffer, TrajectoryBuffer])
def test_what_is_no_column_is_left_out_and_a_reserved_name_changed(kind, tmp_path):
    steps = np.arange(1.0, STEPS + 1)
    others = {"obs_mean": np.ones(2), "language": np.array([b"go"] * STEPS), "version": 2}
    others |= {"metadata/weights": steps, "priority": steps, "priority_": -steps, "_x": steps}
    others |= {"discount": steps, "mask": steps, "infos/qpos": steps.astype(">f8")}
    path = write(tmp_path / "d.h5", flat(**WHOLE) | others)
    phrases = ["'obs_mean'", "'version'", "'metadata/weights'"]
    with warns_of(*phrases, "'priority' is stored as 'priority__'"), kind.load(path) as buffer:
        batch = buffer.sample(STEPS, replace=False)
    batch = batch.take(np.argsort(batch.ids))
    kept = ["x_", "priority__", *(["mask_", "discount_"] if kind is TrajectoryBuffer else ["mask"])]
    assert_same([batch[name] for name in kept], [steps] * len(kept))
    assert_same((batch["priority_"], batch["infos"]["qpos"]), (-steps, steps))
    assert batch["language"].tolist() == [b"go"] * STEPS
    assert not {"obs_mean", "version", "metadata"} & set(batch)


@pytest.mark.parametrize("kind", [ReplayBuffer, TrajectoryBuffer])
def test_one_value_plays_no_role_whatever_its_name(kind, tmp_path):
    arrays = flat(**BASICS, next_obs="next_obs", terminated="terminated", truncated="truncated")
    path = write(tmp_path / "d.npz", arrays | {"observation": "rgb", "done": "yes", "timeouts": 9})
    with warns_of("'observation', 'done'", "'timeouts'"), kind.load(path) as buffer:
        assert len(buffer) == STEPS
    assert_episodes(loaded(tmp_path, "'timeouts'"), EPISODES)


def test_a_warning_points_at_the_caller(tmp_path):
    with pytest.warns(UserWarning, match=LOST) as caught:
        TrajectoryBuffer.load(write(tmp_path / "d.npz", flat(**D4RL, done="done"))).close()
    assert caught[0].filename == __file__


def test_rows_keep_the_files_names_and_dtypes(tmp_path, any_blocks):
    arrays = flat(**WHOLE) | {"infos/qpos": np.ones((STEPS, 3), ">f8")}
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, compression="gzip")
    arrays["infos"] = {"qpos": arrays.pop("infos/qpos")}
    with warns_of(), ReplayBuffer.load(tmp_path / "d.hdf5", alpha=0.6) as buffer:
        assert_same(buffer[:], dict(sorted(arrays.items())))
        assert buffer.capacity == STEPS and buffer.fields["infos"]["qpos"] == Field(3, "float64")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_may_be_in_any_memory_order(save, tmp_path, any_blocks):
    arrays = flat(**WHOLE) | {"a/b": np.arange(STEPS)}
    save(tmp_path / "d.npz", **arrays | {"observations": np.asfortranarray(arrays["observations"])})
    with ReplayBuffer.load(tmp_path / "d.npz", capacity=4) as buffer:
        assert_same(buffer[:], {key: array[-4:] for key, array in arrays.items()})
    assert_episodes(loaded(tmp_path / "d.npz"), EPISODES)


OWN = {"obs": "states", "action": "control/joint", "reward": "r", "next_obs": "after"}
OWN |= {"terminated": "fell", "truncated": "/late"}


def test_keys_name_the_only_arrays_that_are_read(tmp_path):
    others = {"rewards": np.ones(3), "text": b"words", "q": np.arange(STEPS), "unused": np.ones(9)}
    path = write(tmp_path / "d.h5", flat(**OWN) | others)
    found = loaded(path, keys=OWN | {"value": "q"})
    assert_episodes(found, EPISODES)
    assert list(found[0]) == [*EPISODES[0], "value"]
    nested = {"x": {"pair": ("states", "q")}, "group": "control"}
    expected = {
        "x": {"pair": (flat(obs="o")["o"], others["q"])},
        "group": {"joint": flat(action="a")["a"]},
    }
    with warns_of(), ReplayBuffer.load(path, keys=nested) as rows:
        assert_same(rows[:], expected)
    assert_same(next(read_log(path, STEPS, keys=nested)), expected)


def test_restore_and_the_config_file_take_keys_too(tmp_path):
    path = write(tmp_path / "d.h5", flat(**OWN))
    with TrajectoryBuffer.create(Field(2), Field(3), 1000) as buffer:
        assert buffer.restore(path, keys=OWN) == STEPS
        assert_episodes(list(buffer.episodes()), EPISODES)
        with pytest.raises(ValueError, match="'q': the buffer has none.*keys="):
            buffer.restore(write(tmp_path / "q.npz", flat(**WHOLE) | {"q": np.ones(STEPS)}))
        buffer.save(tmp_path / "own.h5")
        with pytest.raises(ValueError, match="keys= is for other people's"):
            buffer.restore(tmp_path / "own.h5", keys=OWN)
    (tmp_path / "c.yaml").write_text(f"load: d.h5\nkeys: {OWN}")
    with TrajectoryBuffer.from_config(tmp_path / "c.yaml") as buffer:
        assert_episodes(list(buffer.episodes()), EPISODES)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (["states"], TypeError, "keys: expected a dict"),
        ({"obs": 3}, TypeError, "keys: expected an array's name"),
        ({3: "states"}, TypeError, "a field's name to be a string"),
        ({}, ValueError, "at least one name"),
        (OWN | {"obs": "state"}, FormatError, "no array or group 'state'; did you mean 'states'"),
        ({"obs": "states"}, FormatError, "episodes need 'action'"),
        (OWN | {"episodes": "1"}, FormatError, "'episodes' may also be 'one', 'marked'"),
        (OWN | {"rows": "arrivals"}, FormatError, "expected no next observations"),
        (OWN | {"lengths": "short"}, FormatError, "expected the lengths of episodes that fill 60"),
        (OWN | {"action": "r", "time_axis": 1}, FormatError, "expected two axes"),
        (OWN | {"x": "short"}, FormatError, f"has {STEPS} rows and 'short' has 3"),
        (OWN | {"x": "one"}, FormatError, "'one' has 0"),
        (OWN | {"reward": "text"}, FormatError, "'text' is needed, but is not real numbers"),
        (OWN | {"terminated": "states"}, FormatError, "one flag a row"),
    ],
)
def test_bad_keys_are_explained(keys, error, message, tmp_path):
    path = write(tmp_path / "d.h5", flat(**OWN) | {"short": np.ones(3), "one": 1, "text": b"a"})
    with pytest.raises(error, match=message):
        TrajectoryBuffer.load(path, keys=keys)


def tianshou(path, rings, slots):
    """Each of `rings` has one environment's episodes, which may have wrapped round."""
    names = BASICS | {"next_obs": "obs_next"} | {f: f for f in ("terminated", "truncated", "done")}
    parts, counts = [], []
    for episodes in rings:
        rows = joined(transitions(e, **names) for e in episodes)
        counts.append(len(rows["act"]))
        parts.append({name: np.zeros((slots, *a.shape[1:]), a.dtype) for name, a in rows.items()})
        for name, array in rows.items():
            parts[-1][name][np.arange(counts[-1]) % slots] = array
    arrays = {f"_meta/{name}": array for name, array in joined(parts).items()}
    counts, offsets = np.array(counts), slots * np.arange(len(rings))
    if len(rings) > 1:
        arrays |= {"_offset": offsets, "_lengths": np.minimum(counts, slots)}
    with h5py.File(write(path, arrays | {"last_index": offsets + (counts - 1) % slots}), "a") as f:
        size, following = min(counts[0], slots), counts[0] % slots
        f.attrs.update(maxsize=slots * len(rings), _size=size, _insertion_idx=following)
    return path


def test_tianshous_rings_are_read_oldest_first_and_without_their_empty_slots(tmp_path, any_blocks):
    newest = sum(len(e["action"]) for e in EPISODES[8:])
    for rings, slots, expected in [
        ([EPISODES], 100, EPISODES),
        ([EPISODES], newest, EPISODES[8:]),
        ([EPISODES[:2], EPISODES[2:]], newest, EPISODES[:2] + EPISODES[8:]),
    ]:
        assert_episodes(loaded(tianshou(tmp_path / "d.h5", rings, slots)), expected)
    with h5py.File(tmp_path / "d.h5", "a") as file:
        file["_lengths"][0] = 10**6
    with pytest.raises(FormatError, match="Tianshou's that does not say which"):
        ReplayBuffer.load(tmp_path / "d.h5")


def test_the_manual_lists_every_name():
    page = (ROOT / "docs" / "datasets.md").read_text()
    for role, names in (NAMES | LISTS).items():
        assert f"| `{role}` | " + ", ".join(f"`{name}`" for name in names) in page
    for key, values in SETTINGS.items():
        assert key in NAMES or all(f'`"{key}": "{value}"`' in page for value in values)


@pytest.mark.parametrize("kind", [ReplayBuffer, TrajectoryBuffer])
@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_text_is_kept(kind, suffix, tmp_path):
    texts = [f"öffne {i}" * (i % 3) for i in range(STEPS)]
    said = np.array(texts, h5py.string_dtype() if suffix == ".h5" else str)
    path = write(tmp_path / f"d{suffix}", flat(**WHOLE) | {"said": said})
    with warns_of(), kind.load(path) as buffer:
        batch = buffer.sample(STEPS, replace=False)
        assert batch["said"][np.argsort(batch.ids)].tolist() == texts
    for role in "reward", "terminated":
        with pytest.raises(FormatError, match="'said' is needed, but is not real numbers"):
            TrajectoryBuffer.load(path, keys={role: "said", "others": "read"})
