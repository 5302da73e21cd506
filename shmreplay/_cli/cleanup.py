"""`rm` and `gc`."""

import argparse
import errno
from typing import Any

from .._shm.names import Name, opened, remove_if_unused, remove_in_use, sweep


def add_commands(commands: Any) -> None:
    rm = commands.add_parser("rm", help="remove buffers that nobody is using")
    rm.add_argument("names", nargs="+", metavar="name")
    rm.add_argument(
        "-f", "--force", action="store_true", help="even if in use; its users keep their memory"
    )
    rm.set_defaults(run=_rm)
    gc = commands.add_parser("gc", help="remove your abandoned buffers; persistent ones stay")
    gc.set_defaults(run=_gc)


def _rm(options: argparse.Namespace) -> None:
    for name in [Name.of(name) for name in options.names]:
        with opened(name) as fd:
            removed = remove_in_use(name, fd) if options.force else remove_if_unused(name, fd)
            if not removed and name.leads_to(fd):
                raise OSError(errno.EBUSY, f"{name} is in use; pass --force to remove it anyway")
        print(f"removed {name.name}")


def _gc(options: argparse.Namespace) -> None:
    print(
        "\n".join(f"removed {name.name}" for name in sweep(everything=True)) or "nothing to remove"
    )
