"""Whole episodes in lists: what a TrajectoryBuffer should give, worked out the slow way."""

from dataclasses import dataclass, field

import numpy as np

from shmreplay import Field, Ragged

TIMESTEP = "obs", "action", "reward", "next_obs", "terminated", "truncated", "mask"


class Numbers:
    """How the model's numbers are written as observations and actions, and as the memory."""

    field = memory_field = Field((), "int64")
    spell = spell_memory = staticmethod(lambda numbers: numbers)


class AnyLength:
    """0, which is also padding, is empty."""

    field, memory_field = Field((None, 2), "int64"), Field((), str)

    @staticmethod
    def spell(numbers):
        if np.ndim(numbers):
            return [AnyLength.spell(number) for number in numbers]
        return np.full((numbers and 1 + numbers % 5 * 40, 2), numbers)

    @staticmethod
    def spell_memory(numbers):
        return np.vectorize(lambda number: str(number or ""), [object])(numbers).tolist()


def in_numbers(batch):
    """The same batch, with what `AnyLength` spelled read back."""
    for name, entry in batch.items():
        if isinstance(entry, Ragged):
            numbers = [part[0, 0] if len(part) else 0 for part in entry.reshape(-1)]
            assert all(map(np.array_equal, entry.reshape(-1), AnyLength.spell(numbers)))
            batch[name] = np.array(numbers, int).reshape(entry.lengths.shape)
        elif name != "mask" and entry.dtype == object:
            batch[name] = np.vectorize(lambda text: int(text or 0), [int])(entry)
    return batch


@dataclass
class Episode:
    writer: int
    frames: list  # (row id, value)
    steps: list = field(default_factory=list)  # (id, action, reward, terminated, truncated)
    over: bool = False


class Model:
    def __init__(self, capacity, stack, rewards=(), spelling=Numbers):
        """`rewards` is the shape of a step's reward."""
        self.per_entry = np.arange(1, np.prod(rewards, dtype=int) + 1).reshape(rewards)
        self.capacity, self.stack, self.spelling = capacity, stack, spelling
        self.episodes, self.open, self.rows = [], {}, 0

    def row(self):
        self.rows += 1
        return self.rows - 1, 1000 + self.rows

    def end(self, writer):
        if writer in self.open:
            self.open.pop(writer).over = True

    def reset(self, writer):
        self.end(writer)
        self.open[writer] = Episode(writer, [self.row() for _ in range(self.stack)])
        self.episodes.append(self.open[writer])
        return self.obs(self.open[writer], 0)

    def step(self, writer, terminated, truncated):
        episode = self.open[writer]
        episode.frames.append(row := self.row())
        episode.steps.append(
            (row[0], -row[1], (row[0] % 7 - 2.0) * self.per_entry, terminated, truncated)
        )
        if terminated or truncated:
            self.end(writer)
        return episode.steps[-1], self.obs(episode, len(episode.steps))

    def obs(self, episode, t):
        values = [value for _, value in episode.frames[t : t + self.stack]]
        return values if self.stack > 1 else values[0]

    def stored(self, episode, t):
        """Whether the episode is there from the observation before step t on."""
        return episode.frames[t][0] >= self.rows - self.capacity

    def all_steps(self):
        return [(e, t) for e in self.episodes for t in range(len(e.steps))]

    def transitions(self, n, gamma):
        found = {}
        for episode, t in self.all_steps():
            steps = episode.steps[t : t + n]
            if self.stored(episode, t) and (len(steps) == n or episode.over):
                found[steps[0][0]] = {
                    "obs": self.obs(episode, t),
                    "action": steps[0][1],
                    "reward": sum(step[2] * gamma**i for i, step in enumerate(steps)),
                    "next_obs": self.obs(episode, t + len(steps)),
                    "discount": 0 if steps[-1][3] else gamma ** len(steps),
                    "terminated": steps[-1][3],
                    "memory": steps[0][1],
                }
        return found

    def at_offsets(self, n, gamma, offsets):
        found, transitions = {}, self.transitions(n, gamma)
        ahead = max(max(steps) + (n if key == "obs" else 1) for key, steps in offsets.items())
        back = min(0, *map(min, offsets.values()))
        for episode, t in self.all_steps():
            row_id, count = episode.steps[t][0], len(episode.steps)
            is_whole = self.stored(episode, max(0, t + back)) and (
                episode.over or t + ahead <= count
            )
            if row_id not in transitions or not is_whole:
                continue
            series = {
                "obs": [self.obs(episode, u) for u in range(count)],
                "next_obs": [self.obs(episode, u) for u in range(count + 1)],
                "action": [step[1] for step in episode.steps],
                "reward": [step[2] for step in episode.steps],
                "memory": [step[1] for step in episode.steps],
            }
            found[row_id] = row = transitions[row_id] | {"mask": {}}
            for given, steps in offsets.items():
                for key in (given, "next_obs") if given == "obs" else (given,):
                    times = np.add(steps, min(t + n, count) if key == "next_obs" else t)
                    row[key] = np.take(series[key], times, axis=0, mode="clip")
                    row["mask"][key] = (times >= 0) & (times < len(series[key]))
        return found

    def timestep(self, episode, t, pad=True):
        if pad == "edge" and not 0 <= t < len(episode.steps):
            return *self.timestep(episode, 0 if t < 0 else len(episode.steps) - 1)[:-1], False
        if not 0 <= t < len(episode.steps):
            nothing = np.zeros_like(self.obs(episode, 0))
            return nothing, 0, 0 * self.per_entry, nothing, False, False, False
        _, action, reward, terminated, truncated = episode.steps[t]
        truncated |= episode.over and t == len(episode.steps) - 1 and not terminated
        return (
            self.obs(episode, t),
            action,
            reward,
            self.obs(episode, t + 1),
            terminated,
            truncated,
            True,
        )

    def sequences(self, length, burn_in, stride, pad, joined=False):
        found = {}
        for episode, t in self.all_steps():
            may_pad = episode.steps[-1][3] if pad == "terminated" else pad and episode.over
            first, complete = max(0, t - burn_in), t + length <= len(episode.steps) or may_pad
            if t % stride == 0 and complete and self.stored(episode, first):
                times = range(t - burn_in, t + length)
                columns = zip(*(self.timestep(episode, u, pad) for u in times), strict=True)
                row = dict(zip(TIMESTEP, map(np.array, columns), strict=True))
                if joined:
                    del row["next_obs"]
                    row["obs"] = np.array(
                        [self.padded_obs(episode, u, pad) for u in (*times, t + length)]
                    )
                found[episode.steps[t][0]] = row | {"memory": episode.steps[first][1]}
        return found

    def padded_obs(self, episode, t, pad):
        nearest = min(max(t, 0), len(episode.steps))
        return np.multiply(self.obs(episode, nearest), nearest == t or pad == "edge")

    def step_ids(self, row_id, length, burn_in):
        episode, t = next((e, t) for e, t in self.all_steps() if e.steps[t][0] == row_id)
        steps = range(t - burn_in, t + length)
        return [episode.steps[u][0] if 0 <= u < len(episode.steps) else -1 for u in steps]

    def streams(self, length, burn_in, stride):
        """Sequences across resets, each with its steps' ids."""
        found = {}
        for writer in {episode.writer for episode in self.episodes}:
            steps = [(e, t) for e, t in self.all_steps() if e.writer == writer]
            for at in range(burn_in, len(steps) - length + 1):
                run, (episode, t) = steps[at - burn_in : at + length], steps[at]
                if t % stride == 0 and self.stored(*run[0]):
                    columns = zip(*(self.timestep(*step) for step in run), strict=True)
                    values = dict(zip(TIMESTEP, map(np.array, columns), strict=True))
                    values |= {"memory": values["action"], "is_first": [u == 0 for _, u in run]}
                    found[episode.steps[t][0]] = values, [e.steps[u][0] for e, u in run]
        return found

    def futures(self, future, n):
        """For each step that can be drawn: its later observations, and the chance of each."""
        found, transitions = {}, self.transitions(n, 1)
        for episode, t in self.all_steps():
            gaps = np.arange(1, len(episode.steps) - t + 1)
            if episode.steps[t][0] in transitions and (episode.over or not isinstance(future, str)):
                odds = {"uniform": gaps > 0, "final": gaps == gaps[-1]}.get(future)
                odds = future**gaps if odds is None else odds
                later = [self.obs(episode, t + gap) for gap in gaps]
                found[episode.steps[t][0]] = later, odds / odds.sum()
        return found

    def newest(self, n):
        ids = sorted(e.steps[t][0] for e, t in self.all_steps())
        return [row_id for row_id in ids if row_id >= self.rows - self.capacity][-n:]

    def update(self, row_id, action, reward):
        """Returns whether that is a stored step."""
        for episode, t in self.all_steps():
            if episode.steps[t][0] == row_id >= self.rows - self.capacity:
                episode.steps[t] = (row_id, action, reward * self.per_entry, *episode.steps[t][3:])
                return True
        return False

    def pairs(self, gap, same_episode):
        groups = {}
        for episode, t in self.all_steps():
            groups.setdefault(id(episode) if same_episode else episode.writer, []).append(
                (episode, t)
            )
        return {
            e.steps[t][0]: later.steps[u][0]
            for steps in groups.values()
            for (e, t), (later, u) in zip(steps, steps[gap:], strict=False)
            if self.stored(e, t)
        }


def play(model, writer, key, event):
    """`writer` is None when only the model is to follow."""
    spell, spell_memory = model.spelling.spell, model.spelling.spell_memory
    if event == "reset" or key not in model.open:
        obs = model.reset(key)
        return writer and writer.reset(spell(obs))
    (row_id, action, *outcome), obs = model.step(key, event == "terminate", event == "truncate")
    if writer:
        given = writer.step(spell(action), spell(obs), *outcome, memory=spell_memory(action))
        assert given == row_id
