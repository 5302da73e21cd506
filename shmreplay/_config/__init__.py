"""The YAML config: reading it, and running the autosave and the log that it asks for.

The buffer is made above this layer, and handed down as a `Served`.
"""
