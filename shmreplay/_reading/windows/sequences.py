"""`length=`: sequences of steps, within an episode or through a writer's resets."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from ... import _core
from ..._arguments import brief, flag, integer
from ..._ring.plan import Arrays, Output, Plan, Walk
from ..._ring.ring import Ring
from ..._ring.steps import StepLayout
from ..._values.batch import SequenceBatch
from ..._values.nesting import Key, Nesting, as_keys, changed_at, chosen, path_in
from ..planned import Planned, require_refillable
from .transitions import FLAG, INTEGER, as_steps, step_layout, stored_outputs, with_keys
from .window import Kept, Window, keyword


def _as_padding(name: str, pad: Any) -> bool | str:
    if not isinstance(pad, str):
        return flag(name, pad)
    if pad not in ("edge", "terminated"):
        raise ValueError(
            f"{name}: expected False, True for zeros, 'edge' or 'terminated', got {brief(pad)}"
        )
    return pad


def _as_keys_or_none(name: str, given: Any) -> tuple[Key, ...]:
    keys = given if isinstance(given, str) else tuple(dict.fromkeys(given)) or None
    return as_keys(keys, name) or ()


@dataclass(frozen=True, kw_only=True)
class Sequences(Window):
    chosen_by = ("length",)

    length: int = keyword(None, as_steps)
    burn_in: int = keyword(0, functools.partial(as_steps, least=0))
    stride: int = keyword(1, functools.partial(integer, least=1))
    pad: bool | str = keyword(False, _as_padding)
    joined: bool = keyword(False, flag)
    first_only: tuple[Key, ...] = keyword((), _as_keys_or_none)
    same_episode: bool = keyword(True, flag)

    def __post_init__(self) -> None:
        if self.pad and not self.same_episode:
            raise ValueError("same_episode=False takes no pad, since it runs on past an ending")
        if self.joined and not self.same_episode:
            raise ValueError(
                "same_episode=False takes no joined=True, since after a reset obs is not the "
                "next_obs of the step before"
            )

    def planned(self, kept: Kept) -> Planned:
        return kept(_plan, self)


def _plan(ring: Ring, window: Sequences) -> Planned:
    layout, steps = step_layout(ring), window.burn_in + window.length
    if not window.same_episode and (steps + 1) * (layout.frame_stack + 1) > _core.MAX_WINDOW:
        raise ValueError(f"length: {steps:,} steps across resets are too many")
    walk = Walk(
        layout.frame_stack,
        burn_in=window.burn_in,
        steps=window.length,
        stride=window.stride,
        may_end_early=bool(window.pad),
        only_if_terminated=window.pad == "terminated",
        repeats_edges=window.pad == "edge",
        timeline=True,
        across_episodes=not window.same_episode,
    )
    return _PlannedSequences(chosen(_outputs(layout, window, steps), window.fields), walk)


def _outputs(layout: StepLayout, window: Sequences, steps: int) -> dict[str, Any]:
    time = (steps,)
    each = stored_outputs(layout, _core.EACH, time)
    tree = {
        "obs": stored_outputs(layout, _core.BEFORE, time)["obs"],
        "action": each["action"],
        "reward": each["reward"],
        "next_obs": stored_outputs(layout, _core.AFTER, time)["obs"],
        "terminated": each["terminated"],
        "truncated": Output(_core.TRUNCATED, FLAG, time),
        "mask": Output(_core.MASK, FLAG, time),
        **{name: each[name] for name in layout.extras},
    }
    if window.joined:
        tree["obs"] = stored_outputs(layout, _core.JOINED, (steps + 1,))["obs"]
        del tree["next_obs"]
    stored = {key: tree[key] for key in tree if key not in ("terminated", "truncated", "mask")}
    for path in {path_in(stored, key, "first_only") for key in window.first_only}:
        tree = changed_at(tree, path, _first_only)
    if not window.same_episode:
        is_first = {"is_first": Output(_core.IS_FIRST, FLAG, time)}
        tree = with_keys(tree, is_first, "same_episode=False")
    return tree


def _first_only(output: Output) -> Output:
    if output.once or output.role == _core.FIRST:
        return output
    if output.role == _core.EACH:
        return replace(output, role=_core.FIRST, axes=())
    return replace(output, axes=output.axes[1:], once=True)


class _PlannedSequences(Planned):
    """The plan's last output is the batch's `step_ids`."""

    def __init__(self, tree: dict[str, Any], walk: Walk) -> None:
        step_ids = Output(_core.STEP_ID, INTEGER, (walk.burn_in + walk.steps,))
        super().__init__(Plan({"fields": tree, "step_ids": step_ids}, walk))
        self.fields = Nesting(tree)

    def batch(self, arrays: Arrays) -> SequenceBatch:
        outputs, ids, weights, probabilities = arrays
        batch = SequenceBatch(self.fields.nest(outputs), ids, weights, probabilities)
        batch.step_ids = outputs[-1]
        return batch

    def arrays_in(self, out: Any) -> Arrays:
        batch: Any = require_refillable(out, self.fields.names, SequenceBatch)
        outputs = [*self.fields.unnest(batch.values()), batch.step_ids]
        return Arrays(outputs, batch.ids, batch.weights, batch.probabilities)
