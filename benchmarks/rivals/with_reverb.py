"""Reverb, with its server in this process and a tenth of the rows, since filling it is slow."""

import socket
import sys

import reverb
import tensorflow as tf
from reverb import structured_writer

from .serving import ADD, ALPHA, BATCH, CAPACITY, ERRORS, LEARN, serve, vector_rows

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Reverb listens on every interface; run this in a network namespace of its own")

TABLE, ROWS = "rows", CAPACITY // 10
row = {key: array[0] for key, array in vector_rows(1).items()}
table = reverb.Table(
    TABLE,
    sampler=reverb.selectors.Prioritized(ALPHA),
    remover=reverb.selectors.Fifo(),
    max_size=ROWS,
    rate_limiter=reverb.rate_limiters.MinSize(1),
    signature={key: tf.TensorSpec(value.shape, value.dtype) for key, value in row.items()},
)
server = reverb.Server([table])
client = server.localhost_client()
newest = {key: steps[-1] for key, steps in structured_writer.create_reference_step(row).items()}
writer = client.structured_writer([structured_writer.create_config(newest, TABLE)])
for count in range(1, ROWS + 1):
    writer.append(row)
    if count % 40 == 0:
        writer.flush()

dataset = reverb.TrajectoryDataset.from_table_signature(
    client.server_address, TABLE, max_in_flight_samples_per_worker=4 * BATCH
)
batches, errors = iter(dataset.batch(BATCH)), ERRORS.tolist()


def learn():
    """It gives no importance weights, and draws ahead on older priorities."""
    keys = next(batches).info.key.numpy().tolist()
    client.mutate_priorities(TABLE, dict(zip(keys, errors, strict=True)))


serve("dm-reverb", {ADD: lambda: writer.append(row), LEARN: learn}, settle=writer.flush)
