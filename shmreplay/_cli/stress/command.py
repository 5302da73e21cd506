"""`stress`."""

import argparse
import json
import secrets
import tempfile
from typing import Any

from ..._arguments import integer, real
from ..._tables import console, table
from .buffer_trial import BufferTrial
from .channel_trial import ChannelTrial
from .queue_trial import QueueTrial
from .supervisor import Run
from .trial import Settings


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "stress",
        help="hammer a new buffer while killing and stopping its users",
        description="Checks every sampled row and accounts for every acknowledged one. "
        "Exits 1 on any violation.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--writers", type=int, default=3, help="writing processes")
    add("--learners", type=int, default=2, help="sampling processes")
    add("--row-bytes", type=float, default=256, help="size of a row's payload")
    add("--capacity", type=float, default=10_000, help="rows in the ring")
    add("--seconds", type=float, default=10, help="how long to run")
    add("--kills", type=float, default=10, help="SIGKILLs a second, at most")
    add("--stops", type=float, default=10, help="SIGSTOPs a second, at most")
    add("--faults", type=int, help="run until this many kills and stops, however long it takes")
    add("--trajectories", action="store_true", help="use a TrajectoryBuffer")
    add("--queue", action="store_true", help="use a SharedQueue")
    add("--channel", action="store_true", help="use an InferenceChannel: learners serve")
    add("--uniform", action="store_true", help="use no priorities")
    add("--ragged", action="store_true", help="payloads of any length, from 0 to --row-bytes")
    add("--compress", action="store_true", help="store the payload with LZ4")
    add("--ratio", type=float, help="with --compress, a fixed budget; without it, the store grows")
    add(
        "--memory",
        type=float,
        help="run out of memory after so many bytes of --ragged or --compress values, and load "
        "each checkpoint into as few",
    )
    add("--seed", type=int, help="for the choice of faults and rows")
    add("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=_stress)


def _settings(options: argparse.Namespace) -> Settings:
    writers = integer("--writers", options.writers, 1, 500)
    if options.faults and not options.kills + options.stops:
        raise ValueError("--faults needs --kills or --stops above 0")
    if options.queue + options.channel + options.trajectories > 1:
        raise ValueError("pass only one of --queue, --channel and --trajectories")
    if (options.queue or options.channel) and min(writers, options.learners) < 2:
        raise ValueError("this needs 2 writers and 2 learners, so that one of each always runs")
    if options.memory and (options.ratio or not (options.ragged or options.compress)):
        raise ValueError("--memory needs values that grow: --ragged, or --compress with no --ratio")
    # In a smaller ring, writers may leave nothing whole to read, which would look like a hang.
    least = 16 * writers if options.trajectories else 8
    return Settings(
        writers=writers,
        learners=integer("--learners", options.learners, 0, 500),
        row_bytes=integer("--row-bytes", options.row_bytes, 1, 2**24),
        capacity=integer("--capacity", options.capacity, 32 * least if options.compress else least),
        seconds=real("--seconds", options.seconds, 0, 1e7),
        kills=real("--kills", options.kills, 0),
        stops=real("--stops", options.stops, 0),
        faults=None if options.faults is None else integer("--faults", options.faults, 1),
        queue=options.queue,
        channel=options.channel,
        trajectories=options.trajectories,
        uniform=options.uniform,
        ragged=options.ragged,
        compress=options.compress,
        ratio=None if options.ratio is None else real("--ratio", options.ratio, 1, 1e6),
        memory=None if options.memory is None else integer("--memory", options.memory, 2**19),
        seed=secrets.randbits(32) if options.seed is None else options.seed,
    )


def _stress(options: argparse.Namespace) -> int:
    settings = _settings(options)
    with tempfile.TemporaryDirectory(prefix="shmreplay-stress-") as directory:
        kind = QueueTrial if settings.queue else ChannelTrial if settings.channel else None
        trial = kind(settings) if kind else BufferTrial(settings, directory)
        results = {**Run(settings, trial).run(), "seed": settings.seed}
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        rows = [
            (
                key.replace("_", " "),
                "  ".join(f"{k} {v:,}" for k, v in value.items())
                if isinstance(value, dict)
                else value,
            )
            for key, value in results.items()
            if key not in ("ok", "violations")
        ]
        console().print(table(("", ""), rows, left=2))
        print("\n".join(f"VIOLATION: {text}" for text in results["violations"]) or "no violations")
    return 0 if results["ok"] else 1
