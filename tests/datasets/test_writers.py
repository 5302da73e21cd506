"""Other programs' layouts. Each gives its writer's episodes, by itself or with the advice."""

from typing import NamedTuple

import numpy as np
import pytest
from recorded import (
    CUT,
    D4RL,
    EPISODES,
    PLAIN,
    answered,
    as_arrivals,
    assert_episodes,
    episode,
    flat,
    folder,
    in_groups,
    joined,
    observation_flags,
    quietly,
    transitions,
    without_last_observation,
    write,
)
from support import assert_same

from shmreplay import ReplayBuffer

LENGTHS = np.array([len(e["action"]) for e in EPISODES])
EQUAL = [episode(i, 4, False) for i in range(3)]
LANES = [
    [episode(i + 2 * j, steps, steps < 5) for i, steps in enumerate(lane)]
    for j, lane in enumerate([(3, 5), (5, 3), (4, 4)])
]
BY_LANE = [e for lane in LANES for e in lane]
BARE = {"obs": "obs", "action": "actions", "reward": "rewards"}


class Written(NamedTuple):
    arrays: dict | list  # of one file, or of each file in a folder
    episodes: list
    answer: dict | None = None  # the advice that is right, if it is refused
    lacks_steps: bool = False  # whether its rows are no whole steps, so that rows are made of it
    name: str = "{}.npz"


def only(episodes, *keys):
    return [{key: e[key] for key in keys} for e in episodes]


def never_terminal(episodes):
    ended = (e | {"truncated": e["terminated"] | e["truncated"]} for e in episodes)
    return [without_last_observation(e | {"terminated": e["terminated"] & False}) for e in ended]


def padded(array, rows):
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def stacked(parts, axis):
    return {name: np.stack([part[name] for part in parts], axis) for name in parts[0]}


def in_lanes(axis, **names):
    return stacked([joined(transitions(e, **names) for e in lane) for lane in LANES], axis)


def crafter(episodes=EPISODES):
    def recorded(e):
        arrays = as_arrivals(e) | {"done": observation_flags(e)["is_last"]}
        arrays["discount"][0] = 0
        return {"image": arrays.pop("observation"), **arrays}

    return Written(list(map(recorded, episodes)), episodes, lacks_steps=True)


def crafter_without_a_death():
    return crafter(EQUAL)


def imitation(episodes=EPISODES):
    arrays = joined({"obs": e["obs"], "acts": e["action"], "rews": e["reward"]} for e in episodes)
    arrays["indices"] = np.cumsum([len(e["action"]) for e in episodes[:-1]])
    arrays["terminal"] = np.array([e["terminated"][-1] for e in episodes])
    arrays["infos"] = np.array([{}] * len(arrays["acts"]))
    return Written(arrays, episodes, lacks_steps=True)


def imitation_of_one_episode():
    return imitation(EPISODES[:1])


def ogbench():
    parts = [
        {"observations": e["obs"], "actions": np.append(e["action"], e["action"][:1], axis=0)}
        | {"terminals": observation_flags(e)["is_last"], "qpos": e["obs"]}
        for e in EQUAL
    ]
    return Written(joined(parts), only(EQUAL, "obs", "action", "terminated", "truncated"))


def v_d4rl():
    types = ({"step_type": np.r_[0, np.ones(len(e["action"]) - 1, int), 2]} for e in EPISODES)
    return Written(joined(map(dict.__or__, map(as_arrivals, EPISODES), types)), EPISODES)


def rlds_with_only_a_discount():
    def recorded(e):
        steps = {"action": e["action"], "reward": e["reward"], "discount": 1.0 - e["terminated"]}
        arrays = {name: padded(array, len(e["obs"])) for name, array in steps.items()}
        return arrays | {"observation": e["obs"], "is_last": observation_flags(e)["is_last"]}

    return Written(joined(map(recorded, EPISODES)), EPISODES)


def dm_env_time_steps():
    parts = [as_arrivals(e) | {"action": e["action"]} for e in EPISODES]
    return Written(parts, EPISODES, lacks_steps=True)


def dummies_of_nan():
    parts = [as_arrivals(e) | {"terminated": np.append(np.nan, e["terminated"])} for e in EPISODES]
    for part in parts:
        part["action"][0] = part["reward"][0] = np.nan
    return Written(parts, EPISODES, lacks_steps=True)


def maniskill():
    parts = [{BARE.get(name, name): array for name, array in e.items()} for e in EPISODES]
    parts[4]["terminated"] = np.arange(8) == 2  # a success that did not last
    return Written(in_groups("traj_{}/", parts), EPISODES, lacks_steps=True)


def aloha():
    parts = [transitions(e, obs="observations/qpos", action="action") for e in EPISODES]
    expected = [
        {"obs": {"qpos": e["obs"]}, "action": e["action"]} for e in never_terminal(EPISODES)
    ]
    return Written(parts, expected, name="episode_{}.hdf5")


def stable_baselines_2():
    arrays = flat(**BARE, first="episode_starts") | {"episode_returns": np.ones(12)}
    return Written(arrays, never_terminal(EPISODES))


def lengths_beside_states():
    arrays = flat(**D4RL | {"obs": "states"}) | {"traj_lengths": LENGTHS}
    return Written(arrays, CUT, {"obs": "states", "others": "read"})


def td3():
    arrays = flat(obs="state", action="action", next_obs="next_state", reward="reward")
    arrays["not_done"] = 1.0 - flat(terminated="x")["x"][:, None]
    return Written(arrays, EPISODES, {"obs": "state", "discount": "not_done", "others": "read"})


def spinning_up():
    arrays = flat(obs="obs", next_obs="obs2", action="act", reward="rew", terminated="done")
    return Written(arrays, EPISODES, {"next_obs": "obs2", "others": "read"})


def cpprb():
    names = {"obs": "obs", "action": "act", "reward": "rew", "next_obs": "next_obs", "done": "done"}
    arrays = joined(transitions(e, **names) for e in BY_LANE)
    arrays |= {name: arrays[name][:, None].astype(np.float32) for name in ("rew", "done")}
    return Written(arrays, BY_LANE, {"time_limit": "5"})


def stable_baselines_3_with_several_environments():
    arrays = in_lanes(1, **BARE, next_obs="next_observations", done="dones", truncated="timeouts")
    return Written(arrays, BY_LANE, {"time_axis": "0"})


def torchrl_with_several_environments():
    names = {role: f"next/{role}" for role in ("reward", "terminated", "truncated", "done")}
    arrays = in_lanes(0, obs="observation", action="action", next_obs="next/observation", **names)
    return Written(
        arrays | {n: arrays[n][..., None] for n in names.values()}, BY_LANE, {"time_axis": "1"}
    )


def cleanrls_ppo():
    arrays = joined(transitions(e, **BARE, done="dones") for e in BY_LANE)
    arrays["dones"] = np.append(False, arrays["dones"][:-1])
    expected = list(map(without_last_observation, BY_LANE[:-1])) + never_terminal(BY_LANE[-1:])
    return Written(arrays, expected, {"rows": "late_flags", "time_limit": "5"})


def stacked_episodes():
    arrays = stacked([transitions(e, **BARE) for e in EQUAL], 0)
    return Written(arrays, never_terminal(EQUAL), {"time_axis": "1", "episodes": "one"})


def padded_episodes_with_lengths():
    parts = [{name: padded(a, 9 + (name == "obs")) for name, a in e.items()} for e in EPISODES]
    return Written(stacked(parts, 0) | {"lengths": LENGTHS}, EPISODES, {"time_axis": "1"})


def gymnasiums_vector_environment(names=PLAIN):
    def recorded(e, following):
        reset = episode(0, 1, False) | {"obs": np.stack([e["obs"][-1], following["obs"][0]])}
        reset |= {"reward": np.float32([0]), "truncated": np.array([False])}
        return joined(transitions(each, **names) for each in (e, reset))

    arrays = joined(map(recorded, EPISODES, EPISODES[1:] + EPISODES[:1]))
    return Written(arrays, EPISODES, {"rows": "autoreset"})


def gymnasiums_vector_environment_without_next_observations():
    return gymnasiums_vector_environment({role: role for role in EPISODES[0]})


WRITERS = [
    *(crafter, crafter_without_a_death, imitation, imitation_of_one_episode, ogbench, v_d4rl),
    *(rlds_with_only_a_discount, dm_env_time_steps, dummies_of_nan, maniskill, aloha),
    *(stable_baselines_2, lengths_beside_states, td3, spinning_up, cpprb, cleanrls_ppo),
    *(stable_baselines_3_with_several_environments, torchrl_with_several_environments),
    *(stacked_episodes, padded_episodes_with_lengths, gymnasiums_vector_environment),
    gymnasiums_vector_environment_without_next_observations,
]


def saved(written, tmp_path):
    if isinstance(written.arrays, list):
        return folder(tmp_path, written.name, written.arrays)
    return write(tmp_path / "d.npz", written.arrays)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_programs_layout_loads_as_its_episodes(writer, tmp_path, monkeypatch):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", 200)
    path = saved(written := writer(), tmp_path)
    found = answered(path, "holds:", written.answer) if written.answer else quietly(path)
    assert_episodes(found, written.episodes)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_programs_layout_loads_as_rows(writer, tmp_path):
    rows = quietly(saved(written := writer(), tmp_path), kind=ReplayBuffer)
    if written.lacks_steps:
        steps = joined(transitions(e, **PLAIN) for e in written.episodes)
        for role, name in zip(
            ["obs", "action", "reward", "next_obs", "terminated"], rows, strict=False
        ):
            assert_same(rows[name].reshape(steps[role].shape), steps[role])
        return
    whole = joined(written.arrays) if isinstance(written.arrays, list) else written.arrays
    for name in whole.keys() - {"episode_returns", "traj_lengths"}:
        group, _, member = name.partition("/")
        assert_same(rows[name] if name in rows else rows[group][member], whole[name])
