"""Run by test_install.py where torch is not installed: collects for a learner that has it."""

import importlib.util
import sys

import numpy as np

from shmreplay import (
    Collectors,
    Field,
    InferenceChannel,
    Ragged,
    ReplayBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
    load_state,
)


def collect(worker, buffer, weights):
    model, rng = weights.read(), np.random.default_rng(worker.seed)

    def look():
        return {"camera": np.zeros((32, 32, 3), np.uint8), "state": rng.random(2)}

    writer = buffer.writer()
    writer.reset(obs := look())
    for step in range(10):
        action = model["weight"] @ obs["state"] + model["bias"]
        writer.step(action, obs := look(), 1.0, step == 9, False)


def assert_needs_torch(what, call, *args, **kwargs):
    try:
        outcome = call(*args, **kwargs)
    except ModuleNotFoundError as error:
        outcome = error
    assert f"{what} needs torch, which is not installed" in str(outcome), outcome


if __name__ == "__main__":
    assert not importlib.util.find_spec("torch")
    buffer, weights = TrajectoryBuffer.attach(sys.argv[1]), SharedWeights.attach(sys.argv[2])
    with Collectors(collect, 2, args=(buffer, weights)) as collectors:
        collectors.join()

    queue = SharedQueue.create({"x": Field()}, 4)
    queue.add(1)
    for call in buffer.sample, buffer.loader, buffer.epoch, queue.take, queue.loader:
        assert_needs_torch("a device", call, 1, device="auto")
    assert queue.take(1)["x"] == 1 and buffer.stats()["sampled"] == 0
    channel = InferenceChannel.create({"x": Field()}, {"y": Field()}, lanes=1)
    assert_needs_torch("a device", channel.requests, device="cpu")
    assert_needs_torch("a device", buffer.episodes, device="cpu")
    assert_needs_torch("a device", buffer.sample(1).to, "cpu")
    assert_needs_torch("tensors()", ReplayBuffer.create({"x": Field()}, 4).tensors)
    assert_needs_torch("nested()", Ragged(np.ones(2), lengths=[2]).nested)
    assert_needs_torch("a state that has tensors", load_state, "run.h5")
    buffer.save("steps.h5")
    assert_needs_torch("resize=", TrajectoryBuffer.load, "steps.h5", resize=(16, 16))
