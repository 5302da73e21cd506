"""`RolloutBuffer`: on-policy steps in a block of lanes, each filled by one collector. No ring."""

from .buffer import RolloutBuffer

__all__ = ["RolloutBuffer"]  # version 1 pickles name it here
