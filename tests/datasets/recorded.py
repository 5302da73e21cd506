"""Episodes whose truth is known, written as each library would write them."""

import ast
import contextlib
import re
import warnings

import h5py
import numpy as np
import pytest
from support import assert_same

from shmreplay import FormatError, TrajectoryBuffer


def episode(number, steps, terminated):
    rng = np.random.default_rng(number)
    last = np.arange(steps) == steps - 1
    return {
        "obs": rng.normal(size=(steps + 1, 2)).astype(np.float32),
        "action": rng.normal(size=(steps, 3)).astype(np.float32),
        "reward": rng.normal(size=steps).astype(np.float32),
        "terminated": last & terminated,
        "truncated": last & (not terminated),
    }


# More than ten, so that their order by name is not their order by number.
EPISODES = [episode(i, 2 + i * 5 % 7, i % 3 != 1) for i in range(12)]
STEPS = sum(len(e["action"]) for e in EPISODES)
PLAIN = {role: role for role in (*EPISODES[0], "next_obs")}
D4RL = {"obs": "observations", "action": "actions", "reward": "rewards", "terminated": "terminals"}
WHOLE = D4RL | {"truncated": "timeouts", "next_obs": "next_observations"}


def transitions(e, **names):
    """The arrays that `names` asks for, under those names."""
    done = e["terminated"] | e["truncated"]
    arrays = e | {"obs": e["obs"][:-1], "next_obs": e["obs"][1:], "done": done}
    arrays["first"] = np.arange(len(done)) == 0
    return {name: arrays[role] for role, name in names.items()}


def joined(parts):
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def flat(**names):
    return joined(transitions(e, **names) for e in EPISODES)


def without_last_observation(e):
    """What is left of an episode whose file lacks that."""
    if e["terminated"][-1]:
        return e | {"obs": np.concatenate([e["obs"][:-1], e["obs"][-2:-1]])}
    return {key: array[1:] if key == "truncated" else array[:-1] for key, array in e.items()}


CUT = [without_last_observation(e) for e in EPISODES]


def as_arrivals(e):
    """As DrQ stores it."""
    action, reward = (np.insert(e[key], 0, 0, axis=0) for key in ("action", "reward"))
    discount = np.append(1, ~e["terminated"]).astype(np.float32)
    arrays = {"observation": e["obs"], "action": action, "reward": reward[:, None]}
    return arrays | {"discount": discount[:, None]}


def observation_flags(e):
    place = np.arange(len(e["obs"]))
    last = place == place[-1]
    return {"is_first": place == 0, "is_last": last, "is_terminal": last & e["terminated"][-1]}


def folder(path, pattern, parts):
    for i, part in enumerate(parts):
        write(path / pattern.format(i), part)
    return path


def in_groups(pattern, parts):
    return {pattern.format(i) + name: a for i, part in enumerate(parts) for name, a in part.items()}


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@contextlib.contextmanager
def warns_of(*phrases):
    """One warning with all of these, or without any, none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(w.message) for w in caught if w.category is UserWarning]
    assert len(messages) == bool(phrases), messages
    assert all(phrase in messages[0] for phrase in phrases), messages[0]


def loaded(path, *phrases, **options):
    with warns_of(*phrases), TrajectoryBuffer.load(path, **options) as buffer:
        buffer.check()
        episodes = [dict(e) for e in buffer.episodes()]
        assert len(buffer) == sum(len(e["reward"]) for e in episodes)
        return episodes


def quietly(path, keys=None, kind=TrajectoryBuffer):
    """Its episodes, or its rows, whatever the warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        with kind.load(path, keys=keys) as buffer:
            return list(map(dict, buffer.episodes())) if kind is TrajectoryBuffer else buffer[:]


def advised(error):
    return [ast.literal_eval(keys) for keys in re.findall(r"(?m)^  keys=(.*)$", str(error))]


def answered(path, problem, answer, keys=None, kind=TrajectoryBuffer):
    """It is refused, and `answer` is among the advice. What that loads."""
    with pytest.raises(FormatError, match=problem) as caught:
        quietly(path, keys, kind)
    assert answer in advised(caught.value), caught.value
    return quietly(path, answer, kind)


def assert_episodes(found, expected):
    """Extras apart."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same({key: ours[key] for key in theirs}, theirs)
