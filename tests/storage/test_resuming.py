"""A resumed run goes on as if it had not stopped: its pace, priorities, versions and draws."""

import contextlib
import json
import multiprocessing

import h5py
import numpy as np
import pytest
from support import NUMBER, PATIENCE, blocked, finish, numbers

from shmreplay import Field, RateLimiter, ReplayBuffer, SharedWeights, TrajectoryBuffer
from shmreplay._storage.formats import checksum

LIMITER = RateLimiter(2, 10, 20)


def passing(call):
    """How many times it passes the limiter before it must wait."""
    count = 0
    with contextlib.suppress(TimeoutError):
        while count < 10_000:
            call(1, timeout=0)
            count += 1
    return count


def assert_in_step(buffer):
    limiter = buffer.limiter
    assert passing(buffer.sample) == limiter.tolerance
    assert passing(buffer.add) == 2 * limiter.tolerance // limiter.samples_per_insert


@pytest.fixture
def run(tmp_path):
    """A checkpoint whose writers may add 3 more rows."""
    with numbers(1000, 10, limiter=LIMITER) as buffer:
        for _ in range(100):
            buffer.extend(range(5)), buffer.sample(10)
        buffer.extend(range(7))
        buffer.save(tmp_path / "run.h5")
    return tmp_path / "run.h5"


@pytest.fixture
def demos(tmp_path):
    np.savez(tmp_path / "demos.npz", x=np.arange(500))
    return tmp_path / "demos.npz"


@pytest.mark.parametrize("options", [{}, {"limiter": LIMITER}, {"capacity": 50}])
def test_a_runs_own_limiter_goes_on_where_it_was(options, run):
    with ReplayBuffer.load(run, **options) as resumed:
        assert passing(resumed.add) == 3


def test_a_limiter_goes_on_from_a_checkpoint_that_has_only_its_counts(run):
    with h5py.File(run, "r+") as file:
        about = json.loads((group := file["_shmreplay"])["description"][()])
        del about["backlog"], about["identity"], group["description"]
        group["description"] = np.bytes_(text := json.dumps(about).encode())
        group.attrs["checksum"] = np.uint64(checksum(text))
    with ReplayBuffer.load(run) as resumed:
        assert passing(resumed.add) == 3


@pytest.mark.parametrize("file", ["run", "demos"])
@pytest.mark.parametrize("ratio", [1, 4])
def test_a_different_limiter_starts_at_zero(file, ratio, request):
    file, limiter = request.getfixturevalue(file), RateLimiter(ratio, 10, 20)
    with ReplayBuffer.load(file, limiter=limiter, capacity=1000) as loaded:
        assert_in_step(loaded)
    with numbers(1000, limiter=limiter) as restored:
        restored.restore(file)
        assert_in_step(restored)


def test_demonstrations_do_not_become_a_debt_at_the_next_resume(demos, tmp_path):
    with ReplayBuffer.load(demos, limiter=LIMITER, capacity=1000) as loaded:
        loaded.save(tmp_path / "a.h5")
    with ReplayBuffer.load(tmp_path / "a.h5") as resumed:
        assert_in_step(resumed)


def test_a_limiter_counts_from_when_it_is_set_for_all_processes(start, tmp_path):
    with numbers(1000, 500) as buffer:
        assert buffer.limiter is None
        finish(start(setattr, buffer, "limiter", LIMITER))
        assert buffer.limiter == LIMITER
        assert_in_step(buffer)
        buffer.limiter = LIMITER  # as a restarted learner would
        adding = blocked(buffer.add, 0)
        buffer.limiter = None
        adding.result(PATIENCE)
        buffer.limiter = RateLimiter(4, 10, 40)
        buffer.save(tmp_path / "a.h5")
        assert_in_step(buffer)
    with ReplayBuffer.load(tmp_path / "a.h5") as resumed:
        assert resumed.limiter == RateLimiter(4, 10, 40)
        assert_in_step(resumed)


def test_a_limiter_waits_for_its_min_size_and_does_not_count_the_refill_after_clear():
    with numbers(1000, 4) as buffer:
        buffer.limiter = LIMITER
        for missing in 6, 10:
            assert passing(buffer.sample) == 0
            buffer.extend(range(missing))
            assert_in_step(buffer)
            buffer.sample(20)  # so that neither side is ahead
            buffer.clear()


def test_episodes_and_out_obey_a_limiter_that_came_later():
    with TrajectoryBuffer.create(Field(), Field(), 1000) as buffer, buffer.writer() as writer:
        buffer.add_episode(range(11), range(10), range(10), terminated=True)
        writer.reset(0)
        out, buffer.limiter = buffer.sample(1), LIMITER
        assert passing(lambda n, timeout: writer.step(0, 0, 0, False, False, timeout=timeout)) == 10
        for _ in range(40):
            buffer.sample(1, out=out)
        sampling = blocked(buffer.sample, 1, out=out)
        buffer.limiter = None
        sampling.result(PATIENCE)


def test_a_limiter_that_does_not_suit_is_refused_and_changes_nothing():
    with numbers(8, limiter=RateLimiter(1, 1, 9), batch_size=8) as buffer:
        for bad in "fast", RateLimiter(1, 9, 9), RateLimiter(1, 1, 1):
            with pytest.raises((TypeError, ValueError), match="limiter"):
                buffer.limiter = bad
        assert buffer.limiter == RateLimiter(1, 1, 9)


def test_a_joiner_may_name_the_first_limiter_or_the_current_one(name):
    with numbers(99, name=name, limiter=LIMITER) as buffer:
        buffer.limiter = later = RateLimiter(4, 10, 40)
        for limiter in LIMITER, later:
            with numbers(99, name=name, limiter=limiter, exist_ok=True) as joiner:
                assert joiner.limiter == later
        with pytest.raises(ValueError, match="another 'limiter'"):
            numbers(99, name=name, exist_ok=True)


def test_new_rows_get_the_largest_priority_after_restore_as_after_load(tmp_path):
    with numbers(99, alpha=1) as old:
        old.extend(range(5), priority=100.0)
        old.save(tmp_path / "a.h5")
    with ReplayBuffer.load(tmp_path / "a.h5") as loaded, numbers(99, alpha=1) as restored:
        restored.restore(tmp_path / "a.h5")
        for buffer in loaded, restored:
            buffer.add(0)
            np.testing.assert_allclose(buffer[:].probabilities, 1 / 6, rtol=1e-5)


def test_versions_go_on_from_the_one_that_was_saved(name):
    model = {"w": np.zeros(1)}
    with SharedWeights.create({"w": np.ones(1)}, version=500, name=name) as weights:
        assert weights.pull(model) and (weights.pulled_version, model["w"]) == (500, 1)
        assert weights.publish(model) == 501
        for saved, expected in (400, 1), (600, 2):  # the later of the two holds
            with SharedWeights.create(
                {"w": np.full(1, 2.0)}, version=saved, name=name, exist_ok=True
            ):
                assert (weights.version, weights.read()["w"]) == (max(saved, 501), expected)
    with pytest.raises(ValueError, match="version"):
        SharedWeights.create(model, version=0)


def test_each_joiner_and_each_resume_has_its_own_repeatable_stream(name, start, tmp_path):
    def draws(buffer):
        return tuple(buffer.sample(8).ids.tolist())

    def job():
        receiver, sender = multiprocessing.Pipe()
        with numbers(1000, 1000, name=name, seed=0) as first:
            streams = [draws(first)]
            streams += [draws(numbers(1000, name=name, exist_ok=True, seed=0)) for _ in range(2)]
            for _ in range(2):
                finish(start(lambda: sender.send(draws(ReplayBuffer.attach(name, seed=0)))))
                streams.append(receiver.recv())
            first.save(tmp_path / "a.h5")
        for _ in range(2):
            with ReplayBuffer.load(tmp_path / "a.h5", name=name, seed=0) as resumed:
                joiner = ReplayBuffer.create(NUMBER, 1000, name=name, exist_ok=True, seed=0)
                streams += [draws(resumed), draws(joiner)]
                joiner.close()
                resumed.save(tmp_path / "a.h5")
        return streams

    assert len(set(streams := job())) == 9 and job() == streams
