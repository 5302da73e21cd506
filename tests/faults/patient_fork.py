"""A pytest plugin for the sanitizer run: a fork waits until ended threads have left the kernel.

`Thread.join` returns while the thread is still handing its memory back to the allocator. glibc's
allocator is ready for a fork at that moment. GCC 12's AddressSanitizer is not: the child inherits
a lock that nobody will release, and hangs in `malloc`.
"""

import os
import threading

from support import eventually

started = set()
start = threading.Thread.start


def start_and_note(thread):
    start(thread)
    started.add(thread.native_id)


def ended_threads_have_left():
    in_kernel = {int(task) for task in os.listdir("/proc/self/task")}
    return started & in_kernel <= {thread.native_id for thread in threading.enumerate()}


threading.Thread.start = start_and_note
os.register_at_fork(before=lambda: eventually(ended_threads_have_left))
