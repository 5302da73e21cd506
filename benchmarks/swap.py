"""CleanRL's Atari DQN, with Stable-Baselines3's buffer or with ours in its place."""

import statistics
import time

import numpy as np

from .measure import Row, race

GAMES, STEPS, TURN, SB3 = ("Breakout", "Pong"), 20_000, 40, "SB3's own"
OPTIONS = {
    "`optimize_memory_usage`": {"optimize_memory_usage": True},
    "`frame_stack=4`": {"frame_stack": 4},
    '`frame_stack=4, compress="lz4"`': {"frame_stack": 4, "compress": "lz4"},
}


def _envs(game):
    import ale_py
    import gymnasium as gym
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    def make():
        env = AtariWrapper(gym.make(f"{game}NoFrameskip-v4"))
        return gym.wrappers.FrameStackObservation(gym.wrappers.ReshapeObservation(env, (84, 84)), 4)

    gym.register_envs(ale_py)
    return gym.vector.SyncVectorEnv([make], autoreset_mode="SameStep")


def _steps(envs):
    """The arguments of `add`, under random actions."""
    obs = envs.reset(seed=0)[0]
    envs.action_space.seed(0)
    while True:
        next_obs, reward, terminated, _, infos = envs.step(action := envs.action_space.sample())
        yield obs, next_obs, action, reward, terminated, infos
        obs = next_obs


def _buffers(envs):
    from stable_baselines3.common.buffers import ReplayBuffer

    from shmreplay.sb3 import SharedReplayBuffer

    arguments = STEPS, envs.single_observation_space, envs.single_action_space, "cpu"
    shared = {"handle_timeout_termination": False}
    return {SB3: ReplayBuffer(*arguments, optimize_memory_usage=True, **shared)} | {
        name: SharedReplayBuffer(*arguments, **shared, **each) for name, each in OPTIONS.items()
    }


def _loop_times(game, buffers):
    """Microseconds a step, with an update of 32 after every fourth. The buffers take turns."""
    import torch
    from stable_baselines3.common.torch_layers import NatureCNN

    torch.set_num_threads(1)
    network = NatureCNN(_envs(game).single_observation_space)
    optimizer, times = torch.optim.Adam(network.parameters(), 1e-6), {name: [] for name in buffers}
    steps = {name: _steps(_envs(game)) for name in buffers}
    for _ in range(15):
        for name, buffer in buffers.items():
            start = time.perf_counter()
            for number in range(TURN):
                buffer.add(*next(steps[name]))
                if number % 4 == 0:
                    data = buffer.sample(32)
                    with torch.no_grad():
                        target = data.rewards + network(data.next_observations / 255)
                    optimizer.zero_grad()
                    (network(data.observations / 255) - target).square().mean().backward()
                    optimizer.step()
            times[name].append((time.perf_counter() - start) / TURN * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def swap():
    """CleanRL's Atari DQN through the SB3 adapter, on a full buffer of random play"""
    for game in GAMES:
        buffers, adding = _buffers(envs := _envs(game)), {}
        for _, step in zip(range(STEPS * 3 // 2), _steps(envs), strict=False):
            for name, buffer in buffers.items():
                start = time.perf_counter()
                buffer.add(*step)
                adding.setdefault(name, []).append(time.perf_counter() - start)
        sampling = race({name: f"b[{name!r}].sample(32)" for name in buffers}, b=buffers)
        loop = _loop_times(game, buffers)
        for name, buffer in buffers.items():
            nbytes = buffer.observations.nbytes if name == SB3 else buffer.shared.stats()["nbytes"]
            values = {"kB a slot": nbytes / STEPS / 1e3, "kB a step": nbytes / buffer.size() / 1e3}
            values |= {"add (µs)": np.mean(adding[name]) * 1e6, "sample (µs)": sampling[name]}
            values |= {"the loop (µs a step)": loop[name]}
            row = Row(f"{game}: {name}", values)
            yield row if name == SB3 else row.note(f"{loop[name] / loop[SB3]:.2f} of SB3's loop")
