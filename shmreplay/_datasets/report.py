"""What the user is told: one warning about a dataset that loads, or why it does not."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._arguments import brief
from .._errors import FormatError
from .arrays import Entry

_MOST_NAMED = 8
_MOST_LISTED = 40


def some(names: Iterable[str]) -> str:
    """Fit for a message, however many there are."""
    distinct = list(dict.fromkeys(names))
    listed, more = ", ".join(map(brief, distinct[:_MOST_NAMED])), len(distinct) - _MOST_NAMED
    return f"{listed} and {more:,} more" if more > 0 else listed


class Answer(NamedTuple):
    """One way to read what a dataset leaves open."""

    condition: str  # under which it is right; it follows "If"
    entries: dict[str, Any]  # of `keys=`


class Refusal(FormatError):
    answers: tuple[Answer, ...] = ()


class Report:
    def __init__(self, what: str) -> None:
        self.what = what
        self.unwritten: list[str] = []
        self.remarks: list[str] = []
        self._left_out: dict[str, list[str]] = {}
        self._holder = "It"
        self._entries: Mapping[str, Entry] = {}

    def show(self, holder: str, entries: Mapping[str, Entry]) -> None:
        """The arrays that a refusal lists, under the names that `keys=` takes."""
        self._holder, self._entries = holder, entries

    def remark(self, text: str) -> None:
        self.remarks.append(text)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self._left_out.setdefault(reason, []).append(name)

    def warning(self) -> str | None:
        left_out = [f"left out {some(names)}: {why}" for why, names in self._left_out.items()]
        unwritten = f"what was never written of {some(self.unwritten)} reads as the fill value"
        lines = list(dict.fromkeys(self.remarks + [unwritten] * bool(self.unwritten) + left_out))
        return f"{self.what}:" + "".join(f"\n- {line}" for line in lines) if lines else None

    def refusal(self, problem: str, *answers: Answer) -> Refusal:
        listed = [f"  {brief(name)}: {_described(entry)}" for name, entry in self._entries.items()]
        if len(listed) > _MOST_LISTED:
            listed[_MOST_LISTED:] = [f"  and {len(listed) - _MOST_LISTED:,} more"]
        lines = [f"{self.what}: {problem}"]
        lines += [f"{self._holder} holds:", *listed] if listed else []
        refusal = Refusal("\n".join(lines))
        refusal.answers = answers
        return refusal


def _described(entry: Entry) -> str:
    if entry.problem is None:
        return f"{entry.dtype.name} {entry.shape}"
    return f"{entry.shape}, {entry.problem}" if entry.shape else entry.problem
