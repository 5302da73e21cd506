"""Prioritized buffers, from every library that has one."""

from . import rivals
from .measure import OURS, Row, race
from .rivals.serving import ADD, ERRORS, EXTEND, LEARN
from .workloads import KEYWORDS, VECTOR


def prioritized():
    """Prioritized Vector rows (µs a call)"""
    buffers = {
        "ours": VECTOR.ours(alpha=0.6),
        "shared": VECTOR.cpprb("MPPrioritizedReplayBuffer"),
        "alone": VECTOR.cpprb("PrioritizedReplayBuffer"),
    }
    with rivals.running() as (turns, versions):

        def row(name, ours, cpprb, **values):
            calls = {OURS: ours, "cpprb": cpprb.format("shared")}
            calls |= {"cpprb unshared": cpprb.format("alone")}
            calls |= {f"{k} {versions[k]}": turn for k, turn in turns.get(name, {}).items()}
            # Long rounds, since a tree takes hundreds of calls to come back into the cache.
            times = race(calls, rounds=7, round_seconds=0.3, **buffers, **values)
            return Row(name, times).beside_the_fastest()

        add = f"{{0}}.add({KEYWORDS})"
        yield row(ADD, f"ours.add({KEYWORDS})", add, **VECTOR.row())
        yield row(EXTEND, f"ours.extend({KEYWORDS})", add, **VECTOR.rows(64))
        yield row(
            LEARN,
            "ours.update_priorities(ours.sample(256).ids, errors)",
            "{0}.update_priorities({0}.sample(256)['indexes'], errors)",
            errors=ERRORS,
        )
