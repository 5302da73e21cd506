"""Fails each call at every point in turn, and looks at what it has left. Run in the test build.

Its arguments are "every" or "some", the kinds of field joined by commas, and then the cases. With
"some", a place in the code that a call passes many times fails only the first and the last time,
and Ctrl-C spares the modules that only convert values: it lands in their callers.
It prints, as JSON, how many failures of each kind it has caused, and what was wrong.
"""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import itertools
import json
import os
import signal
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import simplejpeg
from calls import CASES
from interrupting import interrupt_at
from world import World, mark_automatic_names

from shmreplay._ring import room
from shmreplay._storage import blocks

LIBRARY = ctypes.CDLL(None)
LIBRARY.failure_arm.argtypes = ctypes.c_int, ctypes.c_long, ctypes.c_bool
LIBRARY.failure_arm.restype = ctypes.c_long
MEMORY, SPACE, DESCRIPTORS = 1, 2, 3  # `enum kind` in failures.c
IN_THE_LIBRARY = {"an allocation": MEMORY, "a full disk": SPACE, "no descriptor": DESCRIPTORS}
PASSED_OVER = [] if sys.argv[1] == "every" else ["/_values/", "/_arguments.py"]
_DEFAULT_HANDLER = 306  # its place in NumPy's C API


def watch_numpy():
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.argtypes, pointer_in.restype = (ctypes.py_object, ctypes.c_char_p), ctypes.c_void_p
    table = (ctypes.c_void_p * 400).from_address(
        pointer_in(np._core._multiarray_umath._ARRAY_API, None)
    )
    capsule = ctypes.py_object.from_address(table[_DEFAULT_HANDLER]).value
    LIBRARY.failure_watch_numpy(ctypes.c_void_p(pointer_in(capsule, b"mem_handler")))


# Each of these runs a call with its nth point failing, and returns whether it has that many.


def in_the_library(kind, nth, call):
    LIBRARY.failure_arm(kind, nth, kind == SPACE)  # a disk that is full stays so
    try:
        call()
    finally:
        failures = LIBRARY.failure_arm(0, 0, False)
    return failures > 0


def in_the_codec(nth, call):
    calls = itertools.count(1)

    def failing(function):
        def run(*arguments, **keywords):
            if next(calls) == nth:
                raise ValueError("the codec has failed")
            return function(*arguments, **keywords)

        return run

    real = simplejpeg.encode_jpeg, simplejpeg.decode_jpeg
    simplejpeg.encode_jpeg, simplejpeg.decode_jpeg = map(failing, real)
    try:
        call()
    finally:
        simplejpeg.encode_jpeg, simplejpeg.decode_jpeg = real
    return next(calls) > nth


FAILURES = {
    **{name: functools.partial(in_the_library, kind) for name, kind in IN_THE_LIBRARY.items()},
    "the codec": in_the_codec,
    "Ctrl-C": lambda nth, call: interrupt_at(
        nth, call, only_where_it_matters=True, but_in=PASSED_OVER
    ),
}


def is_complete(world, found, complete):
    """A store that could not grow has evicted some of the oldest rows instead, and counts them."""
    if evicted := sum(handle.stats()["evicted_early"] for handle in world.handles):
        missing = len(complete["rows 1"]) - len(found["rows 1"])
        complete = complete | {"rows 1": complete["rows 1"][min(missing, 2 * evicted) :]}
    return found == complete


def has_stopped_after(stored, found, before, complete):
    """Whether it has just those of the new rows, and the old ones that they leave."""
    old, rows = before["rows 1"], found["rows 1"]
    due = old + [row for row in complete["rows 1"] if row not in old][:stored]
    return rows == due[-len(rows) :] and len(rows) >= min(len(due), len(old))


def trial(case, kinds, before, complete, fail):
    """False once there is no such point. The error is kept meanwhile, as a notebook keeps it."""
    with World(kinds) as world:
        call, error = case.set_up(world), None
        try:
            if not fail(call):
                return False
        except BaseException as caught:
            error = caught
        found, has_failed = world.state(), isinstance(error, Exception)
        if error and case.counts_rows:
            assert bool(error.stored) == (found != before), f"it claims {error.stored} rows"
        if stored := getattr(error, "stored", 0):
            if case.may_stop and has_stopped_after(stored, found, before, complete):
                return True
        elif error and found == before:
            for handle in world.handles:  # or it would be a second until the store tries to grow
                if handle._layout.in_store:
                    handle._core.make_do(True, 0, 0)
            call()
            found, has_failed = world.state(), False
        if not (found == complete if has_failed else is_complete(world, found, complete)):
            wrong = {k: (before[k], v, complete[k]) for k, v in found.items() if v != complete[k]}
            raise AssertionError(f"before, found, complete: {wrong}") from error
    return True


def outcomes(case, kinds):
    with World(kinds) as world:
        call = case.set_up(world)
        before = world.state()
        call()
        return before, world.state()


def with_a_bad_value(case, kinds, before):
    with World(kinds, is_spoiled=True) as world:
        call = case.set_up(world)
        if not world.has_spoiled:
            return False
        with contextlib.suppress(TypeError, ValueError):
            call()
            raise AssertionError("it took a bad value")
        assert world.state() == before, "it refused a bad value too late"
    return True


def first_and_last_points(case, kinds, kind):
    """A place is a caller in C under a stack of the package's own lines."""
    places = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def note(caller):
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        ours = [(f.f_code, f.f_lineno) for f in stack if "/shmreplay/" in f.f_code.co_filename]
        places.append((caller, *ours))

    observer = ctypes.c_void_p.in_dll(LIBRARY, "failure_observer")
    with World(kinds) as world:
        call = case.set_up(world)
        observer.value = ctypes.cast(note, ctypes.c_void_p).value
        in_the_library(kind, 1, call)
        observer.value = None
    numbered = [(place, nth) for nth, place in enumerate(places, 1)]
    return sorted({*dict(numbered).values(), *dict(reversed(numbered)).values()})


def count_failures(case, kinds, failure, before, complete, every):
    if failure == "a bad value":
        return int(with_a_bad_value(case, kinds, before))
    is_listed = failure in IN_THE_LIBRARY and not every
    points = first_and_last_points(case, kinds, IN_THE_LIBRARY[failure]) if is_listed else None
    count = 0
    for count, nth in enumerate(points if is_listed else itertools.count(1), 1):
        signal.alarm(30)
        try:
            if not trial(case, kinds, before, complete, functools.partial(FAILURES[failure], nth)):
                return count - 1
        except Exception as error:
            error.add_note(f"at point {nth}")
            raise
    return count


def sweep(name, kinds, every, counts, wrong):
    case = CASES[name]
    signal.alarm(120)
    outcomes(case, kinds)  # so that imports and caches are done with
    gc.collect(), gc.freeze()
    descriptors, (before, complete) = len(os.listdir("/proc/self/fd")), outcomes(case, kinds)
    for failure in case.only or ("a bad value", *FAILURES):
        try:
            counts[failure] += count_failures(case, kinds, failure, before, complete, every)
        except Exception:
            wrong.append(f"{name}, {kinds}, {failure}: {traceback.format_exc()}")
    gc.collect()
    if len(os.listdir("/proc/self/fd")) > descriptors:
        wrong.append(f"{name}, {kinds}: it has left descriptors open")


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # a hang ends the run, and shows where
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.unraisablehook = lambda dropped: None  # an interrupt that lands in a finalizer
    warnings.simplefilter("ignore")
    watch_numpy(), mark_automatic_names()
    blocks.BLOCK_BYTES, room._LEAST_STEP = 2**17, 0  # so that small files and stores have parts
    counts, wrong = Counter(), []
    for name in sys.argv[3:]:
        sweep(name, sys.argv[2].split(","), sys.argv[1] == "every", counts, wrong)
    signal.alarm(0)
    print(json.dumps({"counts": counts, "wrong": wrong}))
