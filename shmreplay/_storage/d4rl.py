"""A plain dataset of transitions, such as D4RL's, seen as the rows of episodes."""

from typing import Any

import numpy as np

from .._errors import FormatError
from .._ring.steps import StepLayout, episode_schema
from .._values.nesting import flatten_tree
from .._values.types import Array
from .blocks import Block
from .datasets import Plain
from .formats import Source

_SPELLINGS = {
    "obs": ("obs", "observation", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminals", "terminations", "done", "dones"),
    "truncated": ("truncated", "timeouts", "truncations"),
    "next_obs": ("next_obs", "next_observation", "next_observations"),
}


class Episodes(Source):
    """An episode starts after an ending, and wherever an observation is not the last one's next.

    Without next observations, a step takes the following row's. The last step before a time limit
    then has none and is left out; one that terminates, and so needs none, repeats its own.
    """

    def __init__(self, plain: Plain) -> None:
        self._plain, self.what, tree = plain, plain.what, plain.layout.schema.tree()
        self._keys = {ours: key for ours, keys in _SPELLINGS.items() for key in keys if key in tree}
        for needed in ("obs", "action", "reward", "terminated"):
            if needed not in self._keys:
                raise FormatError(
                    f"{self.what}: episodes need an array named one of {_SPELLINGS[needed]}"
                )
        self._extras = {key: field for key, field in tree.items() if key not in self._keys.values()}
        schema = episode_schema(tree[self._keys["obs"]], tree[self._keys["action"]], self._extras)
        self._starts: list[tuple[int, int]] = [(0, 0)]  # for each block: first id, and step index
        for block in range(len(plain.bounds) - 1):
            rows = self._convert(block)
            self._starts.append(
                (
                    self._starts[-1][0] + len(rows),
                    int(rows.notes["index"][-1]) + 1 if len(rows) else self._starts[-1][1],
                )
            )
        self.bounds = np.array([first for first, _ in self._starts])
        self.layout = StepLayout(schema, self._starts[-1][0] or 1, frame_stack=1)

    def read(self, block: int) -> Block:
        return self._convert(block)

    def _convert(self, block: int) -> Block:
        start, stop = self._plain.bounds[block : block + 2].tolist()
        lead = min(start, 1)  # a row on either side shows where episodes begin and end
        data = self._plain.layout.schema.nest(self._plain.rows(start - lead, stop + 1))

        def arrays(name: str) -> list[Any]:
            return list(flatten_tree(data[self._keys[name]]))

        obs, terminated = arrays("obs"), arrays("terminated")[0].reshape(-1) != 0
        truncated = (
            arrays("truncated")[0].reshape(-1) != 0
            if "truncated" in self._keys
            else terminated & False
        )
        if len(terminated) != len(obs[0]) or len(truncated) != len(obs[0]):
            raise FormatError(f"{self.what}: expected one flag a row for how episodes end")
        ends, kept = terminated | truncated, np.ones(len(terminated), bool)
        if "next_obs" in self._keys:
            following = arrays("next_obs")
            if [a.shape for a in following] != [a.shape for a in obs]:
                raise FormatError(
                    f"{self.what}: expected next observations shaped like observations"
                )
            for now, then in zip(obs, following, strict=True):
                ends[:-1] |= (now[1:] != then[:-1]).any(axis=tuple(range(1, now.ndim)))
        else:
            ends[-1] = True
            following = [array[np.arange(len(ends)) + ~ends] for array in obs]
            kept = terminated | ~ends
        opens = np.append(True, ends[:-1]) & kept
        steps = [*following, *arrays("action"), *arrays("reward"), terminated, truncated]
        steps += flatten_tree({key: data[key] for key in self._extras})
        own = np.flatnonzero(kept[: lead + stop - start])
        return self._interleave(block, own[own >= lead], opens, obs, steps)

    def _interleave(
        self, block: int, own: Array, opens: Array, obs: list[Array], steps: list[Array]
    ) -> Block:
        """Puts an opening row before each episode's first step."""
        first_id, first_index = self._starts[block]
        source = own.repeat(1 + opens[own])
        opening = np.append(source[1:] == source[:-1], False)[: len(source)]
        fields = [array[source] for array in steps]
        for i, array in enumerate(fields):
            array[opening] = obs[i][source[opening]] if i < len(obs) else 0
        place = np.arange(len(source))
        index = place - 1 - np.maximum.accumulate(np.where(opening, place, -1 - first_index))
        ids = first_id + place
        return Block(
            fields,
            {"id": ids, "writer": 0 * ids, "previous": ids - 1, "index": index, "last": ids < 0},
        )
