"""PufferLib's vector of processes, half of them at a time, with the policy in its driver.

Its workers spin, so it runs one case, which its arguments give, and then prints its rate and ends.
"""

import functools
import sys
import time

import gymnasium
import pufferlib
import pufferlib.vector
import torch

from .acting import SECONDS, SHAPES, WARM_UP, make_policy, observations


class Still(pufferlib.PufferEnv):
    def __init__(self, kind, count, buf=None, seed=0):
        self.single_observation_space = gymnasium.spaces.Box(0, 255, *SHAPES[kind])
        self.single_action_space = gymnasium.spaces.Discrete(2)
        self.num_agents, self._seen = count, observations(kind, count)
        super().__init__(buf)

    def reset(self, seed=None):
        return self.step(None)[0], []

    def step(self, actions):
        self.observations[:] = self._seen
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self):
        pass


def main(kind, workers, count):
    sizes = {"num_envs": workers, "num_workers": workers, "batch_size": max(1, workers // 2)}
    backend, policy = pufferlib.vector.Multiprocessing, make_policy(kind)
    envs = pufferlib.vector.make(
        functools.partial(Still, kind, count), backend=backend, overwork=True, **sizes
    )
    try:
        envs.async_reset(0)
        for seconds in WARM_UP, SECONDS:
            start, answered = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < seconds:
                envs.send(actions := policy(torch.from_numpy(envs.recv()[0])).numpy())
                answered += len(actions)
        print(answered / elapsed)
    finally:
        envs.close()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
