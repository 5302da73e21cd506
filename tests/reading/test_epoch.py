"""`epoch`: each row once. The episode model checks its windows."""

import functools
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import (
    PATIENCE,
    assert_distributed,
    dead,
    die,
    finish,
    numbers,
    on_loopback,
    slow,
    strike_at_line,
    unzipped,
)

from shmreplay import EmptyError, Field, RateLimiter, ReplayBuffer, TrajectoryBuffer


def seen(epoch):
    return [batch["x"].tolist() for batch in epoch]


def flat(parts):
    return [item for part in parts for item in part]


def of_rank(buffer, rank, size=10, seed=0, ranks=2):
    return buffer.epoch(size, seed=seed, rank=rank, world_size=ranks)


def assert_shared_out(parts, rows):
    assert len({len(part) for part in parts}) == 1 and all(flat(parts))
    assert sorted(flat(flat(parts))) == list(rows)


@pytest.mark.parametrize("workers", [1, 3])
def test_each_row_comes_once_in_an_order_that_the_seed_decides(workers):
    with numbers(100, 130, alpha=1, eps=0, batch_size=16) as buffer:
        buffer.update_priorities(range(130), np.arange(130) % 2)
        epoch = buffer.epoch(seed=5, workers=workers, device="cpu")
        assert len(epoch) == 7 and list(map(len, batches := seen(epoch))) == [16] * 6 + [4]
        assert sorted(flat(batches)) == list(range(30, 130)) and seen(epoch) == []
        assert batches == seen(buffer.epoch(seed=5)) != seen(buffer.epoch(seed=6))
        assert seen(buffer.epoch()) != seen(buffer.epoch())
        assert seen(buffer.epoch(seed=5, drop_last=True)) == batches[:-1]
        assert (next(buffer.epoch()).weights == 1).all()


def test_every_order_is_as_likely():
    with numbers(4, 4, seed=0) as buffer:
        firsts = [next(buffer.epoch(4))["x"][:2] @ [4, 1] for _ in range(600)]
    assert_distributed(firsts, 1 - np.eye(4).ravel())


@pytest.mark.parametrize("rows", [0, 3, 24, 25, 26, 35])
def test_ranks_get_disjoint_parts_and_equally_many_batches_with_none_empty(rows):
    with numbers(40, rows) as buffer:
        parts = [seen(buffer.epoch(4, seed=0, rank=rank, world_size=3)) for rank in range(3)]
    assert {len(part) for part in parts} == {-(-rows // 12)}
    batches = flat(parts)
    assert all(0 < len(batch) <= 4 for batch in batches)
    assert sorted(flat(batches)) == list(range(rows))


def test_ranks_get_disjoint_parts_though_the_buffer_changes_between_their_calls():
    with numbers(200, 100) as buffer:
        for added in 100, 130:  # and with the same seed, the next epoch still has the newer rows
            first = buffer.epoch(10, seed=0, world_size=2)
            buffer.extend(np.arange(added, added + 30))
            second = buffer.epoch(10, seed=0, rank=1, world_size=2)
            pairs = [(next(first)["x"], next(second)["x"]) for _ in range(len(first))]
            assert len(second) == len(first)
            assert sorted(np.concatenate(flat(pairs))) == list(range(added))


def test_a_killed_ranks_list_is_not_used_again(start):
    with numbers(200, 100) as buffer:
        dead(start(lambda: (buffer.epoch(10, seed=0, world_size=2), die())))
        buffer.extend(np.arange(100))
        with buffer.epoch(10, seed=0, world_size=2) as epoch:
            assert len(epoch) == 10


@pytest.mark.parametrize("seeds", [(0, 0, 0), (0, 1, 2)])
def test_a_rank_may_come_whole_epochs_after_another_has_gone(seeds, start, closing):
    def go_through(rank):
        for seed in seeds:
            batches = seen(of_rank(buffer, rank, seed=seed))
            results.put(batches)
            buffer.extend(np.arange(len(buffer), len(buffer) + 30))

    buffer, results = closing(numbers(1000, 100)), multiprocessing.SimpleQueue()
    for rank in range(2):
        finish(start(go_through, rank))
    parts = [results.get() for _ in range(6)]
    for turn in range(3):
        assert_shared_out([parts[turn], parts[3 + turn]], range(100 + 30 * turn))


def test_epochs_that_are_left_early_do_not_keep_their_list():
    with numbers(1000, 0) as buffer:
        for rows in 100, 200, 300:
            buffer.extend(np.arange(100))
            epochs = [of_rank(buffer, rank) for rank in (rows // 100 % 2, 1 - rows // 100 % 2)]
            assert [(len(epoch), next(epoch).size) for epoch in epochs] == [(rows // 20, 10)] * 2


def test_a_rank_that_only_looked_does_not_put_the_others_an_epoch_behind():
    with numbers(1000, 100) as buffer:
        next(of_rank(buffer, 0))
        for rows in 200, 300:
            buffer.extend(np.arange(rows - 100, rows))
            assert_shared_out([seen(of_rank(buffer, rank)) for rank in range(2)], range(rows))


def test_no_rank_gets_an_empty_batch_when_writers_replace_all_of_its_rows():
    with numbers(200, 200) as buffer:
        first = buffer.epoch(10, seed=0, world_size=2, prefetch=1)
        parts = [[next(first)["x"].tolist()]]
        buffer.extend(np.arange(200, 500))
        parts = [parts[0] + seen(first), seen(of_rank(buffer, 1))]
    assert len(parts[0]) == len(parts[1]) == 10 and all(flat(parts))
    assert len(set(rows := flat(flat(parts)))) == len(rows) > 150


@pytest.mark.parametrize("size", [1, 4])
def test_no_rank_gets_an_empty_batch_when_fewer_rows_are_left_than_it_began_with(size):
    with numbers(200, 200) as buffer:
        epochs = [buffer.epoch(size, seed=0, rank=r, world_size=2, prefetch=1) for r in range(2)]
        buffer.clear(), buffer.extend(np.arange(200, 320))
        parts = [seen(epoch) for epoch in epochs]
    assert all(flat(parts)) and not set(flat(parts[0])) & set(flat(parts[1]))
    assert size == 1 or len(set(rows := flat(flat(parts)))) == len(rows)


@pytest.mark.parametrize("looks", [1, 3])
def test_ranks_that_each_look_first_agree_though_one_is_late(looks):
    def look_and_begin(rank):
        for _ in range(looks):
            of_rank(buffer, rank).close()
            buffer.extend(np.arange(len(buffer), len(buffer) + 50))
        return of_rank(buffer, rank)

    with numbers(2000, 100) as buffer:
        for _ in range(2):
            rows = len(buffer) + 50 * looks
            epochs = [look_and_begin(rank) for rank in range(2)]
            assert_shared_out([seen(epoch) for epoch in epochs], range(rows))


@pytest.mark.parametrize("was_killed", [True, False])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_a_restarted_job_agrees_though_one_rank_had_been_ahead(was_killed, order, start, closing):
    def go_through():
        seen(of_rank(buffer, 1, ranks=3))
        if was_killed:
            die()

    buffer = closing(numbers(1000, 90))
    (dead if was_killed else finish)(start(go_through))
    buffer.extend(np.arange(90, 180))
    epochs = [of_rank(buffer, rank, ranks=3) for rank in order]
    is_late = not was_killed and order[0] != 1  # for all that it can know
    assert_shared_out([seen(epoch) for epoch in epochs], range(90 if is_late else 180))
    assert_shared_out([seen(of_rank(buffer, rank, ranks=3)) for rank in order], range(180))


def test_too_few_rows_for_each_ranks_batches_are_refused():
    with numbers(8, 5) as buffer:
        with pytest.raises(EmptyError, match="drop_last=True, or a larger batch_size"):
            of_rank(buffer, 0, size=1)
        assert len(buffer.epoch(1, seed=0, world_size=2, drop_last=True)) == 2


def test_the_largest_number_of_ranks_agree():
    with numbers(20_000, 8192) as buffer:
        first = seen(of_rank(buffer, 4095, size=1, ranks=4096))
        buffer.extend(np.arange(9000))
        assert len(first) == len(seen(of_rank(buffer, 0, size=1, ranks=4096))) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, slow(signal.SIGKILL)])
def test_a_rank_that_is_struck_at_any_line_holds_no_other_up(signal_number, closing):
    buffer, modules = closing(numbers(10_000, 40)), ("_shm/notices", "_shm/slots")
    for nth in itertools.count(1):
        first = functools.partial(of_rank, buffer, 0, 10_000, nth)
        if not (pid := strike_at_line(first, nth, signal_number, modules)):
            break
        try:
            assert len(seen(buffer.epoch(10, seed=nth, rank=1, world_size=2, timeout=0))) == 2
        finally:
            if signal_number == signal.SIGSTOP:
                os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
    assert nth > 20


def test_ranks_agree_in_a_file_of_an_earlier_release(tmp_path):
    with ReplayBuffer.open(unzipped("rows-v3", tmp_path)) as buffer:
        first = seen(of_rank(buffer, 0))
        assert_shared_out([first, seen(of_rank(buffer, 1))], range(2, 6))
        with pytest.raises(OSError, match="save it, and load that"):
            of_rank(buffer, 0, ranks=4096)


def test_what_is_evicted_meanwhile_is_left_out():
    with numbers(100, 100) as buffer:
        epoch = buffer.epoch(10, prefetch=1)
        batches = [next(epoch)["x"].tolist()]
        buffer.extend(np.arange(100, 150))
        batches += seen(epoch)
    rows = flat(batches)
    assert len(batches) == 10 and len(set(rows)) == len(rows) and max(rows) == 99
    assert set(rows) >= set(range(50, 100)) and min(flat(batches[2:])) >= 50


def test_a_rate_limiter_paces_it():
    with numbers(100, 0, limiter=RateLimiter(1, 10, 10)) as buffer:
        buffer.extend(np.arange(20))
        assert len(flat(seen(buffer.epoch(5)))) == 20 == buffer.stats()["sampled"]
        with pytest.raises(TimeoutError):
            next(buffer.epoch(5, timeout=0.1))


def test_pairs_have_each_first_step_once_and_any_gap_that_it_can():
    times = np.arange(31)
    with TrajectoryBuffer.create(Field(), Field((), "int64"), 9000, seed=0) as buffer:
        for _ in range(200):
            buffer.add_episode(times, times[:-1], times[:-1], terminated=True)
        for max_gap in 6, 1000:
            ((first, second),) = buffer.epoch(9000, min_gap=2, max_gap=max_gap)
            assert np.bincount(first["action"]).tolist() == [200] * 28
            assert len(set(first.ids)) == first.size
            gaps = (second["action"] - first["action"])[first["action"] == 25]
            assert_distributed(gaps, [0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 2}, "seed is missing"),
        ({"rank": 2, "world_size": 2, "seed": 0}, "rank"),
        ({"replace": False}, "takes no 'replace'"),
        ({"n_step": 3}, "n_step= needs episodes"),
        ({"field": ["x"]}, "did you mean 'fields'"),
        ({"workers": 0, "world_size": 2, "seed": 0}, "workers"),
    ],
)
def test_mistakes_in_an_epochs_options_are_refused(options, message):
    with numbers(8, 8) as buffer, pytest.raises((TypeError, ValueError), match=message):
        buffer.epoch(4, **options)


DDP = """
    import numpy as np, torch, torch.distributed as dist
    from shmreplay import Field, TrajectoryBuffer

    def train(rank, buffer):
        dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for epoch in range(20):
            ids, both = [], [None, None]
            options = {"offsets": {"action": range(3)}, "device": "cpu", "workers": 2}
            for batch in buffer.epoch(8, seed=epoch, rank=rank, world_size=2, **options):
                errors = (model(batch["obs"]) - batch["action"]) * batch["mask"]["action"]
                optimizer.zero_grad()
                (loss := errors.square().mean()).backward()
                optimizer.step()
                ids += batch.ids.tolist()
            dist.all_gather_object(both, ids)
            assert len(both[0] + both[1]) == len(set(both[0] + both[1])) == len(buffer) == 113
        assert loss < 1e-4, loss
        dist.destroy_process_group()

    if __name__ == "__main__":
        with TrajectoryBuffer.create(Field(1), Field(), 200) as buffer:
            for steps in 50, 30, 33:
                obs = np.arange(steps + 1)[:, None] / 25 - 1
                buffer.add_episode(obs, obs[:-1, 0], np.zeros(steps), terminated=True)
            torch.multiprocessing.spawn(train, (buffer,), nprocs=2)
"""


@pytest.mark.slow
def test_two_gloo_ranks_train_on_one_buffer_and_see_each_step_once(tmp_path):
    (script := tmp_path / "ddp.py").write_text(textwrap.dedent(DDP))
    command = [*on_loopback(), "env", "GLOO_SOCKET_IFNAME=lo", sys.executable, script]
    subprocess.run(command, check=True, timeout=2 * PATIENCE)


def test_an_epoch_keeps_its_buffer_open():
    assert sum(batch.size for batch in numbers(50, 50).epoch(8)) == 50
