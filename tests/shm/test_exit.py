"""A program may end while its daemon threads are inside this library."""

import pytest
from support import python

from shmreplay import ReplayBuffer

PROGRAM = """
    import itertools, sys, threading, time, numpy, shmreplay
    file = sys.argv[1]
    buffer = shmreplay.ReplayBuffer.create({{"x": shmreplay.Field(1000)}}, 2000)
    buffer.extend(numpy.random.default_rng(0).random((2000, 1000)))
    if {saved}: buffer.save(file, compression="lzf")
    def work():
        while True: {work}
    threading.Thread(target=work, daemon=True).start()
    time.sleep(0.15)
"""


@pytest.mark.parametrize(
    "work",
    [
        "buffer.save(file, compression='gzip')",
        "buffer.save(file)",
        "buffer.restore(file)",
        "buffer.load(file).close()",
        "list(shmreplay.read_log(file, 100))",
    ],
)
def test_under_a_thread_that_is_in_a_file(work, tmp_path):
    code = PROGRAM.format(work=work, saved="save" not in work)
    assert python(code, tmp_path / "a.h5", timeout=20).stderr == ""
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
    assert len(ReplayBuffer.load(tmp_path / "a.h5")) == 2000


@pytest.mark.parametrize(
    "saver",
    [
        "atexit.register(save)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()",
        "threading.Thread(target=save, daemon=True).start(); importing.wait()",
    ],
)
def test_with_a_first_save_that_imports_h5py_too_late_for_its_exit_hook(saver, tmp_path):
    code = f"""
        import atexit, sys, threading, shmreplay
        buffer = shmreplay.ReplayBuffer.create({{"x": shmreplay.Field()}}, 9)
        buffer.add(1)
        importing = threading.Event()
        def notice(event, details):
            if event == "import" and details[0] == "h5py": importing.set()
        sys.addaudithook(notice)
        save = lambda: buffer.save(sys.argv[1])
        {saver}
    """
    assert python(code, tmp_path / "a.h5", timeout=20).stderr == ""
    assert len(ReplayBuffer.load(tmp_path / "a.h5")) == 1


def test_under_a_thread_that_drops_h5py_objects(tmp_path):
    """That takes h5py's lock, outside any call of ours. Here it lingers there."""
    code = """
        import sys, threading, time, shmreplay
        from h5py._objects import phil
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 9)
        saved = threading.Event()
        def linger():
            buffer.save(sys.argv[1])
            saved.set()
            while True:
                with phil:
                    time.sleep(0.3)
                time.sleep(0.01)
        threading.Thread(target=linger, daemon=True).start()
        saved.wait(10)
        time.sleep(0.05)
    """
    assert python(code, tmp_path / "a.h5", timeout=20).stderr == ""


@pytest.mark.slow
def test_under_a_loader_that_is_in_torch():
    code = """
        import time, numpy, shmreplay, torch
        class Slow:  # keeps the exit going for long enough that the thread comes back from torch
            def __del__(self, sleep=time.sleep): sleep(0.3)
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field(100_000)}, 9)
        buffer.add(numpy.ones(100_000))
        cat = torch.cat
        torch.cat = lambda *parts: [cat(*parts) for _ in range(5)][0]
        loader = shmreplay.Mixture([(buffer, 1), (buffer, 1)]).loader(16, device="cpu", prefetch=40)
        next(loader)
        time.slow = Slow()
    """
    assert python(code, timeout=30).stderr == ""
