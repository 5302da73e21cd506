"""Sending a real SIGINT at each place where Python would run its handler."""

import _signal
import itertools
import signal
import sys

from shmreplay._shm.interrupts import safe_point

# Frames in which an interrupt could strand something of ours.
WATCHED = ("/shmreplay/", "/contextlib.py", "/threading.py", "/weakref.py")


def interrupt_at(nth, call, *, only_where_it_matters=False, but_in=()):
    """Runs `call`, with a SIGINT at its nth distinct point. False if it has fewer.

    Python looks for signals on entering a function, after a call into C, and at the end of a loop.
    While a call holds them back, all that matters is which safe point comes next. `but_in` has
    parts of the names of files to pass over.
    """
    seen, last, was_held_back = set(), {}, False

    def reach(frame, point):
        file = frame.f_code.co_filename
        if any(part in file for part in but_in):
            return
        if len(seen) < nth and any(part in file for part in WATCHED):
            seen.add(point)
            if len(seen) == nth:
                signal.raise_signal(signal.SIGINT)

    def reach_place(frame, event):
        nonlocal was_held_back
        is_held_back = _signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        if not (only_where_it_matters and is_held_back and was_held_back):
            caller = frame.f_back
            reach(frame, (event, frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti))
        was_held_back = is_held_back

    def profile(frame, event, function):
        if only_where_it_matters and event == "c_return" and function is safe_point:
            reach(frame, len(seen))
        elif event in ("call", "c_return"):
            reach_place(frame, event)

    def trace(frame, event, _):
        if event == "line" and frame.f_lasti <= last.get(id(frame), -1):
            reach_place(frame, "loop")
        last[id(frame)] = frame.f_lasti if event == "line" else -1
        return trace if any(part in frame.f_code.co_filename for part in WATCHED) else None

    try:
        sys.settrace(trace)
        sys.setprofile(profile)
        call()
    finally:
        sys.setprofile(None)
        sys.settrace(None)
    return len(seen) >= nth


def at_every_point(call, afterwards, prepare=lambda: None):
    """Calls `afterwards` each time while the traceback is still kept, as a notebook keeps it.

    Returns how many interrupts came out of `call`. Python drops those that land in a finalizer.
    """
    caught, handler = 0, signal.signal(signal.SIGINT, signal.default_int_handler)
    hook, sys.unraisablehook = sys.unraisablehook, lambda dropped: None
    try:
        for nth in itertools.count(1):
            prepare()
            try:
                reached = interrupt_at(nth, call)
            except KeyboardInterrupt:
                caught += 1
                afterwards()
            else:
                afterwards()
                if not reached:
                    return caught
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
        sys.unraisablehook = hook
