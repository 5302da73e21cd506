"""`save` and `serve`."""

import argparse
import os
import signal
import sys
import time
from typing import Any

from .._replay.buffer import ReplayBuffer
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


def _save(options: argparse.Namespace) -> None:
    facts = report(Name.of(options.name))
    kind = TrajectoryBuffer if facts["kind"] == "TrajectoryBuffer" else ReplayBuffer
    with kind.attach(options.name) as buffer:
        attachment = buffer._segment.attachment
        if facts["state"] == "abandoned":  # leave it as it was, above all if the save fails
            (attachment.companion or attachment).removes = False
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
