"""`Job`: a function and its arguments, checked and pickled once for every life."""

import ctypes
import inspect
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from .._arguments import brief

_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)


class Job:
    """multiprocessing's own objects, such as an `Event`, are not in `pickled` but in `inherited`.

    Only multiprocessing can hand them over, as it starts a process.
    """

    def __init__(self, function: Callable[..., object], args: Sequence[object]) -> None:
        _require_callable(function, args)
        self._args = tuple(args)  # so that the buffers among them stay open
        try:
            self.pickled, self.inherited = _pack((function, self._args))
        except Exception:
            _blame("function", function)
            for position, argument in enumerate(args):
                _blame(f"args[{position}]", argument)
            raise

    def mentions(self, name: str) -> bool:
        """Whether it has the buffer of this name, or the name itself. A handle pickles as that."""
        return name.encode() in self.pickled


def unpack(pickled: bytes, inherited: list[object]) -> tuple[Callable[..., object], Sequence[Any]]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return inherited[position]

    function, args = Unpickler(io.BytesIO(pickled)).load()
    return function, args


def _pack(value: object) -> tuple[bytes, list[object]]:
    import cloudpickle

    inherited: list[object] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> int | None:
            if not _is_multiprocessings(part):
                return None
            inherited.append(part)
            return len(inherited) - 1

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue(), inherited


def _is_multiprocessings(part: object) -> bool:
    if isinstance(part, _CTYPES):  # a RawValue or RawArray wraps a shared block
        part = getattr(part, "_wrapper", None)
    return str(type(part).__module__).startswith("multiprocessing.")


def _blame(name: str, value: object) -> None:
    try:
        _pack(value)
    except Exception as error:
        raise TypeError(f"{name}: {brief(value)} cannot be pickled: {error}") from error


def _require_callable(function: Any, args: Any) -> None:
    if not callable(function):
        raise TypeError(f"function: expected a function, got {brief(function)}")
    deferring = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in deferring):
        raise TypeError(f"function: {brief(function)} is a generator or async, so would not run")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args: expected a tuple, got {brief(args)}; for one, write args=(value,)")
    try:
        inspect.signature(function, follow_wrapped=False).bind(None, *args)
    except TypeError as error:
        raise TypeError(
            f"args: {brief(function)} cannot be called with a worker and {len(args)} more: {error}"
        ) from None
    except ValueError:
        pass  # a built-in that has no signature
