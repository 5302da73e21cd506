import numpy as np
import pytest
from support import picture

from shmreplay import (
    Field,
    TrajectoryBuffer,
)

GOALS = {"achieved_goal": Field(3), "desired_goal": Field(3)}


@pytest.fixture
def varied():
    """Episodes with nested, compressed and ragged fields."""
    image = Field((32, 40, 3), "uint8", compress="jpeg")
    extras = {"words": Field((None,), "int32"), "image": image}
    with TrajectoryBuffer.create(GOALS, Field(), 100, extras=extras, alpha=1) as buffer:
        for _ in range(3):
            obs, steps = dict.fromkeys(GOALS, np.arange(24).reshape(8, 3)), np.arange(7)
            more = {"words": [range(i) for i in steps], "image": list(map(picture, steps))}
            buffer.add_episode(obs, steps, steps, terminated=False, **more)
        yield buffer
