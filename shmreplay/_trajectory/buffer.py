"""`TrajectoryBuffer`: episodes, stored one observation a step and cut into windows when sampled."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Self

from numpy.typing import ArrayLike

from .._arguments import FilePath, flag
from .._buffer import RingBuffer
from .._ring.limiter import RateLimiter
from .._ring.steps import StepLayout, episode_schema
from .._sampling.destinations import deliver_copy, require_size
from .._sampling.hindsight import Hindsight
from .._shm.interrupts import opens
from .._shm.waiting import Deadline
from .._values.autoreset import count_and_mode
from .._values.batch import Batch, Pair, SequenceBatch
from .._values.field import Field, FieldTree
from .._values.types import Device, Ids, Numbers, Value, VectorEnv
from .ale import AleVectorWriter, is_ale
from .chains import Chains, EpisodeRows, add_episode
from .options import Windows
from .reader import EpisodeReader
from .whole_episodes import whole_episodes
from .writers import VectorWriter, Writer


class TrajectoryBuffer(RingBuffer):
    """Episodes from any number of processes, sampled as n-step transitions, sequences or pairs.

    `capacity` counts stored observations (frames, with `frame_stack`), and `len` counts steps.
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
        path: FilePath | None = None,
        seed: int | None = None,
    ) -> Self:
        """Create a buffer and reserve all its memory.

        `observation`, `action` and each of `extras` is a `Field`, a gymnasium space or a dict of
        them. `frame_stack=k` says that an observation's first axis is k frames, oldest first, so
        that each step stores only one; as a dict, it names the entries that are such stacks.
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
        with cls._creating(
            layout, name=name, persist=persist, exist_ok=exist_ok, seed=seed, path=path
        ) as self:
            return self

    def _open(self) -> None:
        super()._open()
        self._rows = EpisodeRows(self._ring, self._layout)
        self._windows = Windows(self._layout)

    @staticmethod
    def _sampling_method(keywords: Mapping[str, object]) -> str:
        if "length" in keywords:
            return "sample_sequences"
        return "sample_pairs" if "min_gap" in keywords else "sample"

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
        count, mode = count_and_mode(envs, autoreset_mode)
        kind = AleVectorWriter if is_ale(envs) else VectorWriter
        return kind(self, Chains(self._rows, count, flag("defer_priority", defer_priority)), mode)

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
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        fields: Iterable[str] | None = None,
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
        """
        if hindsight is not None:
            relabelling = self._windows.relabelling(hindsight, n_step, gamma, future, fields)
            if out is not None:
                require_size(out, self._sampler.batch_size(batch_size), batches)
            drawn = self._sampler.sample(
                relabelling.window,
                batch_size,
                beta=beta,
                replace=replace,
                partial=partial,
                newest=newest,
                batches=batches,
                timeout=timeout,
                counts=False,
            )
            chances = self._core.fractions(drawn.ids.size)
            batch = deliver_copy(relabelling.relabel(drawn, hindsight, chances), device, out)
            self._core.count(0, drawn.ids.size)  # only now, so that an error changes nothing
            return batch
        window = self._windows.transitions(n_step, gamma, future, fields)
        return self._sampler.sample(
            window,
            batch_size,
            beta=beta,
            replace=replace,
            partial=partial,
            newest=newest,
            batches=batches,
            device=device,
            out=out,
            timeout=timeout,
        )

    def get(
        self,
        ids: ArrayLike,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        length: int | None = None,
        burn_in: int = 0,
        stride: int = 1,
        pad: bool = False,
        first_only: Iterable[str] = (),
        same_episode: bool = True,
        partial: bool = False,
        fields: Iterable[str] | None = None,
        device: Device | None = None,
    ) -> Batch:
        """The transitions with these ids, deferred ones too: what a collector needs for priorities.

        With `length`, the sequences that they name, as `sample_sequences` gives them. One that is
        gone or still lacks steps raises `KeyError`, or with `partial` is left out.
        """
        if length is not None:
            if n_step != 1:
                raise ValueError("n_step= is for transitions, and length= asks for sequences")
            sequences = self._windows.sequences(
                length, burn_in, stride, pad, first_only, same_episode, fields
            )
            return self._sampler.get(sequences, ids, partial=partial, device=device)
        if burn_in or stride != 1 or pad or tuple(first_only) or not same_episode:
            raise ValueError("burn_in, stride, pad, first_only and same_episode need length=")
        transitions = self._windows.transitions(n_step, gamma, None, fields)
        return self._sampler.get(transitions, ids, partial=partial, device=device)

    def update(self, /, ids: ArrayLike, **values: Value) -> int:
        """Rewrite the action, reward or extras of stored steps, and return how many changed.

        `ids` may have any shape, such as a batch's `step_ids`, which the values then start with.
        Id -1 is passed over, as are steps that are gone or busy. For a repeated id the last wins.
        """
        for name in values.keys() & {"obs", "terminated", "truncated"}:
            raise ValueError(f"update() cannot change {name!r}, on which other steps depend")
        return self._update(ids, values)

    def sample_sequences(
        self,
        batch_size: int | None,
        length: int,
        *,
        burn_in: int = 0,
        stride: int = 1,
        pad: bool = False,
        first_only: Iterable[str] = (),
        same_episode: bool = True,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        fields: Iterable[str] | None = None,
        device: Device | None = None,
        out: SequenceBatch | None = None,
        timeout: float | None = None,
    ) -> SequenceBatch:
        """Random runs of one episode's steps, as `[batch, burn_in + length, ...]`.

        The batch has obs, action, reward, next_obs, terminated, truncated, mask, and the extras.
        `ids` name the first step after the burn-in, whose index in its episode is a multiple of
        `stride`. Steps before an episode's start, and with `pad` after its end, are zeros with
        `mask` false. Extras in `first_only` have no time axis, and are the first unmasked step's.
        The batch's `step_ids` name every step, and are -1 where it is masked.

        `same_episode=False` follows one writer through its resets, pads nothing, and adds is_first.
        """
        window = self._windows.sequences(
            length, burn_in, stride, pad, first_only, same_episode, fields
        )
        return self._sampler.sample(
            window,
            batch_size,
            beta=beta,
            replace=replace,
            partial=partial,
            newest=newest,
            batches=batches,
            device=device,
            out=out,
            timeout=timeout,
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
        fields: Iterable[str] | None = None,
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
            window,
            batch_size,
            beta=beta,
            replace=replace,
            partial=partial,
            newest=newest,
            batches=batches,
            device=device,
            out=out,
            timeout=timeout,
        )

    def reader(self, start: str = "next") -> EpisodeReader:
        """Follow the steps in order, from the "next" to be added or the "oldest" that is stored."""
        return EpisodeReader(self, self._sampler, start, self._windows)

    def episodes(self, *, device: Device | None = None) -> Iterator[Batch]:
        """Each finished episode that is stored whole, oldest first.

        An episode has T + 1 rows of obs and T of everything else, as `add_episode` takes it.
        """
        for episode in whole_episodes(self._sampler, self._layout):
            yield episode if device is None else episode.to(device)
