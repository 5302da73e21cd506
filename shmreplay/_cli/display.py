"""`ls`, `info` and `top`."""

import argparse
import itertools
import json
import time
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from .._arguments import byte_size, integer, printable, real
from .._queue.queue import SharedQueue
from .._replay.buffer import ReplayBuffer
from .._rollout.buffer import RolloutBuffer
from .._shm.names import Name
from .._shm.seats import COUNTS
from .._summary.description import Description
from .._tables import console, table
from .._trajectory.buffer import TrajectoryBuffer
from .report import all_reports, report
from .storage import visiting

_RATES = ("added", "sampled", "updated", "stale_updates")
Report = dict[str, Any]


def add_commands(commands: Any) -> None:
    ls = commands.add_parser("ls", help="list the buffers on this machine")
    ls.add_argument("--json", action="store_true")
    ls.set_defaults(run=_ls)
    info = commands.add_parser("info", help="show a buffer's schema, fill, memory and processes")
    info.add_argument("name")
    info.add_argument("--json", action="store_true")
    info.add_argument("--data", action="store_true", help="also read every row, and describe it")
    info.set_defaults(run=_info)
    top = commands.add_parser("top", help="watch each process's rates, until Ctrl-C")
    top.add_argument("name", nargs="?", help="default: every buffer in use")
    top.add_argument("--interval", type=float, default=1, metavar="SECONDS")
    top.add_argument("--count", type=int, help="stop after this many updates")
    top.set_defaults(run=_top)


def _fill(facts: Report) -> str:
    if "version" in facts:
        return f"version {facts['version']:,}"
    return f"{facts['size']:,} / {facts['capacity']:,}" if "size" in facts else "-"


def _memory(facts: Report) -> str:
    return byte_size(facts["nbytes"]) if "nbytes" in facts else "-"


def _ls(options: argparse.Namespace) -> None:
    reports = all_reports()
    if options.json:
        details = ("options", "fields", "attached")
        print(
            json.dumps(
                [{k: v for k, v in r.items() if k not in details} for r in reports], indent=2
            )
        )
    elif not reports:
        print("no buffers")
    else:
        rows = [
            (r["name"], r["kind"] or "-", r["state"], _fill(r), _memory(r), r.get("processes", "-"))
            for r in reports
        ]
        console().print(
            table(("name", "kind", "state", "fill", "memory", "processes"), rows, left=3)
        )


def _info(options: argparse.Namespace) -> None:
    facts = report(Name.of(options.name))
    data = _data(facts) if options.data else None
    if options.json:
        print(json.dumps(facts | ({"data": dict(data)} if data else {}), indent=2))
        return
    state = f"{facts['state']}, shut down" if facts.get("shut_down") else facts["state"]
    summary = {
        "name": facts["name"],
        "kind": facts["kind"] or "-",
        "state": state,
        "fill": _fill(facts),
        "memory": _memory(facts),
    }
    summary |= {key: value for key, value in facts.get("options", {}).items() if value is not None}
    summary |= {key: facts[key] for key in ("persist", "path", *COUNTS) if key in facts}
    parts: list[RenderableType] = [table(("", ""), summary.items(), left=2)]
    if facts["kind"]:
        fields = [
            (
                f["name"],
                tuple(f["shape"]),
                f["dtype"],
                " ".join(f"{k}={v}" for k, v in f.items() if k not in ("name", "shape", "dtype")),
            )
            for f in facts["fields"]
        ]
        seats = [(str(s["pid"]), s["seat"], *(s[key] for key in COUNTS)) for s in facts["attached"]]
        parts += ["", table(("field", "shape", "dtype", ""), fields, left=4)]
        parts += ["", table(("pid", "seat", *COUNTS), seats) if seats else "nobody is attached"]
    console().print(Group(*parts))
    if data:
        print(f"\n{data}")


def _data(facts: Report) -> Description:
    with visiting(facts, (ReplayBuffer, TrajectoryBuffer, SharedQueue, RolloutBuffer)) as buffer:
        description: Description = buffer.describe()
    return description


def _top(options: argparse.Namespace) -> None:
    interval = real("--interval", options.interval, 0.01, 3600)
    updates = (
        itertools.count() if options.count is None else range(integer("--count", options.count, 1))
    )

    def look() -> tuple[float, dict[str, Report]]:
        reports = [report(Name.of(options.name))] if options.name else all_reports()
        wanted = [r for r in reports if r["kind"] and (options.name or r["state"] == "in use")]
        return time.monotonic(), {r["name"]: r for r in wanted}

    (then, before), screen = look(), console()
    with Live(console=screen, auto_refresh=False) as live:
        for _ in updates:
            time.sleep(interval)
            now, after = look()
            frame = Group(
                *(_rates(before.get(name, r), r, now - then) for name, r in after.items())
            )
            shown = frame if after else Text("no buffers in use")
            if screen.is_terminal:
                live.update(shown, refresh=True)
            else:
                screen.print(shown)
            then, before = now, after


def _rates(before: Report, after: Report, seconds: float) -> RenderableType:
    def per_second(old: Report, new: Report) -> list[int]:
        return [max(0, round((new[key] - old[key]) / seconds)) for key in _RATES]

    def waiting(old: Report, new: Report) -> str:
        """A handle's threads wait side by side, so their sum may be more than all the time."""
        return f"{min(1, (new['waited'] - old['waited']) % 2**32 / 1e6 / seconds):.0%}"

    earlier = {seat["seat"]: seat for seat in before["attached"]}
    pairs = [(earlier.get(seat["seat"], seat), seat) for seat in after["attached"]]
    rows = [(str(new["pid"]), *per_second(old, new), waiting(old, new)) for old, new in pairs]
    rows.append(("all", *per_second(before, after), ""))
    added, sampled = (after[key] - before[key] for key in ("added", "sampled"))
    ratio = f"{sampled / added:,.2f}" if added > 0 else "-"
    title = f"{after['name']}  fill {_fill(after)}  replay ratio {ratio}"
    title += f"  recovered {after['recovered']:,}"
    if "version" in after:
        title = f"{after['name']}  {_fill(after)}"
    headers = ("pid", "added/s", "sampled/s", "updated/s", "stale/s", "waiting")
    return Group(Text(printable(title), style="bold"), table(headers, rows), "")
