"""`Mixture`. It uses buffers only through their public methods and their `Access`."""

from .batches import MixedBatch, MixedSequences  # noqa: F401 - as older pickles name them
