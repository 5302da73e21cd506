"""`RateLimiter`, which keeps collectors and learners in step: setting it, and its two waits."""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass

from .. import _core
from .._arguments import integer, real
from .._shm.company import raise_if_never_written
from .._shm.creating import another
from .._shm.segment import Segment
from .._shm.waiting import Deadline, attempts, wait


@dataclass(frozen=True)
class RateLimiter:
    """Keeps rows sampled in proportion to rows added, by blocking whichever side is ahead.

    Adding is free until `min_size` rows are stored, and sampling waits for that. From there,
    `added * samples_per_insert - sampled` stays within `tolerance` of 0, give or take one call for
    each thread. Pass it as `create(limiter=...)`, or assign it to `buffer.limiter`.
    """

    samples_per_insert: float
    min_size: int
    tolerance: float

    def __post_init__(self) -> None:
        ratio = real("samples_per_insert", self.samples_per_insert, 1e-9, 1e9)
        vars(self).update(
            samples_per_insert=ratio,
            min_size=integer("min_size", self.min_size, 1),
            tolerance=real("tolerance", self.tolerance, 0),
        )
        require_room(self, inserts=1, samples=1)


def require_room(limiter: RateLimiter, *, inserts: int, samples: int) -> None:
    """Refuses batches that could never pass through the limiter's window."""
    needed = (inserts * limiter.samples_per_insert + samples) / 2
    if needed > limiter.tolerance:
        raise ValueError(
            f"the rate limiter needs a tolerance of at least {needed:g} to add {inserts} and "
            f"sample {samples} at a time, and has {limiter.tolerance:g}; raise it, or use smaller "
            "batches"
        )


_made = functools.lru_cache(16)(RateLimiter)


def current(core: _core.Ring) -> RateLimiter | None:
    arguments = core.limiter()
    return arguments and _made(*arguments)


def as_arguments(limiter: RateLimiter | None) -> tuple[float, int, float]:
    """For the core."""
    return astuple(limiter) if limiter else (0.0, 0, 0.0)


def replace_limiter(core: _core.Ring, limiter: RateLimiter | None) -> None:
    """The same one again changes nothing, so a restarted learner goes on where it was."""
    if limiter != current(core) and not any(
        core.start_limiter(0, as_arguments(limiter)) for _ in attempts()
    ):
        raise TimeoutError("another process began to set the limiter, and has stopped")


def same_limiter(wanted: RateLimiter | None) -> Callable[[Segment], None]:
    """For `exist_ok`: a buffer must have this limiter now, or have been created with it."""

    def require(segment: Segment) -> None:
        if isinstance(core := segment.core, _core.Ring):
            first = segment.blueprint.describe()["limiter"]
            if wanted not in (first and RateLimiter(**first), current(core)):
                raise another(segment.attachment.place, "limiter", current(core), wanted)

    return require


def wait_to_add(core: _core.Ring, rows: int, deadline: Deadline) -> None:
    def may_add() -> bool:
        if limiter := current(core):  # on each look, since it may be replaced meanwhile
            free = max(0, limiter.min_size - core.size())
            require_room(limiter, inserts=rows - free, samples=1)
        return core.may_add(rows)

    if rows and core.limiter():
        wait(core, may_add, deadline, "learners to catch up with the rate limiter", to_add=True)


def wait_to_sample(core: _core.Ring, rows: int, deadline: Deadline, in_epoch: bool = False) -> None:
    def may_sample() -> bool:
        if limiter := current(core):
            require_room(limiter, inserts=1, samples=rows)
        if not (may := core.may_sample(rows)) and core.is_copy():
            raise_if_never_written(core, in_epoch)
        return may

    if not may_sample():  # asked first, since reads go on after a shutdown
        what = "collectors to add what the rate limiter requires"
        wait(core, may_sample, deadline, what, rows_of=[core])


def starve(core: _core.Ring) -> str:
    """For a sampler that got nothing, and so never catches up. Returns the end of its message."""
    if not core.limiter():
        return ""
    core.starve()
    return "; the rate limiter lets writers through until something is drawn"
