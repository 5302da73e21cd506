"""Random batches. `Sampler` sends each call one way, through four parts.

- A window says which rows are read around an id, and makes the batch from them.
- A selection says which ids are drawn, and with what probability.
- A gather copies the windows at drawn ids, and draws again for those that are not whole.
- A destination says whose memory they are copied to.
"""
