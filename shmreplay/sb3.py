"""Stable-Baselines3's off-policy algorithms on a shared buffer. Needs the `sb3` extra."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as _buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from ._arguments import flag
from ._replay.buffer import ReplayBuffer
from ._sb3 import opening, steps
from ._sb3.attributes import Progress, StoredArray
from ._sb3.episodes import EpisodeBacking
from ._sb3.returns import checked_returns
from ._sb3.rows import RowBacking
from ._storage.formats import require_version
from ._values.field import Field
from ._values.nesting import map_tree
from ._values.types import Array

__all__ = ["SharedReplayBuffer"]
_PICKLE_VERSION = 1


class SharedReplayBuffer(_buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3, which other processes can add to.

    `shared` is the buffer itself: a `ReplayBuffer` of obs, action, reward, next_obs, terminated and
    truncated, or with `n_steps` above 1 or `optimize_memory_usage` a `TrajectoryBuffer`. Pass
    `n_steps`, `gamma`, `name`, `exist_ok` and `overwrite` through `replay_buffer_kwargs`; `n_steps`
    needs `gamma`. If `name` is in use, this joins that buffer, whatever its capacity. If a killed
    run has left rows under it, using this object raises `FileExistsError`, unless `exist_ok` goes
    on with them or `overwrite` drops them.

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
        self._fixed_name = name

        shapes: Any = self.obs_shape
        space: Any = observation_space
        if isinstance(shapes, dict):
            obs: Any = {key: Field(shape, space[key].dtype) for key, shape in shapes.items()}
        else:
            obs = Field(shapes, space.dtype)
        action_dtype: Any = self._maybe_cast_dtype(action_space.dtype)
        episodes = self.n_steps > 1 or bool(optimize_memory_usage)  # each observation stored once
        lifetime = flag("exist_ok", exist_ok), flag("overwrite", overwrite)
        action = Field(self.action_dim, action_dtype)
        is_free = not opening.holds_rows_of_failed_run(name)
        self._wanted = opening.Wanted(episodes, obs, action, name, seed, *lifetime, is_free)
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
        normalize = functools.partial(self._normalize_reward, env=env)
        if isinstance(self._store, RowBacking):
            batch = self._store.sample(batch_size, self.device if env is None else None)
            batch["reward"] = normalize(batch["reward"])
        else:
            batch = self._store.sample(batch_size, self.n_steps, self.gamma, normalize)
        return self._as_samples(batch, env)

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
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        discounts = tensor(batch["discount"]).float()[:, None] if self.n_steps > 1 else None
        return samples(obs, tensor(batch["action"]), next_obs, done, reward, discounts)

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
