"""`OtherGlobals`: the variables that a job's own pickle does not lead to.

Code can run without being named, as an environment does that the script has registered. And the
user's other modules are imported rather than pickled. So their variables are pickled one by one,
and replace those that a life's import has made otherwise.
"""

import contextlib
import dis
import enum
import functools
import gc
import io
import logging
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import wrapt

from .._values.tensors import is_tensor
from .packing import Packer, Unpacker
from .pickling import Pickler, is_of_multiprocessing, is_shared_tensor
from .script import MAIN, Script
from .variables import (
    find,
    globals_of,
    is_in_script,
    is_users_module,
    members_of,
    paths_in,
    variables_of,
)

# Of a script's global that the job does not name. A larger one is the learner's model or data.
MAX_UNNAMED_BYTES = 16 << 20
MAX_MODULE_BYTES = 256 << 20  # of another module's global
_CONSTANTS = int, float, str, bytes, type(None)  # whose identity means nothing
_log = logging.getLogger("shmreplay")


class _TooLargeError(Exception):
    pass


class OtherGlobals:
    def __init__(self) -> None:
        self._pickles: list[bytes | None] = []  # None for one that is too large
        self._places: dict[str, dict[str, int]] = {}  # positions in those, by module and path
        self._aliases: dict[str, tuple[str, str]] = {}  # the script's names for modules' values
        self._installed: dict[int, object] = {}  # in a life, by position
        self._left_out: set[str] = set()

    @classmethod
    def of(cls, script: Script | None, job: Packer) -> Self:
        self, positions, homes = cls(), dict[int, int | None](), dict[int, tuple[str, str]]()

        def add(module: str, path: str, value: object, limit: int) -> None:
            """What cannot be pickled gets no place, so the imported one stays."""
            if id(value) not in positions:
                positions[id(value)] = self._keep(value, job.share, limit)
                members = paths_in(path, value) if positions[id(value)] is None else {}
                for inner, member in members.items():
                    add(module, inner, member, limit)
            if (position := positions[id(value)]) is not None:
                self._places.setdefault(module, {})[path] = position
                is_copied = self._pickles[position] is not None
                if is_copied and module != MAIN[0] and not isinstance(value, _CONSTANTS):
                    homes[id(value)] = module, path

        others = [name for name in list(sys.modules) if name not in MAIN]
        for module in filter(is_users_module, others):
            for path, value in _data_of(module):
                add(module, path, value, MAX_MODULE_BYTES)
        named = _named_by_functions() if script else set()
        for path, value in _data_of(MAIN[0]) if script else ():
            if id(value) in homes:
                self._aliases[path] = homes[id(value)]
            is_sent = id(value) in job.met and not isinstance(value, _CONSTANTS)
            if ("." in path or path in named) and not is_sent:
                add(MAIN[0], path, value, MAX_UNNAMED_BYTES)
        return self

    def _keep(self, value: object, share: Callable[[object], int], limit: int) -> int | None:
        try:
            self._pickles.append(_pickled(value, share, limit))
        except (_TooLargeError, MemoryError):
            self._pickles.append(None)
        except Exception:
            return None
        return len(self._pickles) - 1

    def install(self, inherited: list[object]) -> None:
        """In a life. A module that it has not imported yet gets its values when it does."""
        for name in self._places:
            hook = functools.partial(self._install_in, name, inherited)
            wrapt.register_post_import_hook(hook, name)

    def after_later_imports(self, call: Callable[[types.ModuleType], object]) -> None:
        for name in self._places.keys() - sys.modules.keys():
            wrapt.register_post_import_hook(call, name)

    def _install_in(self, module: str, inherited: list[object], _: object) -> None:
        for path, position in self._places[module].items():
            parent, _, name = path.rpartition(".")
            holder = find(module, parent)
            if holder is None or (module == MAIN[0] and not parent and name not in holder):
                self._left_out.add(name)  # the import lacks it, so it cannot be stale
                continue
            if module != MAIN[0] and self._pickles[position] is None:
                _log.warning("%s.%s is too large to copy, so it is this worker's own", module, path)
                continue
            members = members_of(holder)
            try:
                value = self._owners(position, find(module, path), inherited)
                setattr(holder, name, value) if members is None else members.update({name: value})
            except Exception:  # an error for whoever needs it is better than a stale value
                self._left_out.add(name)
                with contextlib.suppress(AttributeError, TypeError):
                    delattr(holder, name) if members is None else members.pop(name, None)

    def _owners(self, position: int, imported: object, inherited: list[object]) -> object:
        """Others may refer to the imported value. So it stays if it is equal, or can be made so."""
        if position in self._installed:
            return self._installed[position]
        if (pickled := self._pickles[position]) is None:
            raise _TooLargeError
        value = imported
        if not _is_pickled_as(imported, pickled):
            value = Unpacker(pickled, inherited).load()
            ours, theirs = members_of(imported), members_of(value)
            is_free = not any(imported is other for other in self._installed.values())
            if ours is not None and theirs and type(value) is type(imported) and is_free:
                ours.clear()
                ours.update(theirs)
                value = imported
        self._installed[position] = value
        return value

    def restore_aliases(self) -> None:
        """After `from config import SETTINGS`, the two names must still be one object."""
        main = globals_of(MAIN[0])
        for name, (module, path) in self._aliases.items():
            if name in main and module in sys.modules and (value := find(module, path)) is not None:
                main[name] = value

    def explain(self, error: BaseException) -> None:
        if isinstance(error, NameError | AttributeError) and error.name in self._left_out:
            error.add_note(
                f"The owner's {error.name!r} was not copied to this worker. Name it in the "
                "worker's function, or pass it in args"
            )


class _OnePickler(Pickler):
    """The script's functions and classes go by name. It gives up beyond `limit` bytes."""

    def __init__(self, share: Callable[[object], int], limit: int) -> None:
        self.file, self._share, self._limit = io.BytesIO(), share, limit
        super().__init__(self)

    def _require_room(self, size: int) -> None:
        if self.file.tell() + size > self._limit:
            raise _TooLargeError

    def write(self, data: Any) -> None:
        self._require_room(memoryview(data).nbytes)
        self.file.write(data)

    def persistent_id(self, part: Any) -> int | None:
        if is_of_multiprocessing(part):
            raise TypeError("only what the job names is handed over")
        if is_shared_tensor(part):
            return self._share(part)
        if is_tensor(part) or type(part) is np.ndarray:  # before its library copies it
            self._require_room(math.prod(part.shape) * part.itemsize)
        return None

    def reducer_override(self, part: Any) -> Any:
        if is_in_script(part):
            return find, (MAIN[0], part.__qualname__)
        return super().reducer_override(part)


def _pickled(value: object, share: Callable[[object], int], limit: int) -> bytes:
    (pickler := _OnePickler(share, limit)).dump(value)
    return pickler.file.getvalue()


def _is_pickled_as(value: object, pickled: bytes) -> bool:
    try:
        return _pickled(value, lambda _: -1, len(pickled)) == pickled
    except Exception:
        return False


def _data_of(module: str) -> Iterator[tuple[str, object]]:
    """Its variables, without its modules, its own definitions and their methods and members."""
    for path, value in variables_of(module).items():
        kind, (parent, _, name) = type(value), path.rpartition(".")
        if parent:
            is_code = hasattr(kind, "__get__") or isinstance(find(module, parent), enum.EnumType)
        else:
            is_code = issubclass(kind, types.ModuleType)
        if not is_code and not (callable(value) and getattr(value, "__name__", None) == name):
            yield path, value


def _named_by_functions() -> set[str]:
    """The globals that any of the script's functions name, or could look up."""
    namespace, names = globals_of(MAIN[0]), set()
    functions = [f for f in gc.get_referrers(namespace) if type(f) is types.FunctionType]
    codes = [function.__code__ for function in functions if function.__globals__ is namespace]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names |= {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return set(namespace) if names & {"globals", "eval", "exec"} else names
