"""Versions of weights, between publishers and pullers."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, blocked, eventually, finish

from shmreplay import ClosedError, SharedWeights


def test_a_pull_never_mixes_versions(start, closing):
    model = {"a": np.zeros(20_000), "b": np.zeros(20_000)}
    weights = closing(SharedWeights.create(model))

    def publish(offset):
        for value in range(offset, 10**9, 3):
            weights.publish({key: np.full(20_000, float(value)) for key in model})

    for offset in range(3):
        start(publish, offset)
    pulls, deadline = 0, time.monotonic() + PATIENCE
    while (pulls < 300 or weights.version < 5000) and time.monotonic() < deadline:
        pulls += weights.pull(model)
        assert (model["a"] == model["b"][-1]).all() and (model["b"] == model["a"][0]).all()
    assert pulls >= 300


def test_exist_ok_keeps_what_was_published(name):
    with SharedWeights.create({"a": np.ones(2)}, name=name) as first:
        model = {"a": np.zeros(2)}
        with SharedWeights.create(model, name=name, exist_ok=True) as second:
            first.shutdown()
            assert second.pull(model) and model["a"].all()
            with pytest.raises(ClosedError):
                second.publish(model)


def test_pulled_version_is_this_handles_in_this_process(start):
    def child():
        assert weights.pulled_version == 0

    model = {"a": np.ones(2)}
    with SharedWeights.create(model) as weights:
        assert weights.pulled_version == 0 and weights.pull(model)
        weights.publish(model)
        assert (weights.pulled_version, weights.version) == (1, 2)
        weights.read()
        assert weights.pulled_version == 2 and weights.pull(model)
        finish(start(child))


def test_wait_sleeps_until_there_is_a_version_that_this_handle_has_not_pulled():
    model = {"a": np.ones(2)}
    with SharedWeights.create(model) as weights, SharedWeights.attach(weights.name) as guest:
        assert guest.wait(0) == 1 and guest.pull(model)
        with pytest.raises(TimeoutError, match="newer weights"):
            guest.wait(0.01)
        waiting = blocked(guest.wait)
        weights.publish(model)
        assert waiting.result(PATIENCE) == 2 and guest.pull(model)
        waiting = blocked(guest.wait)
        weights.shutdown()
        assert isinstance(waiting.exception(PATIENCE), ClosedError)


class Slow(np.ndarray):
    """While it is loaded, `meanwhile` runs."""

    def __array_function__(self, function, types, arguments, keywords):
        self.meanwhile()
        return super().__array_function__(function, types, arguments, keywords)


def test_a_fast_publisher_spares_a_reader_and_is_not_held_up_by_stopped_ones(start):
    def model(value, meanwhile=None):
        last = np.full(2, value).view(Slow if meanwhile else np.ndarray)
        if meanwhile:
            last.meanwhile = meanwhile
        return {"first": np.full(200_000, value), "last": last}

    def publish_often():
        tries.append(weights.version)
        for _ in range(7):
            weights.publish(model(weights.version + 1), timeout=0)

    def stop_in_a_pull():
        mine = model(0, lambda: mine["first"][0] < 30 and os.kill(os.getpid(), signal.SIGSTOP))
        assert weights.pull(mine) and mine["first"][0] == np.asarray(mine["last"])[0] > 30

    with SharedWeights.create(model(1)) as weights:
        tries, stopped = [], []
        assert weights.pull(mine := model(0, publish_often)) and tries == [1]
        assert mine["first"][0] == np.asarray(mine["last"])[0] == 1
        for _ in range(3):
            stopped.append(start(stop_in_a_pull))
            eventually(lambda: "T" in Path(f"/proc/{stopped[-1].pid}/stat").read_text().split())
            publish_often()
        time.sleep(0.25)  # for their pins to lapse
        tries.clear()
        assert weights.pull(model(0, publish_often)) and len(tries) == 1
        for process in stopped:
            os.kill(process.pid, signal.SIGCONT)
        finish(*stopped)
