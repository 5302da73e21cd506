"""Transitions of `n_step` steps: the default window on episodes, and parts that others reuse."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from ... import _core
from ..._arguments import brief, integer, real
from ..._ring.layout import Column
from ..._ring.plan import Output, Plan, Walk
from ..._ring.ring import Ring
from ..._ring.steps import StepLayout
from ..._values.nesting import chosen
from ..planned import Planned
from .offsets import Offsets, as_offsets, at_offsets
from .window import MAX_STEPS, Kept, Window, keyword

Future = tuple[int, float]  # the core's kind, and its decay
NO_FUTURE = _core.NO_FUTURE, 0.0
# For outputs that are computed, and so are read from no place in the row.
FLOAT, FLAG, INTEGER = Column.word(0, "float32"), Column.word(0, "bool"), Column.word(0)
_UNSEEN_ODDS = 0.001  # the share of a future's odds that a reader does not wait for

as_steps = functools.partial(integer, least=1, most=MAX_STEPS)
as_gamma = functools.partial(real, least=0, most=1)


def as_future(name: str, future: Any) -> Future:
    if isinstance(future, str):
        kinds = {"uniform": _core.UNIFORM, "final": _core.FINAL}
        if future not in kinds:
            raise ValueError(
                f"{name}: expected 'uniform', 'final' or a number, got {brief(future)}"
            )
        return kinds[future], 0.0
    if not 0 < (decay := real(name, future, 0, 1)) < 1:
        raise ValueError(f"{name}: expected a number between 0 and 1, got {future}")
    return _core.GEOMETRIC, decay


@dataclass(frozen=True, kw_only=True)
class Transitions(Window):
    n_step: int = keyword(1, as_steps)
    gamma: float = keyword(0.99, as_gamma)
    future: Future = keyword(NO_FUTURE, as_future)
    offsets: Offsets = keyword((), as_offsets)

    def planned(self, kept: Kept) -> Planned:
        return kept(_plan, self)


def _plan(ring: Ring, window: Transitions) -> Planned:
    layout = step_layout(ring)
    tree = transition_outputs(layout)
    if window.future != NO_FUTURE:
        later = {
            "future_obs": stored_outputs(layout, _core.AFTER, (), True)["obs"],
            "gap": Output(_core.GAP, INTEGER),
        }
        tree = with_keys(tree, later, "future=")
    walk = transition_walk(layout, window.n_step, window.gamma, window.future)
    if window.offsets:
        tree, walk = at_offsets(tree, walk, window.offsets, layout.schema.structure)
    planned = Planned(Plan(chosen(tree, window.fields), walk))
    planned.horizon = horizon_of(window.future)
    return planned


def step_layout(ring: Ring) -> StepLayout:
    assert isinstance(ring.layout, StepLayout)
    return ring.layout


def stored_outputs(
    layout: StepLayout, role: int, time: tuple[int, ...] = (), partner: bool = False
) -> dict[str, Any]:
    """An output for every field, in one role."""

    def output(path: Any, _: object) -> Output:
        frames = layout.frames(path)
        axes = (*time, frames) if frames > 1 else time
        return Output(role, layout.columns[path], axes, partner, frames)

    return layout.schema.tree(output)


def transition_outputs(layout: StepLayout, partner: bool = False) -> dict[str, Any]:
    first = stored_outputs(layout, _core.FIRST, (), partner)
    return {
        "obs": stored_outputs(layout, _core.BEFORE, (), partner)["obs"],
        "action": first["action"],
        "reward": Output(_core.RETURN, layout.columns["reward",], (), partner),
        "next_obs": stored_outputs(layout, _core.AFTER, (), partner)["obs"],
        "discount": Output(_core.DISCOUNT, FLOAT, (), partner),
        "terminated": stored_outputs(layout, _core.LAST, (), partner)["terminated"],
        **{name: first[name] for name in layout.extras},
    }


def transition_walk(layout: StepLayout, n_step: int, gamma: float, future: Future) -> Walk:
    kind, decay = future
    return Walk(
        layout.frame_stack,
        steps=n_step,
        n_step=n_step,
        may_end_early=True,
        gamma=gamma,
        future=kind,
        decay=decay,
    )


def horizon_of(future: Future) -> int:
    """The steps that hold nearly all of a geometric future's odds; 0 for the other kinds."""
    kind, decay = future
    return math.ceil(math.log(_UNSEEN_ODDS, decay)) if kind == _core.GEOMETRIC else 0


def with_keys(tree: dict[str, Any], added: dict[str, Any], keyword: str) -> dict[str, Any]:
    for key in added.keys() & tree.keys():
        raise ValueError(f"{keyword} adds the key {key!r} to a batch, and an extra has that name")
    return tree | added
