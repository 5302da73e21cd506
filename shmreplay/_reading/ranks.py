"""How ranks share an epoch out while writers change the buffer, and without being in step.

The seed gives each id a scrambled number, and each rank has a range of those. So no two ranks get
one row, whatever each finds stored. The first rank to come cuts the ranges so that its rows fall
into equal parts, and leaves a **deal** in the segment's notices: the cuts, and how many rows there
were. Each other rank joins that deal once. A rank that comes again starts the next one.

A handle counts its epochs of each kind, so that a late rank finds the deal of its own **turn**. A
deal that nobody went through gives way to its dealer's next. A late rank then uses that one for all
its calls up to there, so ranks that are in an epoch together always agree. A deal ends with its
dealer, unless someone went through it and the dealer's handle was closed, as no kill does.
"""

import collections
import contextlib
import hashlib
import itertools
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._errors import FormatError
from .._ring.ring import Ring
from .._shm.notices import change_notices
from .._shm.segment import Segment
from .._shm.waiting import Deadline
from .._values.types import Array, Ids

MAX_RANKS = 4096
_HEAD = struct.Struct("<16s8sIIqq??I")  # `_Deal`'s fields, and the number of ranks
_REMEMBERED = 1024  # kinds of epoch, for each handle

_NOBODY = 0  # the dealer of a deal whose handle has closed
_PATIENCE = 1.0  # seconds, for a handle that is closing


class _Turn(NamedTuple):
    """How far a rank has come with one kind of epoch."""

    round: int = 0  # the epochs that it has gone through
    call: int = 0  # those that it has begun since


@dataclass
class _Deal:
    kind: bytes  # a digest of the seed, the window and the number of ranks
    serial: bytes
    turn: _Turn  # the turn that its dealer was on
    dealer: int  # the token of the handle that made it
    rows: int
    finished: bool  # some rank has gone through it
    adopted: bool  # by a rank that found no dealer, and may therefore belong to a later job
    cuts: Array
    joined: Array  # a flag for each rank

    def encoded(self) -> bytes:
        head = self.kind, self.serial, *self.turn, self.dealer, self.rows
        arrays = self.cuts.tobytes() + np.packbits(self.joined).tobytes()
        return _HEAD.pack(*head, self.finished, self.adopted, len(self.joined)) + arrays

    def is_open_to(self, rank: int, turn: _Turn) -> bool:
        if self.adopted and not self.finished and turn == _Turn():
            return True  # the rank that has joined it was the earlier job's
        return not self.joined[rank] and not (self.finished and self.turn.round < turn.round)


def _decoded(text: bytes) -> list[_Deal]:
    deals, at = [], 0
    while at + _HEAD.size <= len(text):
        head = _HEAD.unpack_from(text, at)
        kind, serial, round_, call, dealer, rows, finished, adopted, ranks = head
        flags_at = at + _HEAD.size + 4 * (ranks - 1)
        if ranks < 2 or (end := flags_at + -(-ranks // 8)) > len(text):
            break
        cuts = np.frombuffer(text[at + _HEAD.size : flags_at], np.uint32)
        joined = np.unpackbits(np.frombuffer(text[flags_at:end], np.uint8), count=ranks)
        turn = _Turn(round_, call)
        deals.append(_Deal(kind, serial, turn, dealer, rows, finished, adopted, cuts, joined))
        at = end
    return deals


def _change(segment: Segment, change: Callable[[list[_Deal]], None], deadline: Deadline) -> None:
    def edit(text: bytes, room: int) -> bytes:
        change(deals := _decoded(text))
        parts = [deal.encoded() for deal in deals]
        while len(parts) > 1 and sum(map(len, parts)) > room:
            del parts[0]
        return b"".join(parts)

    change_notices(segment, edit, deadline)


def _pass_deals_on(segment: Segment) -> None:
    """As the handle closes, leaves its finished deals for the ranks that have yet to come."""

    def pass_on(deals: list[_Deal]) -> None:
        for deal in deals:
            if deal.finished and deal.dealer == segment.core.token(0):
                deal.dealer = _NOBODY

    with contextlib.suppress(OSError, FormatError):
        _change(segment, pass_on, Deadline(_PATIENCE))


class Turns:
    """One handle's turns, for each kind of epoch and each rank."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._forks = segment, -1  # `_forks` is as of its last deal
        self.source_numbers = itertools.count(1)
        self._turns = collections.OrderedDict[tuple[bytes, int], _Turn]()

    def get(self, kind: bytes, rank: int) -> _Turn:
        return self._turns.get((kind, rank), _Turn())

    def set(self, kind: bytes, rank: int, turn: _Turn) -> None:
        self._turns[kind, rank] = turn
        self._turns.move_to_end((kind, rank))
        if len(self._turns) > _REMEMBERED:
            self._turns.popitem(last=False)

    def pass_deals_on_at_close(self) -> None:
        attachment = self._segment.attachment
        if self._forks != attachment.forks:
            self._forks = attachment.forks
            attachment.before_close.callback(_pass_deals_on, self._segment)


def _scrambled(ids: Ids, seed: int) -> Array:
    """A number for each id. No two ids of one ring get the same, since each step is invertible."""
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
        self, ring: Ring, turns: Turns, window: object, seed: int, rank: int, ranks: int
    ) -> None:
        self._ring, self._turns, self._seed = ring, turns, seed
        self._rank, self._ranks = rank, ranks
        self._kind = hashlib.sha256(repr((window, seed, ranks)).encode()).digest()[:16]
        self._turn, self._serial = turns.get(self._kind, rank), b""

    def join(self, ids: Ids, deadline: Deadline) -> Ids:
        """Returns this rank's part of the ids that it finds, which are oldest first.

        If it comes late, newer rows stand in for those that have gone.
        """
        numbers, new = _scrambled(ids, self._seed), None

        def join_or_deal(deals: list[_Deal]) -> None:
            nonlocal new
            deals[:] = filter(self._is_in_force, deals)
            if not (deal := self._deal_to_join(deals)):
                deal = new = new or self._dealt(numbers)
                deals[:] = [*filter(self._is_still_needed, deals), deal]
            if deal.dealer == _NOBODY:
                deal.dealer, deal.adopted, deal.finished = self._ring.core.token(0), True, False
            is_early = deal.turn.round == self._turn.round and deal.turn.call > self._turn.call
            deal.joined[self._rank] |= not is_early
            self._serial, self.rows = deal.serial, deal.rows
            self._range = np.concatenate([[0], deal.cuts, [2**32]])[self._rank :][:2].tolist()

        self._turns.pass_deals_on_at_close()
        _change(self._ring.segment, join_or_deal, deadline)
        self._turns.set(self._kind, self._rank, self._turn._replace(call=self._turn.call + 1))
        return ids[self._is_ours(numbers)][: len(range(self._rank, self.rows, self._ranks))]

    def own(self, ids: Ids) -> Ids:
        """The ids among these that no other rank will take."""
        return ids[self._is_ours(_scrambled(ids, self._seed))]

    def _is_ours(self, numbers: Array) -> Array:
        low, high = self._range
        return np.asarray((numbers >= low) & (numbers < high if high < 2**32 else True))

    def _dealt(self, numbers: Array) -> _Deal:
        each, more = divmod(len(numbers), self._ranks)
        places = each * (before := np.arange(1, self._ranks)) + np.minimum(before, more)
        cuts = np.append(np.sort(numbers), np.uint32(2**32 - 1))[places]
        token, nobody = self._ring.core.token(0), np.zeros(self._ranks, np.uint8)
        head = self._kind, os.urandom(8), self._turn, token, len(numbers)
        return _Deal(*head, False, False, cuts, nobody)

    def _is_in_force(self, deal: _Deal) -> bool:
        """False for a deal that is left over from a job that failed."""
        return deal.dealer == _NOBODY or self._ring.core.is_alive(deal.dealer)

    def _deal_to_join(self, deals: list[_Deal]) -> _Deal | None:
        """The newest open deal of our round, or else the newest. We pass the older ones up."""
        open_ = [d for d in deals if d.kind == self._kind and d.is_open_to(self._rank, self._turn)]
        if not open_:
            return None
        last = max(range(len(open_)), key=lambda i: (open_[i].turn.round == self._turn.round, i))
        for deal in open_[:last]:
            deal.joined[self._rank] = True
        return open_[last]

    def _is_still_needed(self, deal: _Deal) -> bool:
        """Whether a late rank may want it. Our new deal replaces an unfinished one of its kind."""
        if deal.finished:
            return not deal.joined.all()
        return deal.kind != self._kind and (deal.adopted or not deal.joined.all())

    def finish(self, deadline: Deadline) -> None:
        """Called as the last batch is taken. Calling it twice does no harm."""

        def note_finished(deals: list[_Deal]) -> None:
            for deal in deals:
                if deal.serial == self._serial:
                    deal.finished = deal.joined[self._rank] = True

        _change(self._ring.segment, note_finished, deadline)
        self._turns.set(self._kind, self._rank, _Turn(self._turn.round + 1))

    def leave(self, deadline: Deadline) -> None:
        """Undoes `join`, for a caller who never got the epoch and may ask again."""

        def withdraw(deals: list[_Deal]) -> None:
            for deal in deals:
                if deal.serial == self._serial:
                    deal.joined[self._rank] = False
            deals[:] = [deal for deal in deals if deal.joined.any()]

        _change(self._ring.segment, withdraw, deadline)
        self._turns.set(self._kind, self._rank, self._turn)
