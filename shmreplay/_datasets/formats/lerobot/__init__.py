"""LeRobot's folders, versions 2 and 3: metadata, Parquet tables of frames, and videos.

Real recordings have small errors in what LeRobot never looks at. So the tables and videos say what
they hold, and the metadata only where to look.
"""
