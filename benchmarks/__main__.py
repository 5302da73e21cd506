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
from .measure import figure

ROOT = Path(__file__).parent.parent
SECTIONS = {
    **dict.fromkeys(("end_to_end", "pong"), "end_to_end"),
    "prioritized": "prioritized",
    **dict.fromkeys(("vector", "image", "episodes", "inputs"), "rows"),
    **dict.fromkeys(("writing", "reading", "weights"), "floors"),
    "cliffs": "cliffs",
    "apex_load": "apex_load",
    "goals": "goals",
    **dict.fromkeys(("contention", "latency"), "contention"),
    **dict.fromkeys(("queues", "spread"), "in_order"),
    "spread_dqn": "spread_dqn",
    "collectors": "collectors",
    "growth": "growth",
    **dict.fromkeys(("rollouts", "loader", "gpu", "files"), "learners"),
    "shards": "shards",
}
BY_DEFAULT = [name for name in SECTIONS if name != "apex_load"]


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


def verdict(target):
    goal = f" ({target['goal']}{'' if target['met'] else ', **missed**'})"
    return target["result"] + goal * bool(target["goal"])


def table(section):
    columns = list(dict.fromkeys(key for row in section["rows"] for key in row["values"]))
    judged = any(row["targets"] for row in section["rows"])
    lines = [
        ["", *columns, *["Result (target)"] * judged],
        ["---", *["---:"] * len(columns), *["---"] * judged],
    ]
    for row in section["rows"]:
        verdicts = "; ".join(map(verdict, row["targets"]))
        cells = [figure(row["values"][key]) if key in row["values"] else "" for key in columns]
        lines.append([row["name"], *cells, *[verdicts] * judged])
    return f"### {section['title']}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(results):
    """Replaces these sections' tables in the manual, and keeps the others."""
    page, marker = ROOT / "docs" / "performance.md", "<!-- benchmarks -->\n"
    before, figures, after = page.read_text().split(marker)
    old = {text.partition("\n")[0]: f"### {text.strip()}\n" for text in figures.split("### ")[1:]}
    tables = [
        table(results[name]) if name in results else old.get(find(name).__doc__)
        for name in SECTIONS
    ]
    text = "\n".join([machine() + "\n", *filter(None, tables)])
    page.write_text(marker.join([before, text, after]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(BY_DEFAULT)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmarks")
    parser.add_argument("--publish", action="store_true", help="put the sections into docs/")
    args = parser.parse_args()
    if set(args.sections) - SECTIONS.keys():
        parser.error(f"expected some of: {' '.join(SECTIONS)}")

    results = {}
    for name in args.sections or BY_DEFAULT:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            section = pool.submit(run, name).result()
        if section["rows"]:
            results[name] = section
            print(table(section), flush=True)
    text = "\n".join([machine() + "\n", *map(table, results.values())])
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps({"machine": machine(), **results}, indent=1))
    (args.out / "results.md").write_text(text)
    if "end_to_end" in results:
        folder = ROOT / "docs" if args.publish else args.out
        chart(results["end_to_end"]["rows"], folder / "speed.png")
    if args.publish:
        publish(results)


if __name__ == "__main__":
    main()
