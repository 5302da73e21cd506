"""Datasets with a group, a numbered set of arrays, or a file for each episode."""

import resource

import numpy as np
import pytest
from recorded import (
    EPISODES,
    PLAIN,
    STEPS,
    answered,
    as_arrivals,
    assert_episodes,
    flat,
    folder,
    in_groups,
    joined,
    loaded,
    observation_flags,
    transitions,
    warns_of,
    without_last_observation,
    write,
)
from support import assert_same

from shmreplay import FormatError, ReplayBuffer, TrajectoryBuffer

MINARI = ("observations", "actions", "rewards", "terminations", "truncations")


def as_minari(e):
    return dict(zip(MINARI, e.values(), strict=True))


def as_dreamer(e):
    arrays = as_arrivals(e)
    return {"image": e["obs"], "action": arrays["action"], "reward": arrays["reward"][:, 0]} | (
        observation_flags(e) | {"logprob": -arrays["reward"][:, 0]}
    )


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize("pattern", ["episode_{}/", "data/traj{:03}/", "Demo-{}/steps/"])
def test_groups_with_one_more_observation(pattern, suffix, tmp_path, any_blocks):
    path = write(tmp_path / f"d{suffix}", in_groups(pattern, map(as_minari, EPISODES)))
    assert_episodes(loaded(path), EPISODES)
    assert_episodes(loaded(path, capacity=len(EPISODES[-1]["obs"])), EPISODES[-1:])


def test_episodes_loaded_as_rows_are_steps_with_their_next_observations(tmp_path, any_blocks):
    path = write(tmp_path / "d.h5", in_groups("episode_{}/", map(as_minari, EPISODES)))
    names = {"obs": "observations", "action": "actions", "reward": "rewards"}
    names |= {"next_obs": "next_observations", "terminated": MINARI[3], "truncated": MINARI[4]}
    with warns_of(), ReplayBuffer.load(path) as rows:
        assert_same(rows[:], flat(**names))
    keys = {"obs": "observations", "action": "actions", "next_obs": "observations"}
    with warns_of(), ReplayBuffer.load(path, keys=keys) as rows:
        assert_same(rows[:], flat(**{role: role for role in keys}))


def test_dicts_tuples_and_infos_keep_their_places(tmp_path, any_blocks):
    def nested(i, e):
        arrays, seen = as_minari(e), np.arange(len(e["obs"]))
        obs = arrays.pop("observations")
        arrays |= {f"observations/pair/_index_{k}": obs[:, k] for k in range(2)}
        arrays |= {"observations/mission": np.array([b"go"] * len(obs))}
        return arrays | {"infos/t": seen, "state": seen} | ({"infos/rare": seen} if i else {})

    path = write(tmp_path / "d.h5", in_groups("episode_{}/", map(nested, range(12), EPISODES)))
    phrases = ["'infos/rare': missing from 'episode_0'"]
    found = loaded(path, *phrases, "reset's row of 'infos/t'", "last observation's row of 'state'")
    expected = [
        {
            "obs": {"mission": [b"go"] * len(e["obs"]), "pair": tuple(e["obs"].T)},
            "infos": {"t": steps + 1},
            "state": steps,
        }
        for e in EPISODES
        for steps in [np.arange(len(e["action"]))]
    ]
    assert_episodes(found, expected)


def robomimic(path, **names):
    """Three demos of ten steps, each of which succeeds from its eighth."""
    obs = np.arange(33.0).reshape(3, 11, 1)
    demos = [
        {"obs/eef": o[:-1], "next_obs/eef": o[1:], "actions": -o[:-1], "states": o[:-1]}
        | {"rewards": np.arange(10.0), "dones": (np.arange(10) >= 7).astype(int)}
        for o in obs
    ]
    demos = [{k: a for k, a in demo.items() if names.get(k[:8], True)} for demo in demos]
    return write(path, in_groups("data/demo_{}/", demos) | {"mask/train": [b"demo_0"]}), obs


@pytest.mark.parametrize("next_obs", [True, False])
def test_a_demo_stays_one_episode_though_it_is_done_early(next_obs, tmp_path, any_blocks):
    path, obs = robomimic(tmp_path / "d.hdf5", next_obs=next_obs)
    found = loaded(path, "passed over 6 flags", "'mask/train': outside the episodes")
    if not next_obs:
        obs[:, -1] = obs[:, -2]
    assert_episodes(found, [{"obs": {"eef": o}, "terminated": np.arange(10) == 9} for o in obs])
    with warns_of("'mask/train'"), ReplayBuffer.load(path) as rows:
        assert_same(rows[:]["obs"]["eef"], obs[:, :-1].reshape(30, 1))


def test_keys_name_an_episodes_arrays(tmp_path):
    path, obs = robomimic(tmp_path / "d.hdf5")
    with warns_of(), ReplayBuffer.load(path, keys={"x": "states"}) as rows:
        assert_same(rows[:], {"x": obs[:, :-1].reshape(30, 1)})
    keys = {"obs": "obs/eef", "action": "actions", "next_obs": "next_obs/eef"}
    found = answered(path, "'reward'", keys | {"reward": "none", "terminated": "none"}, keys)
    assert_episodes(found, [{"obs": o, "terminated": np.zeros(10, bool)} for o in obs])


def test_d3rlpys_numbered_sets(tmp_path, any_blocks):
    arrays = {"num_episodes": 12, "version": "2.1"}
    for i, e in enumerate(EPISODES):
        arrays |= {f"observations_{i}_{k}": e["obs"][:-1, k] for k in range(2)}
        arrays |= {f"actions_{i}": e["action"], f"rewards_{i}": e["reward"][:, None]}
        arrays[f"terminated_{i}"] = e["terminated"][-1]
    cut = [without_last_observation(e) for e in EPISODES]
    found = loaded(write(tmp_path / "d.h5", arrays), "last row of 4 truncated", "'version'")
    assert_episodes(found, [e | {"obs": tuple(e["obs"].T)} for e in cut])
    with warns_of("last row"), ReplayBuffer.load(tmp_path / "d.h5") as rows:
        assert_same(rows[:]["terminated"], joined(cut)["terminated"])


@pytest.mark.parametrize("pattern", ["agent_{}/", "{}/"])
def test_equally_long_groups_that_are_not_called_episodes_stay_fields(pattern, tmp_path):
    twins = [transitions(EPISODES[0], **PLAIN)] * 2
    path = write(tmp_path / "d.h5", in_groups(pattern, twins))
    with warns_of("side by side"), ReplayBuffer.load(path) as rows:
        assert list(rows.fields) == [pattern.format(i)[:-1] for i in range(2)]
    assert_episodes(loaded(path, "one after another"), EPISODES[:1] * 2)


@pytest.mark.parametrize("dummy", [0, np.nan])
def test_drqs_first_action_and_reward_are_dummies(dummy, tmp_path, any_blocks):
    parts = list(map(as_arrivals, EPISODES))
    for part in parts:
        part["action"][0] = part["reward"][0] = dummy
    folder(tmp_path, "20260101T000000_{}_9.npz", parts)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "._20260101T000000_0_9.npz").touch()
    phrases = "are dummies", "'notes.txt'", "'._2026"
    assert_episodes(loaded(tmp_path, *phrases, "'discount' is stored as 'discount_'"), EPISODES)
    assert_episodes(loaded(tmp_path / "20260101T000000_1_9.npz", "dummies"), EPISODES[1:2])
    with warns_of(*phrases), ReplayBuffer.load(tmp_path) as rows:
        assert_same(rows[:]["action"], flat(action="a")["a"])
        assert_same(rows[:]["next_observation"], flat(next_obs="o")["o"])


def test_dreamers_are_too_and_its_episodes_form_a_stream(tmp_path, any_blocks):
    expected = [e | {"logprob": -e["reward"]} for e in EPISODES]
    folder(tmp_path, "20260101T{}-c0ffee-9.npz", map(as_dreamer, EPISODES))
    assert_episodes(loaded(tmp_path, "are dummies", "'image' alone"), expected)
    with warns_of("dummies"), TrajectoryBuffer.load(tmp_path) as buffer:
        assert buffer.sample_sequences(4, 20, same_episode=False)["is_first"].any(axis=1).all()
    path = write(tmp_path / "all.h5", joined(map(as_dreamer, EPISODES)))
    assert_episodes(loaded(path, "are dummies"), expected)


@pytest.mark.parametrize(("reward_at", "phrase"), [(-1, "that followed"), (0, "that led to")])
def test_flags_on_observations_make_the_last_row_no_step(reward_at, phrase, tmp_path, any_blocks):
    """As in RLDS, and with the reward on arrival as in DreamerV3."""
    arrays = joined(
        {"observation": e["obs"], "action": np.append(e["action"], np.zeros((1, 3)), axis=0)}
        | {"reward": np.insert(e["reward"], len(e["reward"]) * -reward_at, 0)}
        | observation_flags(e)
        for e in EPISODES
    )
    assert_episodes(loaded(write(tmp_path / "d.npz", arrays), phrase), EPISODES)


def test_pieces_of_a_stream_are_refused(tmp_path):
    stream = joined(map(as_dreamer, EPISODES))
    pieces = [{name: array[at : at + 20] for name, array in stream.items()} for at in (0, 20)]
    problem = "'is_first' shows that some parts begin in the middle"
    found = answered(folder(tmp_path, "{}.npz", pieces), problem, {"episodes": "marked"})
    assert_episodes(found[:3] + found[4:6], EPISODES[:3] + EPISODES[4:6])
    assert_same(found[3]["action"], EPISODES[3]["action"][:2])


def test_zeros_in_a_first_step_that_has_flags_are_not_taken_for_dummies(tmp_path):
    idle = [
        e | {key: np.insert(e[key][1:], 0, 0, 0) for key in ("action", "reward")} for e in EPISODES
    ]
    names = {role: role for role in EPISODES[0]}
    folder(tmp_path, "episode_{}.npz", [transitions(e, **names) for e in idle])
    found = answered(tmp_path, "first action and reward are 0", {"rows": "steps"})
    assert_episodes(found, [without_last_observation(e) for e in idle])


def test_a_folders_files_may_each_hold_several_episodes(tmp_path):
    write(tmp_path / "shard2.npz", joined(transitions(e, **PLAIN) for e in EPISODES[:5]))
    groups = in_groups("episode_{}/", [transitions(e, **PLAIN) for e in EPISODES[5:]])
    write(tmp_path / "shard10.HDF5", groups)
    write(tmp_path / "shard11.npz", {name: np.ones(0) for name in PLAIN})
    assert_episodes(loaded(tmp_path, "'shard11.npz': empty"), EPISODES)
    with warns_of("empty"), ReplayBuffer.load(tmp_path) as rows:
        assert len(rows) == STEPS


def test_a_folder_may_have_more_files_than_can_be_open(tmp_path):
    folder(tmp_path, "episode_{}.npz", EPISODES * 10)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        assert len(loaded(tmp_path)) == 120
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": None}, "'rewards' is needed, but is missing from 'episode_3'"),
        ({"terminations": None}, "'terminations' is needed, but is missing from 'episode_3'"),
        ({"rewards": np.ones(99)}, "in 'episode_3' 'actions' has 3 rows and 'rewards' has 99"),
        ({"observations": np.ones((4, 5))}, r"of shape \(4, 5\) in 'episode_3'"),
        ({"observations": np.ones((3, 2))}, "equally long"),
    ],
)
def test_an_episode_that_differs_is_named(change, message, tmp_path):
    parts = list(map(as_minari, EPISODES))
    parts[3] = {name: a for name, a in (parts[3] | change).items() if a is not None}
    with pytest.raises(FormatError, match=message):
        TrajectoryBuffer.load(write(tmp_path / "d.h5", in_groups("episode_{}/", parts)))
