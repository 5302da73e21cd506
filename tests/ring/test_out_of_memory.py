"""A buffer whose store can grow no further keeps the promises of a roomy one."""

import contextlib
import errno
import json
import resource
import time

import numpy as np
import pytest
from support import (
    PATIENCE,
    assert_distributed,
    blocked,
    eventually,
    finish,
    in_thread,
    python,
    unshare,
    with_tmpfs,
)

from shmreplay import Field, OverrunError, ReplayBuffer, SharedQueue, TrajectoryBuffer, read_log
from shmreplay._ring.plan import Plan
from shmreplay._shm.names import Name

pytestmark = pytest.mark.filterwarnings("ignore:.* evicts rows before it is full")
KB, BYTES = 1024, Field((None,), "uint8")
FIELDS = {"i": Field((), "int64"), "x": BYTES}


@pytest.fixture
def limit(monkeypatch):
    """Sets the bytes to which a store can grow."""

    def set_to(most):
        monkeypatch.setattr(Name, "room_to_grow", lambda _, fd, size: max(0, most - size))

    set_to(1024 * KB)
    return set_to


def value(i, size=10 * KB):
    return np.full(size, i % 251, np.uint8)


def fill(buffer, numbers, size=10 * KB):
    for i in numbers:
        buffer.add(i, value(i, size), timeout=PATIENCE)


def stored(buffer):
    batch = buffer[:]
    assert all((x == i % 251).all() for i, x in zip(batch["i"], batch["x"], strict=True))
    return batch["i"].tolist()


def test_a_row_whose_fields_fit_only_one_at_a_time_evicts_nothing(limit):
    with ReplayBuffer.create(FIELDS | {"y": BYTES}, 1000) as buffer:
        buffer.extend(range(40), [value(i) for i in range(40)], [value(0)] * 40)
        before = buffer.stats()
        with pytest.raises(OSError, match="more for one row"):
            buffer.add(40, value(40, 700 * KB), value(40, 700 * KB))
        assert buffer.stats() == before and stored(buffer) == list(range(40))


def test_an_extend_counts_the_rows_before_one_that_cannot_fit(limit):
    with ReplayBuffer.create(FIELDS, 1000) as buffer:
        with pytest.raises(OSError) as caught:
            buffer.extend(range(4), [value(0), value(1), value(2, 2000 * KB), value(3)])
        assert caught.value.stored == 2 and stored(buffer) == [0, 1]
        with pytest.raises(ValueError) as caught:
            buffer.extend(range(2), [value(0)])
        assert caught.value.stored == 0


def test_an_extend_that_times_out_counts_its_rows():
    with SharedQueue.create({"i": Field()}, 4) as queue, pytest.raises(TimeoutError) as caught:
        queue.extend(range(9), timeout=0)
    assert caught.value.stored == 4 and "full with 4 rows" in str(caught.value)


def test_an_add_that_a_view_keeps_from_fitting_evicts_nothing(limit):
    with ReplayBuffer.create(FIELDS, 100) as buffer:
        fill(buffer, range(80))
        with buffer.view(50, fields=["i"]), pytest.raises(TimeoutError, match="a view holds"):
            buffer.add(80, value(80, 700 * KB), timeout=0)
        assert stored(buffer) == list(range(80))
        fill(buffer, [80], 700 * KB)
        assert stored(buffer)[-1] == 80


def test_an_update_whose_old_and_new_values_cannot_lie_side_by_side_changes_nothing(limit):
    with ReplayBuffer.create(FIELDS, 100) as buffer:
        fill(buffer, range(10)), fill(buffer, [10], 600 * KB)
        with pytest.raises(OSError, match="more for one row"):
            buffer.update([0, 10], x=[value(5), value(5, 600 * KB)], timeout=PATIENCE)
        assert stored(buffer) == list(range(11))


def test_used_bytes_fall_at_a_clear():
    with ReplayBuffer.create(FIELDS, 100) as buffer:
        empty = buffer.stats()["used_bytes"]
        fill(buffer, range(150))
        buffer.clear()
        assert buffer.stats()["used_bytes"] == empty < buffer.stats()["nbytes"]
        buffer.check()


def test_readers_look_only_where_rows_are_left_and_every_row_keeps_its_odds(limit):
    with ReplayBuffer.create(FIELDS, 100_000, seed=0) as buffer:
        fill(buffer, range(20))
        with buffer.view(3, fields=["i"]) as held:
            buffer._core.seek(buffer._ring.end() + 5)  # as a writer that took ids, and died
            fill(buffer, range(20, 300))
            left = stored(buffer)
            assert left[:3] == held["i"].tolist() and len(left) < 110
            drawn = buffer.sample(20_000, fields=["i"])["i"]
            assert_distributed(np.searchsorted(left, drawn), np.ones(len(left)))
        fill(buffer, range(300, 310))
        span = buffer._ring.span()
        assert span.end - span.first == len(buffer) and stored(buffer)[0] > 200
        buffer.check()


def test_a_value_is_never_that_of_a_newer_row_which_took_its_room(limit):
    """In their first lap, rows of one size differ in nothing but their slots."""
    with ReplayBuffer.create(FIELDS, 100_000) as buffer:
        fill(buffer, range(1000), 1000)
        core, plan = buffer._core, Plan.of_rows(buffer._layout)
        arrays, fetched = plan.allocate(1000), plan.nothing_fetched()
        core.read(plan.core, arrays, np.arange(1000), False, None)
        assert (arrays.ids >= 0).all()
        fill(buffer, range(1000, 2100), 1000)
        assert not core.fetch(plan.core, arrays, fetched) and (arrays.ids < 0).all()


def add_rows(buffer):
    for i in range(10**9):
        fill(buffer, [i])


def add_episodes(buffer):
    for i in range(10**9):
        buffer.add_episode([value(i)] * 5, [i] * 4, np.zeros(4), terminated=True)
        time.sleep(0.001)


@pytest.mark.parametrize("episodes", [False, True])
def test_a_checkpoint_under_a_writer_has_about_all_rows_and_loads_into_as_much_memory(
    episodes, limit, start, closing, tmp_path
):
    limit(4096 * KB)
    kind, fields = (TrajectoryBuffer, (BYTES, Field())) if episodes else (ReplayBuffer, (FIELDS,))
    buffer, saved = closing(kind.create(*fields, 100_000)), 0
    start(add_episodes if episodes else add_rows, buffer)
    eventually(lambda: buffer.stats()["evicted_early"])
    for compression in None, "gzip", None:
        with contextlib.suppress(OverrunError):
            buffer.save(tmp_path / "a.h5", compression=compression)
            saved += 1
            with kind.load(tmp_path / "a.h5") as loaded:
                assert 0.9 < len(loaded) / len(buffer) < 1.1
                assert episodes or stored(loaded)
    assert saved


def test_a_save_takes_newer_rows_for_those_evicted_before_their_turn(limit, tmp_path, monkeypatch):
    def add_meanwhile():
        fill(buffer, [next(numbers) for _ in range(15)])

    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", 100 * KB)
    monkeypatch.setattr("shmreplay._storage.checkpoint.safe_point", add_meanwhile)
    with ReplayBuffer.create(FIELDS, 10_000) as buffer:
        fill(buffer, range(200))
        numbers = iter(range(200, 10**6))
        buffer.save(tmp_path / "a.h5")
        (rows,) = read_log(tmp_path / "a.h5", 1000)
        assert len(set(rows["i"])) == rows.size >= len(buffer) - 2


def test_a_checkpoint_loads_into_a_little_less_memory_than_its_run_had_and_not_into_much_less(
    limit, tmp_path
):
    limit(4096 * KB)
    with ReplayBuffer.create(FIELDS, 10_000) as buffer:
        fill(buffer, range(600))
        buffer.save(tmp_path / "a.h5")
        rows = stored(buffer)
    limit(3904 * KB)
    with pytest.warns(RuntimeWarning, match="evicts rows"):
        loaded = ReplayBuffer.load(tmp_path / "a.h5")
    with loaded:
        assert stored(loaded) == rows[-len(loaded) :] and len(loaded) > 0.9 * len(rows)
    limit(2048 * KB)
    with pytest.raises(OSError, match="does not fit"):
        ReplayBuffer.load(tmp_path / "a.h5")


def test_a_restore_with_a_row_that_cannot_fit_adds_nothing(limit, tmp_path, monkeypatch):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", 20 * KB)
    limit(9000 * KB)
    with ReplayBuffer.create(FIELDS, 100) as roomy:
        fill(roomy, range(50, 60)), fill(roomy, [60], 2000 * KB)
        roomy.save(tmp_path / "a.h5")
    limit(1024 * KB)
    with ReplayBuffer.create(FIELDS, 10) as buffer:
        fill(buffer, range(10))
        with pytest.raises(OSError, match="more for one row"):
            buffer.restore(tmp_path / "a.h5")
        assert stored(buffer) == list(range(10))


def test_producers_in_each_others_way_do_not_make_a_batch_impossible(
    limit, start, closing, monkeypatch
):
    monkeypatch.setattr("shmreplay._ring.room._MAKE_DO", 0.002)
    limit(8192 * KB)
    queue = closing(SharedQueue.create(FIELDS, 100))
    for _ in range(8):
        start(fill, queue, range(10**9), 1250 * KB)
    for _ in range(40):
        time.sleep(0.005)
        assert queue.take(4, timeout=PATIENCE).size == queue.take(4, timeout=PATIENCE).size == 4


def test_stale_rows_that_fill_a_queues_memory_make_room(limit):
    with SharedQueue.create(FIELDS, 1000) as queue:
        fill(queue, [100]), fill(queue, [0] * 9, 100 * KB)
        adding = blocked(fill, queue, [101, 102], 200 * KB)
        batch = queue.take(3, minimum={"i": 100}, timeout=PATIENCE)
        adding.result(PATIENCE)
        assert batch["i"].tolist() == [100, 101, 102] and batch.ids[0] == 0
        queue.check()


def test_small_rows_do_not_keep_a_large_one_out_of_a_queue(limit):
    with SharedQueue.create(FIELDS, 1000) as queue:

        def top_up():
            with pytest.raises(TimeoutError):
                queue.extend([0] * 200, [value(0)] * 200, timeout=0)

        top_up()
        adding = blocked(fill, queue, [1], 300 * KB)
        for _ in range(300):
            if 1 in queue.take(1)["i"]:
                break
            top_up(), time.sleep(0.002)
        else:
            pytest.fail("it has starved")
        adding.result(PATIENCE)


def test_room_is_not_saved_for_a_large_row_while_a_consumer_lacks_rows(limit):
    with SharedQueue.create(FIELDS, 1000) as queue:
        fill(queue, range(60))
        large = blocked(fill, queue, [1], 600 * KB)
        fill(queue, [60]), time.sleep(0.2)
        small = in_thread(fill, queue, range(61, 80))
        assert queue.take(80, timeout=PATIENCE)["i"].tolist() == list(range(80))
        large.result(PATIENCE), small.result(PATIENCE)


def test_the_room_that_a_view_had_is_not_taken_for_the_waiting_rows(limit):
    with SharedQueue.create(FIELDS, 1000) as queue:
        fill(queue, range(100))
        with queue.view(70, fields=["i"]), pytest.raises(TimeoutError):
            queue.extend([0] * 9, [value(0)] * 9, timeout=1.3)
        with pytest.raises(TimeoutError):
            queue.take(70, timeout=0)


def address_space():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()


def with_address_space_for(megabytes, action):
    def run():
        limit = address_space() + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        action()

    return run


def test_a_buffer_that_cannot_be_mapped_names_the_limit_on_address_space(start, name):
    def create():
        with pytest.raises(OSError, match="ulimit -v"):
            ReplayBuffer.create({"x": Field(1000)}, 25_000, name=name)

    finish(start(with_address_space_for(48, create)))


def test_a_store_grows_only_as_far_as_its_writer_can_map_and_read(start, closing):
    def fill_and_read():
        with pytest.warns(RuntimeWarning, match="ulimit -v"):
            fill(buffer, range(400), 256 * KB)
        assert 30 < len(buffer) < 400 and (buffer[-8:]["x"][7] == 399 % 251).all()

    buffer = closing(ReplayBuffer.create(FIELDS, 1000))
    finish(start(with_address_space_for(48, fill_and_read)))


def test_a_process_that_cannot_map_what_others_have_stored_still_reads_it(start, closing):
    def read():
        with ReplayBuffer.attach(buffer.name) as guest:
            for i in 0, 150, 299:
                assert (guest.get([i])["x"][0] == value(i, 256 * KB)).all()
            assert guest.sample(4).size == 4
            with pytest.raises(OSError, match="ulimit -v"):
                fill(guest, [300])

    buffer = closing(ReplayBuffer.create(FIELDS, 1000))
    fill(buffer, range(300), 256 * KB)
    finish(start(with_address_space_for(32, read)))
    assert stored(buffer) == list(range(300))


def test_a_good_file_is_not_called_damaged_for_lack_of_address_space(start, closing, tmp_path):
    def restore():
        with pytest.raises(OSError, match="cannot be read now") as caught:
            buffer.restore(tmp_path / "a.h5")
        assert caught.value.errno == errno.ENOMEM and len(buffer) == 9

    buffer = closing(ReplayBuffer.create(FIELDS, 100))
    fill(buffer, range(9)), buffer.save(tmp_path / "a.h5")
    finish(start(with_address_space_for(3, restore)))


def test_a_full_store_leaves_room_in_dev_shm_and_a_small_one_can_still_start():
    code = """
        import json, os, warnings, numpy as np
        from shmreplay import Field, ReplayBuffer
        warnings.simplefilter("ignore")
        free, sizes = [], []
        for name in "large", "small":
            globals()[name] = buffer = ReplayBuffer.create({"x": Field((None,), "uint8")}, 1000)
            buffer.extend([np.ones(100_000, "uint8")] * 500)
            free.append(os.statvfs("/dev/shm").f_bavail * 4096), sizes.append(len(buffer))
        print(json.dumps([free, sizes]))
    """
    free, sizes = json.loads(python(code, before=with_tmpfs("/dev/shm", "40m")).stdout)
    assert 2 << 20 <= free[0] < 2.1 * 2**20 and free[1] > 0.4 * free[0]
    assert sizes[0] > 380 and sizes[1] > 3


def test_growth_without_fallocate_writes_no_byte_that_the_file_has(tmp_path):
    """A rival may be storing a row there, and glibc's stand-in would write a zero into it."""
    code = """
        import os, sys
        from shmreplay._shm.names import Place
        fd = os.open(path := f"{sys.argv[1]}/ring", os.O_CREAT | os.O_RDWR)
        os.write(fd, bytes(1 << 20))
        os.utime(fd, ns=(0, 0))
        Place(path).allocate(fd, 4096, 1 << 20)
        assert os.fstat(fd).st_mtime_ns == 0
        Place(path).allocate(fd, 4096, 5 << 20)
        assert os.fstat(fd).st_size == 5 << 20 == os.fstat(fd).st_blocks * 512
    """
    script = 'mount -t ramfs none "$0" && exec "$@"'
    python(code, tmp_path, before=[*unshare("--mount"), "sh", "-c", script, str(tmp_path)])


def test_an_overwrite_with_no_room_for_both_checks_first_and_then_replaces(tmp_path):
    with ReplayBuffer.create(FIELDS, 1000) as buffer:
        for rows in 500, 400:
            fill(buffer, range(rows))
            buffer.save(tmp_path / f"{len(buffer)}.h5")
    code = """
        import sys
        from shmreplay import ReplayBuffer
        def load(rows):
            options = {"name": "a", "persist": True, "overwrite": True}
            ReplayBuffer.load(f"{sys.argv[1]}/{rows}.h5", **options).close()
        load(500), load(500)
        try:
            load(900)
        except OSError:
            print(len(ReplayBuffer.attach("a")))
    """
    assert python(code, tmp_path, before=with_tmpfs("/dev/shm", "7m")).stdout == "500\n"
