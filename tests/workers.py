"""What other processes do in test_concurrency.py. It imports little, so that they start quickly."""

import contextlib
import itertools
import time

import numpy as np

from shmreplay import ClosedError, Field


def tagged(words):
    """Rows in which every number is the same tag."""
    return {"tag": Field((), "int64"), "payload": Field((words,), "int64")}


def lap(buffer, writer):
    payload = np.empty((3, *buffer.fields["payload"].shape), np.int64)
    with contextlib.suppress(ClosedError):
        for tag in itertools.count(writer << 40):
            payload[:] = tag
            if tag % 4:
                buffer.add(tag, payload[0])
            else:
                buffer.extend(np.full(3, tag), payload)


def read_whole_rows(buffer):
    with contextlib.suppress(ClosedError):
        while True:
            buffer.wait_for(1)
            for batch in (
                buffer.sample(16),
                buffer.sample(4, replace=False, partial=True),
                buffer[-3:],
                buffer[[0, -1]],
            ):
                assert (batch["payload"] == batch["tag"][:, None]).all(), "a torn row"


def add_tags(buffer, writer, count, writers, log):
    tags, ids = np.arange(count) + (writer << 40), []
    buffer.stats()  # which takes a forked child's seat
    deadline = time.monotonic() + 60
    while (
        buffer.stats()["processes"] <= writers and not len(buffer) and time.monotonic() < deadline
    ):
        time.sleep(0.001)
    for chunk in np.split(tags, count // 20):
        ids += [buffer.add(tag, np.full(4, tag)) for tag in chunk[:10]]
        ids += buffer.extend(chunk[10:], chunk[10:, None].repeat(4, axis=1)).tolist()
    np.save(log, [ids, tags])


def draw_into(buffer, log):
    np.save(log, buffer.sample(30_000).ids)
