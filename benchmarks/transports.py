"""The ways from a collector to a learner that the end-to-end benchmark compares.

`collector(envs, obs)` returns the function that stores a step. `sample` returns tensors: weights,
obs, action, reward, next_obs and done; and before them whatever `update` needs.
"""

import contextlib
import multiprocessing
import queue

import numpy as np
import torch

from shmreplay import Field, TrajectoryBuffer

BATCH = 256
DROPPED = object()  # what storing a step returns if it found no room


class Nothing:
    """The collector drops its steps, and the learner has one batch for good."""

    def __init__(self, workload):
        rows = map(torch.from_numpy, workload.rows(BATCH).values())
        self._batch = None, torch.ones(BATCH), *rows

    def collector(self, envs, obs):
        return lambda obs, action, result: None

    def sample(self):
        return self._batch

    def update(self, ids, errors):
        pass


class Rows:
    def __init__(self, workload):
        self._buffer = workload.ours(alpha=0.6)
        self.update = self._buffer.update_priorities

    def collector(self, envs, obs):
        extend = self._buffer.extend
        return lambda obs, action, result: extend(obs, action, result[1], result[0], result[2])

    def sample(self):
        batch = self._buffer.sample(BATCH, device="cpu")
        return batch.ids, batch.weights, *batch.values()


class Episodes:
    def __init__(self, workload):
        obs, capacity = workload.fields["obs"], workload.capacity
        stack = obs.shape[0] if len(obs.shape) == 3 else 1
        self._buffer = TrajectoryBuffer.create(
            obs, Field((), "int64"), capacity, frame_stack=stack, alpha=0.6
        )
        self.update, steps = self._buffer.update_priorities, np.zeros(1000)
        for _ in range(capacity // 1000):
            observations = np.ones((1001, *obs.shape), obs.dtype)
            self._buffer.add_episode(observations, steps, steps, terminated=True)

    def collector(self, envs, obs):
        (writer := self._buffer.vector_writer(envs)).reset(obs)
        return lambda obs, action, result: writer.step(action, *result)

    def sample(self):
        fields = "obs", "action", "reward", "next_obs", "terminated"
        batch = self._buffer.sample(BATCH, device="cpu", fields=fields)
        return batch.ids, batch.weights, *batch.values()


def _named(obs, action, result):
    next_obs, reward, done, *_ = result
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": done}


class Cpprb:
    def __init__(self, workload, kind="MPPrioritizedReplayBuffer"):
        self._buffer, self._keys = workload.cpprb(kind), ("weights", *workload.fields)

    def collector(self, envs, obs):
        return lambda *step: self._buffer.add(**_named(*step))

    def sample(self):
        batch = self._buffer.sample(BATCH)
        return batch["indexes"], *(torch.from_numpy(batch[key]).squeeze(-1) for key in self._keys)

    def update(self, ids, errors):
        self._buffer.update_priorities(ids, errors.numpy())


class Queue(Cpprb):
    """Before each batch, the learner moves the steps that have come into a private buffer."""

    DEPTH = 16

    def __init__(self, workload):
        super().__init__(workload, "PrioritizedReplayBuffer")
        self._queue = multiprocessing.get_context("fork").Queue(self.DEPTH)

    def collector(self, envs, obs):
        def store(*step):
            try:
                self._queue.put(_named(*step), timeout=0.02)
            except queue.Full:
                return DROPPED

        self._queue.cancel_join_thread()
        return store

    def sample(self):
        with contextlib.suppress(queue.Empty):
            for _ in range(self.DEPTH):
                self._buffer.add(**self._queue.get_nowait())
        return super().sample()


class TorchRl:
    """Its own shared buffer, which draws uniformly."""

    def __init__(self, workload):
        from tensordict import TensorDict
        from torchrl import data

        self._pack = lambda rows: TensorDict(rows, [len(rows["obs"])])
        self._buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(workload.capacity))
        workload.fill(lambda **rows: self._buffer.extend(self._pack(rows)))
        self._buffer.share(True)
        self._fields, self._weights = workload.fields, torch.ones(BATCH)

    def collector(self, envs, obs):
        def store(*step):
            rows = {k: np.asarray(a, self._fields[k].dtype) for k, a in _named(*step).items()}
            self._buffer.extend(self._pack(rows))

        return store

    def sample(self):
        batch = self._buffer.sample(BATCH)
        return None, self._weights, *(batch[key] for key in self._fields)

    def update(self, ids, errors):
        pass
