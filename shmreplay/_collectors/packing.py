"""Pickling a job, so that its code finds the script's globals as the owner has them.

cloudpickle sends the script's functions and classes by value, with the globals that they name. In a
life these land in its own import of the script: a function gets that module's globals, and a class
takes over the imported one, which other modules may already know. A global that cannot be pickled
is left as the import made it.
"""

import ctypes
import inspect
import io
import pickle
import sys
import types
from collections.abc import Callable, Container
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle

from .._arguments import brief
from .._shm.handle import Handle
from .script import MAIN, find, is_in_script, variables_of

_GLOBALS = "globals"  # stands for the script's namespace in a pickle


class NoSuchGlobalError(Exception):
    """One that cannot be pickled, and that the life's import does not make either."""


class _Uncopied(NamedTuple):
    path: str
    kind: str
    reason: str


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what it meets on the way. Dicts are by `id`."""

    def __init__(self, has_script: bool) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._variables = variables_of(MAIN[0]) if has_script else {}
        self._paths = {id(value): path for path, value in self._variables.items()}
        self._namespace: dict[str, object] = {}
        if has_script:
            self.globals_ref[id(vars(sys.modules[MAIN[0]]))] = self._namespace
        self._behind: list[object] = []  # code that only a life's own objects lead to
        self._definitions: dict[str, object] = {}
        self._positions: dict[int, int] = {}
        self.met: set[int] = set()  # the values of the script's variables that it has dealt with
        self.uncopied: dict[int, _Uncopied] = {}
        self.inherited: list[object] = []
        self.classes: dict[int, type] = {}
        self.handles: list[Handle] = []

    def finish(self) -> None:
        while self._behind:
            if not _Trial(self._paths).refusal_of(code := self._behind.pop()):
                self.dump(code)
        self.dump(None)
        self.dump((dict(self._definitions), dict(self.classes)))

    def share(self, part: object) -> int:
        """Its position in `inherited`."""
        if id(part) not in self._positions:
            self._positions[id(part)] = len(self.inherited)
            self.inherited.append(part)
        return self._positions[id(part)]

    def persistent_id(self, part: object) -> object:
        if part is self._namespace:
            return _GLOBALS
        if is_shared_tensor(part) or is_of_multiprocessing(part):
            return self.share(part)
        if id(part) in self._paths and id(part) not in self.met:
            self._meet(part)
        return self.uncopied.get(id(part))

    def _meet(self, value: object) -> None:
        self.met.add(id(value))
        if error := _Trial(self._paths.keys() - {id(value)}).refusal_of(value):
            kind, path = type(value), self._paths[id(value)]
            self.uncopied[id(value)] = _Uncopied(path, kind.__qualname__, brief(str(error)))
            self._behind += [kind] if is_in_script(kind) else []
        if callable(value) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
            self._behind += [inner] if getattr(inner, "__module__", None) in MAIN else []

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Handle):
            self.handles.append(part)
        if (reduced := super().reducer_override(part)) is NotImplemented:
            return reduced
        if isinstance(part, type):
            self.classes[id(part)] = part
        if not (self._variables and is_in_script(part)):
            return reduced
        if "." not in (path := part.__qualname__):
            self._definitions[path] = part
        if not isinstance(part, type):
            return reduced
        return _imported_or_made, (path, part.__bases__, *reduced[:2]), *reduced[2:]


def _imported_or_made(
    path: str, bases: tuple[type, ...], make: Callable[..., type], arguments: tuple[Any, ...]
) -> type:
    imported = find(MAIN[0], path)
    if isinstance(imported, type) and is_in_script(imported) and imported.__bases__ == bases:
        return imported
    return make(*arguments)


class Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, inherited: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._inherited = inherited

    def finish(self) -> dict[int, type]:
        """Returns the classes that came by value, by their ids in the owner."""
        while self.load() is not None:
            pass
        definitions, classes = self.load()
        vars(sys.modules[MAIN[0]]).update(definitions)
        return dict(classes)

    def persistent_load(self, key: Any) -> object:
        if isinstance(key, int):
            return self._inherited[key]
        if key == _GLOBALS:
            return vars(sys.modules[MAIN[0]])
        if type(own := find(MAIN[0], key.path)).__qualname__ != key.kind:
            raise NoSuchGlobalError(
                f"the global {key.path!r} cannot be pickled ({key.reason}), and importing the "
                f"script does not make such a {key.kind}; make it in the worker's function"
            )
        return own


class _Trial(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles into nothing. It skips the values with these ids, which are tried on their own."""

    def __init__(self, skipped: Container[int], skips_code: bool = False) -> None:
        super().__init__(self)
        self._skipped, self._skips_code = skipped, skips_code

    def write(self, _: object) -> None:
        pass

    def refusal_of(self, value: object) -> Exception | None:
        try:
            self.dump(value)
        except Exception as error:
            return error
        return None

    def persistent_id(self, part: object) -> int | None:
        is_code = isinstance(part, type | types.FunctionType)
        is_skipped = id(part) in self._skipped or (is_code and self._skips_code)
        return 0 if is_skipped or is_shared_tensor(part) or is_of_multiprocessing(part) else None


def refusal_of(value: object, has_script: bool) -> Exception | None:
    """Why it cannot be pickled, leaving aside the globals that the script's code names."""
    variables = variables_of(MAIN[0]).values() if has_script else ()
    direct = _Trial((), skips_code=has_script).refusal_of(value)
    return direct or _Trial({id(each) for each in variables}).refusal_of(value)


def is_shared_tensor(part: Any) -> bool:
    if not ((torch := sys.modules.get("torch")) and isinstance(part, torch.Tensor)):
        return False
    if not (part.is_cpu and part.layout == torch.strided and part.is_shared()):
        return False
    if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        raise TypeError("a shared tensor needs torch's default sharing strategy; use SharedWeights")
    return True


def is_of_multiprocessing(part: Any) -> bool:
    if isinstance(part, ctypes._SimpleCData | ctypes.Array | ctypes.Structure):
        # A `RawValue` or `RawArray` lies in memory that it does not own, and registers its type.
        return not part._b_needsfree_ and type(part) in ForkingPickler(io.BytesIO()).dispatch_table
    return str(type(part).__module__).startswith("multiprocessing.")
