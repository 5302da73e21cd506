"""How long the examples take to solve their tasks."""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from .measure import Row

SEEDS = 10
EXAMPLES = {
    "apex_cartpole.py": "an average of 475 on CartPole",
    "impala_cartpole.py": "the same",
    "ppo_cartpole.py": "the same",
    "her_bit_flip.py": "95% of 20-bit problems",
    "action_chunks.py": "the flag from 9 of 10 starts, by camera",
}


def _run(example, seed, *options):
    """Its seconds, whether it solved its task before it gave up, and what it printed."""
    script, start = Path(__file__).parent.parent / "examples" / example, time.perf_counter()
    command = [sys.executable, script, "--seed", str(seed), *options]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return time.perf_counter() - start, result.returncode == 0, result.stdout


def learning():
    """The examples, from launch until they end (seconds, over 10 seeds)"""
    for example, task in EXAMPLES.items():
        times, solved, _ = zip(*(_run(example, seed) for seed in range(SEEDS)), strict=True)
        spread = {"fastest": min(times), "median": statistics.median(times), "slowest": max(times)}
        yield Row(f"`{example}`: {task}", {"solved": sum(solved), **spread})


def balancing():
    """`balanced_tasks.py`: updates until all eight tasks are solved (over 10 seeds)"""
    for name, options in {'select(balance="task")': [], "Uniform replay": ["--uniform"]}.items():
        runs = (_run("balanced_tasks.py", seed, *options) for seed in range(SEEDS))
        times, solved, printed = zip(*runs, strict=True)
        updates = [int(re.search(r"(\d+) updates", text)[1]) for text in printed]
        spread = {
            "fewest": min(updates),
            "median": statistics.median(updates),
            "most": max(updates),
        }
        yield Row(name, {"solved": sum(solved), **spread, "longest run (s)": max(times)})
