"""Reading the seat table: who is attached, and what they have done."""

from typing import NamedTuple

from .. import _core
from .._values.types import Ids

COUNTS = ("added", "sampled", "updated", "stale_updates", "recovered")


class Seat(NamedTuple):
    """One row of the seat table. The counts include the seat's earlier owners."""

    alive: int
    pid: int
    generation: int
    added: int
    sampled: int
    updated: int
    stale_updates: int
    recovered: int
    waited: int  # microseconds, modulo 2**32


def seat_table(core: _core.Seats, *, ask_who_lives: bool) -> Ids:
    """A row of `Seat`'s fields for each. Asking costs a system call a seat."""
    return core.counters(ask_who_lives).reshape(-1, len(Seat._fields))


def read_seats(core: _core.Seats) -> list[Seat]:
    return [Seat(*row) for row in seat_table(core, ask_who_lives=True).tolist()]


def has_added(fd: int, seat: int) -> bool:
    """Whether a living handle has this seat, and has added a row."""
    return _core.byte_is_locked(fd, _core.FIRST_ADDER_BYTE + seat)


def totals(core: _core.Seats) -> dict[str, int]:
    core.warn_if_unlinked()
    seats = read_seats(core)
    counts = {key: sum(getattr(seat, key) for seat in seats) for key in COUNTS}
    counts["added"] += core.imported()
    return {
        **counts,
        "processes": len({seat.pid for seat in seats if seat.alive}),
        "handles": sum(seat.alive for seat in seats),
    }
