"""A buffer with one shared-memory shard on each node of a Ray cluster. Needs the `ray` extra."""

from ._ray.sharded import ShardedBuffer

__all__ = ["ShardedBuffer"]
