"""What would do nothing is refused, and a hint is one that helps."""

import pytest
from support import numbers

from shmreplay import Field, RolloutBuffer, TrajectoryBuffer


@pytest.mark.parametrize("option", ["alpha", "beta", "batch_size", "gamma", "gae_lambda"])
def test_an_option_cannot_be_assigned(option):
    with numbers(1) as buffer, RolloutBuffer.create(Field(), Field(), 1, 1) as rollout:
        for handle in buffer, rollout:
            with pytest.raises(AttributeError, match=f"{option} cannot be assigned.*create"):
                setattr(handle, option, 1)


def test_one_id_takes_one_value():
    with numbers(9) as buffer:
        row = buffer.add(1)
        assert buffer.update(row, x=2) == 1 and buffer[0]["x"] == 2
        assert buffer.update(row, x=[3]) == 1 and buffer[0]["x"] == 3


def test_an_unknown_name_is_compared_only_with_what_it_could_be():
    with TrajectoryBuffer.create(Field(), Field(), 9, extras={"state": Field()}) as buffer:
        writer = buffer.writer()
        writer.reset(0)
        with pytest.raises(TypeError, match="unknown field 'mask'; expected 'state'$"):
            writer.step(0, 0, 0, False, False, mask=True)
    with TrajectoryBuffer.create(Field(), Field(), 9) as buffer:
        buffer.add_episode([0, 0], [0], [0], terminated=True)
        with pytest.raises(ValueError, match="first_only: there is no 'state'"):
            buffer.sample_sequences(1, 1, first_only=["state"])


def test_fields_that_print_alike_are_equal():
    with pytest.raises(ValueError, match="ratio: it is for a compressed field"):
        Field(3, ratio=9)
    assert Field(3, compress="lz4", ratio=9) != Field(3, compress="lz4")
