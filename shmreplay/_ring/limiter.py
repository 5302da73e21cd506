"""`RateLimiter`: the option that keeps collectors and learners in step, and its two waits."""

from dataclasses import dataclass

from .. import _core
from .._arguments import integer, real
from .._shm.waiting import Deadline, wait


@dataclass(frozen=True)
class RateLimiter:
    """Keeps rows sampled in proportion to rows added, by blocking whichever side is ahead.

    Adding is free until `min_size` rows are stored, and sampling waits for that. From there,
    `(added - min_size) * samples_per_insert - sampled` stays within `tolerance` of 0, give or take
    one call for each thread. Pass it as `create(limiter=...)`.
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


def wait_to_add(
    core: _core.Ring, limiter: RateLimiter | None, rows: int, deadline: Deadline
) -> None:
    if limiter is not None and rows:
        free = max(0, limiter.min_size - core.size())
        require_room(limiter, inserts=rows - free, samples=1)
        wait(
            core, lambda: core.may_add(rows), deadline, "learners to catch up with the rate limiter"
        )


def wait_to_sample(
    core: _core.Ring, limiter: RateLimiter | None, rows: int, deadline: Deadline
) -> None:
    if limiter is None:
        return
    require_room(limiter, inserts=1, samples=rows)
    if not core.may_sample(rows):  # asked first, since reads go on after a shutdown
        what = "collectors to add what the rate limiter requires"
        wait(core, lambda: core.may_sample(rows), deadline, what)


def starve(core: _core.Ring, limiter: RateLimiter | None) -> str:
    """For a sampler that got nothing, and so never catches up. Returns the end of its message."""
    if limiter is None:
        return ""
    core.starve()
    return "; the rate limiter lets writers through until something is drawn"
