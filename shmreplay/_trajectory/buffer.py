"""`TrajectoryBuffer`: episodes, stored one observation a step and cut into windows when sampled."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Self

from numpy.typing import ArrayLike

from .._arguments import FilePath, flag
from .._buffer import RingBuffer
from .._reading.calls import SampledSteps
from .._ring.limiter import RateLimiter, same_limiter
from .._ring.steps import StepLayout, episode_schema
from .._ring.update import update_rows
from .._shm.creating import Lifetime
from .._shm.interrupts import counted, opens
from .._shm.waiting import Deadline
from .._summary.calls import ListedSteps
from .._summary.description import Description
from .._summary.episodes import episode_figures
from .._summary.rows import describe_ring
from .._values.autoreset import Autoreset
from .._values.batch import Batch, SequenceBatch
from .._values.field import Field, FieldTree
from .._values.nesting import Key
from .._values.types import Ids, Numbers, Value, VectorEnv
from .ale import AleVectorWriter
from .chains import Chains, EpisodeRows, add_episode
from .reader import EpisodeReader
from .writers import VectorWriter, Writer


class TrajectoryBuffer(RingBuffer, ListedSteps, SampledSteps[Batch, SequenceBatch]):
    """Episodes from any number of processes, sampled as n-step transitions, sequences or pairs.

    `capacity` counts stored observations (frames, with `frame_stack`), and `len` counts the steps
    that can be read: not the oldest few, whose observations have been replaced.
    """

    _layout_type = StepLayout
    _parsers = {StepLayout.kind: StepLayout.parse}  # noqa: RUF012
    _layout: StepLayout

    @classmethod
    @opens
    def create(
        cls,
        observation: FieldTree,
        action: FieldTree,
        capacity: int,
        *,
        extras: Mapping[str, FieldTree] | None = None,
        reward: Field | None = None,
        frame_stack: int | Mapping[str, int] = 1,
        name: str | None = None,
        alpha: float | None = None,
        eps: float = 1e-6,
        batch_size: int | None = None,
        limiter: RateLimiter | None = None,
        persist: bool = False,
        exist_ok: bool = False,
        overwrite: bool = False,
        path: FilePath | None = None,
        seed: int | None = None,
    ) -> Self:
        """Create a buffer and reserve its memory.

        `observation`, `action` and each of `extras` is a `Field`, a gymnasium space or a dict of
        them. `frame_stack=k` says that an observation is k frames, oldest first, along its first
        axis or its channels, so that each step stores only one; as a dict, it names the entries
        that are such stacks.
        `reward=Field(n)` gives each step n rewards. The other options are `ReplayBuffer.create`'s.
        """
        layout = StepLayout(
            episode_schema(observation, action, extras, reward),
            capacity,
            alpha=alpha,
            eps=eps,
            batch_size=batch_size,
            limiter=limiter,
            frame_stack=frame_stack,
        )
        lifetime = Lifetime(name, persist, exist_ok, overwrite, path, require=same_limiter(limiter))
        with cls._creating(layout, lifetime, seed) as self:
            return self

    def _open(self) -> None:
        super()._open()
        self._rows = EpisodeRows(self._ring, self._layout)

    def __len__(self) -> int:
        return self._core.readable_steps(self._core.size(), self._layout.frame_stack)

    def _fill(self) -> str:
        steps = self._core.readable_steps(self._core.glance(), self._layout.frame_stack)
        return f"{steps:,} / {self.capacity:,}"

    @opens
    def writer(self, defer_priority: bool = False) -> Writer:
        """A writer for one environment.

        With `defer_priority`, a step is not drawn until its first `update_priorities`, or until
        its writer ends.
        """
        return Writer(self, Chains(self._rows, 1, flag("defer_priority", defer_priority)))

    @opens
    def vector_writer(
        self,
        envs: VectorEnv | int,
        defer_priority: bool = False,
        *,
        autoreset_mode: str | Enum | None = None,
    ) -> VectorWriter:
        """A writer for a gymnasium vector environment, in any autoreset mode.

        For any other, pass the number of its environments and its `autoreset_mode`: "NextStep",
        "SameStep" or "Disabled".
        """
        autoreset = Autoreset(envs, autoreset_mode)
        chains = Chains(self._rows, autoreset.count, flag("defer_priority", defer_priority))
        return (AleVectorWriter if autoreset.may_go_on else VectorWriter)(self, chains, autoreset)

    @counted
    def add_episode(
        self,
        /,
        obs: Value,
        action: Value,
        reward: Numbers,
        *,
        terminated: Numbers,
        truncated: Numbers | None = None,
        priority: Numbers | None = None,
        timeout: float | None = None,
        **extras: Value,
    ) -> Ids:
        """Store an episode of T steps and T + 1 observations, and return its steps' ids.

        `terminated` says how it ended; if not so, then by truncation.
        """
        rest = {"action": action, "reward": reward, **extras}
        return add_episode(
            self._rows, obs, rest, terminated, truncated, priority, Deadline(timeout)
        )

    @counted
    def update(self, /, ids: ArrayLike, *, timeout: float | None = None, **values: Value) -> int:
        """Rewrite the action, reward or extras of stored steps, and return how many changed.

        `ids` may have any shape, such as a batch's `step_ids`, which the values then start with.
        Id -1 is passed over, as are steps that are gone. For a repeated id the last wins. It waits
        as `ReplayBuffer.update` does.
        """
        for name in values.keys() & {"obs", "terminated", "truncated"}:
            raise ValueError(f"update() cannot change {name!r}, on which other steps depend")
        return update_rows(self._ring, ids, values, timeout)

    def reader(self, start: str = "next") -> EpisodeReader:
        """Follow the steps in order, from the "next" to be added or the "oldest" that is stored."""
        return EpisodeReader(self, self._source, start)

    def describe(self, *, fields: Iterable[Key] | None = None) -> Description:
        """As `ReplayBuffer.describe`, with the finished episodes' lengths and returns.

        Each stored frame of an observation counts once.
        """
        return describe_ring(self._ring, fields, episodes=episode_figures(self.episode_table()))
