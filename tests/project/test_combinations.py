"""Tries every cell of the manual's table of what works where, but for Ray's."""

import contextlib
import re

import numpy as np
import pytest
from support import ROOT

from shmreplay import (
    Field,
    InferenceChannel,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    TrajectoryBuffer,
)

KINDS = ReplayBuffer, TrajectoryBuffer, SharedQueue, RolloutBuffer, Mixture, InferenceChannel
TABLE = (ROOT / "docs" / "combinations.md").read_text().split("\n\n")[2].splitlines()
CELLS = {cells[0]: cells[1:] for line in TABLE for cells in [re.split(r" *\| *", line)[1:-1]]}
IMAGE = np.zeros((8, 8, 3), np.uint8)
FIELDS = {
    "Nested fields": ({"a": (Field(),)}, {"a": (1,)}),
    "`store_as`": (Field(store_as="float16"), 1),
    '`compress="lz4"`': (Field(IMAGE.shape, "uint8", compress="lz4"), IMAGE),
    '`compress="jpeg"`': (Field(IMAGE.shape, "uint8", compress="jpeg"), IMAGE),
    "Any length, and text": ({"a": Field((None,)), "b": Field((), str)}, {"a": [1], "b": "b"}),
}
OPTIONS = {
    "`frame_stack`": {"frame_stack": 2},
    "Priorities": {"alpha": 0.5},
    "A rate limiter": {"limiter": RateLimiter(1, 1, 9)},
    "`path=`": {"path": "a.ring"},
}
KEYWORDS = {
    "device": "cpu",
    "fields": ["obs"],
    "timeout": 9,
    "batches": 2,
    "partial": True,
    "newest": 2,
    "replace": False,
    "n_step": 2,
    "offsets": {"obs": [0]},
    "future": 0.5,
}


def made(kind, closing, field, value, **options):
    """One with some rows, and the call that reads them."""
    if kind is Mixture:
        mixture = Mixture([(made(TrajectoryBuffer, closing, field, value, **options)[0], 1)])
        return mixture, mixture.sample
    if kind is TrajectoryBuffer:
        (writer := closing(it := kind.create(field, Field(), 9, **options)).writer()).reset(value)
        for _ in range(3):
            writer.step(0, value, 0, False, False)
    elif kind is RolloutBuffer:
        writer = closing(it := kind.create(field, Field(), 1, 1, **options)).writer(0, "SameStep")
        writer.add(value, 0, 0, False, False, value=0, log_prob=0)
        writer.finish(0)
    elif kind is InferenceChannel:
        closing(it := kind.create({"obs": field}, {"action": Field()}, 1, **options))
        closing(it.client()).submit(value)
        return it, lambda n, **keywords: next(it.requests(n, **keywords))
    else:
        closing(it := kind.create({"obs": field}, 9, **options))
        for _ in range(3):
            it.add(value)
    return it, it.take if kind is SharedQueue else it.sample


def works(feature, kind, closing):
    field, value = FIELDS.get(feature, (Field(2), [0, 0]))
    with contextlib.suppress(TypeError, ValueError):
        it, read = made(kind, closing, field, value, **OPTIONS.get(feature, {}))
        if feature in FIELDS or feature in OPTIONS:
            return bool(read(1))
        name, is_keyword = re.match(r"`(\w+)(=?)", feature).groups()
        if not is_keyword:
            return hasattr(it, name)
        return bool(read(1, **{name: read(1) if name == "out" else KEYWORDS[name]}))
    return False


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_ticked_works_and_the_rest_is_refused(kind, closing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    column = CELLS[""].index(f"`{kind.__name__}`")
    ticked = {feature: bool(cells[column]) for feature, cells in list(CELLS.items())[2:]}
    assert {feature: works(feature, kind, closing) for feature in ticked} == ticked
