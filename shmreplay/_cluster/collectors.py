"""`Collectors` on a Ray cluster. Workers import this too, so it imports Ray only when used."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .._arguments import brief, integer, real
from .._collectors import collectors

if TYPE_CHECKING:
    from .._collectors.crew import Crew
    from .._collectors.job import Job
    from .._collectors.local_crew import Rules
    from .._collectors.setup import Setup


class Collectors(collectors.Collectors):
    """`shmreplay.Collectors`, with workers on any node of a Ray cluster that has room for them.

    Each reserves `resources`, by default `{"CPU": 1}`, and waits if no node has those free. On
    other nodes, buffers, queues and weights arrive as stand-ins. A buffer's or a queue's takes
    about `stand_in_bytes` there, and as much again for values that are compressed or of any length.
    `join` and `stop` return once their rows have arrived. `pids` are those on the workers' own
    nodes, and `start_method` cannot be "fork".
    """

    _most_workers = 16384

    def __init__(
        self,
        function: Callable[..., object],
        count: int,
        *,
        args: Sequence[object] = (),
        resources: Mapping[str, float] | None = None,
        stand_in_bytes: int = 128 << 20,
        restarts: int = 3,
        seed: int | Sequence[int] | None = None,
        stall_seconds: float | None = None,
        threads: int | None = 1,
        start_method: str | None = None,
    ) -> None:
        from .connection import call_before_shutdown

        if start_method == "fork":
            raise ValueError("start_method: a worker on another node cannot be a fork of this one")
        self._resources = _checked({"CPU": 1} if resources is None else resources)
        self._stand_in_bytes = integer("stand_in_bytes", stand_in_bytes, 1 << 16, 1 << 40)
        super().__init__(
            function,
            count,
            args=args,
            restarts=restarts,
            seed=seed,
            stall_seconds=stall_seconds,
            threads=threads,
            start_method=start_method,
        )
        call_before_shutdown(self._at_exit)

    def _crew(self, job: "Job", setup: "Setup", rules: "Rules") -> "Crew":
        from .crew import ClusterCrew

        return ClusterCrew(job, setup, rules, self._resources, self._stand_in_bytes)


def _checked(resources: object) -> dict[str, float]:
    if not isinstance(resources, Mapping) or not all(isinstance(name, str) for name in resources):
        raise TypeError(f"resources: expected a dict such as {{'CPU': 1}}, got {brief(resources)}")
    amounts = {name: real(f"resources[{name!r}]", n, 0, 2**60) for name, n in resources.items()}
    if not any(amounts.values()):
        raise ValueError("resources: expected some amount above 0, by which Ray places a worker")
    return {name: amount for name, amount in amounts.items() if amount}
