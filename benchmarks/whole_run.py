"""`examples/sac_mujoco.py` beside the same SAC in one process, with Stable-Baselines3's buffer.

It counts steps and not seconds, so runs go side by side.
"""

import json
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .measure import Row

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "sac_mujoco.py"
PENDULUM, HOPPER = "InvertedPendulum-v5", "Hopper-v5"
STEPS, PUBLISHED = {PENDULUM: 25_000, HOPPER: 100_000}, 909
ALONE, WHOLE, KILLED = "One process", "The example", "The example, killed every minute"


def _alone(name, seed):
    """CleanRL's loop: an update after each step."""
    import gymnasium as gym
    import torch
    from stable_baselines3.common.buffers import ReplayBuffer

    sac, curve = runpy.run_path(EXAMPLE), []
    torch.set_num_threads(1), torch.manual_seed(seed)
    env, judge = gym.make(name), gym.make(name)
    obs, learner = env.reset(seed=seed)[0], sac["new_learner"](env)
    env.action_space.seed(seed), judge.reset(seed=seed + 1000)
    buffer = ReplayBuffer(STEPS[name], env.observation_space, env.action_space, "cpu")
    for step in range(1, STEPS[name] + 1):
        is_early = step <= sac["RANDOM_STEPS"]
        action = env.action_space.sample() if is_early else learner["actor"].act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, next_obs, action, reward, terminated, [{}])
        obs = env.reset()[0] if terminated or truncated else next_obs
        if not is_early:
            data = buffer.sample(sac["BATCH_SIZE"])
            batch = {"obs": data.observations.float(), "next_obs": data.next_observations.float()}
            batch |= {"action": data.actions, "reward": data.rewards[:, 0]}
            sac["update"](learner, batch | {"discount": sac["GAMMA"] * (1 - data.dones[:, 0])})
            if step % 1000 == 0:
                curve.append((step, sac["score"](learner["actor"], judge)))
    return curve


def _example(name, seed, lifetime):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as folder:
        options = "--env", name, "--seed", seed, "--steps", STEPS[name], "--folder", folder
        command = [sys.executable, EXAMPLE, *map(str, options)]
        while True:
            try:
                subprocess.run(command, stdout=subprocess.DEVNULL, timeout=lifetime, check=True)
            except subprocess.TimeoutExpired:  # it has been sent SIGKILL
                continue
            scores = EventAccumulator(f"{folder}/evaluator").Reload().Scalars("score")
            return [(event.step, event.value) for event in scores if event.step]


def _curve(job):
    name, way, seed = job
    return (
        _alone(name, seed) if way == ALONE else _example(name, seed, 60 if way == KILLED else None)
    )


def draw(curves, path):
    from matplotlib.figure import Figure

    colors = {ALONE: "#868e96", WHOLE: "#d9480f", KILLED: "#1971c2"}
    picture, lines = Figure(figsize=(9, 3.2), layout="constrained"), {}
    panels = dict(zip(STEPS, picture.subplots(1, 2), strict=True))
    for (name, way, _), curve in curves:
        (lines[way],) = panels[name].plot(*zip(*curve, strict=True), color=colors[way], lw=1)
        panels[name].set(title=name, xlabel="steps", ylabel="mean return of 10 episodes")
    panels[PENDULUM].axhline(PUBLISHED, color="black", lw=0.6, ls=":")
    picture.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    picture.savefig(path, dpi=100)


def whole_run():
    """`sac_mujoco.py` on InvertedPendulum: steps until it first scores 909 (over 5 seeds)"""
    jobs = [(HOPPER, way, 0) for way in (WHOLE, ALONE)]
    jobs += [(PENDULUM, way, seed) for seed in range(5) for way in (WHOLE, ALONE)]
    jobs.append((PENDULUM, KILLED, 0))
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context) as pool:
        curves = list(zip(jobs, pool.map(_curve, jobs), strict=True))
    (out := ROOT / "build" / "benchmarks").mkdir(parents=True, exist_ok=True)
    (out / "sac.json").write_text(json.dumps(curves))
    draw(curves, out / "sac.png")
    for way in ALONE, WHOLE, KILLED:
        runs = [curve for job, curve in curves if job[:2] == (PENDULUM, way)]
        good = ([step for step, score in curve if score >= PUBLISHED] for curve in runs)
        steps = [each[0] for each in good if each] or [float("nan")]
        ends = [score for curve in runs for _, score in curve[-5:]]
        figures = {"runs": len(runs), "got there": sum(step > 0 for step in steps)}
        figures |= {"fewest": min(steps), "median": statistics.median(steps), "most": max(steps)}
        yield Row(way, figures | {"mean of the last 5 scores": statistics.mean(ends)})
