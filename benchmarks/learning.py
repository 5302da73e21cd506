"""How long the examples take to solve their tasks."""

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


def _run(example, seed):
    """Its seconds, and whether it solved its task before it gave up."""
    script, start = Path(__file__).parent.parent / "examples" / example, time.perf_counter()
    result = subprocess.run([sys.executable, script, "--seed", str(seed)], stdout=subprocess.PIPE)
    return time.perf_counter() - start, result.returncode == 0


def learning():
    """The examples, from launch until they end (seconds, over 10 seeds)"""
    for example, task in EXAMPLES.items():
        times, solved = zip(*(_run(example, seed) for seed in range(SEEDS)), strict=True)
        spread = {"fastest": min(times), "median": statistics.median(times), "slowest": max(times)}
        yield Row(f"`{example}`: {task}", {"solved": sum(solved), **spread})
