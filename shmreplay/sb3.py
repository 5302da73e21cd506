"""Stable-Baselines3's off-policy algorithms on a shared buffer. Needs the `sb3` extra."""

import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as _buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from ._arguments import integer, real
from ._errors import EmptyError
from ._replay.buffer import ReplayBuffer
from ._storage.formats import require_version
from ._trajectory.buffer import TrajectoryBuffer
from ._values.field import Field
from ._values.nesting import flatten_tree, map_tree
from ._values.types import Array

__all__ = ["SharedReplayBuffer"]
_PICKLE_VERSION = 1


class SharedReplayBuffer(_buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3, which other processes can add to.

    `shared` is the buffer itself: a `ReplayBuffer` of obs, action, reward, next_obs, terminated and
    truncated, or with `n_steps` above 1 a `TrajectoryBuffer`. Pass `n_steps`, `gamma` and `name`
    through `replay_buffer_kwargs`. If `name` is in use, this joins that buffer.
    """

    shared: Any  # a ReplayBuffer or a TrajectoryBuffer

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
        gamma: float = 0.99,
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        # Not the parent's own __init__, which would allocate a private buffer.
        _buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = integer("n_steps", n_steps, 1), real("gamma", gamma, 0, 1)
        self._fixed_name = name

        shapes: Any = self.obs_shape
        space: Any = observation_space
        if isinstance(shapes, dict):
            obs: Any = {key: Field(shape, space[key].dtype) for key, shape in shapes.items()}
        else:
            obs = Field(shapes, space.dtype)
        action_dtype: Any = self._maybe_cast_dtype(action_space.dtype)
        action = Field(self.action_dim, action_dtype)
        capacity, flag = self.buffer_size * n_envs, Field((), "bool")
        options: dict[str, Any] = {
            "name": name,
            "exist_ok": True,
            "seed": _seed() if seed is None else seed,
        }
        if self.n_steps > 1 or optimize_memory_usage:  # which stores each observation once
            self._use(TrajectoryBuffer.create(obs, action, capacity + n_envs, **options))
        else:
            fields = {"obs": obs, "action": action, "reward": Field(), "next_obs": obs}
            self._use(
                ReplayBuffer.create(
                    fields | {"terminated": flag, "truncated": flag}, capacity, **options
                )
            )

    def _use(self, shared: Any) -> None:
        self.shared = shared
        self._writer: Any = None
        # Each environment's next observation, while its episode lasts.
        self._expected: list[Array] = []
        self._open = np.zeros(self.n_envs, bool)

    @property
    def name(self) -> str:
        """What collectors pass to `attach`."""
        return str(self.shared.name)

    def size(self) -> int:
        """Steps for each environment, as Stable-Baselines3 counts."""
        return min(len(self.shared) // self.n_envs, self.buffer_size)

    def reset(self) -> None:
        super().reset()
        self.shared.clear()
        self._open[:] = False

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        done, action = (
            np.asarray(done, bool).reshape(self.n_envs),
            np.reshape(action, (self.n_envs, self.action_dim)),
        )
        truncated = done & [
            self.handle_timeout_termination and bool(info.get("TimeLimit.truncated"))
            for info in infos
        ]
        terminated = done & ~truncated
        if isinstance(self.shared, ReplayBuffer):
            self.shared.extend(obs, action, reward, next_obs, terminated, truncated)
        else:
            self._start_episodes(obs)
            self._writer.step(action, next_obs, reward, terminated, truncated)
            self._expected, self._open = [array.copy() for array in self._flat(next_obs)], ~done
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def _flat(self, obs: Any) -> list[Any]:
        ordered = {key: obs[key] for key in sorted(obs)} if isinstance(obs, dict) else obs
        return [np.reshape(array, (self.n_envs, -1)) for array in flatten_tree(ordered)]

    def _start_episodes(self, obs: Any) -> None:
        """After an ending, and where an environment was reset without one, as `learn` may do."""
        if self._writer is None:
            self._writer = self.shared.vector_writer(
                SimpleNamespace(num_envs=self.n_envs, autoreset_mode="Disabled")
            )
        for expected, found in zip(self._expected, self._flat(obs), strict=False):
            self._open &= (expected == found).all(axis=1)
        if not self._open.all():
            self._writer.reset(obs, ~self._open)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if isinstance(self.shared, ReplayBuffer):
            batch = dict(self.shared.sample(batch_size, device=None if env else self.device))
            batch["reward"] = self._normalize_reward(batch["reward"], env)
        else:
            batch = self._sample_n_steps(batch_size, env)

        def tensor(value: Any) -> Any:
            return self.to_torch(value, copy=False)

        obs, next_obs = (
            map_tree(tensor, self._normalize_obs(batch[key], env)) for key in ("obs", "next_obs")
        )
        reward, done = (tensor(batch[key]).float()[:, None] for key in ("reward", "terminated"))
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        discounts = tensor(batch["discount"]).float()[:, None] if self.n_steps > 1 else None
        return samples(obs, tensor(batch["action"]), next_obs, done, reward, discounts)

    def _sample_n_steps(self, batch_size: int, env: Any) -> dict[str, Any]:
        """From sequences, since each reward is normalised before the sum."""
        try:
            steps = self.shared.sample_sequences(batch_size, self.n_steps, pad=True)
        except EmptyError:  # no episode is n steps old yet
            steps = self.shared.sample_sequences(batch_size, 1)
        taken, powers = steps["mask"].sum(axis=1), self.gamma ** np.arange(steps["mask"].shape[1])
        last = np.arange(batch_size), taken - 1
        return {
            "obs": map_tree(lambda array: array[:, 0].copy(), steps["obs"]),
            "action": steps["action"][:, 0].copy(),
            "reward": (self._normalize_reward(steps["reward"], env) * steps["mask"]) @ powers,
            "next_obs": map_tree(lambda array: array[last], steps["next_obs"]),
            "terminated": steps["terminated"][last],
            "discount": self.gamma**taken,
        }

    def __getstate__(self) -> dict[str, Any]:
        """`save_replay_buffer` pickles this object, so the pickle holds a checkpoint."""
        state = {
            k: v
            for k, v in vars(self).items()
            if k not in ("shared", "_writer", "_expected", "_open")
        }
        with tempfile.TemporaryDirectory() as directory:
            self.shared.save(file := Path(directory, "buffer.h5"))
            saved = (
                isinstance(self.shared, TrajectoryBuffer),
                self.shared._access.identity,
                file.read_bytes(),
            )
        return {**state, "_version": _PICKLE_VERSION, "_saved": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state.pop("_version"), _PICKLE_VERSION, "this pickled buffer")
        episodes, identity, checkpoint = state.pop("_saved")
        vars(self).update(state)
        kind = TrajectoryBuffer if episodes else ReplayBuffer
        with tempfile.TemporaryDirectory() as directory:
            (file := Path(directory, "buffer.h5")).write_bytes(checkpoint)
            try:
                shared = kind.load(file, name=self._fixed_name, seed=_seed())
            except FileExistsError:
                shared = kind.attach(str(self._fixed_name), seed=_seed())
                if shared._access.identity != identity:  # as `model.load` has just built it
                    shared.restore(file)
                else:
                    shared = kind.load(file, seed=_seed())
                    message = f"{self._fixed_name!r} is still running; this copy is {shared.name!r}"
                    warnings.warn(message, stacklevel=2)
        self._use(shared)


def _seed() -> int:
    """Follows the algorithm's `seed` through NumPy's global generator, without drawing from it."""
    _, key, position, *_ = np.random.get_state()  # noqa: NPY002
    return hash((*np.asarray(key).tolist(), position)) % 2**64
