"""`Mixture`. It reads its buffers only through their sources."""

from .batches import MixedBatch, MixedSequences  # noqa: F401 - as older pickles name them
