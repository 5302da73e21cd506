"""The `shmreplay` command. Each subcommand's module adds its own parser."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from .._arguments import printable
from .._errors import ShmReplayError
from . import cleanup, display, storage
from .stress import command as stress


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="shmreplay", description="Inspect, clean up and test shared-memory buffers."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (display, cleanup, storage, stress):
        module.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ShmReplayError, OSError, ValueError, TypeError, ImportError) as error:
        message = re.sub(r"^\[Errno \d+\] ", "", str(error))
        print(f"shmreplay: {printable(message)}", file=sys.stderr)
        return 1
    return status
