"""TorchRL's SAC on Pendulum, with collector processes that fill one prioritized buffer.

Exits 0 once the policy averages above -250 over 20 episodes, and 1 if the updates run out first.
"""

import argparse
import sys
import time

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.weight_update import SharedMemWeightSyncScheme

from shmreplay.torchrl import SharedReplayBuffer

WARM_UP = 1000  # random steps


def make_env():
    return GymEnv("Pendulum-v1")


def make_actor():
    network = nn.Sequential(MLP(3, 2, 2, 64, nn.ReLU), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )


def rest(_batch):
    """Each collector pauses after an episode, so that the learner keeps its core."""
    time.sleep(1)


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def evaluate(env, actor):
    return sum(env.rollout(200, actor)["next", "reward"].sum().item() for _ in range(20)) / 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--updates", type=int, default=15_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    env, actor = make_env(), make_actor()
    critic = ValueOperator(MLP(4, 1, 2, 64, nn.ReLU), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, action_spec=env.action_spec, alpha_init=0.2)
    loss.make_value_estimator(gamma=0.98)
    targets = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)

    options = {"frames_per_batch": 200, "auto_register_policy_transforms": False}
    example = Collector(make_env, actor, **options).fake_tensordict()  # the keys that it writes
    buffer = SharedReplayBuffer(example, 100_000, batch_size=256, alpha=0.6, seed=args.seed)
    collector = MultiAsyncCollector(
        [make_env] * args.collectors,
        actor,
        replay_buffer=buffer,
        init_random_frames=WARM_UP,
        post_collect_hook=rest,
        weight_sync_schemes={"policy": SharedMemWeightSyncScheme(atomic=True)},
        **options,
    )
    try:
        collector.set_seed(args.seed)
        env.set_seed(args.seed + 999)
        collector.start()
        buffer.shared.wait_for(WARM_UP, timeout=120)
        for update in range(1, args.updates + 1):
            batch = buffer.sample()
            losses = loss(batch)  # reads priority_weight, and writes td_error
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            targets.step()
            buffer.update_tensordict_priority(batch)
            if update % 100 == 0:
                collector.update_policy_weights_()
            if update % 1000 == 0:
                score = evaluate(env, actor)
                print(f"{update} updates, {buffer.write_count} steps: return {score:.0f}")
                if score > -250:
                    return 0
        return 1
    finally:
        collector.shutdown()


if __name__ == "__main__":
    sys.exit(main())
