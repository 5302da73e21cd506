"""`SharedWeights`: a model's newest version, for any process to pull."""

from .weights import SharedWeights

__all__ = ["SharedWeights"]  # version 1 pickles name it here
