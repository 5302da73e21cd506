"""A reinforcement-learning replay buffer in named shared memory."""

from ._batch import Batch
from ._errors import (
    ClosedError,
    EmptyError,
    FormatError,
    InvariantError,
    OverrunError,
    ShmReplayError,
    WriterDiedError,
)
from ._field import Field
from ._limiter import RateLimiter
from ._loader import Loader
from ._mixture import Mixture
from ._replay import ReplayBuffer
from ._rollout import RolloutBuffer
from ._rollout_writer import RolloutWriter
from ._storage.playback import read_log
from ._storage.recorder import Recording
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
    "Loader",
    "Mixture",
    "OverrunError",
    "RateLimiter",
    "Recording",
    "ReplayBuffer",
    "RolloutBuffer",
    "RolloutWriter",
    "SharedWeights",
    "ShmReplayError",
    "TrajectoryBuffer",
    "VectorWriter",
    "Writer",
    "WriterDiedError",
    "read_log",
]
