"""The library's own exceptions."""


class ShmReplayError(Exception):
    """The base of every exception that shmreplay defines."""


class EmptyError(ShmReplayError):
    """There is too little to draw from. The message says what is missing."""


class StillEmptyError(EmptyError, TimeoutError):
    """The `EmptyError` of a call that has waited, with counts for the buffers that it waited on."""

    reason = ""
    size = added = capacity = 0

    @staticmethod
    def of(
        reason: str, expired: TimeoutError, size: int = 0, added: int = 0, capacity: int = 0
    ) -> "StillEmptyError":
        still = StillEmptyError(f"{reason}; {expired}")
        still.reason, still.size, still.added, still.capacity = reason, size, added, capacity
        return still


class ClosedError(ShmReplayError):
    """The handle was closed, or `shutdown()` was called in some process."""


class ShutDownError(ClosedError):
    """The `ClosedError` that follows a `shutdown()`. Any other is a mistake in the program."""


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


class NoWriterError(ShmReplayError, TimeoutError):
    """A wait could never end: its collectors have returned or never came, and no writer is left."""


class OverrunError(ShmReplayError):
    """Writers overtook a recording or a save, which cost it `missed` rows."""

    def __init__(self, missed: int, message: str = "") -> None:
        super().__init__(missed, message)
        self.missed = missed

    def __str__(self) -> str:
        of_a_log = f"the log missed {self.missed} rows that were evicted first; raise the capacity"
        return self.args[1] or of_a_log


class CollectorError(ShmReplayError):
    """The collector with index `worker` has used up its restarts. The message has its traceback."""

    def __init__(self, worker: int, failure: str) -> None:
        super().__init__(worker, failure)
        self.worker = worker

    def __str__(self) -> str:
        return f"collector {self.worker} {self.args[1]}"
