"""A reinforcement-learning replay buffer in named shared memory."""

from ._batch import Batch
from ._errors import ClosedError, EmptyError, FormatError, InvariantError, ShmReplayError
from ._field import Field
from ._limiter import RateLimiter
from ._replay import ReplayBuffer
from ._trajectory import TrajectoryBuffer
from ._weights import SharedWeights
from ._writers import VectorWriter, Writer
from ._zero_copy import Draw

__all__ = [
    "Batch",
    "ClosedError",
    "Draw",
    "EmptyError",
    "Field",
    "FormatError",
    "InvariantError",
    "RateLimiter",
    "ReplayBuffer",
    "SharedWeights",
    "ShmReplayError",
    "TrajectoryBuffer",
    "VectorWriter",
    "Writer",
]
