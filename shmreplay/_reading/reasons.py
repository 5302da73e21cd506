"""Why a window cannot be read, in words: one sentence for each `enum obstacle` of the core."""

import collections

from .. import _core
from .._errors import EmptyError
from .._ring.limiter import starve
from .._values.types import Ids
from .planned import Planned

BUSY = "rows stay in the middle of a write; raise the capacity"


def reason_for(obstacle: int, planned: Planned, longest: int | None = None) -> str:
    """`longest` is the most steps that any episode has stored, if that is known."""
    walk = planned.plan.walk
    if obstacle == _core.NO_FRAMES and not (walk.timeline and walk.across_episodes):
        return "the observations before a step were evicted; raise the capacity"
    words = {
        _core.GONE: "the row has been replaced, or was never added",
        _core.BUSY: BUSY,
        _core.TAKEN_OUT: "the row, or another in its window, was removed",
        _core.NOT_A_STEP: "the row is the observation that opens an episode, and not a step",
        _core.UNALIGNED: f"a step's index in its episode must be a multiple of {walk.stride}",
        _core.NO_MASS: "a row has priority 0, or a deferred one that was not yet given",
    }
    return words.get(obstacle) or _too_few_steps(planned, longest)


def _too_few_steps(planned: Planned, longest: int | None) -> str:
    walk = planned.plan.walk
    if planned.gaps:
        if longest is None:
            return f"a pair needs a stored step at least {planned.gaps[0]} steps later"
        whose = "one writer's" if walk.across_episodes else "the longest episode's"
        return f"{whose} stored steps are at most {max(0, longest - 1)} apart"
    if walk.future in (_core.UNIFORM, _core.FINAL):
        return "a future step is chosen only in an episode that has ended"
    if walk.across_episodes:
        return f"a window needs {walk.burn_in + walk.steps} stored steps of one writer"
    if walk.may_end_early:
        end = "a termination" if walk.only_if_terminated else "its episode's end"
        return f"a step needs {walk.steps} steps stored from it on, or {end}"
    if longest is not None and longest < walk.steps:
        return (
            f"the longest episode has {longest} steps, which is shorter than the window of "
            f"{walk.steps}; lower the length, or pass pad=True"
        )
    return f"a window needs {walk.steps} stored steps of one episode"


def counted_reasons(obstacles: Ids, planned: Planned, longest: int) -> list[str]:
    """The commonest first. `obstacles` has the number of rows that met each."""
    counts: collections.Counter[str] = collections.Counter()
    for obstacle, rows in enumerate(obstacles.tolist()):
        if rows and obstacle not in (_core.GONE, _core.NOT_A_STEP):  # which `len` leaves out
            counts[reason_for(obstacle, planned, longest)] += rows
    return [f"{reason} ({rows:,} of them)" for reason, rows in counts.most_common()]


def fall_short(core: _core.Ring, asked: int, found: int, reasons: list[str], partial: bool) -> None:
    """Raises `EmptyError`, unless `partial` accepts the `found` windows."""
    why = ", and ".join(reasons)
    if found:
        message = (
            f"asked for {asked}, and only {found} can be drawn: {why or 'no more are stored'}; "
            "partial=True takes them"
        )
    else:
        message = f"nothing can be drawn: {why or 'the buffer is empty'}"
    if not (partial and found):
        message += starve(core)
    if not partial:
        raise EmptyError(message)
