"""Replaces stored next observations with a learned model's predictions, while collectors write.

Collectors record CartPole through a noisy sensor. A linear model, fitted to many rows, predicts the
next observation better than one reading does, and `update` writes its predictions back.
"""

import gymnasium as gym
import numpy as np

from shmreplay import Collectors, Field, ReplayBuffer


def collect(worker, buffer):
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(worker.seed)
    obs, _ = env.reset(seed=worker.seed)
    while True:
        truth, _, terminated, truncated, _ = env.step(action := rng.integers(2))
        reading = truth + rng.normal(0, 0.1, 4)
        buffer.add(obs=obs, action=action, next_obs=reading, truth=truth, relabelled=False)
        obs = env.reset()[0] if terminated or truncated else truth


def features(batch):
    return np.column_stack([batch["obs"], batch["action"], np.ones(batch.size)])


def main():
    fields = dict.fromkeys(("obs", "next_obs", "truth"), Field(4))
    fields |= {"action": Field((), "int64"), "relabelled": Field((), "bool")}
    buffer = ReplayBuffer.create(fields, 100_000)
    with Collectors(collect, 2, args=(buffer,), seed=0):
        buffer.wait_for(10_000)
        batch = buffer.sample(10_000, replace=False)
        model = np.linalg.lstsq(features(batch), batch["next_obs"], rcond=None)[0]

        changed = 0
        for _ in range(20):
            batch = buffer.sample(1000, replace=False)
            # Readers see both fields change at once. Rows that were evicted meanwhile are skipped.
            changed += buffer.update(
                batch.ids, next_obs=features(batch) @ model, relabelled=np.ones(batch.size)
            )

    rows = buffer[:]
    error = np.abs(rows["next_obs"] - rows["truth"]).mean(axis=1)
    before, after = error[~rows["relabelled"]].mean(), error[rows["relabelled"]].mean()
    print(f"{changed} updates; mean error {before:.3f} as recorded, {after:.3f} relabelled")


if __name__ == "__main__":
    main()
