"""The owner's connection to Ray: making it, and ending before it does."""

import atexit
import functools
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

import ray
import wrapt

_stops: weakref.WeakSet[Callable[[], object]] = weakref.WeakSet()


def join_the_cluster() -> None:
    """Ray by itself would start one, which listens on every interface."""
    if ray.is_initialized():
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("auto")
    except ConnectionError as error:
        error.add_note("Start a cluster with `ray start`, or call ray.init() first")
        raise
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # which Ray has replaced


def call_before_shutdown(stop: Callable[[], object]) -> None:
    """A thread that is in a call of Ray's when that shuts down ends the whole process."""
    _wrap_shutdown()
    _stops.add(stop)
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)  # anew, so that it runs before Ray's own exit hook


def _stop_all() -> None:
    for stop in list(_stops):
        stop()


@functools.cache
def _wrap_shutdown() -> None:
    """Ray has no hook for this."""

    def after_stopping(shutdown: Any, _: object, arguments: Any, keywords: Any) -> Any:
        _stop_all()
        return shutdown(*arguments, **keywords)

    wrapt.wrap_function_wrapper(ray, "shutdown", after_stopping)
