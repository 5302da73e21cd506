"""The library's own exceptions."""


class ShmReplayError(Exception):
    """The base of every exception that shmreplay defines."""


class EmptyError(ShmReplayError):
    """There is too little to draw from. The message says what is missing."""


class ClosedError(ShmReplayError):
    """The handle was closed, or `shutdown()` was called in some process."""


class FormatError(ShmReplayError, ValueError):
    """A segment or file is foreign, cut short, damaged, or from a newer version."""


class InvariantError(ShmReplayError):
    """`check()` found a broken invariant, which the message names."""


class WriterDiedError(ShmReplayError):
    """A rollout cannot be completed, because the writer of `lanes` has died or closed."""

    def __init__(self, lanes: list[int]) -> None:
        super().__init__(lanes)
        self.lanes = lanes

    def __str__(self) -> str:
        return f"the writer of lanes {self.lanes} has died or closed; start a new one on them"


class OverrunError(ShmReplayError):
    """Writers overtook a recording, whose log lacks `missed` rows."""

    def __init__(self, missed: int) -> None:
        super().__init__(missed)
        self.missed = missed

    def __str__(self) -> str:
        return f"the log missed {self.missed} rows that were evicted first; raise the capacity"


class CollectorError(ShmReplayError):
    """The collector with index `worker` has used up its restarts. The message has its traceback."""

    def __init__(self, worker: int, failure: str) -> None:
        super().__init__(worker, failure)
        self.worker = worker

    def __str__(self) -> str:
        return f"collector {self.worker} {self.args[1]}"
