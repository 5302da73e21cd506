"""`Description`: what `describe` returns, and how it is shown."""

import html
from collections.abc import Iterator, Mapping
from typing import Any

from .._arguments import byte_size, printable
from .._values.nesting import Path

_FIGURES = ("count", "min", "max", "mean", "std", "nan", "inf")
_HEADERS = ("", *_FIGURES, "bytes")


class Description(Mapping[str, Any]):
    """Figures for a buffer's data: a mapping of plain values, which prints as a table.

    "rows" is the number of rows or steps. "fields" has, under each dotted name, the `count` of its
    numbers, their `min`, `max`, `mean` and `std`, how many are `nan` and `inf` (which the others
    leave out), and the `bytes` stored. A field of any length also has those figures for its
    `length`, and text has only these. "episodes" has them for the finished episodes' `length` and
    `return`. "priorities" has them too, with `effective_rows`: the number of equally likely rows
    that would give as varied a draw.
    """

    def __init__(self, rows: int, fields: Mapping[Path, Any], **parts: Any) -> None:
        named: dict[str, Any] = {}
        for path, figures in fields.items():
            name = ".".join(map(str, path))
            named[repr(path) if name in named else name] = figures
        self._parts = {"rows": rows, "fields": named, **parts}

    def __getitem__(self, key: str) -> Any:
        return self._parts[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def _lines(self) -> Iterator[list[str]]:
        for name, figures in self["fields"].items():
            yield _line(name, figures)
            if "length" in figures:
                yield _line(f"{name} (length)", figures["length"])
        for name, figures in self.get("episodes", {}).items():
            yield _line(f"(episode {name})", figures)
        if "priorities" in self:
            yield _line("(priority)", self["priorities"])

    def _title(self) -> str:
        title = f"{self['rows']:,} rows"
        if "priorities" in self:
            title += f", drawn like {self['priorities']['effective_rows']:,.0f} equally likely ones"
        return title

    def __repr__(self) -> str:
        from .._tables import as_text, table

        return f"{self._title()}\n{as_text(table(_HEADERS, self._lines()))}"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Any) -> str:
            # In `code`, a notebook takes no dollar sign for the start of a formula.
            name, *rest = (html.escape(cell) for cell in cells)
            return "".join(f"<{tag}>{c}</{tag}>" for c in (name and f"<code>{name}</code>", *rest))

        rows = [row("th", _HEADERS), *(row("td", line) for line in self._lines())]
        body = "".join(f"<tr>{cells}</tr>" for cells in rows)
        return f"<table><caption>{self._title()}</caption>{body}</table>"


def _line(name: str, figures: Mapping[str, Any]) -> list[str]:
    stored = byte_size(figures["bytes"]) if "bytes" in figures else ""
    return [printable(name), *(_figure(figures.get(key)) for key in _FIGURES), stored]


def _figure(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:,}" if isinstance(number, int) else f"{number:.4g}"
