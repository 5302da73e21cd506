"""`save` and `serve`."""

import argparse
import os
import signal
import sys
import time
from typing import Any

from .._names import Name
from .._replay import ReplayBuffer
from .._storage.sources import open_source
from .._trajectory import TrajectoryBuffer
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
    from .._storage import config, services

    settings = config.read(options.config)
    episodes = "observation" in settings.create
    if (
        not episodes
        and "fields" not in settings.create
        and settings.load
        and os.path.exists(settings.load)
    ):
        with open_source(settings.load, episodes=None) as source:
            episodes = source.layout.episodes
    with services.start(TrajectoryBuffer if episodes else ReplayBuffer, settings) as buffer:
        signals: list[int] = []  # only noted, so that a second cannot cut the last save short
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: signals.append(number))
        print(f"serving {buffer.name}: {len(buffer):,} of {buffer.capacity:,} rows", flush=True)
        while not signals:
            time.sleep(0.1)
