"""`save` and `serve`."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from .._replay.buffer import ReplayBuffer
from .._shm.handle import Handle
from .._shm.names import Name
from .._storage.sources import holds_episodes
from .._trajectory.buffer import TrajectoryBuffer
from .report import report


def add_commands(commands: Any) -> None:
    save = commands.add_parser("save", help="write a checkpoint of a running or abandoned buffer")
    save.add_argument("name")
    save.add_argument("file")
    save.add_argument("--compression", choices=("lzf", "gzip"))
    save.set_defaults(run=_save)
    serve = commands.add_parser(
        "serve", help="hold a buffer from a YAML file, until Ctrl-C or SIGTERM"
    )
    serve.add_argument("config")
    serve.set_defaults(run=_serve)


@contextlib.contextmanager
def visiting(facts: dict[str, Any], kinds: tuple[type[Handle], ...]) -> Iterator[Any]:
    """A handle for this report's buffer. One that was abandoned is left as it was."""
    kind = next((kind for kind in kinds if kind.__name__ == facts["kind"]), None)
    if facts["kind"] and kind is None:
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{facts['name']!r} is a {facts['kind']}, not a {expected}")
    with (kind or kinds[0]).attach(facts["name"]) as buffer:
        attachment = buffer._segment.attachment
        if facts["state"] == "abandoned":
            (attachment.name_holder or attachment).removes = False
        yield buffer


def _save(options: argparse.Namespace) -> None:
    with visiting(report(Name.of(options.name)), (ReplayBuffer, TrajectoryBuffer)) as buffer:
        buffer.save(options.file, compression=options.compression, progress=sys.stderr.isatty())


def _serve(options: argparse.Namespace) -> None:
    from .._config.parse import read_config

    config = read_config(options.config)
    episodes = "observation" in config.create
    if (
        not episodes
        and "fields" not in config.create
        and config.load
        and os.path.exists(config.load)
    ):
        episodes = holds_episodes(config.load)
    with (TrajectoryBuffer if episodes else ReplayBuffer)._from_settings(config) as buffer:
        signals: list[int] = []  # only noted, so that a second cannot cut the last save short
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: signals.append(number))
        print(f"serving {buffer.name}: {len(buffer):,} of {buffer.capacity:,} rows", flush=True)
        while not signals:
            time.sleep(0.1)
