"""Reading the seat table: who is attached, and what they have done."""

from typing import NamedTuple

from .. import _core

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


def read_seats(core: _core.Seats) -> list[Seat]:
    return [Seat(*row) for row in core.counters().reshape(-1, len(Seat._fields)).tolist()]


def totals(core: _core.Seats) -> dict[str, int]:
    core.warn_if_unlinked()
    seats = read_seats(core)
    return {
        **{key: sum(getattr(seat, key) for seat in seats) for key in COUNTS},
        "processes": len({seat.pid for seat in seats if seat.alive}),
        "handles": sum(seat.alive for seat in seats),
    }
