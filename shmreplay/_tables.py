"""Tables for a terminal, in which text from users or from segments stays text."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ._arguments import printable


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


def as_text(shown: Table) -> str:
    """With whole lines, and no styles."""
    Console(file=(text := io.StringIO()), width=1000, color_system=None, force_jupyter=False).print(
        shown
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
