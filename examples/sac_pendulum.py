"""Stable-Baselines3's SAC on Pendulum, with extra collector processes adding to its buffer.

Exits 0 once the policy averages above -250 over 20 episodes, and 1 if the steps run out first.
"""

import argparse
import sys
import time

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from shmreplay import Collectors, SharedWeights
from shmreplay.sb3 import SharedReplayBuffer


def collect(worker, buffer, weights, actor):
    """Plays two episodes with each version of the policy, so that the learner keeps its core."""
    env = gym.make("Pendulum-v1")
    obs, _ = env.reset(seed=worker.seed)
    while True:
        while not weights.pull(actor):
            time.sleep(0.05)
        for _ in range(400):
            action, _ = actor.predict(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            # Stable-Baselines3 stores continuous actions scaled to [-1, 1].
            buffer.add(obs, actor.scale_action(action), reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20_000, help="of the learner's own")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        replay_buffer_class=SharedReplayBuffer,
        buffer_size=100_000,
        learning_rate=2e-3,
        gamma=0.98,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        seed=args.seed,
        device="cpu",
    )
    buffer, weights = model.replay_buffer.shared, SharedWeights.create(model.actor)
    env = Monitor(gym.make("Pendulum-v1"))
    env.reset(seed=args.seed + 999)
    with Collectors(collect, args.collectors, args=(buffer, weights, model.actor), seed=args.seed):
        while model.num_timesteps < args.steps:
            model.learn(400, reset_num_timesteps=False)
            weights.publish(model.actor)
            score, _ = evaluate_policy(model, env, n_eval_episodes=20)
            others = buffer.collected - model.num_timesteps
            print(f"{model.num_timesteps} own steps, {others} from collectors: return {score:.0f}")
            if score > -250:
                return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
