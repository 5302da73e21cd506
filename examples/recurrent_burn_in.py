"""Recurrent Q-learning from stored states and burn-in, as in R2D2, on a task that needs memory.

A cue is shown on an episode's first step, and the last step pays for repeating it. Exits 0 once the
greedy policy gets 100 episodes out of 100 right.
"""

import sys

import numpy as np
import torch
from torch import nn

from shmreplay import Collectors, Field, RateLimiter, SharedWeights, TrajectoryBuffer

HIDDEN, BURN_IN, LENGTH, GAMMA = 16, 2, 6, 0.9


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.GRU(2, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 2)

    def forward(self, obs, state):
        """Q-values for [batch, time] observations, and the state after them."""
        outputs, state = self.memory(obs, state[None])
        return self.head(outputs), state[0]


@torch.no_grad()
def play(network, rng, epsilon):
    """One episode. An observation is the cue, and whether it is time to answer."""
    steps, cue = rng.integers(3, 10), rng.integers(2)
    obs, state, states, actions = torch.zeros(steps + 1, 2), torch.zeros(1, HIDDEN), [], []
    obs[0, 0], obs[steps - 1, 1] = 2.0 * cue - 1, 1
    for t in range(steps):
        states.append(state[0])
        q, state = network(obs[None, t : t + 1], state)
        actions.append(rng.integers(2) if rng.random() < epsilon else q.argmax().item())
    return obs, actions, [0] * (steps - 1) + [actions[-1] == cue], states


def collect(worker, buffer, weights):
    network, rng = Network(), np.random.default_rng(worker.seed)
    while True:
        weights.pull(network)
        obs, actions, rewards, states = play(network, rng, epsilon=0.3)
        buffer.add_episode(obs, actions, rewards, terminated=True, state=states)


def td_error(network, batch):
    state, mask = batch["state"], batch["mask"]
    with torch.no_grad():  # burn-in refreshes the stored state; steps before the episode are masked
        for t in range(BURN_IN):
            state = torch.where(
                mask[:, t, None], network(batch["obs"][:, t : t + 1], state)[1], state
            )
    obs = torch.cat([batch["obs"][:, BURN_IN : BURN_IN + 1], batch["next_obs"][:, BURN_IN:]], dim=1)
    q = network(obs, state)[0]
    action, reward, terminated = (
        batch[key][:, BURN_IN:] for key in ("action", "reward", "terminated")
    )
    goal = reward + GAMMA * ~terminated * q[:, 1:].amax(2).detach()
    return (goal - q[:, :-1].gather(2, action[..., None])[..., 0]) * mask[:, BURN_IN:]


def learn(buffer, weights, network):
    optimizer, rng = torch.optim.Adam(network.parameters(), lr=1e-2), np.random.default_rng(0)
    for update in range(1, 5001):
        batch = buffer.sample_sequences(
            32, LENGTH, burn_in=BURN_IN, pad=True, first_only=["state"], device="cpu"
        )
        error = td_error(network, batch)
        optimizer.zero_grad()
        (batch.weights[:, None] * error.square()).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, 0.9 * error.abs().amax(1) + 0.1 * error.abs().mean(1))
        weights.publish(network)
        if update % 50 == 0:
            right = sum(play(network, rng, epsilon=0)[2][-1] for _ in range(100))
            print(f"update {update}: {right} of 100 right")
            if right == 100:
                return True
    return False


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network, limiter = Network(), RateLimiter(samples_per_insert=8, min_size=200, tolerance=400)
    spaces, extras = (Field(2), Field((), "int64")), {"state": Field(HIDDEN)}
    buffer = TrajectoryBuffer.create(*spaces, 5000, extras=extras, alpha=0.6, limiter=limiter)
    weights = SharedWeights.create(network)
    with Collectors(collect, 1, args=(buffer, weights), seed=0):
        return 0 if learn(buffer, weights, network) else 1


if __name__ == "__main__":
    sys.exit(main())
