"""`TrajectoryBuffer`: episodes, written as chains of linked rows and read as windows over them."""

from .buffer import TrajectoryBuffer

__all__ = ["TrajectoryBuffer"]  # version 1 pickles name it here
