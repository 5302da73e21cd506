"""A reinforcement-learning replay buffer in named shared memory."""

from . import _old_pickles  # noqa: F401
from ._channel.channel import InferenceChannel
from ._channel.client import Client
from ._channel.server import Request, Requests
from ._collectors.collectors import Collectors
from ._collectors.worker import Worker
from ._errors import (
    ClosedError,
    CollectorError,
    EmptyError,
    FormatError,
    InvariantError,
    NoWriterError,
    OverrunError,
    ShmReplayError,
    WriterDiedError,
)
from ._loading.playback import read_log
from ._loading.state import load_state
from ._mixture.batches import MixedBatch, MixedSequences
from ._mixture.mixture import Mixture
from ._queue.queue import SharedQueue
from ._reading.epoch import Epoch
from ._reading.loader import Loader
from ._reading.reader import Reader
from ._reading.windows.hindsight import Hindsight
from ._replay.buffer import ReplayBuffer
from ._replay.zero_copy import Draw
from ._ring.limiter import RateLimiter
from ._rollout.buffer import RolloutBuffer
from ._rollout.writer import RolloutWriter
from ._selection.rows import Rows
from ._selection.selection import Selection
from ._storage.recorder import Recording
from ._summary.description import Description
from ._trajectory.buffer import TrajectoryBuffer
from ._trajectory.reader import EpisodeReader
from ._trajectory.writers import VectorWriter, Writer
from ._values import pytrees as _pytrees
from ._values.batch import Batch, SequenceBatch
from ._values.field import Field
from ._values.ragged import Ragged
from ._weights.weights import SharedWeights

__all__ = [
    "Batch",
    "Client",
    "ClosedError",
    "CollectorError",
    "Collectors",
    "Description",
    "Draw",
    "EmptyError",
    "EpisodeReader",
    "Epoch",
    "Field",
    "FormatError",
    "Hindsight",
    "InferenceChannel",
    "InvariantError",
    "Loader",
    "MixedBatch",
    "MixedSequences",
    "Mixture",
    "NoWriterError",
    "OverrunError",
    "Ragged",
    "RateLimiter",
    "Reader",
    "Recording",
    "ReplayBuffer",
    "Request",
    "Requests",
    "RolloutBuffer",
    "RolloutWriter",
    "Rows",
    "Selection",
    "SequenceBatch",
    "SharedQueue",
    "SharedWeights",
    "ShmReplayError",
    "TrajectoryBuffer",
    "VectorWriter",
    "Worker",
    "Writer",
    "WriterDiedError",
    "load_state",
    "read_log",
]

# Pickles then name these by their public path, wherever their files may move.
for _kind in (
    Batch,
    Field,
    Hindsight,
    MixedBatch,
    MixedSequences,
    Ragged,
    RateLimiter,
    SequenceBatch,
    read_log,
):
    _kind.__module__ = __name__

_pytrees.register()
