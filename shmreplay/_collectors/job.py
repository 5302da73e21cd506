"""`Job`: a function and its arguments, checked and pickled once for every life.

The pickle is a stream: the function and arguments; then batches of the script's globals that a life
cannot import; then None; then the generators and classes that were among all these.
"""

import ctypes
import inspect
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from .._arguments import brief
from .._shm.handle import Handle
from .script import MAIN, Globals, Script, from_script
from .seeds import generator_types

_CTYPES = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Job:
    """What is shared rather than copied is not in `pickled` but in `inherited`.

    That is multiprocessing's own objects, such as an `Event`, and tensors in shared memory. Only a
    process that is being started can be handed those.
    """

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], script: Script | None
    ) -> None:
        _require_callable(function, args)
        packer = _Packer(Globals(script) if script else None)
        packer.pack((function, tuple(args)), {"function": function} | _numbered(args))
        packer.pack_globals()
        packer.dump(None)
        packer.dump((list(packer.generators.values()), dict(packer.classes)))
        self.pickled, self.inherited = packer.file.getvalue(), list(packer.inherited.values())
        self.modules = packer.modules  # that unpickling imports
        self._kept = packer.handles, packer.classes  # open, and alive for the reports
        _sent_classes.update(packer.classes)
        # Of the buffers that it has: as a handle, or as an argument that is the name.
        self.names = {a for a in args if isinstance(a, str)} | {h.name for h in packer.handles}


class Unpacked(NamedTuple):
    function: Callable[..., object]
    args: Sequence[Any]
    generators: list[Any]
    classes: dict[int, type]  # by their ids in the owner


def unpack(pickled: bytes, inherited: list[object]) -> Unpacked:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return inherited[position]

    stream = Unpickler(io.BytesIO(pickled))
    function, args = stream.load()
    for path, value in (item for batch in iter(stream.load, None) for item in batch.items()):
        holder, _, name = path.rpartition(".")
        setattr(from_script(holder) if holder else sys.modules["__main__"], name, value)
    return Unpacked(function, args, *stream.load())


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


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what it meets on the way. Dicts are by `id`, and keep their values alive."""

    def __init__(self, script: Globals | None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._script, self._generator_types = script, generator_types()
        self._imported: set[str] = set()  # the script's names that we refer to
        self._positions: dict[int, int] = {}
        self.inherited: dict[int, object] = {}
        self.generators: dict[int, object] = {}
        self.classes: dict[int, type] = {}
        self.handles: list[Handle] = []
        self.modules: set[str] = set()

    def pack(self, value: object, parts: dict[str, object]) -> None:
        try:
            self.dump(value)
        except Exception:
            for name, part in parts.items():
                if error := self._refusal_of(part):
                    raise TypeError(f"{name}: {brief(part)} cannot be pickled: {error}") from error
            raise

    def pack_globals(self) -> None:
        """Those may lead to further functions of the script's, with globals of their own."""
        sent: dict[str, object] = {}
        while batch := {k: v for k, v in self._owners_globals().items() if k not in sent}:
            self.pack(batch, {f"the global {name!r}": value for name, value in batch.items()})
            sent |= batch

    def _owners_globals(self) -> dict[str, object]:
        if not (script := self._script):
            return {}
        values = vars(sys.modules["__main__"])
        used = {n for n in script.used_by(self._imported) if n in values and n[:2] != "__"}
        found = {name: values[name] for name in sorted(used) if not script.is_imported(name)}
        for name, attribute in script.changed_outside(used):
            if name not in used or name in found or inspect.ismodule(value := values[name]):
                continue
            if isinstance(value, type):
                if not attribute or attribute not in vars(value):
                    continue
                name, value = f"{name}.{attribute}", vars(value)[attribute]
            if not self._refusal_of(value):  # or else, as with a lock, the imported one must do
                found[name] = value
        return found

    def _refusal_of(self, value: object) -> Exception | None:
        try:
            _Packer(self._script).dump(value)
        except Exception as error:
            return error
        return None

    def persistent_id(self, part: object) -> int | None:
        if not _is_shared(part):
            return None
        self.inherited[id(part)] = part
        return self._positions.setdefault(id(part), len(self._positions))

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Handle):
            self.handles.append(part)
        elif isinstance(part, self._generator_types):
            self.generators[id(part)] = part
        elif isinstance(part, types.ModuleType):
            self.modules.add(part.__name__)
        elif getattr(part, "__module__", None) in MAIN and self._is_imported(part):
            self._imported.add(part.__qualname__.partition(".")[0])
            return from_script, (part.__qualname__,)
        reduced = super().reducer_override(part)
        if isinstance(part, type | types.FunctionType):
            if reduced is NotImplemented:
                self.modules.add(part.__module__)
            elif isinstance(part, type):
                self.classes[id(part)] = part
        return reduced

    def _is_imported(self, part: object) -> bool:
        name = getattr(part, "__qualname__", "")
        if not (self._script and self._script.is_imported(name.partition(".")[0])):
            return False
        try:
            return from_script(name) is part
        except AttributeError:
            return False


def _is_shared(part: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch and isinstance(part, torch.Tensor):
        if not (part.is_cpu and part.layout == torch.strided and part.is_shared()):
            return False
        if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
            raise TypeError(
                "a shared tensor needs torch's default sharing strategy; use SharedWeights"
            )
        return True
    if isinstance(part, _CTYPES):  # a RawValue or RawArray wraps a shared block
        part = getattr(part, "_wrapper", None)
    return str(type(part).__module__).startswith("multiprocessing.")


def _numbered(args: Sequence[object]) -> dict[str, object]:
    return {f"args[{position}]": argument for position, argument in enumerate(args)}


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
