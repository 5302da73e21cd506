"""A reinforcement-learning replay buffer in named shared memory."""

from . import _old_pickles  # noqa: F401
from ._collectors.collectors import Collectors
from ._collectors.worker import Worker
from ._errors import (
    ClosedError,
    CollectorError,
    EmptyError,
    FormatError,
    InvariantError,
    OverrunError,
    ShmReplayError,
    WriterDiedError,
)
from ._mixture import Mixture
from ._queue.queue import SharedQueue
from ._replay.buffer import ReplayBuffer
from ._replay.reader import Reader
from ._replay.zero_copy import Draw
from ._ring.limiter import RateLimiter
from ._rollout.buffer import RolloutBuffer
from ._rollout.writer import RolloutWriter
from ._sampling.hindsight import Hindsight
from ._sampling.loader import Loader
from ._storage.playback import read_log
from ._storage.recorder import Recording
from ._trajectory.buffer import TrajectoryBuffer
from ._trajectory.reader import EpisodeReader
from ._trajectory.writers import VectorWriter, Writer
from ._values.batch import Batch
from ._values.field import Field
from ._weights import SharedWeights

__all__ = [
    "Batch",
    "ClosedError",
    "CollectorError",
    "Collectors",
    "Draw",
    "EmptyError",
    "EpisodeReader",
    "Field",
    "FormatError",
    "Hindsight",
    "InvariantError",
    "Loader",
    "Mixture",
    "OverrunError",
    "RateLimiter",
    "Reader",
    "Recording",
    "ReplayBuffer",
    "RolloutBuffer",
    "RolloutWriter",
    "SharedQueue",
    "SharedWeights",
    "ShmReplayError",
    "TrajectoryBuffer",
    "VectorWriter",
    "Worker",
    "Writer",
    "WriterDiedError",
    "read_log",
]
