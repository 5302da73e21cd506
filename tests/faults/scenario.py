"""What a scenario is, and how its victim is made to die."""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
from functools import partial

from shmreplay import (
    _core,
)

arm = ctypes.CDLL(_core.__file__).fault_arm
report = ctypes.c_char.from_buffer(mmap.mmap(-1, 256))


@contextlib.contextmanager
def calling_at(point, function):
    callback = ctypes.CFUNCTYPE(None)(function)
    ctypes.CDLL(_core.__file__).fault_call_at(point, callback)
    yield


def die_at(point, action):
    """Kills children at one point of `action` after another, up to this one."""
    for nth in itertools.count(1):
        if not (pid := os.fork()):
            arm(ctypes.c_long(nth), signal.SIGKILL, ctypes.byref(report))
            action()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        if ctypes.string_at(ctypes.byref(report)) == point:
            return


class Scenario(contextlib.AbstractContextManager):
    def __init__(self, action):
        self.act = partial(action, self)

    def attach(self):
        return type(self.shared).attach(self.shared.name)

    def recover(self):
        self.attach().close()

    def __exit__(self, *exception):
        self.shared.close()
