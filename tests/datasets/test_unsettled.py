"""What a dataset leaves open is refused, with the `keys=` for each way to read it."""

import numpy as np
import pytest
from recorded import (
    CUT,
    D4RL,
    EPISODES,
    PLAIN,
    STEPS,
    WHOLE,
    advised,
    answered,
    as_arrivals,
    assert_episodes,
    episode,
    flat,
    folder,
    in_groups,
    joined,
    loaded,
    observation_flags,
    quietly,
    transitions,
    write,
)
from support import assert_same

from shmreplay import FormatError, ReplayBuffer, TrajectoryBuffer

READ = {"others": "read"}
LENGTHS = np.array([len(e["action"]) for e in EPISODES])
BARE = {role: role for role in ("obs", "action", "reward")}
# A time limit of 5 steps ends three of these.
LIMITED = [episode(i, steps, steps < 5) for i, steps in enumerate([3, 5, 2, 5, 4, 5])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "d.npz"


def of(episodes, **names):
    return joined(transitions(e, **names) for e in episodes)


@pytest.mark.parametrize(
    ("role", "name"),
    [("obs", "s"), ("action", "ctrl"), ("reward", "r"), ("reward", "gain"), ("terminated", "fell")],
)
def test_an_array_with_an_unknown_name_is_offered_for_the_role_that_is_missing(role, name, path):
    write(path, flat(**WHOLE | {role: name}) | {"qpos": np.ones((STEPS, 2))})
    found = answered(path, f"'{role}'", {role: name} | READ)
    assert_episodes(found, EPISODES)
    assert all("qpos" in e and name not in e for e in found)


def test_rewards_are_zero_only_if_nothing_could_be_them(path):
    arrays = flat(**WHOLE)
    others = {"qpos": np.ones((STEPS, 2)), "seed": 3}
    rewards = arrays.pop("rewards")
    assert not any(e["reward"].any() for e in loaded(write(path, arrays | others), "no rewards"))
    for spare in {"time": rewards}, {"reward_parts": others["qpos"]}, {"rews_": np.ones(3)}:
        found = answered(write(path, arrays | spare), "'reward'", {"reward": "none"})
        assert not any(e["reward"].any() for e in found)


@pytest.mark.parametrize("role", ["reward", "terminated", "truncated"])
def test_keys_that_forget_a_role_are_refused(role, path):
    keys = D4RL | {"truncated": "timeouts"}
    write(path, flat(**keys))
    forgetful = {key: name for key, name in keys.items() if key != role}
    assert_episodes(answered(path, "one could|may also end", keys, forgetful), CUT)


def test_a_discount_that_says_nothing_does_not_hide_a_spare_flag(path):
    write(path, flat(**WHOLE | {"terminated": "fell"}) | {"discount": np.full(STEPS, 0.99)})
    assert_episodes(answered(path, "'terminated'", {"terminated": "fell"} | READ), EPISODES)


def test_a_flag_for_each_episode_may_say_how_it_ended(tmp_path):
    for name in "terminated", "success":
        ended = [{key: e[key] for key in BARE} | {name: e["terminated"][-1]} for e in EPISODES]
        folder(tmp_path, "{}.npz", ended)
        if name == "terminated":
            assert_episodes(loaded(tmp_path), EPISODES)
    assert_episodes(answered(tmp_path, "one could", {"terminated": "success"} | READ), EPISODES)


def test_a_flag_that_does_not_fall_on_known_ends_is_only_an_extra(path):
    arrays = flat(**BARE, next_obs="next_obs", first="is_first")
    write(path, arrays | {"closed": np.arange(STEPS) % 5 == 3})
    assert [len(e["closed"]) for e in loaded(path, "all episodes are truncated")] == list(LENGTHS)


@pytest.mark.parametrize("kind", [TrajectoryBuffer, ReplayBuffer])
@pytest.mark.parametrize(("fill", "slots"), [(0, 40), (np.nan, 1)])
def test_unfilled_slots_do_not_become_steps(fill, slots, kind, path, any_blocks):
    arrays = flat(**WHOLE)
    unfilled = {
        name: np.full_like(a[:slots], a.dtype != bool and fill) for name, a in arrays.items()
    }
    write(path, joined([arrays, unfilled]))
    found = answered(path, f"{slots} rows may be unfilled", {"zeros": "padding"}, kind=kind)
    if kind is ReplayBuffer:
        assert_same(found, arrays)
        assert quietly(path, {"zeros": "steps"}, kind).size == STEPS + slots
    else:
        assert_episodes(found, EPISODES)


def test_the_padding_of_episodes_that_stay_done_does_not_become_steps(path):
    def padded(e):
        extra = 9 - len(e["action"])
        return {
            name: np.concatenate([a, np.repeat(a[-1:] * (a.dtype == bool), extra, axis=0)])
            for name, a in e.items()
        }

    write(path, in_groups("episode_{}/", map(padded, EPISODES)))
    assert_episodes(answered(path, "unfilled", {"zeros": "padding"}), EPISODES)


def test_a_grid_worlds_last_steps_may_be_all_zeros(path):
    cells, ends = np.array([0, 1, 0, 0, 0]), np.arange(5) == 4
    arrays = {"obs": cells, "action": np.array([2, 1, 0, 0, 0]), "reward": 0 * cells}
    write(path, arrays | {"terminated": ends & False, "truncated": ends})
    assert_same(quietly(path)[0]["obs"], cells)


@pytest.mark.parametrize(
    ("surplus", "marks", "keys"),
    [(0, [], None), (0, [], BARE), (1, [], None), (1, ["terminals"], None), (0, ["done"], None)],
)
def test_without_a_mark_nothing_is_joined_into_one_episode(surplus, marks, keys, path):
    whole = EPISODES[1]
    arrays = transitions(whole, **BARE) | {name: np.zeros(7, bool) for name in marks}
    write(path, arrays | ({"obs": whole["obs"]} if surplus else {}))
    found = answered(path, "no array says where", (keys or {}) | {"episodes": "one"}, keys)
    assert_episodes(found, [whole if surplus else CUT[1]])


def test_a_step_index_that_is_never_zero_does_not_make_one_episode(path):
    keys = BARE | {"step_index": "t"}
    write(path, transitions(EPISODES[1], **BARE) | {"t": np.arange(1, 8)})
    (found,) = answered(path, "no array says where", keys | {"episodes": "one"}, keys)
    assert_same(found["step_index"], np.arange(1, 7))


def test_a_file_is_no_episode_unless_its_name_or_its_rows_say_so(tmp_path):
    folder(tmp_path, "{}.npz", [transitions(e, **BARE) for e in EPISODES])
    found = answered(tmp_path, "no array says where", {"episodes": "one"})
    assert [len(e["obs"]) for e in found] == list(LENGTHS)


def test_a_flag_on_the_last_row_does_not_show_that_a_file_is_one_episode(path):
    write(path, of(EPISODES[1:3], **D4RL))
    with pytest.raises(FormatError, match="no array says where"):
        quietly(path)


def test_episodes_of_one_observation_are_no_steps(path):
    write(path, flat(**D4RL) | {"terminals": np.zeros(STEPS), "timeouts": np.ones(STEPS)})
    with pytest.raises(FormatError, match="each episode has only one observation"):
        quietly(path)


def test_done_alone_is_terminal_where_the_lengths_show_no_limit(path):
    fallen = [episode(i, steps, True) for i, steps in enumerate([3, 5, 3, 4])]
    names = {"obs": "obs", "action": "act", "reward": "rew", "next_obs": "next_obs", "done": "done"}
    assert_episodes(quietly(write(path, of(fallen, **names))), fallen)
    with pytest.raises(FormatError, match="time limit is 5 steps"):
        quietly(write(path, of([*fallen, fallen[1]], **names)))


def test_terminal_flags_alone_do_not_show_the_time_limits(path):
    fallen = [e for e in EPISODES if e["terminated"][-1]]
    found = answered(write(path, of(fallen, **D4RL)), "may also end", {"episodes": "marked"})
    assert_episodes(found, [e for e in CUT if e["terminated"][-1]])


@pytest.mark.parametrize(
    ("role", "array"),
    [
        ("truncated", flat(truncated="x")["x"]),
        ("first", flat(first="x")["x"]),
        ("episode", np.arange(12).repeat(LENGTHS)),
        ("step_index", np.concatenate([np.arange(n) for n in LENGTHS])),
        ("next_obs", flat(next_obs="x")["x"]),
        ("lengths", LENGTHS),
        ("starts", LENGTHS.cumsum() - LENGTHS),
        ("starts", LENGTHS.cumsum()[:-1]),
        ("ends", LENGTHS.cumsum()),
        ("ends", LENGTHS.cumsum() - 1),
    ],
)
def test_whatever_could_divide_episodes_is_offered(role, array, path):
    found = answered(write(path, flat(**D4RL) | {"x": array}), "may also end", {role: "x"} | READ)
    assert_episodes(found, EPISODES if role == "next_obs" else CUT)


@pytest.mark.parametrize(
    "listed",
    [
        {"episode_lengths": LENGTHS},
        {"episode_ends": LENGTHS.cumsum()},
        {"episode_starts": LENGTHS.cumsum() - LENGTHS},
    ],
    ids=lambda listed: next(iter(listed)),
)
def test_a_list_with_a_known_name_divides_episodes(listed, path, any_blocks):
    assert_episodes(quietly(write(path, flat(**D4RL) | listed)), CUT)
    assert_same(quietly(path, kind=ReplayBuffer), flat(**D4RL))


@pytest.mark.parametrize("listed", [{"indices": [3, 7]}, {"episode_lengths": LENGTHS[:-1]}])
def test_a_list_that_may_mean_something_else_does_not(listed, path):
    assert_episodes(quietly(write(path, flat(**WHOLE) | listed)), EPISODES)
    with pytest.raises(FormatError, match="may also end"):
        quietly(write(path, flat(**D4RL) | listed))


@pytest.mark.parametrize("others", [{}, {"discount": 0.99}, {"masks": 1}])
def test_done_alone_does_not_say_which_endings_are_terminal(others, path):
    arrays = of(LIMITED, **BARE, next_obs="next_obs", done="done")
    write(path, arrays | {name: np.full(24, value) for name, value in others.items()})
    assert_episodes(answered(path, "nothing tells terminal", {"time_limit": "5"}), LIMITED)
    for limit, terminated in ("none", True), ("all", False), (6, True):
        assert {e["terminated"][-1] for e in quietly(path, {"time_limit": limit})} == {terminated}


def test_unless_a_whole_episode_that_is_as_long_ends_without_it(path):
    arrays = of(LIMITED, **BARE, next_obs="next_obs", terminated="done")
    assert_episodes(quietly(write(path, arrays)), LIMITED)
    arrays = of(LIMITED[1:4:2], **BARE, next_obs="next_obs", done="done")
    wrapped = {name: np.roll(array[3:-1], 4, axis=0) for name, array in arrays.items()}
    with pytest.raises(FormatError, match="nothing tells terminal"):
        quietly(write(path, wrapped))


def test_terminals_that_are_set_at_time_limits_too_are_not_believed(path):
    names = BARE | {"next_obs": "next_obs", "done": "terminals"}
    either = {"done": "terminals", "terminated": "none"} | READ
    masks = {"masks": 1.0 - flat(terminated="x")["x"]}
    for arrays in flat(**names, truncated="timeouts"), flat(**names) | masks:
        assert_episodes(answered(write(path, arrays), "at time limits too", either), EPISODES)
    write(path, of(LIMITED[1::2], **names))
    assert_episodes(
        answered(path, "at time limits too", either | {"time_limit": "5"}), LIMITED[1::2]
    )


@pytest.mark.parametrize("surplus", [0, 1])
def test_a_name_does_not_make_one_episode_of_several(surplus, tmp_path):
    parts = [of(EPISODES[at : at + 6], **D4RL, truncated="timeouts") for at in (0, 6)]
    for part, last in zip(parts * surplus, EPISODES[5::6], strict=False):
        part["observations"] = np.concatenate([part["observations"], last["obs"][-1:]])
    folder(tmp_path, "rollout_{}.npz", parts)
    found = answered(tmp_path, "goes on after a flag", {"episodes": "marked"})
    assert_episodes(found, [EPISODES[i] if surplus and i % 6 == 5 else CUT[i] for i in range(12)])


def test_shuffled_rows_are_no_episodes(path):
    order = np.random.default_rng(0).permutation(STEPS)
    write(path, arrays := {name: array[order] for name, array in flat(**PLAIN).items()})
    found = answered(path, "as if they were shuffled", {"episodes": "marked"})
    assert_same(np.concatenate([e["obs"][1:] for e in found]), arrays["next_obs"])
    assert_same(quietly(path, kind=ReplayBuffer), arrays)


def test_advice_that_would_not_load_is_not_given(path):
    write(path, flat(**D4RL) | {"episode_id": np.arange(STEPS) % 2})
    with pytest.raises(FormatError, match="several environments in turn") as caught:
        quietly(path)
    assert not advised(caught.value)


def test_each_open_question_gets_its_own_answer(path):
    write(path, of(LIMITED, obs="s", action="a", reward="r", next_obs="next_s", done="d"))
    keys = {"obs": "s", "action": "a", "reward": "r", "done": "d", "time_limit": "5"} | READ
    assert_episodes(answered(path, "episodes need 'obs'", keys), LIMITED)


def test_the_config_file_can_give_an_answer(path):
    write(path, of(LIMITED, **BARE | {"reward": "r"}, next_obs="next_obs", done="done"))
    (config := path.with_name("c.yaml")).write_text(
        "load: d.npz\nkeys: {reward: r, time_limit: 5, others: read}"
    )
    with TrajectoryBuffer.from_config(config) as buffer:
        assert_episodes(list(buffer.episodes()), LIMITED)


def with_flags(e):
    return {name: np.append(False, e[name]) for name in ("terminated", "truncated")}


@pytest.mark.parametrize("dummy", [0, -1])
def test_a_dummy_first_row_beside_flags_is_not_taken_for_a_step(dummy, tmp_path):
    parts = [as_arrivals(e) | with_flags(e) for e in EPISODES]
    for part in parts:
        del part["discount"]
        part["action"][0] = dummy
    folder(tmp_path, "{}.npz", parts)
    assert_episodes(answered(tmp_path, "which rows are steps", {"rows": "arrivals"}), EPISODES)
    rows = quietly(tmp_path, {"rows": "arrivals"}, ReplayBuffer)
    assert_same(rows["next_observation"], flat(next_obs="x")["x"])


@pytest.mark.parametrize(("rows", "pad"), [("departures", (0, 1)), ("reward_on_arrival", (1, 0))])
def test_a_dummy_last_row_is_not_taken_for_a_step(rows, pad, path):
    sparse = [e | {"reward": e["reward"] * e["terminated"]} for e in EPISODES]
    parts = [
        {"obs": e["obs"], "action": np.pad(e["action"], [(0, 1), (0, 0)]), **with_flags(e)}
        | {"reward": np.pad(e["reward"], pad)}
        for e in sparse
    ]
    write(path, joined(parts))
    assert_episodes(answered(path, "which rows are steps", {"rows": rows}), sparse)


def test_the_name_of_a_flag_does_not_cost_an_episode_its_last_step(tmp_path):
    folder(tmp_path, "{}.npz", [transitions(e, **BARE, terminated="is_terminal") for e in EPISODES])
    assert_episodes(answered(tmp_path, "which rows are steps", {"rows": "steps"}), CUT)


@pytest.mark.parametrize(("rows", "at"), [("departures", 3), ("reward_on_arrival", 0)])
def test_sparse_rewards_do_not_show_which_side_of_an_observation_they_lie(rows, at, path):
    sparse = [episode(i, 3, i == 1) | {"reward": np.float32([0, 1, 0])} for i in range(3)]
    parts = [
        {"obs": e["obs"], "action": np.pad(e["action"], [(0, 1), (0, 0)]), **observation_flags(e)}
        | {"reward": np.insert(e["reward"], at, 0)}
        for e in sparse
    ]
    assert_episodes(answered(write(path, joined(parts)), "either side", {"rows": rows}), sparse)


def test_a_camera_is_not_dropped_from_the_observation_unasked(path):
    parts = [transitions(e, **PLAIN | {"obs": "obs/x", "next_obs": "next_obs/x"}) for e in EPISODES]
    parts[0]["obs/camera"] = np.ones((2, 4, 4))
    write(path, in_groups("demo_{}/", parts))
    found = answered(path, "'obs/camera' is a part of 'obs'", {"obs": {"x": "obs/x"}} | READ)
    assert_episodes(found, [e | {"obs": {"x": e["obs"]}} for e in EPISODES])


def test_observations_with_an_unknown_name_are_not_dropped_from_rows(tmp_path):
    parts = [{"states" if name == "obs" else name: a for name, a in e.items()} for e in EPISODES]
    folder(tmp_path, "episode_{}.npz", parts)
    rows = answered(tmp_path, "equally long", {"obs": "states"} | READ, kind=ReplayBuffer)
    assert_same(rows, {name: flat(**PLAIN)[name] for name in rows})
    assert set(rows) == set(PLAIN)


def test_a_table_can_do_without_its_shorter_arrays(path):
    write(path, {"a": np.ones(3), "b": np.arange(4)})
    rows = answered(path, "equally long", {"b": "b", "others": "skip"}, kind=ReplayBuffer)
    assert_same(rows, {"b": np.arange(4)})
