"""What is far too large is refused before memory is touched for it."""

import os

import numpy as np
import pytest
from support import python

from shmreplay import Field, ReplayBuffer

PROGRAM = """
    import resource, numpy as np, shmreplay
    from shmreplay import *
    rows = ReplayBuffer.create({"x": Field(), "y": Field()}, 9, alpha=1)
    empty = ReplayBuffer.create({"x": Field()}, 9)
    wide = ReplayBuffer.create({"x": Field(10**6)}, 2)
    episodes = TrajectoryBuffer.create(Field(), Field(), 9)
    rollout = RolloutBuffer.create(Field(10**6), Field(), 1, 1)
    rows.add(0, 0), wide.add(np.zeros(10**6))
    episodes.add_episode([0, 1], [0], [0], terminated=True)
    many, broadcast = range(4 * 10**7), np.broadcast_to(np.float32(0), 10**8)
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    for call, error, words in [
        ("empty.sample(5 * 10**7)", EmptyError, "empty"),
        ("episodes.sample_sequences(10**7, 2)", EmptyError, "longest episode"),
        ("wide.sample(10**7)", ValueError, "machine's memory"),
        ("wide.get([0] * 10**6)", ValueError, "machine's memory"),
        ("episodes.sample_sequences(10**7, 10**6, pad=True)", ValueError, "machine's memory"),
        ("rollout.sample(10**8)", ValueError, "machine's memory"),
        ("rows.add(many, 0)", ValueError, "expected shape ()"),
        ("rows.add(broadcast, 0)", ValueError, "expected shape ()"),
        ("rows.add(0, 0, priority=many)", ValueError, "priority"),
        ("rows.extend(many, [0])", ValueError, "rows"),
        ("rows.extend(range(10**30), range(10**30))", ValueError, "machine's memory"),
        ("rows.update_priorities([0], many)", ValueError, "priority"),
        ("rows.update_priorities([0], broadcast)", ValueError, "priority"),
        ("rows.get(range(10**12))", ValueError, "machine's memory"),
        ("episodes.writer().reset([many])", ValueError, "expected shape ()"),
    ]:
        before = peak()
        try: eval(call)
        except error as caught: assert words in str(caught), caught
        else: assert False, call
        assert peak() - before < 10**8, call
    assert empty.sample(5 * 10**7, partial=True).size == 0
    assert rows.sample(2**31 - 1, replace=False, partial=True).size == 1
    assert peak() - before < 10**8
"""


def test_an_oversized_value_is_refused_before_it_is_allocated():
    assert python(PROGRAM).stderr == ""


def test_values_of_any_length_above_the_machines_memory_are_refused_at_once():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    value, field = np.ones(4 << 20, np.uint8), Field((None,), "uint8")
    with ReplayBuffer.create({"a": field, "b": field}, 2) as buffer:
        buffer.add(value, value)
        rows = int(0.6 * memory / len(value))  # which each field alone would have room for
        with pytest.raises(ValueError, match="more than this machine's memory"):
            buffer.sample(rows)
        with pytest.raises(ValueError, match="more than this machine's memory"):
            buffer.extend(*[[value.view(bool)] * 2 * rows] * 2)
