"""`TrajectoryBuffer`: episodes, stored one observation a step and cut into windows when sampled."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, Literal, Self

from numpy.typing import ArrayLike

from .._arguments import FilePath, flag
from .._buffer import RingBuffer
from .._ring.limiter import RateLimiter, same_limiter
from .._ring.steps import StepLayout, episode_schema
from .._ring.update import update_rows
from .._sampling.hindsight import Hindsight
from .._sampling.window import Window
from .._shm.creating import Lifetime
from .._shm.interrupts import counted, opens
from .._shm.waiting import Deadline
from .._summary.description import Description
from .._summary.rows import describe_ring
from .._values.autoreset import Autoreset
from .._values.batch import Batch, Pair, SequenceBatch
from .._values.field import Field, FieldTree
from .._values.nesting import Key, as_keys
from .._values.types import Device, Ids, Numbers, Value, VectorEnv
from .ale import AleVectorWriter
from .chains import Chains, EpisodeRows, add_episode
from .options import Windows
from .outcomes import episode_figures
from .reader import EpisodeReader
from .relabel import TerminalSteps
from .whole_episodes import whole_episodes
from .writers import VectorWriter, Writer


class TrajectoryBuffer(RingBuffer):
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
        self._windows = Windows(self._layout)
        self._terminal_steps = TerminalSteps(self._ring)

    def __len__(self) -> int:
        return self._core.readable_steps(self._core.size(), self._layout.frame_stack)

    def _fill(self) -> str:
        steps = self._core.readable_steps(self._core.glance(), self._layout.frame_stack)
        return f"{steps:,} / {self.capacity:,}"

    @staticmethod
    def _sampling_method(keywords: Mapping[str, object]) -> str:
        if "length" in keywords:
            return "sample_sequences"
        return "sample_pairs" if "min_gap" in keywords else "sample"

    def _window_of(self, keywords: Mapping[str, Any]) -> Window[Any]:
        method = self._sampling_method(keywords)
        given = getattr(TrajectoryBuffer, method).__kwdefaults__ | dict(keywords)
        if method == "sample_sequences":
            names = "length", "burn_in", "stride", "pad", "first_only", "same_episode", "fields"
            return self._windows.sequences(*map(given.get, names))
        if method == "sample_pairs":
            gaps = given["min_gap"], given.get("max_gap")
            return self._windows.pairs(*gaps, *map(given.get, ("same_episode", "gamma", "fields")))
        return self._transitions(
            *map(given.get, ("hindsight", "n_step", "gamma", "future", "offsets", "fields"))
        )

    def _transitions(
        self, hindsight: Any, n_step: Any, gamma: Any, future: Any, offsets: Any, fields: Any
    ) -> Window[Batch]:
        if hindsight is None:
            return self._windows.transitions(n_step, gamma, future, offsets, fields)
        relabelling = self._windows.relabelling(hindsight, n_step, gamma, future, offsets, fields)
        window = relabelling.window(hindsight, self._core.fractions)
        if hindsight.terminated is None:
            self._terminal_steps.require_none()
        return window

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

    def sample(
        self,
        batch_size: int | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        future: str | float | None = None,
        hindsight: Hindsight | None = None,
        offsets: Mapping[Any, Iterable[int]] | None = None,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Random transitions of up to `n_step` steps, whose target is always
        `reward + discount * V(next_obs)`.

        The batch has obs, action, reward, next_obs, discount, terminated, and the first step's
        extras. The other keywords are `ReplayBuffer.sample`'s.

        `future` adds future_obs, a later observation of the step's episode, and gap, its distance
        from obs in steps. "uniform" and "final" draw only from finished episodes. A number g below
        1 gives gap k in proportion to `g ** k`, over the steps stored so far. `hindsight` relabels
        goals, and adds relabelled.

        `offsets`, such as `{"obs": [-1, 0], "action": range(50)}`, gives those keys a time axis,
        counted in steps from the drawn one; next_obs gets those of obs. Beyond its episode a key
        repeats its first or last value, and `batch["mask"][key]` is false.
        """
        window = self._transitions(hindsight, n_step, gamma, future, offsets, fields)
        return self._sampler.sample(
            window, batch_size, beta, replace, partial, newest, batches, device, out, timeout
        )

    def get(
        self,
        ids: ArrayLike,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        offsets: Mapping[Any, Iterable[int]] | None = None,
        length: int | None = None,
        burn_in: int = 0,
        stride: int = 1,
        pad: bool | Literal["edge"] = False,
        first_only: Iterable[Key] = (),
        same_episode: bool = True,
        partial: bool = False,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
    ) -> Batch:
        """The transitions with these ids, deferred ones too: what a collector needs for priorities.

        With `length`, the sequences that they name, as `sample_sequences` gives them. One that is
        gone or still lacks steps raises `KeyError`, or with `partial` is left out.
        """
        shape = burn_in, stride, pad, first_only, same_episode
        window: Window[Batch] = self._windows.by_id(n_step, gamma, offsets, length, fields, *shape)
        return self._sampler.get(window, ids, partial=partial, device=device)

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

    def sample_sequences(
        self,
        batch_size: int | None,
        length: int,
        *,
        burn_in: int = 0,
        stride: int = 1,
        pad: bool | Literal["edge"] = False,
        first_only: Iterable[Key] = (),
        same_episode: bool = True,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        out: SequenceBatch | None = None,
        timeout: float | None = None,
    ) -> SequenceBatch:
        """Random runs of one episode's steps, as `[batch, burn_in + length, ...]`.

        The batch has obs, action, reward, next_obs, terminated, truncated, mask, and the extras.
        `ids` name the first step after the burn-in, whose index in its episode is a multiple of
        `stride`. Steps before an episode's start, and with `pad` after its end, are zeros with
        `mask` false; with `pad="edge"` they repeat the nearest step instead. Keys in `first_only`
        have no time axis, and are the first unmasked step's. The batch's `step_ids` name every
        step, and are -1 where it is masked.

        `same_episode=False` follows one writer through its resets, pads nothing, and adds is_first.
        """
        window = self._windows.sequences(
            length, burn_in, stride, pad, first_only, same_episode, fields
        )
        return self._sampler.sample(
            window, batch_size, beta, replace, partial, newest, batches, device, out, timeout
        )

    def sample_pairs(
        self,
        batch_size: int | None,
        min_gap: int,
        max_gap: int,
        *,
        same_episode: bool = True,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        out: Pair | None = None,
        timeout: float | None = None,
    ) -> Pair:
        """Two batches of one-step transitions, the second `min_gap` to `max_gap` steps later.

        The gap is drawn first, uniformly over those that some episode can span, and then the first
        step. `same_episode=False` follows one writer across its resets. Both batches have the
        first's weights and probabilities.
        """
        window = self._windows.pairs(min_gap, max_gap, same_episode, gamma, fields)
        return self._sampler.sample(
            window, batch_size, beta, replace, partial, newest, batches, device, out, timeout
        )

    def reader(self, start: str = "next") -> EpisodeReader:
        """Follow the steps in order, from the "next" to be added or the "oldest" that is stored."""
        return EpisodeReader(self, self._sampler, start, self._windows)

    def episodes(
        self,
        *,
        newest: int | None = None,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
    ) -> Iterator[Batch]:
        """Each finished episode that is stored whole, oldest first.

        An episode has T + 1 rows of obs and T of everything else, as `add_episode` takes it.
        `newest=N` gives only the N that finished last, and `fields` names the only keys to copy.
        """
        episodes = whole_episodes(self, self._sampler, self._layout, newest, as_keys(fields))
        return episodes if device is None else (episode.to(device) for episode in episodes)

    def describe(self, *, fields: Iterable[Key] | None = None) -> Description:
        """As `ReplayBuffer.describe`, with the finished episodes' lengths and returns.

        Each stored frame of an observation counts once.
        """
        return describe_ring(self._ring, fields, episodes=episode_figures(self._ring))
