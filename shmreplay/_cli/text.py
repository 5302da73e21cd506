"""Showing text that came from users or from segments."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(value: object) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def console() -> Console:
    shown = Console(markup=False, emoji=False, highlight=False)
    if not shown.is_terminal:
        shown.width = 1000  # a pipe gets whole lines
    return shown


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], *, left: int = 1) -> Table:
    """The first `left` columns are text, and the others figures. Empty headers are not shown."""
    result = Table(box=None, pad_edge=False, show_header=any(headers))
    for i, header in enumerate(headers):
        result.add_column(header, justify="left" if i < left else "right", overflow="fold")
    for row in rows:
        result.add_row(
            *(Text(f"{cell:,}" if type(cell) is int else printable(cell)) for cell in row)
        )
    return result
