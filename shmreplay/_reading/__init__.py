"""Reading batches. A read is three values, and each call is written once for all of them.

- A **source** gives ids and their odds: `source.py`. One ring gives them at random
  (`at_random.py`), from a list (`by_id.py`) or in order (`reader.py`). `pooled.py` draws from
  several rings as one.
- A **window** says which rows are read around an id, and makes the batch: `windows/`.
- A **destination** says whose memory the batch is copied to: `destinations.py`.

`calls.py` has `sample`, `loader`, `get` and `epoch`.
"""
