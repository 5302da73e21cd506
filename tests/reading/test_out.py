"""`out=` in every call: a refusal leaves it alone, and Ctrl-C leaves it whole."""

import random

import numpy as np
import pytest
import torch
from support import python

from shmreplay import Field, Mixture, TrajectoryBuffer

CALLS = {
    "sample": lambda buffer, **keywords: buffer.sample(4, **keywords),
    "get": lambda buffer, **keywords: buffer.get(random.choices(range(1, 9), k=4), **keywords),
    "take": lambda buffer, **keywords: buffer.reader("oldest").take(4, **keywords),
    "mixture": lambda buffer, **keywords: Mixture([(buffer, 1)] * 2).sample(4, **keywords),
}
every_call = pytest.mark.parametrize("read", CALLS.values(), ids=list(CALLS))


@pytest.fixture
def steps():
    """A step's action is its id, and its observations are the numbers below and at that."""
    with TrajectoryBuffer.create(Field(), Field(), 99) as buffer:
        buffer.add_episode(range(21), range(1, 21), np.zeros(20), terminated=True)
        yield buffer


@every_call
@pytest.mark.parametrize(
    "spoiled",
    [
        lambda out: out["obs"],
        lambda out: torch.zeros(1).expand(4),
        lambda out: torch.zeros(4, device="meta"),
        lambda out: np.broadcast_to(np.float32(0), 4),
    ],
    ids=["aliased", "expanded", "meta", "read-only"],
)
def test_an_array_that_cannot_hold_its_own_values_is_refused(read, spoiled, steps):
    out = read(steps, device="cpu")
    out["next_obs"], out["obs"][:], out.ids[:] = spoiled(out), -1, -1
    with pytest.raises(ValueError, match="out: expected"):
        read(steps, out=out)
    assert out["obs"].tolist() == out.ids.tolist() == [-1] * 4


@every_call
def test_a_pair_is_checked_whole_before_either_batch_is_written(read, steps):
    first, second = read(steps, min_gap=1, max_gap=2)
    first["obs"][:], second.weights.flags.writeable = -1, False
    for out in (first, second), (first, first):
        with pytest.raises(ValueError, match="out: expected"):
            read(steps, min_gap=1, max_gap=2, out=out)
    assert (first["obs"] == -1).all()


@every_call
def test_autograd_notices_that_a_batch_was_refilled(read, steps):
    out = read(steps, device="cpu")
    loss = (torch.ones(4, requires_grad=True) * out["obs"]).sum()
    read(steps, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        out = read(steps, device="cpu")
        assert read(steps, out=out) is out


def test_ctrl_c_at_any_moment_leaves_out_whole_and_counts_each_batch_once():
    code = """
        import itertools, random, signal, timeit
        import numpy as np
        from shmreplay import Field, Mixture, TrajectoryBuffer

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        def struck(call, within):
            global armed
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, within))
                call()
                armed = False
            except KeyboardInterrupt:
                armed = False
                return True
            return False

        armed, _ = False, signal.signal(signal.SIGALRM, interrupt)
        steps = TrajectoryBuffer.create(Field(), Field(), 2001)
        steps.add_episode(range(2001), range(1, 2001), np.zeros(2000), terminated=True)
        mixture = Mixture([(steps, 1)] * 2)
        for read in (
            lambda **out: steps.get(np.random.randint(1, 2000, 4), count=True, **out),
            lambda **out: mixture.sample(4, **out),
        ):
            out, strikes = read(), 0
            within = min(timeit.repeat(lambda: read(out=out), number=1))
            while strikes < 300:
                strikes += struck(lambda: read(out=out), within)
                assert (out["obs"] + 1 == out.ids).all() and (out["next_obs"] == out.ids).all()
                assert steps.stats()["sampled"] % 4 == 0

        within = 3 * min(timeit.repeat(steps.epoch(2).__next__, number=1))  # so most get through
        before, epoch, ids = steps.stats()["sampled"], steps.epoch(2), []
        while len(ids) < 1000:
            struck(lambda: ids.extend(itertools.islice(epoch, 1)), within + 2e-5)
        assert steps.stats()["sampled"] - before == len({i for b in ids for i in b.ids}) == 2000
    """
    python(code)
