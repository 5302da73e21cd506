"""The queue, and training on spread views."""

import collections
import contextlib
import itertools
import multiprocessing
import queue
import statistics
import time

import torch

from shmreplay import Field, SharedQueue

from .contention import running
from .measure import OURS, Row, figure, race
from .workloads import IMAGE, VECTOR, Workload

SECONDS, ROUNDS, CAPACITY, BATCH = 0.7, 5, 1024, 32
WIDE = Workload("16 kB of float32", {"obs": Field(4096)}, 50_000)
FRAMES = Workload("28 kB of uint8", {"obs": IMAGE.fields["obs"]}, 30_000)


def _add(shared, rows, tally):
    while not tally[0]:
        with contextlib.suppress(TimeoutError):
            for row in itertools.islice(rows, BATCH):
                shared.add(*row, timeout=0.1)


def _take(shared, tally):
    while not tally[0]:
        with contextlib.suppress(TimeoutError):
            tally[1] += shared.take(BATCH, timeout=0.1).size


def _view(shared, tally):
    while not tally[0]:
        with contextlib.suppress(TimeoutError), shared.view(BATCH, timeout=0.1) as batch:
            tally[1] += batch.size


def _put(shared, rows, tally):
    shared.cancel_join_thread()
    while not tally[0]:
        with contextlib.suppress(queue.Full):
            shared.put(next(rows), timeout=0.1)


def _get(shared, tally):
    while True:
        shared.get()  # with a timeout, each call would also poll
        tally[1] += 1


def _rate(producers, consume, shared, rows):
    jobs = [(produce, shared, rows) for produce in producers]
    with running([*jobs, (consume, shared)], patience=0.3) as (*_, consumer):
        before, start = consumer[1], time.perf_counter()
        time.sleep(SECONDS)
        return (consumer[1] - before) / (time.perf_counter() - start)


def beside_a_pipe(name, ours, rows, producers=1, with_view=False):
    peer, context = "multiprocessing.Queue", multiprocessing.get_context("fork")
    rates = collections.defaultdict(list)
    for _ in range(ROUNDS):
        rates[OURS].append(_rate([_add] * producers, _take, ours, rows))
        if with_view:
            rates["with view"].append(_rate([_add] * producers, _view, ours, rows))
        rates[peer].append(_rate([_put] * producers, _get, context.Queue(ours.capacity), rows))
    medians = {key: statistics.median(each) for key, each in rates.items()}
    ratio = medians[OURS] / medians[peer]
    return Row(name, medians).note(f"{figure(ratio)} times {peer}")


def queues():
    """A queue from one process to another: single adds, taken 32 at a time (rows a second)"""
    for workload in VECTOR, IMAGE:
        rows = itertools.repeat(tuple(workload.row().values()))
        with SharedQueue.create(workload.fields, CAPACITY) as ours:
            yield beside_a_pipe(workload.name, ours, rows, with_view=True)


def spread():
    """A spread view of 256 rows, and its product with a matrix (µs)"""
    torch.set_num_threads(1)
    view = "with buffer.view(256, spread=True, device='cpu') as batch"
    for workload, widths, product in (
        (WIDE, (1, 32), "{} @ matrix"),
        (FRAMES, (32,), "floats.copy_({}.flatten(1)) @ matrix"),
    ):
        calls = {
            OURS: f"{view}: " + product.format("batch['obs']"),
            "sample": product.format("buffer.sample(256, device='cpu')['obs']"),
            "the view alone": f"{view}: pass",
            "the product alone, in cache": product.format("cached"),
        }
        with workload.ours() as buffer:
            cached = buffer.sample(256, device="cpu")["obs"]
            floats = torch.zeros(cached.flatten(1).shape)
            for width in widths:
                matrix = torch.ones(floats.shape[1], width)
                times = race(calls, buffer=buffer, matrix=matrix, cached=cached, floats=floats)
                row = Row(f"{workload.name}, to a width of {width}", times)
                yield row.faster("sample") if workload is WIDE else row
