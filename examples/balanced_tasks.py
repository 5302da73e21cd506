"""One DQN for eight tasks, of which the first gives 95% of the data.

Each task is to walk to another square of a grid. Uniform replay spends nearly all of each batch on
the first task, and a selection that balances them gives each an eighth. Exits 0 once the greedy
policy takes a shortest path from 95% of the squares in every task, and 1 if it runs out of updates.
"""

import argparse
import copy
import sys

import numpy as np
import torch
from torch import nn

from shmreplay import Field, TrajectoryBuffer

SIDE, TASKS, LANES, LONGEST = 7, 8, 128, 30
BATCH_SIZE, GAMMA, EPSILON, GOAL = 64, 0.9, 0.5, 0.95
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
TARGETS = np.array([[3, 3], [0, 0], [0, 6], [6, 0], [6, 6], [0, 3], [6, 3], [3, 0]])


def observe(places, tasks):
    parts = np.eye(SIDE)[places[:, 0]], np.eye(SIDE)[places[:, 1]], np.eye(TASKS)[tasks]
    return np.concatenate(parts, 1, dtype=np.float32)


def moved(places, action):
    return (places + MOVES[action]).clip(0, SIDE - 1)


def distances(places, tasks):
    return abs(places - TARGETS[tasks]).sum(1)


@torch.no_grad()
def greedy(network, obs):
    return network(torch.as_tensor(obs)).argmax(1).numpy()


def collect(buffer, network, rng):
    """Takes a step in every lane each time that it is asked. Seven lanes have the rare tasks."""
    tasks = np.pad(np.arange(TASKS), (0, LANES - TASKS))
    places, steps, ended = np.zeros((LANES, 2), int), np.zeros(LANES, int), np.ones(LANES, bool)
    writer = buffer.vector_writer(LANES, autoreset_mode="Disabled")
    while True:
        places[ended], steps[ended] = rng.integers(SIDE, size=(ended.sum(), 2)), 0
        writer.reset(obs := observe(places, tasks), ended)
        explores = rng.random(LANES) < EPSILON
        action = np.where(explores, rng.integers(len(MOVES), size=LANES), greedy(network, obs))
        places, steps = moved(places, action), steps + 1
        arrived, is_late = distances(places, tasks) == 0, steps == LONGEST
        writer.step(action, observe(places, tasks), arrived, arrived, is_late, task=tasks)
        ended = arrived | is_late
        yield


def evaluate(network):
    """In its worst task, the share of the squares from which it takes a shortest path."""
    tasks, *sides = np.indices((TASKS, SIDE, SIDE)).reshape(3, -1)
    places = np.stack(sides, 1)
    for _ in range(2 * SIDE):
        onward = moved(places, greedy(network, observe(places, tasks)))
        is_nearer = distances(onward, tasks) < distances(places, tasks)
        places[is_nearer] = onward[is_nearer]
    return (distances(places, tasks) == 0).reshape(TASKS, -1).mean(1).min()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uniform", action="store_true", help="draw from the buffer itself")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=50_000, help="give up after so many")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    width, number = 2 * SIDE + TASKS, Field((), "int64")
    network = nn.Sequential(
        nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, len(MOVES))
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), fused=True)
    buffer = TrajectoryBuffer.create(
        Field(width), number, 200_000, extras={"task": number}, seed=args.seed
    )
    replay = buffer if args.uniform else buffer.select(balance="task")

    steps = collect(buffer, network, np.random.default_rng(args.seed))
    for update, _ in zip(range(1, args.updates + 1), steps, strict=False):
        batch = replay.sample(BATCH_SIZE, gamma=GAMMA, device="cpu")
        with torch.no_grad():
            wanted = batch["reward"] + batch["discount"] * target(batch["next_obs"]).amax(1)
        q = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        (wanted - q).square().mean().backward()
        optimizer.step()
        if update % 50 == 0:
            target.load_state_dict(network.state_dict())
            if evaluate(network) >= GOAL:
                print(f"solved after {update} updates")
                return 0
    print(f"not solved after {args.updates} updates")
    return 1


if __name__ == "__main__":
    sys.exit(main())
