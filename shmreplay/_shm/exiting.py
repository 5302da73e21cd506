"""The interpreter's exit: waiting for threads that are inside a file, and reporting failure.

Python freezes daemon threads wherever they are. One that is frozen inside HDF5 holds its lock, or
is halfway through its state, and the exit then hangs or crashes.
"""

import atexit
import contextlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator

from .. import _core
from .interrupts import uninterrupted


class _State:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.working: list[int] = []  # the thread of each block under way, but for the main one
        self.workers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # all that ever were
        self.refusing = False
        self.exiting = False


_state = _State()
os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def file_work(*, has_open_file: bool = False, closing: bool = False) -> Iterator[None]:
    """An exit waits for this block. A thread that reaches one after that ends, in silence.

    If it `has_open_file` it cannot end, for that would close the file under the exiting thread. It
    sleeps for good instead, unless the exit is still waiting for an outer block of its.
    """
    thread = threading.get_ident()
    if thread == threading.main_thread().ident:
        yield
        return
    with _state.changed:
        awaited = thread in _state.working
        if _state.refusing and has_open_file and not awaited:
            _state.changed.wait_for(lambda: False)
        if _state.refusing and not closing:
            raise SystemExit
        _state.working.append(thread)
        _state.workers.add(threading.current_thread())
    try:
        yield
    finally:
        with _state.changed:
            _state.working.remove(thread)
            _state.changed.notify_all()


@atexit.register  # for a program that has no handle yet
@uninterrupted
def finish_file_work() -> None:
    with _state.changed:
        _state.refusing = True
        _state.changed.wait_for(lambda: not _state.working)


def a_file_worker_lives() -> bool:
    """Whether another thread that has done file work may still run. Ask once that is finished."""
    return any(thread in _state.workers for thread in threading.enumerate())


def is_exiting() -> bool:
    return _state.exiting


@uninterrupted
def run_at_exit(action: Callable[[], object]) -> None:
    """The body of an exit hook. Python would print its error, and still exit with 0."""
    _state.exiting = True
    try:
        action()
    except Exception:
        traceback.print_exc()
        _core.set_exit_status(1)
        import multiprocessing

        if multiprocessing.parent_process():  # such a child never finishes its interpreter
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
