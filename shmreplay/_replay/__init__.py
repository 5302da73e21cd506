"""`ReplayBuffer`: independent rows, read by copy, by age, or in place."""

from .buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]  # version 1 pickles name it here
