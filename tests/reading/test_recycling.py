"""Large batches reuse the memory of those that were dropped, and of no others."""

import numpy as np
import pytest
from support import python

from shmreplay import Field, ReplayBuffer

IN_A_FRESH_PROCESS = """
import resource
import numpy as np
from shmreplay import Field, ReplayBuffer, SharedQueue

fields = dict.fromkeys("ab", Field(28_000, "uint8"))
rows = dict.fromkeys("ab", np.ones((32, 28_000), np.uint8))
buffer, queue = ReplayBuffer.create(fields, 32), SharedQueue.create(fields, 32)
buffer.extend(**rows)
"""


@pytest.mark.parametrize("call", ["buffer.sample(32)", "queue.extend(**rows); queue.take(32)"])
def test_a_loop_faults_in_no_new_pages(call):
    loop = f"""
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        {call}
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(python(IN_A_FRESH_PROCESS + loop).stdout) < 100  # one batch has 438


def test_what_is_kept_of_large_batches_is_bounded():
    loop = """
def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20

before = megabytes()
for n in range(1300, 1310):  # 73 MB each, and no two of a size
    buffer.sample(n)
print(megabytes() - before)
"""
    assert int(python(IN_A_FRESH_PROCESS + loop).stdout) <= 128


def test_memory_is_not_reused_while_any_part_of_its_batch_is_in_use():
    with ReplayBuffer.create({"x": Field(10_000, "int32")}, 1) as buffer:
        parts = []
        for value in range(200):
            buffer.add(np.full(10_000, value))
            parts.append(buffer.sample(1 + value % 3)["x"][0, ::1000])
            buffer.sample(1 + value % 3, device="cpu")
        assert (np.arange(200) == np.array(parts).T).all()

        grown = buffer.sample(2)["x"].copy(), buffer.sample(2)["x"]
        for array in grown:
            array.resize(30_000, refcheck=False)
        assert grown[1].flags.owndata and (grown[0] == grown[1]).all()


def test_a_batch_that_cannot_be_allocated_leaves_numpy_as_it_was():
    attempt = """
from numpy._core.multiarray import get_handler_name

size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**27, -1))
try:
    buffer.sample(10_000)
except MemoryError:
    print(get_handler_name(), get_handler_name(buffer.sample(32)["a"]))
"""
    assert python(IN_A_FRESH_PROCESS + attempt).stdout.split() == ["default_allocator", "shmreplay"]
