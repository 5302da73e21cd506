"""Bytes that any process may replace as a whole, such as weights: three slots hold their versions.

The place has a `current` word (version and slot), then for each slot an `owner` token, a `stamp`
and a `pin`, then the slots' bytes. A publisher takes a slot that is not current, voids its stamp,
fills it, stamps it, and swaps `current`. Dying before that swap leaves the version before, and a
slot that the next publisher takes over. A reader's copy is good if the stamp outlasted it.

So that it does, a reader pins its slot, and publishers spare the oldest slot that is pinned. That
leaves them two. A pin lapses unless it is renewed, so a reader that stops or dies costs nothing for
long. Pins only make readers quick: no result depends on them, or on the clock.
"""

import time
from collections.abc import Callable, Iterable

from .._errors import FormatError
from .._values.types import Array
from .segment import Segment
from .waiting import Deadline, wait

SLOTS, WORDS_BYTES = 3, 128
_OWNERS, _STAMPS, _PINS = (8 + 8 * SLOTS * i for i in range(3))
_READERS = 1 << 16  # a pin is the millisecond at which it lapses, times this, plus its readers
_LEASE, _LONGEST_LEASE = 100, 3_600_000  # milliseconds
_BYTES_A_MILLISECOND = 200_000  # at the least
_WORTH_A_PIN = 1 << 20  # bytes; smaller slots are pinned only on a second try

# Copies from a slot's bytes. Before each part of that, it yields how many bytes the part has.
Reading = Callable[[Array], Iterable[int]]


def _now() -> int:
    return time.monotonic_ns() // 1_000_000


def _is_live(pin: int) -> bool:
    """A clock that is far ahead of ours is another time namespace's."""
    return bool(pin % _READERS) and 0 < pin // _READERS - _now() <= _LONGEST_LEASE


def glance_at_version(segment: Segment) -> int:
    """Needs no seat."""
    return int(segment.body(writable=False)[:8].view("int64")[0]) // SLOTS


class Slots:
    def __init__(self, segment: Segment, at: int, slot_bytes: int) -> None:
        self._segment, self._core, self._slot_bytes = segment, segment.core, slot_bytes
        self._current = at

    def version(self) -> int:
        return self._core.load(self._current) // SLOTS

    def _word(self, words: int, slot: int) -> int:
        return self._current + words + 8 * slot

    def _set(self, words: int, slot: int, value: int) -> None:
        word = self._word(words, slot)
        self._core.compare_swap(word, self._core.load(word), value)

    def _data(self, slot: int) -> Array:
        start = self._current + WORDS_BYTES + slot * self._slot_bytes
        return self._segment.bytes_at(start, self._slot_bytes)

    def publish(
        self,
        fill: Callable[[Array], None],
        deadline: Deadline,
        least: int,
        only_after: int | None = None,
    ) -> int:
        """Returns the new version, which is at least `least`; or 0 if `only_after` is outdated."""
        core, slot = self._core, -1
        token = core.token(0)

        def take_a_slot() -> bool:
            nonlocal slot
            slot = self._take_slot(token)
            return slot >= 0

        try:
            if not take_a_slot():
                wait(core, take_a_slot, deadline, "other publishers to finish")
            self._set(_STAMPS, slot, 0)
            self._set(_PINS, slot, 0)
            fill(self._data(slot))
            while True:
                current = core.load(self._current)
                if only_after is not None and only_after != current // SLOTS:
                    return 0
                self._set(_STAMPS, slot, version := max(current // SLOTS + 1, least))
                if core.compare_swap(self._current, current, version * SLOTS + slot):
                    return version
        finally:
            if slot >= 0:
                core.compare_swap(self._word(_OWNERS, slot), token, 0)

    def _take_slot(self, token: int) -> int:
        """One that nobody reads comes first, and then the one that was current longest ago."""
        core, current = self._core, self._core.load(self._current) % SLOTS
        slots = [(current + 1) % SLOTS, (current + 2) % SLOTS]
        if pinned := [s for s in slots if _is_live(core.load(self._word(_PINS, s)))]:
            slots.remove(min(pinned, key=lambda slot: core.load(self._word(_STAMPS, slot))))
        for slot in slots:
            owner = core.load(word := self._word(_OWNERS, slot))
            if (owner and core.is_alive(owner)) or not core.compare_swap(word, owner, token):
                continue
            if core.load(self._current) % SLOTS != slot:  # only its owner can make it current
                return slot
            core.compare_swap(word, token, 0)
        return -1

    def read(self, copy: Reading) -> int:
        """Calls `copy` until one call has seen one version throughout, and returns that."""
        core, slowness = self._core, 1
        while True:
            version, slot = divmod(current := core.load(self._current), SLOTS)
            stamp, pinned = self._word(_STAMPS, slot), False
            if core.load(stamp) != version:
                if core.load(self._current) == current:
                    place = self._segment.attachment.place
                    raise FormatError(f"{place} is damaged: the current slot has no stamp")
                continue
            for nbytes in copy(self._data(slot)):
                if slowness == 1 and self._slot_bytes < _WORTH_A_PIN:
                    continue
                if core.load(stamp) != version:
                    break
                self._pin(slot, not pinned, slowness * (_LEASE + nbytes // _BYTES_A_MILLISECOND))
                pinned = True
            if core.load(stamp) == version:
                if pinned:
                    self._pin(slot, -1, 0)
                return version
            slowness = min(2 * slowness, 16)

    def _pin(self, slot: int, more_readers: int, lease: int) -> None:
        word = self._word(_PINS, slot)
        while True:
            pin = self._core.load(word)
            end, readers = divmod(pin if _is_live(pin) else 0, _READERS)
            readers = min(max(readers + more_readers, bool(lease)), _READERS - 1)
            if self._core.compare_swap(word, pin, max(end, _now() + lease) * _READERS + readers):
                return
