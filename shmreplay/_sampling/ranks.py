"""How ranks share an epoch out while writers change the buffer, and without being in step.

The seed gives each id a scrambled number, and each rank has a range of those. So no two ranks get
one row, whatever each finds stored. The first rank to come cuts the ranges so that its rows fall
into equal parts, and leaves a **deal** in the segment's notices: the cuts, and how many rows there
were. Each other rank joins that deal once. A rank that comes again starts the next one.
"""

import collections
import hashlib
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._ring.ring import Ring
from .._shm.notices import change_notices
from .._shm.waiting import Deadline
from .._values.types import Array, Ids

MAX_RANKS = 4096
_HEAD = struct.Struct("<16s8sqqqI?")  # as `_Deal`, with the number of ranks before `finished`
_REMEMBERED = 1024  # kinds of epoch, for each handle

# For one handle: how many epochs of a kind each rank has gone through.
Rounds = collections.OrderedDict[tuple[bytes, int], int]


@dataclass
class _Deal:
    kind: bytes  # a digest of the seed, the window and the number of ranks
    serial: bytes
    round: int  # the epochs of this kind that its dealer had gone through
    dealer: int  # a token
    rows: int
    finished: bool  # some rank has gone through it, so it outlives its dealer
    cuts: Array
    joined: Array  # a flag for each rank

    def encoded(self) -> bytes:
        head = self.kind, self.serial, self.round, self.dealer, self.rows, len(self.joined)
        arrays = self.cuts.tobytes() + np.packbits(self.joined).tobytes()
        return _HEAD.pack(*head, self.finished) + arrays


def _decoded(text: bytes) -> list[_Deal]:
    deals, at = [], 0
    while at + _HEAD.size <= len(text):
        kind, serial, round_, dealer, rows, ranks, finished = _HEAD.unpack_from(text, at)
        flags_at = at + _HEAD.size + 4 * (ranks - 1)
        if ranks < 2 or (end := flags_at + -(-ranks // 8)) > len(text):
            break
        cuts = np.frombuffer(text[at + _HEAD.size : flags_at], np.uint32)
        joined = np.unpackbits(np.frombuffer(text[flags_at:end], np.uint8), count=ranks)
        deals.append(_Deal(kind, serial, round_, dealer, rows, finished, cuts, joined))
        at = end
    return deals


def _scrambled(ids: Ids, seed: int) -> Array:
    """Different for any two ids of one ring, since each step can be undone."""
    numbers = ids.astype(np.uint32)
    for word in np.random.SeedSequence(seed).generate_state(3):
        numbers += word
        numbers *= np.uint32(0x9E3779B1)
        numbers ^= numbers >> 15
    return numbers


class Share:
    """One rank's part in one epoch. After `join`, `rows` is the number that all ranks have."""

    rows: int

    def __init__(
        self, ring: Ring, rounds: Rounds, window: object, seed: int, rank: int, ranks: int
    ) -> None:
        self._ring, self._rounds, self._seed = ring, rounds, seed
        self._rank, self._ranks = rank, ranks
        self._kind = hashlib.sha256(repr((window, seed, ranks)).encode()).digest()[:16]
        self._round, self._serial = rounds.get((self._kind, rank), 0), b""

    def join(self, ids: Ids, deadline: Deadline) -> Ids:
        """From the ids that this rank finds, oldest first, its own.

        If it comes late, newer rows stand in for those that have gone.
        """
        numbers, new = _scrambled(ids, self._seed), None

        def join_or_deal(deals: list[_Deal]) -> None:
            nonlocal new
            if not (deal := self._deal_to_join(deals)):
                deal = new = new or self._dealt(numbers)
                deals[:] = [*filter(self._is_still_needed, deals), deal]
            deal.joined[self._rank] = True
            self._serial, self.rows = deal.serial, deal.rows
            self._range = np.concatenate([[0], deal.cuts, [2**32]])[self._rank :][:2].tolist()

        self._change(join_or_deal, deadline)
        return ids[self._is_ours(numbers)][: len(range(self._rank, self.rows, self._ranks))]

    def own(self, ids: Ids) -> Ids:
        """Those that no other rank will take."""
        return ids[self._is_ours(_scrambled(ids, self._seed))]

    def _is_ours(self, numbers: Array) -> Array:
        low, high = self._range
        return np.asarray((numbers >= low) & (numbers < high if high < 2**32 else True))

    def _dealt(self, numbers: Array) -> _Deal:
        each, more = divmod(len(numbers), self._ranks)
        places = each * (before := np.arange(1, self._ranks)) + np.minimum(before, more)
        cuts = np.append(np.sort(numbers), np.uint32(2**32 - 1))[places]
        token, nobody = self._ring.core.token(0), np.zeros(self._ranks, np.uint8)
        return _Deal(
            self._kind, os.urandom(8), self._round, token, len(numbers), False, cuts, nobody
        )

    def _deal_to_join(self, deals: list[_Deal]) -> _Deal | None:
        """The newest of our round, or else the newest. The older ones were not meant for us."""
        open_ = [
            deal
            for deal in deals
            if deal.kind == self._kind
            and not deal.joined[self._rank]
            and (deal.round >= self._round if deal.finished else self._has_dealer(deal))
        ]
        if not open_:
            return None
        last = max(range(len(open_)), key=lambda i: (open_[i].round == self._round, i))
        for deal in open_[:last]:
            deal.joined[self._rank] = True
        return open_[last]

    def _has_dealer(self, deal: _Deal) -> bool:
        """Or else it is left over from a job that failed."""
        return self._ring.core.is_alive(deal.dealer)

    def _is_still_needed(self, deal: _Deal) -> bool:
        """By a late rank. Our new deal replaces one of its kind that nobody went through."""
        if deal.joined.all():
            return False
        return deal.finished or (deal.kind != self._kind and self._has_dealer(deal))

    def finish(self, deadline: Deadline) -> None:
        """As the last batch is taken. It can be repeated."""

        def mark(deals: list[_Deal]) -> None:
            for deal in deals:
                deal.finished |= deal.serial == self._serial and not deal.joined.all()

        self._change(mark, deadline)
        self._rounds[self._kind, self._rank] = self._round + 1
        self._rounds.move_to_end((self._kind, self._rank))
        if len(self._rounds) > _REMEMBERED:
            self._rounds.popitem(last=False)

    def leave(self, deadline: Deadline) -> None:
        """Undoes `join`, for a caller who never got the epoch and may ask again."""

        def unmark(deals: list[_Deal]) -> None:
            for deal in deals:
                if deal.serial == self._serial:
                    deal.joined[self._rank] = False
            deals[:] = [deal for deal in deals if deal.joined.any()]

        self._change(unmark, deadline)

    def _change(self, change: Callable[[list[_Deal]], None], deadline: Deadline) -> None:
        def edit(text: bytes, room: int) -> bytes:
            change(deals := _decoded(text))
            parts = [deal.encoded() for deal in deals]
            while len(parts) > 1 and sum(map(len, parts)) > room:
                del parts[0]
            return b"".join(parts)

        change_notices(self._ring.segment, edit, deadline)
