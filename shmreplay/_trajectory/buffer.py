"""`TrajectoryBuffer`: episodes, stored one observation a step and cut into windows when sampled."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import FilePath, flag, integer, real
from .._buffer import RingBuffer
from .._ring.limiter import RateLimiter
from .._ring.plan import Plan
from .._ring.steps import StepLayout, episode_schema
from .._shm.interrupts import opens
from .._shm.waiting import Deadline
from .._values.autoreset import mode_of
from .._values.batch import Batch, Pair
from .._values.field import FieldTree
from .._values.types import Device, Ids, Numbers, Value, VectorEnv
from .ale import AleVectorWriter, is_ale
from .chains import Chains, EpisodeRows, add_episode
from .episode_map import EpisodeMap
from .windows import MAX_STEPS, Pairs, Sequences, Transitions, plan_pairs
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
        frame_stack: int = 1,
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
        that each step stores only one. The other options are `ReplayBuffer.create`'s.
        """
        layout = StepLayout(
            episode_schema(observation, action, extras),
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
        self._rows = EpisodeRows(self._ring)
        # Planning takes far longer than sampling, so the windows last used are kept.
        cached = functools.lru_cache(32)
        self._transitions = cached(functools.partial(Transitions, self._layout))
        self._sequences = cached(functools.partial(Sequences, self._layout))
        self._pair_plans = cached(functools.partial(plan_pairs, self._layout))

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
    def vector_writer(self, envs: VectorEnv, defer_priority: bool = False) -> VectorWriter:
        """A writer for a gymnasium vector environment, in any autoreset mode."""
        mode, count = mode_of(envs), integer("num_envs", envs.num_envs, 1, 2**20)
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

    def _n_steps(self, n_step: int, gamma: float) -> Transitions:
        if (
            type(n_step) is not int
            or type(gamma) is not float
            or not (0 < n_step <= MAX_STEPS and 0 <= gamma <= 1)
        ):
            n_step, gamma = integer("n_step", n_step, 1, MAX_STEPS), real("gamma", gamma, 0, 1)
        return self._transitions(n_step, gamma)

    def sample(
        self,
        batch_size: int | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        device: Device | None = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Random transitions of up to `n_step` steps, whose target is always
        `reward + discount * V(next_obs)`.

        The batch has obs, action, reward, next_obs, discount, terminated, and the first step's
        extras. The other keywords are `ReplayBuffer.sample`'s.
        """
        window = self._n_steps(n_step, gamma)
        return self._sampler.sample(
            window,
            batch_size,
            beta=beta,
            replace=replace,
            partial=partial,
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
        partial: bool = False,
        device: Device | None = None,
    ) -> Batch:
        """The transitions with these ids, deferred ones too: what a collector needs for priorities.

        One that is gone or still lacks steps raises `KeyError`, or with `partial` is left out.
        """
        return self._sampler.get(self._n_steps(n_step, gamma), ids, partial=partial, device=device)

    def sample_sequences(
        self,
        batch_size: int | None,
        length: int,
        *,
        burn_in: int = 0,
        stride: int = 1,
        pad: bool = False,
        first_only: Iterable[str] = (),
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        device: Device | None = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Random runs of one episode's steps, as `[batch, burn_in + length, ...]`.

        The batch has obs, action, reward, next_obs, terminated, truncated, mask, and the extras.
        `ids` name the first step after the burn-in, whose index in its episode is a multiple of
        `stride`. Steps before an episode's start, and with `pad` after its end, are zeros with
        `mask` false. Extras in `first_only` have no time axis, and are the first unmasked step's.
        """
        window = self._sequences(
            integer("length", length, 1, MAX_STEPS),
            burn_in=integer("burn_in", burn_in, 0, MAX_STEPS),
            stride=integer("stride", stride, 1),
            pad=flag("pad", pad),
            first_only=(first_only,) if isinstance(first_only, str) else tuple(first_only),
        )
        return self._sampler.sample(
            window,
            batch_size,
            beta=beta,
            replace=replace,
            partial=partial,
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
        device: Device | None = None,
        out: Pair | None = None,
        timeout: float | None = None,
    ) -> Pair:
        """Two batches of one-step transitions, the second `min_gap` to `max_gap` steps later.

        The gap is drawn first, uniformly over those that some episode can span, and then the first
        step. `same_episode=False` follows one writer across its resets. Both batches have the
        first's weights and probabilities.
        """
        min_gap = integer("min_gap", min_gap, 0)
        gaps = min_gap, integer("max_gap", max_gap, min_gap)
        plan = self._pair_plans(flag("same_episode", same_episode), real("gamma", gamma, 0, 1))
        return self._sampler.sample(
            Pairs(plan, gaps),
            batch_size,
            beta=beta,
            replace=replace,
            partial=partial,
            device=device,
            out=out,
            timeout=timeout,
        )

    def episodes(self, *, device: Device | None = None) -> Iterator[Batch]:
        """Each finished episode that is stored whole, oldest first.

        An episode has T + 1 rows of obs and T of everything else, as `add_episode` takes it.
        """
        plan, stack = Plan.of_rows(self._layout), self._layout.frame_stack
        frames = self._layout.observation_arrays
        for ids in EpisodeMap(self._reader).whole_episodes(stack):
            rows = self._reader.read(plan, ids)
            if (rows.ids < 0).any():
                continue  # evicted since the map was made
            steps = self._sampler.with_probabilities(rows.map(itemgetter(slice(stack, None))))
            stacks = np.arange(len(ids) - stack + 1)[:, None] + np.arange(stack)
            observations = [a[stacks] if stack > 1 else a for a in rows.outputs[:frames]]
            values = plan.nest(observations + steps.outputs[frames:])
            values["truncated"][-1] |= not values["terminated"][-1]
            episode = Batch(values, steps.ids, steps.weights, steps.probabilities)
            yield episode if device is None else episode.to(device)
