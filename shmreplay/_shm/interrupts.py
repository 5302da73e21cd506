"""Keeping Ctrl-C out of the calls that take or give back something shared.

Death is easy: the kernel drops the seat's lock, and others recover. But an exception from a signal
handler leaves the process alive, and can come between any two steps, a `finally` block's included.
So these calls hold Python's handlers back, and run them at their end or at a `safe_point()`.
"""

import functools
import operator
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .. import _core

Function = TypeVar("Function", bound=Callable[..., Any])

safe_point = _core.safe_point
_ANY_SIGNAL, _REPEATED_SIGNAL, _NO_SIGNAL = range(3)  # `enum answers` in csrc/python/py_signals.c


def uninterrupted(function: Function) -> Function:
    """Decorates a call that runs to its end. It must not wait for another process."""
    return _shielded(function, _NO_SIGNAL)


def interrupted_safely(function: Function) -> Function:
    """Decorates a call that may be long, and that signals interrupt only at safe points."""
    return _shielded(function, _ANY_SIGNAL)


def finishes(function: Function) -> Function:
    """Decorates a long call that cannot be undone. Only a second Ctrl-C interrupts it."""
    return _shielded(function, _REPEATED_SIGNAL)


def opens(function: Function) -> Function:
    """As `interrupted_safely`, for a result that is closed if the caller will never get it."""
    return _shielded(function, _ANY_SIGNAL, undo=lambda result, _: result._give_up())


def enters(function: Function) -> Function:
    """As `interrupted_safely`, for an `__enter__`, which is undone if its block will never run."""
    return _shielded(
        function, _ANY_SIGNAL, undo=lambda _, given: given[0].__exit__(None, None, None)
    )


def counted(function: Function) -> Function:
    """Decorates a call that writes rows. Any error, Ctrl-C too, then counts them in `stored`."""
    wrapper: Any = functools.update_wrapper(_core.Counted(function), function)
    return cast(Function, wrapper)


def as_last_step(step: Callable[[], bool]) -> bool:
    """Calls a function of the core that must not be followed by an exception.

    Python runs handlers after a call into C, but not after one that an iterator makes, nor on
    returning. So a caller that returns at once gets its result out before a Ctrl-C can land.
    """
    (result,) = map(operator.call, (step,))
    return result


def _shielded(
    function: Function, answers: int, undo: Callable[[Any, Any], object] | None = None
) -> Function:
    shielded: Any = functools.update_wrapper(_core.Shielded(function, answers, undo), function)
    return cast(Function, shielded)


_core.set_main_thread(threading.main_thread().ident or 0)
os.register_at_fork(after_in_child=lambda: _core.set_main_thread(threading.get_ident()))
