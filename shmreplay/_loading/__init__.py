"""From any file of rows, ours or a dataset, into a ring or into batches.

`opening` gives a `RowFile`, and `options` the fields that are wanted. Each of its blocks then has
its images converted (`converting`), and is written (`importing`). `loading` drives that.
"""
