"""Pulling a language model's weights, beside loading them from this process's own memory."""

import time

import torch
from transformers import AutoModelForCausalLM

from shmreplay import SharedWeights

from .measure import OURS, Row, most_private_megabytes, race

NAME, PEER = "HuggingFaceTB/SmolLM2-135M-Instruct", "load_state_dict"


class _Pulls:
    """Stands for a timer. Each pull has a new version."""

    def __init__(self, weights, source, target):
        self._weights, self._source, self._target = weights, source, target

    def timeit(self, number):
        seconds = 0
        for _ in range(number):
            self._weights.publish(self._source)
            start = time.perf_counter()
            self._weights.pull(self._target)
            seconds += time.perf_counter() - start
        return seconds


def large_weights():
    """The weights of SmolLM2-135M, in bfloat16 (ms a call, or MB)"""
    torch.set_num_threads(1)
    source = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    state = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    with SharedWeights.create(source) as weights:
        for name, dtype in ("pull", torch.bfloat16), ("pull into float32", torch.float32):
            target = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
            calls = {OURS: _Pulls(weights, source, target), PEER: "target.load_state_dict(state)"}
            times = race(calls, target=target, state=state)
            row = Row(name, {key: each / 1000 for key, each in times.items()}).within(PEER)
            weights.publish(source)
            private = most_private_megabytes(lambda target=target: weights.pull(target))
            yield row.note(f"{private:.1f} MB of private memory")
        sizes = {
            OURS: weights._segment.header.total_bytes,
            "the model": sum(p.nbytes for p in source.parameters()),
        }
    ratio = round(sizes[OURS] / sizes["the model"], 2)
    row = Row("The segment", {key: size / 1e6 for key, size in sizes.items()})
    yield row.note(f"{ratio:.2f} of the model")
