"""Our own files of rows: checkpoints and logs. docs/formats.md describes them.

Rows travel as `Block`s, which `export` takes from a ring. No file is unpickled or trusted for its
sizes, and h5py is imported only when a file needs it.
"""
