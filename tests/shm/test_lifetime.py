import contextlib
import errno
import gc
import itertools
import multiprocessing
import os
import pickle
import resource
import signal
import warnings

import numpy as np
import pytest
from support import (
    NUMBER,
    PATIENCE,
    abandon,
    blocked,
    die,
    eventually,
    finish,
    numbers,
    path_of,
    python,
    strike_at_line,
    unshare,
    with_tmpfs,
)

from shmreplay import (
    ClosedError,
    Field,
    FormatError,
    ReplayBuffer,
    RolloutBuffer,
    SharedWeights,
    TrajectoryBuffer,
    _core,
)
from shmreplay._cli import main

KINDS = {
    ReplayBuffer: lambda size=4, **options: ReplayBuffer.create(NUMBER, size, **options),
    TrajectoryBuffer: lambda size=4, **options: TrajectoryBuffer.create(
        Field(), Field(), size, **options
    ),
    RolloutBuffer: lambda size=4, **options: RolloutBuffer.create(
        Field(), Field(), 2, size, **options
    ),
    SharedWeights: lambda size=4, **options: SharedWeights.create({"w": np.ones(size)}, **options),
}
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


@every_kind
def test_the_last_to_close_removes_the_name(kind, name):
    creator = KINDS[kind](name=name)
    guest = pickle.loads(pickle.dumps(creator))
    assert path_of(name).stat().st_mode & 0o777 == 0o600
    creator.close()
    creator.close()
    kind.attach(name).close()
    del guest  # collection closes too
    with pytest.raises(FileNotFoundError, match=name):
        kind.attach(name)


@every_kind
def test_a_persistent_name_stays_until_unlinked(kind, name):
    KINDS[kind](name=name, persist=True).close()
    with pytest.raises(FileExistsError, match="persistent"):
        KINDS[kind](name=name, persist=True)
    with kind.attach(name) as handle:
        pass
    handle.unlink()
    assert not path_of(name).exists()


@every_kind
def test_create_over_a_live_name_needs_exist_ok_and_the_same_options(kind, name):
    with KINDS[kind](name=name):
        with pytest.raises(FileExistsError, match="in use"):
            KINDS[kind](name=name)
        KINDS[kind](name=name, exist_ok=True).close()
        for option in ({"size": 5}, {"persist": True}):
            with pytest.raises(ValueError, match="exists with another"):
                KINDS[kind](name=name, exist_ok=True, **option)
        other = SharedWeights if kind is ReplayBuffer else ReplayBuffer
        with pytest.raises(FormatError, match=f"is a '{kind.__name__}'"):
            other.attach(name)


def test_create_sweeps_only_abandoned_automatic_names(name, start):
    with numbers(4) as live:
        kept = [abandon(start, name=name), abandon(start, persist=True)]
        swept = abandon(start)
        numbers(4).close()
        assert not path_of(swept).exists() and path_of(live.name).exists()
    for left in kept:
        path_of(left).unlink()


def test_a_stale_handle_spares_its_successor(name):
    stale = numbers(4, name=name)
    stale.unlink()
    with numbers(4, name=name):
        stale.add(1)
        stale.unlink()
        stale.close()
        stale.unlink()
        assert path_of(name).exists()


def test_rejoining_a_deserted_buffer_lifts_its_shutdown(name):
    with numbers(4, name=name, persist=True) as buffer:
        buffer.shutdown()
    with numbers(4, name=name, persist=True, exist_ok=True) as buffer:
        buffer.unlink()
        assert buffer.add(1) == 0


ENDINGS = {
    "return": "",
    "exception": "raise RuntimeError",
    "ctrl-c": "os.kill(os.getpid(), signal.SIGINT); time.sleep(60)",
    "daemon children": """
        for method in 'fork', 'spawn':
            get_context(method).Process(target=buffer.wait_for, args=(4,), daemon=True).start()
        while buffer.stats()['processes'] < 3: time.sleep(0.01)
    """,
    "daemon children outlast the handle": """
        get_context('fork').Process(target=buffer.wait_for, args=(4,), daemon=True).start()
        while buffer.stats()['processes'] < 2: time.sleep(0.01)
        buffer.close()
    """,
    "a forked child is last": """
        get_context('fork').Process(target=lambda: (buffer.add(1), time.sleep(0.3))).start()
        buffer.wait_for(1); buffer.close()
    """,
    "a forkserver child is last": """
        code = 'buffer.add(1); import time; time.sleep(0.3); time.kept = buffer'
        get_context('forkserver').Process(target=exec, args=(code, {'buffer': buffer})).start()
        buffer.wait_for(1); buffer.close()
    """,
    "a bare fork is last": """
        if os.fork(): buffer.wait_for(1); buffer.close(); os.wait()
        else: buffer.add(1); time.sleep(0.3)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_stays_after_an_exit(ending, name):
    code = f"""
        import os, signal, time, shmreplay
        from multiprocessing import get_context
        signal.signal(signal.SIGINT, signal.default_int_handler)
        buffer = shmreplay.ReplayBuffer.create({{"x": shmreplay.Field()}}, 4, name={name!r})
        print(os.path.exists({str(path_of(name))!r}), flush=True)
        {ENDINGS[ending]}
    """
    result = python(code, check=ending not in ("exception", "ctrl-c"))
    assert result.stdout == "True\n" and not path_of(name).exists()


def test_an_exit_spares_what_others_abandoned_after_we_had_left(name):
    python(f"""
        import multiprocessing, time, shmreplay
        buffer = shmreplay.ReplayBuffer.create({{"x": shmreplay.Field()}}, 4, name={name!r})
        work = lambda: (buffer.add(1), time.sleep(60))
        other = multiprocessing.get_context("fork").Process(target=work)
        other.start()
        buffer.wait_for(1, 60)
        buffer.close()
        other.kill()
        other.join()
    """)
    with ReplayBuffer.attach(name) as recovered:
        assert len(recovered) == 1
        recovered.unlink()


def test_a_guest_leaves_the_buffer_to_the_others_without_a_word():
    with numbers(4) as buffer:
        for _ in range(2):
            code = "import sys, shmreplay; b = shmreplay.ReplayBuffer.attach(sys.argv[1]); b.add(1)"
            assert python(code, buffer.name).stderr == ""
        assert len(buffer) == 2


def test_attach_waits_for_a_buffer_to_appear(name):
    with pytest.raises(FileNotFoundError):
        ReplayBuffer.attach(name, timeout=0.02)
    attaching = blocked(ReplayBuffer.attach, name, timeout=PATIENCE)
    with numbers(4, 2, name=name), attaching.result(PATIENCE) as guest:
        assert len(guest) == 2


def test_rival_creators_and_leavers_always_meet_in_one_buffer(name, start):
    meeting = multiprocessing.Barrier(3, timeout=PATIENCE)

    def rival():
        for _ in range(100):
            with ReplayBuffer.create(NUMBER, 8, name=name, exist_ok=True) as buffer:
                buffer.add(1)
                meeting.wait()
                assert buffer.stats()["processes"] == 3
                meeting.wait()

    finish(*[start(rival) for _ in range(3)])
    assert not path_of(name).exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
@pytest.mark.slow
def test_a_creator_may_be_struck_at_any_line(signal_number, name, monkeypatch):
    for nth in itertools.count(1):
        pid = strike_at_line(
            lambda: ReplayBuffer.create(NUMBER, 4, name=name).close(), nth, signal_number
        )
        if pid is None:
            break
        try:
            with monkeypatch.context() as patch:
                patch.setattr(
                    "shmreplay._shm.segment.PATIENCE", 0
                )  # for one stopped while removing
                buffer = ReplayBuffer.attach(name)
            with buffer:
                buffer.add(1)
                buffer.check()
        except FileNotFoundError:
            pass
        finally:
            if signal_number == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
                assert os.waitpid(pid, 0)[1] == 0
        numbers(4, 1, name=name, overwrite=True).close()
        assert not path_of(name).exists()
    assert nth > 100


@pytest.mark.slow
def test_a_guest_stopped_at_any_line_holds_up_no_other():
    with numbers(4) as buffer:
        for nth in itertools.count(1):
            pid = strike_at_line(
                lambda: ReplayBuffer.attach(buffer.name).close(), nth, signal.SIGSTOP
            )
            if pid is None:
                break
            try:
                numbers(4, 1, name=buffer.name, exist_ok=True).close()
            finally:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    assert nth > 50


def test_a_forked_child_does_not_keep_its_dead_parent_alive(start, closing):
    buffer, (read, write) = closing(numbers(8, 8)), os.pipe()

    def parent():
        with buffer.view(4):
            if not os.fork():
                os.close(write)
                os.read(read, 1)  # until the test ends
                os._exit(0)
            die()

    try:
        process = start(parent)
        eventually(lambda: process.exitcode is not None)
        eventually(lambda: buffer.stats()["recovered"] == 4)
    finally:
        os.close(read)
        os.close(write)


def test_a_forked_child_leaves_its_parents_view_alone(start):
    with numbers(4, 4) as buffer:
        holding = buffer.view(2)
        view = holding.__enter__()
        finish(start(lambda: (buffer.add(9), holding.__exit__(None, None, None), buffer.close())))
        buffer.extend([9] * 8)
        assert view["x"].tolist() == view.ids.tolist()
        holding.__exit__(None, None, None)
        buffer.check()


def test_life_and_death_are_judged_rightly_across_pid_namespaces(start, closing, tmp_path):
    buffer, go = closing(numbers(8, 8)), tmp_path / "go"
    code = """
        import os, sys, time, shmreplay
        assert os.getpid() == 1
        with shmreplay.ReplayBuffer.attach(sys.argv[1]).view(4):
            for _ in range(6000):
                if os.path.exists(sys.argv[2]): os._exit(0)
                time.sleep(0.01)
    """
    guest = blocked(
        python, code, buffer.name, go, before=unshare("--pid", "--fork", "--mount-proc")
    )
    eventually(lambda: buffer.stats()["sampled"] == 4)
    buffer.extend([9] * 20)
    assert (buffer[:]["x"] < 9).sum() == 4 and buffer.stats()["recovered"] == 0
    go.touch()
    guest.result(PATIENCE)
    buffer.extend([9] * 8)
    assert (buffer[:]["x"] == 9).all() and buffer.stats()["recovered"] == 4


def test_too_little_shared_memory_is_an_error_at_create():
    code = """
        import os, shmreplay
        try: shmreplay.ReplayBuffer.create({"x": shmreplay.Field(250_000)}, 200)
        except OSError as error: print(error, os.listdir("/dev/shm"))
    """
    message = python(code, before=with_tmpfs("/dev/shm", "64m")).stdout
    assert all(
        part in message for part in ("needs 200,", "67,10", "bytes free", "--shm-size", "[]")
    )


def test_memory_is_reserved_at_create():
    with ReplayBuffer.create({"x": Field(1000)}, 1000) as buffer:
        assert path_of(buffer.name).stat().st_blocks * 512 >= buffer.stats()["nbytes"] > 4_000_000
    with pytest.raises(OSError, match="bytes free"):
        ReplayBuffer.create({"x": Field(2**30)}, 2**20)


@pytest.mark.parametrize(
    "bad", ["", "a/b", "/a", "a\0b", "a\nb", "x" * 201, "é" * 101, "\ud800", 7]
)
def test_a_bad_name_is_refused(bad):
    for call in (lambda: numbers(4, name=bad), lambda: ReplayBuffer.attach(bad)):
        with pytest.raises(
            ValueError if isinstance(bad, str) else TypeError, match="name: expected"
        ):
            call()


@pytest.mark.slow
def test_a_full_seat_table_is_refused_and_a_freed_seat_is_reused(start):
    def crowd():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        guests = [ReplayBuffer.attach(buffer.name) for _ in range(1023)]
        with pytest.raises(OSError, match="all 1024 seats") as caught:
            ReplayBuffer.attach(buffer.name)
        assert caught.value.errno == errno.EUSERS
        guests.pop().close()
        ReplayBuffer.attach(buffer.name).add(1)
        os._exit(0)

    with numbers(4) as buffer:
        finish(start(crowd))
        assert (len(buffer), buffer.stats()["handles"]) == (1, 1)


def test_every_use_after_close_is_refused():
    buffer = numbers(4, 4, alpha=1)
    draw = buffer.draw(1)
    buffer.close()
    calls = {
        "add": (1,),
        "extend": ([1],),
        "sample": (1,),
        "get": ([0],),
        "draw": (1,),
        "wait_for": (1,),
        "__getitem__": (0,),
    }
    calls |= {"update_priorities": ([0], [1]), "__reduce__": ()}
    calls |= dict.fromkeys(
        ["__len__", "arrays", "tensors", "stats", "check", "clear", "shutdown"], ()
    )
    for method, arguments in calls.items():
        with pytest.raises(ClosedError, match="closed"):
            getattr(buffer, method)(*arguments)
    for call in (draw.intact, lambda: buffer.update([0], x=[1]), buffer.view(1).__enter__):
        with pytest.raises(ClosedError, match="closed"):
            call()


def test_close_returns_descriptors_and_memory_though_the_handle_is_kept():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    buffer = numbers(4, 4)
    buffer.close()
    assert len(os.listdir("/proc/self/fd")) == before
    with open("/proc/self/maps") as maps:
        assert buffer.name not in maps.read()


@pytest.mark.parametrize("use", ["add", "extend", "sample", "stats", "wait"])
def test_a_handle_warns_once_if_its_name_vanishes(use):
    with numbers(4, 1) as buffer, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call, times = {
            "add": (lambda: buffer.add(1), 10_000),
            "extend": (lambda: buffer.extend([1]), 10_000),
            "sample": (lambda: buffer.sample(1), 10_000),
            "stats": (buffer.stats, 2),
            "wait": (lambda: buffer.wait_for(4, 0.01), 2),
        }[use]
        path_of(buffer.name).unlink()
        for _ in range(times):
            with contextlib.suppress(TimeoutError):
                call()
    assert [f"{buffer.name!r} has lost its name" in str(w.message) for w in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_a_name_that_was_removed_on_purpose_is_no_surprise():
    for remove in (ReplayBuffer.unlink, lambda buffer: main(["rm", "--force", buffer.name])):
        with numbers(4) as buffer, ReplayBuffer.attach(buffer.name) as guest:
            remove(buffer)
            assert guest.stats()["handles"] == 2 and not path_of(buffer.name).exists()


@pytest.mark.parametrize("in_file", [False, True])
def test_memory_is_reserved_under_a_kernel_that_signals_make_start_again(
    in_file, tmp_path, monkeypatch
):
    allocate, reserved = _core.allocate, []

    def interrupted_if_long(fd, start, length):
        assert length <= 8 << 20, "under a profiler's timer, this call would never end"
        reserved.append(length)
        return allocate(fd, start, length)

    monkeypatch.setattr(_core, "allocate", interrupted_if_long)
    path = tmp_path / "ring" if in_file else None
    with ReplayBuffer.create({"x": Field(1000)}, 5000, path=path) as buffer:
        assert sum(reserved) >= buffer.stats()["nbytes"] > 20e6
