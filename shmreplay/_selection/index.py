"""`Index`: the core's index of a selection, and bringing it up to date."""

import threading
from collections.abc import Callable
from typing import TypeVar

from .. import _core
from .._reading.planned import Planned
from .._reading.source import RingSource
from .._ring.plan import only_ids
from .._ring.priorities import on_reading
from .._summary.episodes import rewards_in
from .._values.types import Ids
from .rows import Blocks, Rows, StartAgain
from .rule import Rule

Answer = TypeVar("Answer")


class Index:
    """One thread at a time catches up. Others may meanwhile copy the rows that they have drawn."""

    def __init__(self, source: RingSource, rule: Rule) -> None:
        self.rule, self._attachment = rule, source.ring.segment.attachment
        self.selector = _core.Selector(
            source.core,
            asks=rule.asks,
            weight=rule.weight,
            balance=rule.balance,
            half_life=rule.half_life,
            rewards=rewards_in(source.ring.layout),
        )
        self._blocks = Blocks(source.ring, self.selector, source.key_plans)
        self._locks: dict[int, threading.RLock] = {}
        self._judges: list[int] = []  # the forks so far, while a function runs

    def _lock(self) -> threading.RLock:
        """A forked child has a new one, since the thread that held the old is not there."""
        forks = self._attachment.forks
        return self._locks.get(forks) or self._locks.setdefault(forks, threading.RLock())

    def catch_up(self, *, anew: bool = False) -> None:
        """With all that any process finished before this call."""
        with self._lock():
            if self._judges and self._judges[-1] == self._attachment.forks:
                raise RuntimeError("a selection's own function cannot use that selection")
            if anew:
                self.selector.forget_verdicts()
            ids = self.selector.go_on(True, self._blocks.size)
            while ids is not None:
                if len(ids):
                    self._judge(ids)
                ids = self.selector.go_on(False, self._blocks.size)

    def _judge(self, ids: Ids) -> None:
        try:
            self._judges = [self._attachment.forks]
            verdicts, keys = on_reading(
                self.selector.follow_priorities, self.rule.verdicts, Rows(self._blocks, ids)
            )
        except StartAgain:
            return
        except Exception:
            # A function may be right to fail on keys that come from two versions of a row.
            if not self.selector.put_off_changed():
                raise
            return
        finally:
            self._judges = []
        self.selector.accept(verdicts, keys)

    def about(self, question: Callable[[_core.Plan, int], Answer], planned: Planned) -> Answer:
        """Asks one of the selector's questions about the rows that have this window."""
        with self._lock():
            self.catch_up()
            return question(
                only_ids(planned.plan.walk).core, planned.gaps[0] if planned.gaps else 0
            )
