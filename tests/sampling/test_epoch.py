"""`epoch`: each row once. The episode model checks its windows."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import PATIENCE, assert_distributed, dead, die, numbers, on_loopback

from shmreplay import Field, RateLimiter, TrajectoryBuffer


def seen(epoch):
    return [batch["x"].tolist() for batch in epoch]


def flat(parts):
    return [item for part in parts for item in part]


def lists():
    return [name for name in os.listdir("/dev/shm") if "epoch" in name]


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
    assert sorted(flat(batches)) == list(range(rows)) and not lists()


def test_they_do_though_the_buffer_changes_between_their_calls():
    with numbers(200, 100) as buffer:
        for added in 100, 130:  # and with the same seed, the next epoch still has the newer rows
            first = buffer.epoch(10, seed=0, world_size=2)
            buffer.extend(np.arange(added, added + 30))
            second = buffer.epoch(10, seed=0, rank=1, world_size=2)
            pairs = [(next(first)["x"], next(second)["x"]) for _ in range(len(first))]
            assert len(second) == len(first) and not lists()
            assert sorted(np.concatenate(flat(pairs))) == list(range(added))


def test_a_killed_ranks_list_is_not_used_again(start):
    with numbers(200, 100) as buffer:
        dead(start(lambda: (buffer.epoch(10, seed=0, world_size=2), die())))
        buffer.extend(np.arange(100))
        with buffer.epoch(10, seed=0, world_size=2) as epoch:
            assert len(epoch) == 10
    assert not lists()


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
        ({"n_step": 3}, "takes no 'n_step'"),
        ({"field": ["x"]}, "did you mean 'fields'"),
        ({"workers": 0, "world_size": 2, "seed": 0}, "workers"),
    ],
)
def test_mistakes(options, message):
    with numbers(8, 8) as buffer, pytest.raises((TypeError, ValueError), match=message):
        buffer.epoch(4, **options)
    assert not lists()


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
