"""Compressed fields beside the same frames uncompressed, and beside the codec."""

import itertools
import tempfile
from pathlib import Path

import lz4.block

from .measure import OURS, Row, race
from .workloads import atari_episodes, breakout

STEPS, PLAIN = 150_000, "uncompressed"


def _stepping(buffer, frames):
    writer = buffer.writer()
    while True:
        writer.reset(frames[0])
        for stack in frames[1:]:
            yield writer.step(0, stack, 0.0, False, False)


def compressed():
    """Breakout's frames with LZ4, in stacks of 4 (µs a call, or MB)"""
    frames = breakout(120)
    ours, plain = atari_episodes(frames, STEPS, "lz4", ratio=None), atari_episodes(frames, STEPS)
    for call in "sample(512, n_step=3)", "sample_sequences(16, 64)":
        times = race({OURS: f"ours.{call}", PLAIN: f"plain.{call}"}, ours=ours, plain=plain)
        yield Row(call, times).within(PLAIN)

    calls = {OURS: "next(ours)", PLAIN: "next(plain)", "the codec": "compress(next(newest))"}
    times = race(
        calls,
        ours=_stepping(ours, frames),
        plain=_stepping(plain, frames),
        compress=lz4.block.compress,
        newest=itertools.cycle([stack[-1].data.cast("B") for stack in frames]),
    )
    ratio = times[OURS] / (times[PLAIN] + times["the codec"])
    yield Row("writer.step", times).note(f"{ratio:.2f} of their sum")

    with ours.loader(512, workers=2, n_step=3) as two, ours.loader(512, n_step=3) as one:
        take = "for _ in islice({}, 40): pass"  # far more than a loader has ready
        calls = {OURS: take.format("two"), "one worker": take.format("one")}
        times = race(calls, two=two, one=one, islice=itertools.islice)
    row = Row("loader(512, workers=2)", {key: time / 40 for key, time in times.items()})
    yield row.faster("one worker")

    sizes = {OURS: ours.stats()["nbytes"] / 1e6, PLAIN: plain.stats()["nbytes"] / 1e6}
    yield Row(f"Memory for {STEPS:,} steps", sizes)
    with tempfile.TemporaryDirectory() as folder:
        ours.save(file := Path(folder) / "buffer.h5")
        size = file.stat().st_size / 1e6
    ratio = size / sizes[OURS]
    row = Row("A default checkpoint", {OURS: size})
    yield row.note(f"{ratio:.2f} of the memory")
