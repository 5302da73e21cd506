"""Timing contenders side by side."""

import os
import statistics
import threading
import time
import timeit
from dataclasses import dataclass, field
from pathlib import Path

OURS, FLOOR = "shmreplay", "the other"


def race(statements, rounds=15, round_seconds=0.03, **names):
    """Microseconds for each statement: the median of rounds in which all take turns.

    Taking turns keeps the ratios fair on a machine whose speed drifts. In place of a statement
    there may be anything with a `timeit` method.
    """
    timers = {
        key: timeit.Timer(statement, globals=names) if isinstance(statement, str) else statement
        for key, statement in statements.items()
    }
    calls = {}
    for key, timer in timers.items():
        calls[key] = 1
        timer.timeit(1)  # imports, caches and page faults
        while (seconds := timer.timeit(calls[key])) < round_seconds / 4:
            calls[key] *= 4
        calls[key] = max(1, round(calls[key] * round_seconds / seconds))
    times = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            times[key].append(timer.timeit(calls[key]) / calls[key] * 1e6)
    return {key: statistics.median(each) for key, each in times.items()}


@dataclass
class Row:
    """One line of a table: a figure for each contender, and notes on how they compare."""

    name: str
    values: dict
    notes: list = field(default_factory=list)

    def note(self, text):
        self.notes.append(text)
        return self

    def faster(self, peer):
        return self.note(f"{figure(self.values[peer] / self.values[OURS])} times as fast as {peer}")

    def beside_the_fastest(self):
        return self.faster(min(self.values.keys() - {OURS}, key=self.values.get))

    def within(self, peer):
        return self.note(f"{self.values[OURS] / self.values[peer]:.2f} of {peer}")

    def compared_with(self, other):
        """For a table whose rows each have a floor of their own."""
        self.values = {OURS: self.values[OURS], "Compared with": other} | self.values
        return self.within(FLOOR)


def figure(value):
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def most_private_megabytes(call):
    """Beyond what the process had before."""

    def private():
        resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e6

    before = most = private()
    (thread := threading.Thread(target=call)).start()
    while thread.is_alive():
        most = max(most, private())
        time.sleep(0.002)
    return most - before
