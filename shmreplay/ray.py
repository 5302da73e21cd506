"""Collectors on any node of a Ray cluster, and a buffer in shards. Needs the `ray` extra."""

from typing import TYPE_CHECKING, Any

from ._cluster.collectors import Collectors

if TYPE_CHECKING:
    from ._ray.sharded import ShardedBuffer

__all__ = ["Collectors", "ShardedBuffer"]


def __getattr__(name: str) -> Any:
    """So that workers, which import their owner's script, need not import Ray."""
    if name != "ShardedBuffer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._ray.sharded import ShardedBuffer

    return ShardedBuffer
