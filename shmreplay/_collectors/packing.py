"""Pickling a job, so that its code finds the script's globals as the owner has them.

cloudpickle sends the script's functions and classes by value, with the globals that they name. In a
life these land in its own import of the script: a function gets that module's globals, and a class
takes over the imported one, which other modules may already know. A global that cannot be pickled
is left as the import made it; of a dict, a namespace or a dataclass, only that member is.
"""

import contextlib
import inspect
import io
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from .._arguments import brief
from .._shm.handle import Handle
from .pickling import Pickler, TrialPickler, is_of_multiprocessing, is_shared_tensor
from .script import MAIN
from .variables import (
    find,
    globals_of,
    homes_of,
    is_in_script,
    is_users_module,
    paths_in,
    variables_of,
)

_GLOBALS = "globals"  # stands for the script's namespace in a pickle
_log = logging.getLogger("shmreplay")


class NoSuchGlobalError(Exception):
    """One that cannot be pickled, and that the life's import does not make either."""


class _Uncopied(NamedTuple):
    path: str
    kind: str
    reason: str
    weights: dict[str, Any]  # the states of the torch modules that it is or has, by path
    settings: dict[str, object]  # its numbers and texts by path, if its class is the user's

    @staticmethod
    def of(value: object, path: str, error: Exception) -> "_Uncopied":
        own = getattr(value, "__dict__", {}) if is_users_module(type(value).__module__) else {}
        parts = {path: value} | {f"{path}.{name}": part for name, part in own.items()}
        module = sys.modules["torch"].nn.Module if "torch" in sys.modules else ()
        return _Uncopied(
            path,
            type(value).__qualname__,
            brief(str(error)),
            {its: part.state_dict() for its, part in parts.items() if isinstance(part, module)},
            {its: part for its, part in parts.items() if type(part) in (bool, int, float, str)},
        )

    def imported(self) -> object:
        """Its settings stay the import's, since they may be a port or an address."""
        if type(own := find(MAIN[0], self.path)).__qualname__ != self.kind:
            raise NoSuchGlobalError(
                f"the global {self.path!r} cannot be pickled ({self.reason}), and importing the "
                f"script does not make such a {self.kind}; make it in the worker's function"
            )
        while self.weights:
            path, state = self.weights.popitem()
            find(MAIN[0], path).load_state_dict(state)
        if differing := [path for path, v in self.settings.items() if find(MAIN[0], path) != v]:
            _log.warning(
                "this worker has %r from its own import, since it cannot be pickled (%s); so these "
                "are not the owner's: %s",
                *(self.path, self.reason, ", ".join(differing)),
            )
        self.settings.clear()
        return own


class Packer(Pickler):
    """Notes what it meets on the way. Dicts are by `id`."""

    def __init__(self, has_script: bool) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._variables = variables_of(MAIN[0]) if has_script else {}
        self._paths = {id(value): path for path, value in self._variables.items()}
        self._namespace: dict[str, object] = {}
        if has_script:
            self.globals_ref[id(globals_of(MAIN[0]))] = self._namespace
        self._behind: list[object] = []  # code that only a life's own objects lead to
        self._definitions: dict[str, object] = {}
        self._positions: dict[int, int] = {}
        self.met: set[int] = set()  # the values of the script's variables that it has dealt with
        self.uncopied: dict[int, _Uncopied] = {}
        self.inherited: list[object] = []
        self.classes: dict[int, type] = {}
        self.handles: list[Handle] = []
        self.modules: set[str] = set()  # that unpickling imports

    def finish(self) -> None:
        while self._behind:
            if not self._refusal_of(code := self._behind.pop()):
                self.dump(code)
        self.dump(None)
        self.dump((dict(self._definitions), dict(self.classes)))

    def share(self, part: object) -> int:
        """Its position in `inherited`."""
        if id(part) not in self._positions:
            self._positions[id(part)] = len(self.inherited)
            self.inherited.append(part)
            self.modules |= homes_of([type(part)])
        return self._positions[id(part)]

    def persistent_id(self, part: object) -> object:
        if part is self._namespace:
            return _GLOBALS
        if is_shared_tensor(part) or is_of_multiprocessing(part):
            return self.share(part)
        if id(part) in self._paths and id(part) not in self.met:
            self._meet(part, self._paths[id(part)])
        return self.uncopied.get(id(part))

    def _refusal_of(self, value: object) -> Exception | None:
        """The other variables in it are tried on their own."""
        return TrialPickler(self._paths.keys() - {id(value)}).refusal_of(value)

    def _meet(self, value: Any, path: str) -> None:
        self.met.add(id(value))
        if (error := self._refusal_of(value)) and (members := paths_in(path, value)):
            self._paths = {id(member): its for its, member in members.items()} | self._paths
            error = self._refusal_of(value)  # so a config loses only what cannot be pickled
        if error:
            self.uncopied[id(value)] = _Uncopied.of(value, path, error)
            self._behind += [type(value)] if is_in_script(type(value)) else []
        elif (gym := sys.modules.get("gymnasium")) and isinstance(value, gym.Env):
            self._paths.setdefault(id(value.unwrapped), f"{path}.unwrapped")
        if callable(value) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
            self._behind += [inner] if getattr(inner, "__module__", None) in MAIN else []

    def reducer_override(self, part: Any) -> Any:
        self.modules |= homes_of([part])
        if isinstance(part, Handle):
            self.handles.append(part)
        if id(part) in self._paths and _pickles_only_arguments(part):
            return _imported_or_rebuilt, (self._paths[id(part)], type(part), part.__getstate__())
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


@contextlib.contextmanager
def script_by_value() -> Iterator[None]:
    """cloudpickle does that for `__main__`, but a spawned process's script has another name."""
    main = sys.modules[MAIN[0]]
    with contextlib.ExitStack() as undo:
        if main.__name__ == MAIN[1]:
            cloudpickle.register_pickle_by_value(main)
            undo.callback(cloudpickle.unregister_pickle_by_value, main)
        yield


def _imported_or_made(
    path: str, bases: tuple[type, ...], make: Callable[..., type], arguments: tuple[Any, ...]
) -> type:
    imported = find(MAIN[0], path)
    if isinstance(imported, type) and is_in_script(imported) and imported.__bases__ == bases:
        return imported
    return make(*arguments)


def _pickles_only_arguments(part: object) -> bool:
    """As MuJoCo's and Atari's environments do, which so lose whatever was set afterwards."""
    gym = sys.modules.get("gymnasium")
    return gym is not None and isinstance(part, gym.utils.EzPickle)


def _imported_or_rebuilt(path: str, kind: Any, arguments: object) -> object:
    env, pickled = find(MAIN[0], path), cloudpickle.dumps(arguments)
    if type(env) is not kind or cloudpickle.dumps(env.__getstate__()) != pickled:
        (env := kind.__new__(kind)).__setstate__(arguments)
    return env


class Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, inherited: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._inherited = inherited

    def finish(self) -> dict[int, type]:
        """Returns the classes that came by value, by their ids in the owner."""
        while self.load() is not None:
            pass
        definitions, classes = self.load()
        globals_of(MAIN[0]).update(definitions)
        return dict(classes)

    def persistent_load(self, key: Any) -> object:
        if isinstance(key, _Uncopied):
            return key.imported()
        return globals_of(MAIN[0]) if key == _GLOBALS else self._inherited[key]


def refusal_of(value: object, has_script: bool) -> Exception | None:
    """Why it cannot be pickled, leaving aside the globals that the script's code names."""
    variables = variables_of(MAIN[0]).values() if has_script else ()
    direct = TrialPickler((), skips_code=has_script).refusal_of(value)
    return direct or TrialPickler({id(each) for each in variables}).refusal_of(value)
