"""The recipes that read transitions, pairs and sequences from a ring of episodes."""

from typing import Any

from . import _core
from ._arguments import brief, suggestion
from ._layout import ID, Column, RingLayout
from ._recipe import Output, Recipe, Window

MAX_STEPS = 2**20
_FLOAT, _FLAG = Column.word(0, "float32"), Column.word(0, "bool")  # computed, so from no offset


def _stored(
    layout: RingLayout, role: int, time: tuple[int, ...] = (), partner: bool = False
) -> dict[str, Any]:
    """An output for every field, in one role."""

    def output(path: Any, _: object) -> Output:
        frames = (layout.frame_stack,) if layout.frames(path) > 1 else ()
        return Output(role, layout.columns[path], time + frames, partner)

    return layout.schema.tree(output)


def _extras(layout: RingLayout) -> tuple[str, ...]:
    return layout.schema.names[5:]


def _transition(layout: RingLayout, partner: bool = False) -> dict[str, Any]:
    first = _stored(layout, _core.FIRST, (), partner)
    return {
        "obs": _stored(layout, _core.BEFORE, (), partner)["obs"],
        "action": first["action"],
        "reward": Output(_core.RETURN, _FLOAT, (), partner),
        "next_obs": _stored(layout, _core.AFTER, (), partner)["obs"],
        "discount": Output(_core.DISCOUNT, _FLOAT, (), partner),
        "terminated": _stored(layout, _core.LAST, (), partner)["terminated"],
        **{name: first[name] for name in _extras(layout)},
    }


def transitions(layout: RingLayout, n_step: int, gamma: float) -> Recipe:
    window = Window(layout.frame_stack, steps=n_step, may_end_early=True, gamma=gamma)
    return Recipe(_transition(layout), window)


def pairs(layout: RingLayout, same_episode: bool, gamma: float) -> Recipe:
    """The second transition's arrays, its ids, and then the first's."""
    tree = {
        "second": _transition(layout, partner=True),
        "second_ids": Output(_core.FIRST, ID, (), True),
        "first": _transition(layout),
    }
    return Recipe(tree, Window(layout.frame_stack, across_episodes=not same_episode, gamma=gamma))


def sequences(
    layout: RingLayout,
    length: int,
    burn_in: int,
    stride: int,
    pad: bool,
    first_only: tuple[str, ...],
) -> Recipe:
    for name in first_only:
        if name not in _extras(layout):
            raise ValueError(
                f"first_only: {brief(name)} is not an extra; {suggestion(name, _extras(layout))}"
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
        **{name: (first if name in first_only else each)[name] for name in _extras(layout)},
    }
    return Recipe(tree, Window(layout.frame_stack, burn_in, length, stride, pad, timeline=True))
