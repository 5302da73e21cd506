"""Random batches. `Sampler` sends each call one way, through three parts.

- A window says which rows are read around an id, and makes the batch from them.
- A request has the core draw and copy windows, and says why if it cannot.
- A destination says whose memory they are copied to.
"""
