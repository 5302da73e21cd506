"""The windows on a ring of episodes: transitions, sequences and pairs."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import brief, suggestion
from .._ring.layout import ID, Column
from .._ring.plan import Arrays, Output, Plan, Walk
from .._ring.read import RowReader
from .._ring.steps import StepLayout
from .._sampling.window import BatchWindow, Candidates, Result, Window, require_refillable
from .._values.batch import Batch, Pair, first_rows
from .._values.nesting import flatten_tree
from .._values.tensors import copied
from .episode_map import EpisodeMap

MAX_STEPS = 2**20
_FLOAT, _FLAG = Column.word(0, "float32"), Column.word(0, "bool")  # computed, so from no offset


def _stored(
    layout: StepLayout, role: int, time: tuple[int, ...] = (), partner: bool = False
) -> dict[str, Any]:
    """An output for every field, in one role."""

    def output(path: Any, _: object) -> Output:
        frames = (layout.frame_stack,) if layout.frames(path) > 1 else ()
        return Output(role, layout.columns[path], time + frames, partner)

    return layout.schema.tree(output)


def _transition(layout: StepLayout, partner: bool = False) -> dict[str, Any]:
    first = _stored(layout, _core.FIRST, (), partner)
    return {
        "obs": _stored(layout, _core.BEFORE, (), partner)["obs"],
        "action": first["action"],
        "reward": Output(_core.RETURN, _FLOAT, (), partner),
        "next_obs": _stored(layout, _core.AFTER, (), partner)["obs"],
        "discount": Output(_core.DISCOUNT, _FLOAT, (), partner),
        "terminated": _stored(layout, _core.LAST, (), partner)["terminated"],
        **{name: first[name] for name in layout.extras},
    }


class _StepWindow(Window[Result]):
    """A window whose rows are found by following links."""

    def candidates(self, reader: RowReader) -> Candidates:
        episodes, walk = EpisodeMap(reader), self.plan.walk
        started = episodes.has_frames(walk)
        drawable = started & (episodes.index % walk.stride == 0) & episodes.has_steps(walk)
        reach = episodes.steps_ahead(across_episodes=walk.across_episodes)
        if started.any():
            obstacle = self._obstacle(episodes, started)
        else:
            obstacle = "the observations before the stored steps were evicted; raise the capacity"
        stored = int(episodes.is_step.sum())
        return Candidates(episodes.ids[drawable], stored, obstacle, reach[drawable])

    @abstractmethod
    def _obstacle(self, episodes: EpisodeMap, started: NDArray[np.bool_]) -> str:
        """Why a step cannot be drawn though it is `started`: its observation is stored."""


class Transitions(_StepWindow[Batch], BatchWindow):
    def __init__(self, layout: StepLayout, n_step: int, gamma: float) -> None:
        walk = Walk(layout.frame_stack, steps=n_step, may_end_early=True, gamma=gamma)
        super().__init__(Plan(_transition(layout), walk))

    def _obstacle(self, episodes: EpisodeMap, started: NDArray[np.bool_]) -> str:
        return _lacks_steps(self.plan.walk)


def _lacks_steps(walk: Walk) -> str:
    return f"a step needs {walk.steps} steps stored from it on, or its episode's end"


class Sequences(_StepWindow[Batch], BatchWindow):
    def __init__(
        self,
        layout: StepLayout,
        length: int,
        *,
        burn_in: int,
        stride: int,
        pad: bool,
        first_only: tuple[str, ...],
    ) -> None:
        for name in first_only:
            if name not in layout.extras:
                raise ValueError(
                    f"first_only: {brief(name)} is not an extra; {suggestion(name, layout.extras)}"
                )
        time = (burn_in + length,)
        each, first = _stored(layout, _core.EACH, time), _stored(layout, _core.FIRST)
        tree = {
            "obs": _stored(layout, _core.BEFORE, time)["obs"],
            "action": each["action"],
            "reward": each["reward"],
            "next_obs": _stored(layout, _core.AFTER, time)["obs"],
            "terminated": each["terminated"],
            "truncated": Output(_core.TRUNCATED, _FLAG, time),
            "mask": Output(_core.MASK, _FLAG, time),
            **{name: (first if name in first_only else each)[name] for name in layout.extras},
        }
        walk = Walk(
            layout.frame_stack,
            burn_in=burn_in,
            steps=length,
            stride=stride,
            may_end_early=pad,
            timeline=True,
        )
        super().__init__(Plan(tree, walk))

    def _obstacle(self, episodes: EpisodeMap, started: NDArray[np.bool_]) -> str:
        walk, longest = self.plan.walk, int(episodes.index[episodes.is_step].max()) + 1
        if (episodes.index[started] % walk.stride).all():
            return f"no stored step's index in its episode is a multiple of {walk.stride}"
        if walk.may_end_early:
            return _lacks_steps(walk)
        if longest < walk.steps:
            return (
                f"the longest episode has {longest} steps, which is shorter than the window of "
                f"{walk.steps}; lower the length, or pass pad=True"
            )
        return f"a window needs {walk.steps} stored steps of one episode, and its burn-in"


def plan_pairs(layout: StepLayout, same_episode: bool, gamma: float) -> Plan:
    """Apart from `Pairs`, so that one plan serves every range of gaps."""
    tree = {
        "first": _transition(layout),
        "second": _transition(layout, partner=True),
        "second_ids": Output(_core.FIRST, ID, of_partner=True),
    }
    return Plan(tree, Walk(layout.frame_stack, across_episodes=not same_episode, gamma=gamma))


class Pairs(_StepWindow[Pair]):
    """Two transitions. The second's batch has copies of the first's weights and probabilities."""

    def __init__(self, plan: Plan, gap_range: tuple[int, int]) -> None:
        super().__init__(plan)
        self.gap_range = gap_range

    def _obstacle(self, episodes: EpisodeMap, started: NDArray[np.bool_]) -> str:
        across = self.plan.walk.across_episodes
        reach = episodes.steps_ahead(across_episodes=across)[started].max()
        whose = "one writer's" if across else "the longest episode's"
        return f"{whose} stored steps are at most {reach} apart"

    def batch(self, arrays: Arrays) -> Pair:
        tree, weights, probabilities = (
            self.plan.nest(arrays.outputs),
            arrays.weights,
            arrays.probabilities,
        )
        return (
            Batch(tree["first"], arrays.ids, weights, probabilities),
            Batch(tree["second"], tree["second_ids"], copied(weights), copied(probabilities)),
        )

    def arrays_in(self, out: object) -> Arrays:
        if not (isinstance(out, tuple) and len(out) == 2):
            raise TypeError(
                f"out: expected the pair of batches from an earlier call, got {brief(out)}"
            )
        first, second = (require_refillable(b, tuple(self.plan.structure["first"])) for b in out)
        outputs = list(flatten_tree((dict(first), dict(second), second.ids)))
        return Arrays(outputs, first.ids, first.weights, first.probabilities)

    def refilled(self, out: Pair, size: int) -> Pair:
        first, second = out
        second.weights[:], second.probabilities[:] = first.weights, first.probabilities
        return out if size == first.size else (first_rows(first, size), first_rows(second, size))
