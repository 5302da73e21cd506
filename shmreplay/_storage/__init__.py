"""Files of rows: checkpoints, logs and other people's datasets. docs/formats.md describes them.

Rows travel as `Block`s, from a ring through `export`, and into one through `loading`. No file is
unpickled or trusted for its sizes, and h5py is imported only when a file needs it.
"""
