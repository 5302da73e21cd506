"""`TrajectoryBuffer`: episodes, stored one observation a step and cut into windows when sampled."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _windows
from ._arguments import FilePath, brief, flag, integer, real
from ._autoreset import mode_of
from ._batch import Batch
from ._buffer import RingBuffer
from ._chains import Chains, EpisodeInlets, add_episode
from ._device import to_device
from ._layout import RingLayout, episode_schema
from ._limiter import RateLimiter
from ._recipe import IDS, Recipe, rows_recipe
from ._sampler import Sampler
from ._scan import Candidates
from ._survey import Survey
from ._waiting import Deadline
from ._windows import MAX_STEPS
from ._writers import VectorWriter, Writer


class TrajectoryBuffer(RingBuffer):
    """Episodes from any number of processes, sampled as n-step transitions, sequences or pairs.

    `capacity` counts stored observations (frames, with `frame_stack`), and `len` counts steps.
    """

    _parsers = {"TrajectoryBuffer": RingLayout.parse}  # noqa: RUF012
    _episodes = True

    @classmethod
    def create(
        cls,
        observation: Any,
        action: Any,
        capacity: int,
        *,
        extras: Mapping[str, Any] | None = None,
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
        layout = RingLayout(
            episode_schema(observation, action, extras),
            capacity,
            alpha=alpha,
            eps=eps,
            batch_size=batch_size,
            limiter=limiter,
            frame_stack=integer("frame_stack", frame_stack, 1),
        )
        with cls._creating(layout, name, persist, exist_ok, seed, path) as self:
            return self

    def _open(self) -> None:
        super()._open()
        layout = self._layout
        self._inlets = EpisodeInlets(self._segment, self._ring, layout, self._heap)
        self._recipe = functools.lru_cache(32, typed=True)(
            lambda make, *options: make(layout, *options)
        )

    @staticmethod
    def _scan(sampler: Sampler, recipe: Recipe) -> Candidates:
        return Survey(sampler).candidates(recipe)

    def writer(self, defer_priority: bool = False) -> Writer:
        """A writer for one environment.

        With `defer_priority`, a step is not drawn until its first `update_priorities`, or until
        its writer ends.
        """
        return Writer(self, Chains(self._inlets, 1, flag("defer_priority", defer_priority)))

    def vector_writer(self, envs: Any, defer_priority: bool = False) -> VectorWriter:
        """A writer for a gymnasium vector environment, in any autoreset mode."""
        mode, count = mode_of(envs), integer("num_envs", envs.num_envs, 1, 2**20)
        return VectorWriter(
            self, Chains(self._inlets, count, flag("defer_priority", defer_priority)), mode
        )

    def add_episode(
        self,
        /,
        obs: Any,
        action: Any,
        reward: Any,
        *,
        terminated: Any,
        truncated: Any = None,
        priority: Any = None,
        timeout: float | None = None,
        **extras: Any,
    ) -> NDArray[np.int64]:
        """Store an episode of T steps and T + 1 observations, and return its steps' ids.

        `terminated` says how it ended; if not so, then by truncation.
        """
        rest = {"action": action, "reward": reward, **extras}
        return add_episode(
            self._inlets, obs, rest, terminated, truncated, priority, Deadline(timeout)
        )

    def _transitions(self, n_step: int, gamma: float) -> Recipe:
        if (
            type(n_step) is not int
            or type(gamma) is not float
            or not (0 < n_step <= MAX_STEPS and 0 <= gamma <= 1)
        ):
            n_step, gamma = integer("n_step", n_step, 1, MAX_STEPS), real("gamma", gamma, 0, 1)
        recipe: Recipe = self._recipe(_windows.transitions, n_step, gamma)
        return recipe

    def sample(
        self,
        batch_size: int | None = None,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        device: Any = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Random transitions of up to `n_step` steps, whose target is always
        `reward + discount * V(next_obs)`.

        The batch has obs, action, reward, next_obs, discount, terminated, and the first step's
        extras. The other keywords are `ReplayBuffer.sample`'s.
        """
        recipe = self._transitions(n_step, gamma)
        return self._sampler.sample(
            recipe, batch_size, beta, replace, partial, device, out, timeout
        )

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        partial: bool = False,
        device: Any = None,
    ) -> Batch:
        """The transitions with these ids, deferred ones too: what a collector needs for priorities.

        One that is gone or still lacks steps raises `KeyError`, or with `partial` is left out.
        """
        return self._sampler.get(self._transitions(n_step, gamma), ids, partial, device)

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
        device: Any = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Random runs of one episode's steps, as `[batch, burn_in + length, ...]`.

        The batch has obs, action, reward, next_obs, terminated, truncated, mask, and the extras.
        `ids` name the first step after the burn-in, whose index in its episode is a multiple of
        `stride`. Steps before an episode's start, and with `pad` after its end, are zeros with
        `mask` false. Extras in `first_only` have no time axis, and are the first unmasked step's.
        """
        recipe = self._recipe(
            _windows.sequences,
            integer("length", length, 1, MAX_STEPS),
            integer("burn_in", burn_in, 0, MAX_STEPS),
            integer("stride", stride, 1),
            flag("pad", pad),
            (first_only,) if isinstance(first_only, str) else tuple(first_only),
        )
        return self._sampler.sample(
            recipe, batch_size, beta, replace, partial, device, out, timeout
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
        device: Any = None,
        out: tuple[Batch, Batch] | None = None,
        timeout: float | None = None,
    ) -> tuple[Batch, Batch]:
        """Two batches of one-step transitions, the second `min_gap` to `max_gap` steps later.

        The gap is drawn first, uniformly over those that some episode can span, and then the first
        step. `same_episode=False` follows one writer across its resets. Both batches have the
        first's weights and probabilities.
        """
        min_gap = integer("min_gap", min_gap, 0)
        gaps = min_gap, integer("max_gap", max_gap, min_gap)
        recipe = self._recipe(
            _windows.pairs, flag("same_episode", same_episode), real("gamma", gamma, 0, 1)
        )
        joined = None if out is None else _join_pair(out)
        both = self._sampler.sample(
            recipe, batch_size, beta, replace, partial, device, joined, timeout, gaps
        )
        half = len(recipe.outputs) // 2 + 1
        second = both._arrays[:half]
        if out is not None:
            second += [array[: both.size] for array in out[1]._arrays[-2:]]
            second[-2][:], second[-1][:] = both.weights, both.probabilities
            if both is joined:
                return out
        else:
            second += [
                both.weights * 1,
                both.probabilities * 1,
            ]  # copies, be they arrays or tensors
        return Batch(both["first"], both._arrays[half:]), Batch(both["second"], second)

    def episodes(self, *, device: Any = None) -> Iterator[Batch]:
        """Each finished episode that is stored whole, oldest first.

        An episode has T + 1 rows of obs and T of everything else, as `add_episode` takes it.
        """
        layout, rows = self._layout, rows_recipe(self._layout)
        stack = layout.frame_stack
        for ids in Survey(self._sampler).whole_episodes(stack):
            arrays = self._sampler.read(rows, ids)
            if (arrays[IDS] < 0).any():
                continue  # evicted since the survey
            stacks = np.arange(len(ids) - stack + 1)[:, None] + np.arange(stack)
            frames = len(self._inlets.observation.leaves)
            episode = [array[stacks] if stack > 1 else array for array in arrays[:frames]]
            episode += [array[stack:] for array in arrays[frames:]]
            values = rows.nest(episode)
            values["truncated"][-1] |= not values["terminated"][-1]
            episode[-1][:] = self._sampler.probabilities(ids[stack:])
            yield rows.batch(to_device(episode, device))


def _join_pair(out: Any) -> Batch:
    if not (isinstance(out, tuple) and len(out) == 2 and all(type(b) is Batch for b in out)):
        raise TypeError(f"out: expected the pair of batches from an earlier call, got {brief(out)}")
    first, second = out
    values = {"second": second, "second_ids": second.ids, "first": first}
    return Batch(values, second._arrays[:-2] + first._arrays)
