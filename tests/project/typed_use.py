"""Never run: mypy checks that ordinary use passes, and that each marked mistake is caught."""

from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch

from shmreplay import (
    Batch,
    Collectors,
    Field,
    Loader,
    MixedSequences,
    Mixture,
    ReplayBuffer,
    RolloutBuffer,
    SequenceBatch,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
    Worker,
)


def rows(env: gym.Env[Any, Any]) -> None:
    fields = {"a": Field(3, torch.half), "b": Field((), np.int8), "c": Field.like(np.ones(2))}
    buffer = ReplayBuffer.create(fields, 9)
    ReplayBuffer.create({"obs": env.observation_space, "inner": {"pair": (Field(), Field())}}, 9)
    buffer.add([1.0, 2.0], b=np.int8(1), c={"pair": (torch.ones(2), True)}, priority=2)
    batch = buffer.sample(4, device=torch.device("cpu"))
    buffer.update_priorities(batch.ids, torch.ones(4))
    assert_type(Batch.concatenate([batch.take([0]), buffer[:2].to("auto")]), Batch)
    assert_type(buffer.loader(4, beta=0.5), Loader[Batch])
    ReplayBuffer.load("file", alpha=None)

    buffer.add(None)  # type: ignore[arg-type]
    buffer.sample(4, device=1.5)  # type: ignore[call-overload]
    buffer.loader(4, bta=0.5)  # type: ignore[call-overload]
    ReplayBuffer.create({"x": (4,)}, 9)  # type: ignore[dict-item]


def episodes(env: gym.Env[Any, Any], envs: gym.vector.VectorEnv[Any, Any, Any]) -> None:
    buffer = TrajectoryBuffer.create(env.observation_space, env.action_space, 9)
    buffer.writer().step(0, *env.step(0))
    buffer.vector_writer(envs).step([0], *envs.step([0]))
    assert_type(next(buffer.loader(4, min_gap=1, max_gap=2)), tuple[Batch, Batch])
    assert_type(buffer.sample(4, length=3, joined=True, pad="terminated"), SequenceBatch)
    assert_type(buffer.sample(4, n_step=None, length=None, min_gap=None, max_gap=None), Batch)
    assert_type(next(buffer.epoch(4, length=3, n_step=None)), SequenceBatch)
    assert_type(buffer.get([1], min_gap=1, max_gap=2, count=True), tuple[Batch, Batch])
    assert_type(buffer.reader().take(4, length=3), SequenceBatch)
    buffer.sample(4, length=3, n_step=2, pad="zeros")  # type: ignore[call-overload]
    mixture = Mixture([(buffer, 1)])
    assert_type(mixture.sample(4, length=3), MixedSequences)
    mixture.update_priorities(mixture.sample_sequences(4, 8, pad=True).to("cpu"), 1.0)


def others(envs: gym.vector.VectorEnv[Any, Any, Any]) -> None:
    rollout = RolloutBuffer.create(envs.single_observation_space, Field(), 2, 2)
    rollout.writer(range(2), gym.vector.AutoresetMode.NEXT_STEP).finish(torch.ones(2))
    SharedWeights.create(torch.nn.Linear(1, 1)).publish({"w": np.ones(1)})


def in_order(buffer: TrajectoryBuffer) -> None:
    def collect(worker: Worker, queue: SharedQueue) -> None:
        worker.report(id=queue.add(x=worker.seed, timeout=1))

    queue = SharedQueue.create({"x": Field()}, 9)
    with Collectors(collect, 2, args=(queue,)) as collectors, queue.view(2) as batch:
        assert_type(batch, Batch)
        assert_type(collectors.pids, list[int])
    assert_type(buffer.reader(start="oldest").take(2, n_step=3), Batch)
