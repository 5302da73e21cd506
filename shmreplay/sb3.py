"""Stable-Baselines3's off-policy algorithms on a shared buffer. Needs the `sb3` extra."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as _buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from ._arguments import flag, real, warn_the_caller
from ._replay.buffer import ReplayBuffer
from ._sb3 import opening, steps
from ._sb3.attributes import Progress, StoredArray
from ._sb3.episodes import EpisodeBacking
from ._sb3.returns import checked_returns
from ._sb3.rows import RowBacking
from ._sb3.samples import PrioritizedDictSamples, PrioritizedSamples
from ._storage.formats import require_version
from ._values.field import Field
from ._values.nesting import map_tree
from ._values.types import Array, Numbers

__all__ = ["SharedReplayBuffer"]
_PICKLE_VERSION = 1
_PATIENCE = 100  # prioritized batches, by which some priority should have been given


class SharedReplayBuffer(_buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3, which other processes can add to.

    `shared` is the buffer itself: a `ReplayBuffer` of obs, action, reward, next_obs, terminated and
    truncated; or a `TrajectoryBuffer`, with `n_steps`, `optimize_memory_usage`, `frame_stack` or
    `compress`. An algorithm passes the keywords on from its `replay_buffer_kwargs`.

    `frame_stack=4` says that observations are such stacks, so that a step stores one frame.
    `compress="lz4"` compresses images. With `alpha`, steps are drawn by priority, and samples have
    `ids` and `weights` too, for which `beta` is the exponent. `n_steps` needs `gamma`.

    If `name` is in use, this joins that buffer, whatever its capacity. If a killed run has left
    rows under it, using this object raises `FileExistsError`, unless `exist_ok` goes on with them
    or `overwrite` drops them.

    Where rows are stored, `observations`, `next_observations`, `actions`, `rewards`, `dones` and
    `timeouts` are Stable-Baselines3's arrays, read-only.
    """

    observations: Any = StoredArray()
    next_observations: Any = StoredArray()
    actions: Any = StoredArray()
    rewards: Any = StoredArray()
    dones: Any = StoredArray()
    timeouts: Any = StoredArray()
    pos: Any = Progress()
    full: Any = Progress()
    beta, _batches = 0.4, 0

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | Mapping[str, int] = 1,
        compress: str | None = None,
        alpha: float | None = None,
        beta: float = 0.4,
        name: str | None = None,
        seed: int | None = None,
        exist_ok: bool = False,
        overwrite: bool = False,
    ) -> None:
        # Not the parent's own __init__, which would allocate a private buffer.
        _buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = checked_returns(n_steps, gamma)
        self._fixed_name, self.beta = name, real("beta", beta, 0, 10)

        shapes: Any = self.obs_shape
        space: Any = observation_space
        if isinstance(shapes, dict):
            obs: Any = {key: Field(shape, space[key].dtype) for key, shape in shapes.items()}
        else:
            obs = Field(shapes, space.dtype)
        action_dtype: Any = self._maybe_cast_dtype(action_space.dtype)
        action = Field(self.action_dim, action_dtype)
        obs, frames = opening.as_stored(obs, action, frame_stack, compress)
        # Episodes store each observation once.
        episodes = bool(self.n_steps > 1 or optimize_memory_usage or frames > 1 or compress)
        lifetime = name, seed, flag("exist_ok", exist_ok), flag("overwrite", overwrite)
        is_free = not opening.holds_rows_of_failed_run(name)
        storage = episodes, obs, action, frame_stack, frames, alpha
        self._wanted = opening.Wanted(*storage, *lifetime, is_free)
        # `model.load` makes one too, which `load_replay_buffer` replaces or nobody uses. So a
        # failed run's rows are refused, joined or dropped only at the first use.
        if is_free:
            self._use(opening.create_or_join(self._wanted, self.buffer_size, n_envs))

    @functools.cached_property
    def _store(self) -> RowBacking | EpisodeBacking:
        return self._use(opening.create_or_join(self._wanted, self.buffer_size, self.n_envs))

    def _use(
        self, shared: opening.Shared, pos: int = 0, full: bool = False
    ) -> RowBacking | EpisodeBacking:
        self._store = (
            RowBacking(shared, self.n_envs)
            if isinstance(shared, ReplayBuffer)
            else EpisodeBacking(shared, self.n_envs, pos, full)
        )
        self._fields, self.buffer_size = shared.fields, self._store.buffer_size
        return self._store

    @property
    def shared(self) -> Any:
        return self._store.shared

    @property
    def name(self) -> str:
        """What collectors pass to `attach`."""
        return str(self.shared.name)

    def size(self) -> int:
        """Steps for each environment, as Stable-Baselines3 counts."""
        return min(len(self.shared) // self.n_envs, self.buffer_size)

    def reset(self) -> None:
        self._store.clear()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        store, fields, n_envs = self._store, self._fields, self.n_envs
        done = steps.one_each("done", done, steps.FLAG, n_envs)
        truncated = (
            steps.time_limits(infos, n_envs)
            if self.handle_timeout_termination
            else np.zeros(n_envs, bool)
        )
        step = steps.Step(
            obs=steps.observations("obs", obs, fields["obs"], n_envs),
            action=steps.actions(action, fields["action"], n_envs),
            reward=steps.one_each("reward", reward, steps.REWARD, n_envs),
            next_obs=steps.observations("next_obs", next_obs, fields["obs"], n_envs),
            terminated=done & ~truncated,
            truncated=truncated,
        )
        store.add(step)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """With `alpha`, it also has `ids`, and `weights` in the shape of `rewards`."""
        normalize = functools.partial(self._normalize_reward, env=env)
        if isinstance(self._store, RowBacking):
            batch = self._store.sample(batch_size, self.beta, self.device if env is None else None)
            batch["reward"] = normalize(batch["reward"])
        else:
            batch = self._store.sample(batch_size, self.beta, self.n_steps, self.gamma, normalize)
        self._batches += 1
        if self._batches == _PATIENCE and self.shared._access.prioritized:
            self._warn_if_uniform()
        return self._as_samples(batch, env)

    def _warn_if_uniform(self) -> None:
        shared = self.shared  # to whose rows collectors may have given priorities
        if not (shared.stats()["updated"] or np.ptp(shared.priorities(shared.ids()))):
            warn_the_caller(
                "alpha has no effect until update_priorities is called, and Stable-Baselines3's "
                "own algorithms never call it; see 'Prioritized DQN' in docs/recipes/off-policy.md"
            )

    def update_priorities(self, ids: Any, priorities: Numbers) -> int:
        """For a sample or its `ids`, such as its absolute TD errors. Returns how many were set."""
        return int(self.shared.update_priorities(getattr(ids, "ids", ids), priorities))

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        """The steps at these positions, each of a random environment."""
        positions = np.asarray(batch_inds)
        outside = (positions < -self.buffer_size) | (positions >= self.buffer_size)
        for position in positions[outside]:
            raise IndexError(f"expected positions below {self.buffer_size}, got {position}")
        positions = positions.astype(np.int64, casting="same_kind") % self.buffer_size
        envs = np.random.randint(0, self.n_envs, len(positions))  # noqa: NPY002
        normalize = functools.partial(self._normalize_reward, env=env)
        if isinstance(self._store, RowBacking):
            batch = self._store.get(positions, envs)
            batch["reward"] = normalize(batch["reward"])
        else:
            batch = self._store.get(positions, envs, self.n_steps, self.gamma, normalize)
        return self._as_samples(batch, env)

    def _as_samples(self, batch: dict[str, Any], env: Any) -> Any:
        tensor = functools.partial(self.to_torch, copy=False)
        obs, next_obs = (
            map_tree(tensor, self._normalize_obs(batch[key], env)) for key in ("obs", "next_obs")
        )
        reward, done = (tensor(batch[key]).float()[:, None] for key in ("reward", "terminated"))
        discounts = tensor(batch["discount"]).float()[:, None] if self.n_steps > 1 else None
        members = obs, tensor(batch["action"]), next_obs, done, reward, discounts
        is_dict = isinstance(obs, dict)
        if not self.shared._access.prioritized:
            return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(*members)
        samples = (PrioritizedDictSamples if is_dict else PrioritizedSamples)(*members)
        samples.ids, samples.weights = tensor(batch["ids"]), tensor(batch["weights"])[:, None]
        return samples

    def __getstate__(self) -> dict[str, Any]:
        """`save_replay_buffer` pickles this object, so the pickle holds a checkpoint."""
        state = {k: v for k, v in vars(self).items() if k not in ("_store", "_fields", "_wanted")}
        state |= {"pos": self.pos, "full": self.full}
        return state | {"_version": _PICKLE_VERSION, **opening.pickled(self.shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state.pop("_version"), _PICKLE_VERSION, "this pickled buffer")
        saved, pos, full = state.pop("_saved"), state.pop("pos"), state.pop("full")
        saver = state.pop("_saver", None)
        vars(self).update(state)
        self._use(opening.unpickled(saved, saver, self._fixed_name), pos, full)
