"""`Owners`: a row of words, each with the token of whoever has one lane of a segment."""

from collections.abc import Iterable

from .. import _core

VACANT, LEFT = 0, -1  # owners that are no token: none yet, and one that closed


class Owners:
    """A lane is free again once its owner has closed or died."""

    def __init__(self, core: _core.Seats, first_word: int) -> None:
        self._core, self._first_word = core, first_word

    def of(self, lane: int) -> int:
        return self._core.load(self._first_word + 8 * lane)

    def swap(self, lane: int, owner: int, successor: int) -> bool:
        return self._core.compare_swap(self._first_word + 8 * lane, owner, successor)

    def is_gone(self, owner: int) -> bool:
        return owner == LEFT or (owner != VACANT and not self._core.is_alive(owner))

    def is_living(self, owner: int) -> bool:
        return owner != VACANT and not self.is_gone(owner)

    def claim(self, lanes: Iterable[int], count: int, token: int) -> list[int]:
        """The first `count` of these that are free. If fewer are, it returns them unclaimed."""
        before: dict[int, int] = {}
        living = set()  # since each question is a system call
        try:
            for lane in lanes:
                while lane not in before and (owner := self.of(lane)) not in living:
                    if self.is_living(owner):
                        living.add(owner)
                    elif self.swap(lane, owner, token):
                        before[lane] = owner
                if len(before) == count:
                    break
        finally:
            for lane, owner in before.items() if len(before) < count else ():
                self.swap(lane, token, owner)
        return list(before)

    def release(self, lanes: Iterable[int], token: int) -> None:
        for lane in lanes:
            self.swap(lane, token, LEFT)
