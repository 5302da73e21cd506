"""The windows on a ring of episodes: transitions, sequences and pairs."""

from dataclasses import replace
from typing import Any

from .. import _core
from .._arguments import brief
from .._ring.layout import ID, Column
from .._ring.plan import Arrays, Output, Plan, Walk
from .._ring.steps import StepLayout
from .._sampling.window import BatchWindow, Window, require_refillable
from .._values.batch import Batch, Pair, SequenceBatch, first_rows
from .._values.nesting import Key, Keys, Nesting, changed_at, chosen, flatten_tree, path_in
from .._values.tensors import copied
from .offsets import Offsets, at_offsets

Future = tuple[int, float]  # the core's kind, and its decay
NO_FUTURE = _core.NO_FUTURE, 0.0
# Computed, and so from no offset.
_FLOAT, _FLAG, _INTEGER = Column.word(0, "float32"), Column.word(0, "bool"), Column.word(0)


def _stored(
    layout: StepLayout, role: int, time: tuple[int, ...] = (), partner: bool = False
) -> dict[str, Any]:
    """An output for every field, in one role."""

    def output(path: Any, _: object) -> Output:
        frames = layout.frames(path)
        return Output(
            role, layout.columns[path], (*time, frames) if frames > 1 else time, partner, frames
        )

    return layout.schema.tree(output)


def _transition(layout: StepLayout, partner: bool = False) -> dict[str, Any]:
    first = _stored(layout, _core.FIRST, (), partner)
    return {
        "obs": _stored(layout, _core.BEFORE, (), partner)["obs"],
        "action": first["action"],
        "reward": Output(_core.RETURN, layout.columns["reward",], (), partner),
        "next_obs": _stored(layout, _core.AFTER, (), partner)["obs"],
        "discount": Output(_core.DISCOUNT, _FLOAT, (), partner),
        "terminated": _stored(layout, _core.LAST, (), partner)["terminated"],
        **{name: first[name] for name in layout.extras},
    }


def with_keys(tree: dict[str, Any], added: dict[str, Any], keyword: str) -> dict[str, Any]:
    for key in added.keys() & tree.keys():
        raise ValueError(f"{keyword} adds the key {key!r} to a batch, and an extra has that name")
    return tree | added


def transition_outputs(layout: StepLayout, future: int) -> dict[str, Any]:
    tree = _transition(layout)
    if future == _core.NO_FUTURE:
        return tree
    later = {
        "future_obs": _stored(layout, _core.AFTER, (), True)["obs"],
        "gap": Output(_core.GAP, _INTEGER),
    }
    return with_keys(tree, later, "future=")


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


def transitions(
    layout: StepLayout, n_step: int, gamma: float, future: Future, offsets: Offsets, fields: Keys
) -> BatchWindow:
    tree = transition_outputs(layout, future[0])
    walk = transition_walk(layout, n_step, gamma, future)
    if offsets:
        tree, walk = at_offsets(tree, walk, offsets, layout.schema.structure)
    return BatchWindow(Plan(chosen(tree, fields), walk))


def _first_only(output: Output) -> Output:
    if output.once or output.role == _core.FIRST:
        return output
    if output.role == _core.EACH:
        return replace(output, role=_core.FIRST, axes=())
    return replace(output, axes=output.axes[1:], once=True)


class Sequences(Window[SequenceBatch]):
    def __init__(
        self,
        layout: StepLayout,
        length: int,
        *,
        burn_in: int,
        stride: int,
        pad: bool | str,
        first_only: tuple[Key, ...],
        same_episode: bool,
        fields: Keys,
    ) -> None:
        if pad and not same_episode:
            raise ValueError("same_episode=False takes no pad, since it runs on past an ending")
        if (
            not same_episode
            and (burn_in + length + 1) * (layout.frame_stack + 1) > _core.MAX_WINDOW
        ):
            raise ValueError(f"length: {burn_in + length:,} steps across resets are too many")
        time = (burn_in + length,)
        each = _stored(layout, _core.EACH, time)
        tree = {
            "obs": _stored(layout, _core.BEFORE, time)["obs"],
            "action": each["action"],
            "reward": each["reward"],
            "next_obs": _stored(layout, _core.AFTER, time)["obs"],
            "terminated": each["terminated"],
            "truncated": Output(_core.TRUNCATED, _FLAG, time),
            "mask": Output(_core.MASK, _FLAG, time),
            **{name: each[name] for name in layout.extras},
        }
        stored = {key: tree[key] for key in ("obs", "action", "reward", "next_obs", *layout.extras)}
        for path in {path_in(stored, key, "first_only") for key in first_only}:
            tree = changed_at(tree, path, _first_only)
        if not same_episode:
            is_first = {"is_first": Output(_core.IS_FIRST, _FLAG, time)}
            tree = with_keys(tree, is_first, "same_episode=False")
        self._fields = Nesting(tree := chosen(tree, fields))
        walk = Walk(
            layout.frame_stack,
            burn_in=burn_in,
            steps=length,
            stride=stride,
            may_end_early=bool(pad),
            repeats_edges=pad == "edge",
            timeline=True,
            across_episodes=not same_episode,
        )
        super().__init__(
            Plan({"fields": tree, "step_ids": Output(_core.STEP_ID, _INTEGER, time)}, walk)
        )

    def batch(self, arrays: Arrays) -> SequenceBatch:
        outputs, ids, weights, probabilities = arrays
        batch = SequenceBatch(self._fields.nest(outputs), ids, weights, probabilities)
        batch.step_ids = outputs[-1]
        return batch

    def arrays_in(self, out: object) -> Arrays:
        batch = require_refillable(out, self._fields.names)
        if not isinstance(batch, SequenceBatch):
            raise ValueError(f"out: expected a batch of sequences from this buffer, got {out!r}")
        outputs = [*self._fields.unnest(batch.values()), batch.step_ids]
        return Arrays(outputs, batch.ids, batch.weights, batch.probabilities)


def plan_pairs(layout: StepLayout, same_episode: bool, gamma: float, fields: Keys) -> Plan:
    """Apart from `Pairs`, so that one plan serves every range of gaps."""
    tree = {
        "first": chosen(_transition(layout), fields),
        "second": chosen(_transition(layout, partner=True), fields),
        "second_ids": Output(_core.FIRST, ID, of_partner=True),
    }
    return Plan(tree, Walk(layout.frame_stack, across_episodes=not same_episode, gamma=gamma))


class Pairs(Window[Pair]):
    """Two transitions. The second's batch has copies of the first's weights and probabilities."""

    def __init__(self, plan: Plan, gap_range: tuple[int, int]) -> None:
        super().__init__(plan)
        self.gap_range = gap_range

    def batch(self, arrays: Arrays) -> Pair:
        outputs, ids, weights, probabilities = arrays
        tree = self.plan.nest(outputs)
        return (
            Batch(tree["first"], ids, weights, probabilities),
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

    def refilled(self, out: Pair, size: int | None) -> Pair:
        first, second = out
        second.weights[:], second.probabilities[:] = first.weights, first.probabilities
        return out if size is None else (first_rows(first, size), first_rows(second, size))
