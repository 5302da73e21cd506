"""`Selection`: some of a ring's rows, with a law of their own. The index is in csrc/select/.

Python only gives verdicts: the core says which rows are new or have changed, and `Rule` runs the
user's dict or functions on those, a block at a time.
"""
