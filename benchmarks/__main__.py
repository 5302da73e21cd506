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

from .measure import OURS, figure

ROOT = Path(__file__).parent.parent
SECTIONS = {
    **dict.fromkeys(("vector", "image", "episodes", "inputs"), "rows"),
    "goals": "goals",
    **dict.fromkeys(("contention", "latency"), "contention"),
    **dict.fromkeys(("queues", "spread"), "in_order"),
    "spread_dqn": "spread_dqn",
    "collectors": "collectors",
    "end_to_end": "end_to_end",
    "growth": "growth",
    **dict.fromkeys(("rollouts", "loader", "gpu", "files"), "learners"),
    "shards": "shards",
}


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


def table(section):
    columns = list(dict.fromkeys(key for row in section["rows"] for key in row["values"]))
    judged = any(row["targets"] for row in section["rows"])
    lines = [
        ["", *columns, *["Result (target)"] * judged],
        ["---", *["---:"] * len(columns), *["---"] * judged],
    ]
    for row in section["rows"]:
        verdicts = "; ".join(
            f"{t['result']} ({t['goal']}{'' if t['met'] else ', **missed**'})"
            for t in row["targets"]
        )
        cells = [figure(row["values"][key]) if key in row["values"] else "" for key in columns]
        lines.append([row["name"], *cells, *[verdicts] * judged])
    return f"### {section['title']}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows, path):
    from matplotlib.figure import Figure

    picture = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, row in zip(picture.subplots(2, 2).flat, rows, strict=True):
        times = dict(sorted(row["values"].items(), key=lambda item: -item[1]))
        bars = axes.barh(
            list(times),
            times.values(),
            color=["#d9480f" if key == OURS else "#adb5bd" for key in times],
        )
        axes.bar_label(bars, [f"{figure(us)} µs" for us in times.values()], padding=3)
        axes.set(title=row["name"], xticks=[], xlim=(0, 1.25 * max(times.values())))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    picture.savefig(path, dpi=110)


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
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmarks")
    parser.add_argument("--publish", action="store_true", help="put the sections into docs/")
    args = parser.parse_args()
    if set(args.sections) - SECTIONS.keys():
        parser.error(f"expected some of: {' '.join(SECTIONS)}")

    results = {}
    for name in args.sections or SECTIONS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            section = pool.submit(run, name).result()
        if section["rows"]:
            results[name] = section
            print(table(section), flush=True)
    text = "\n".join([machine() + "\n", *map(table, results.values())])
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.json").write_text(json.dumps({"machine": machine(), **results}, indent=1))
    (args.out / "results.md").write_text(text)
    if "vector" in results:
        chart(
            results["vector"]["rows"], (ROOT / "docs" if args.publish else args.out) / "speed.png"
        )
    if args.publish:
        publish(results)


if __name__ == "__main__":
    main()
