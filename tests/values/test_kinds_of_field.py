"""Each kind of field in each class: it comes back as it went in, or is refused with the reason."""

import numpy as np
import pytest
from support import assert_same

from shmreplay import (
    Field,
    InferenceChannel,
    Mixture,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    TrajectoryBuffer,
)
from shmreplay._values.nesting import map_tree

IMAGE = np.full((8, 8, 3), 128, np.uint8)  # a grey that JPEG keeps exactly
KINDS = {
    "store_as": (Field(store_as="float16"), 1.5),
    "lz4": (Field(IMAGE.shape, "uint8", compress="lz4"), IMAGE),
    "jpeg": (Field(IMAGE.shape, "uint8", compress="jpeg"), IMAGE),
    "any length": (Field((None,)), np.arange(3)),
    "text": (Field((), str), "a word"),
}
NESTED = {"a": (Field(), Field(2))}, {"a": (1, np.array([2, 3]))}


def assert_first(batch, value):
    assert_same(map_tree(lambda rows: rows[0], batch["obs"]), value)


@pytest.mark.parametrize(("field", "value"), [NESTED, *KINDS.values()], ids=["nested", *KINDS])
def test_buffers_queues_and_mixtures_take_every_kind_of_field(field, value, closing):
    rows, queue = (closing(kind.create({"obs": field}, 4)) for kind in (ReplayBuffer, SharedQueue))
    steps = closing(TrajectoryBuffer.create(field, Field(), 4))
    rows.add(value), queue.add(value)
    (writer := steps.writer()).reset(value)
    writer.step(0, value, 0, True, False)
    assert_first(queue.take(1), value)
    for buffer in rows, steps:
        assert_first(buffer.sample(1), value)
        assert_first(Mixture([(buffer, 1)]).sample(1), value)


@pytest.mark.parametrize("field", [field for field, _ in KINDS.values()], ids=list(KINDS))
def test_rollouts_and_channels_refuse_fields_that_are_not_plain_arrays(field):
    with pytest.raises(ValueError, match="'obs': a rollout is .*read in place"):
        RolloutBuffer.create(field, Field(), 1, 1)
    with pytest.raises(ValueError, match="'obs': a lane holds plain numbers of a fixed shape"):
        InferenceChannel.create({"obs": field}, {"action": Field()}, 1)
