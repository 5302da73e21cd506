"""Timing contenders side by side, and judging the result against a target."""

import statistics
import timeit
from dataclasses import dataclass, field

OURS = "shmreplay"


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
    """One line of a table: a figure for each contender, and the verdicts on them."""

    name: str
    values: dict
    targets: list = field(default_factory=list)

    def judge(self, text, goal, met):
        self.targets.append({"result": text, "goal": goal, "met": bool(met)})
        return self

    def faster(self, peer, goal):
        ratio = self.values[peer] / self.values[OURS]
        return self.judge(f"{figure(ratio)}x {peer}", f"≥ {goal:g}", ratio >= goal)

    def beside_the_fastest(self):
        peer = min(self.values.keys() - {OURS}, key=self.values.get)
        ratio = self.values[peer] / self.values[OURS]
        return self.judge(f"{figure(ratio)}x the fastest, {peer}", "", True)

    def within(self, peer, goal):
        ratio = self.values[OURS] / self.values[peer]
        return self.judge(f"{ratio:.2f} of {peer}", f"≤ {goal:g}", ratio <= goal)


def figure(value):
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
