"""Episodes whose truth is known, written as each library would write them."""

import contextlib
import warnings

import h5py
import numpy as np
from support import assert_same

from shmreplay import TrajectoryBuffer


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


def assert_episodes(found, expected):
    """Extras apart."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same({key: ours[key] for key in theirs}, theirs)
