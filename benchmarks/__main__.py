"""Runs the benchmarks, each in a process of its own, and writes JSON, tables and a chart."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .chart import chart
from .pages import publish, table, tables

ROOT = Path(__file__).parent.parent
SECTIONS = {
    **dict.fromkeys(("end_to_end", "pong"), "end_to_end"),
    "prioritized": "prioritized",
    **dict.fromkeys(("vector", "image", "episodes", "inputs"), "rows"),
    **dict.fromkeys(("writing", "reading", "weights"), "floors"),
    "compressed": "compressed",
    **dict.fromkeys(("any_length", "groups"), "any_length"),
    **dict.fromkeys(("robot_batches", "robot_datasets", "robot_training", "epochs"), "robots"),
    **dict.fromkeys(("control_loop", "cold_file"), "recording"),
    "cliffs": "cliffs",
    "apex_load": "apex_load",
    "goals": "goals",
    **dict.fromkeys(("choosing", "choosing_large", "choosing_rivals"), "choosing"),
    **dict.fromkeys(("contention", "latency"), "contention"),
    **dict.fromkeys(("queues", "spread"), "in_order"),
    "large_weights": "large_weights",
    **dict.fromkeys(("inference", "channel"), "inference"),
    "spread_dqn": "spread_dqn",
    "collectors": "collectors",
    "growth": "growth",
    **dict.fromkeys(("rollouts", "loader", "gpu", "files"), "learners"),
    **dict.fromkeys(("cluster", "shards"), "cluster"),
    "swap": "swap",
    "wheel": "wheel",
    **dict.fromkeys(("learning", "balancing"), "learning"),
    "whole_run": "whole_run",
}
ONLY_IF_NAMED = (
    *("apex_load", "choosing_large", "control_loop", "spread_dqn"),
    *("learning", "balancing", "whole_run"),
)
BY_DEFAULT = [name for name in SECTIONS if name not in ONLY_IF_NAMED]


def find(name):
    return getattr(importlib.import_module(f"benchmarks.{SECTIONS[name]}"), name)


def run(name):
    section = find(name)
    return {"title": section.__doc__, "rows": [dataclasses.asdict(row) for row in section()]}


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("numpy", "torch", "cpprb", "torchrl", "stable-baselines3", "ray")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"Measured on {cores}, with Python {platform.python_version()}, {versions}."


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(BY_DEFAULT)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmarks")
    parser.add_argument(
        "--publish", action="store_true", help="rewrite the pages that have figures"
    )
    args = parser.parse_args()
    if set(args.sections) - SECTIONS.keys():
        parser.error(f"expected some of: {' '.join(SECTIONS)}")

    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / "results.json"
    results = json.loads(file.read_text()) if args.sections and file.exists() else {}
    for name in args.sections or BY_DEFAULT:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            section = pool.submit(run, name).result()
        if section["rows"]:
            results[name] = section
            print(table(section), flush=True)
            file.write_text(json.dumps({**results, "machine": machine()}, indent=1))
    results = {name: results[name] for name in SECTIONS if name in results}
    (args.out / "results.md").write_text(tables(machine(), results))
    if "end_to_end" in results:
        chart(results["end_to_end"]["rows"], args.out / "speed.png")
    if args.publish:
        if missing := set(BY_DEFAULT) - results.keys() - {"gpu"}:
            parser.error(f"--publish needs these sections in {file}: {' '.join(sorted(missing))}")
        chart(results["end_to_end"]["rows"], ROOT / "docs" / "speed.png")
        publish(machine(), results, ROOT)


if __name__ == "__main__":
    main()
