"""`Job`: a function, its arguments and its globals, checked and pickled once for every life."""

import inspect
import io
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from .._arguments import brief
from .other_globals import OtherGlobals
from .packing import Packer, Unpacker, refusal_of, script_by_value
from .script import MAIN, Script

_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Job:
    """What is shared rather than copied is not in `pickled` but in `inherited`.

    That is multiprocessing's own objects, such as an `Event`, and tensors in shared memory. Only a
    process that is being started can be handed those.
    """

    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        script: Script | None,
        forks: bool,
    ) -> None:
        _require_callable(function, args)
        has_script = forks or script is not None  # a fork has it without an import
        packer = Packer(has_script)
        parts = {"function": function} | {f"args[{i}]": each for i, each in enumerate(args)}
        with script_by_value():
            try:
                packer.dump((function, tuple(args)))
            except Exception:
                _require_picklable(parts, has_script)
                raise
            if packer.uncopied:  # an argument never comes from a life's own import
                _require_picklable(parts, has_script)
            packer.finish()
        self.needs_inherited = list(packer.inherited)  # the rest is only of other globals
        self.other_globals = OtherGlobals() if forks else OtherGlobals.of(script, packer)
        self.pickled, self.inherited = packer.file.getvalue(), packer.inherited
        self.modules = packer.modules - {*MAIN} | {*(MAIN if script else ())}  # that a life imports
        self.needs_import = bool(packer.uncopied)  # so it may yet be refused, by the first life
        self.handles, self._classes = packer.handles, packer.classes  # alive, for the reports
        _sent_classes.update(packer.classes)
        # Of the buffers that it has: as a handle, or as an argument that is the name.
        self.names = {a for a in args if isinstance(a, str)} | {h.name for h in self.handles}


class Unpacked(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    classes: dict[int, type]  # by their ids in the owner


def unpack(pickled: bytes, inherited: list[object], others: OtherGlobals) -> Unpacked:
    """In a life, which has imported the script."""
    others.install(inherited)
    stream = Unpacker(pickled, inherited)
    try:
        function, args = stream.load()
        classes = stream.finish()
    except Exception as error:
        error.add_note(
            "This came from unpickling the worker's args, or a global that its function uses; make "
            "that object in the function instead"
        )
        raise
    others.restore_aliases()
    return Unpacked(function, args, classes)


def report_pickler(classes: dict[int, type]) -> Callable[[object], bytes]:
    """A class that came from the owner goes back as a reference: a copy would overwrite it."""
    keys = {id(kind): key for key, kind in classes.items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            if id(part) in keys:
                return _sent_class, (keys[id(part)],)
            return super().reducer_override(part)

    def dumps(value: object) -> bytes:
        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    return dumps


def _sent_class(key: int) -> type:
    return _sent_classes[key]


def _require_picklable(parts: dict[str, object], has_script: bool) -> None:
    for name, part in parts.items():
        if error := refusal_of(part, has_script):
            raise TypeError(f"{name}: {brief(part)} cannot be pickled: {error}") from error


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
