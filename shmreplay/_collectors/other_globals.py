"""`OtherGlobals`: the variables that a job's own pickle does not lead to.

Code can run without being named, as an environment does that the script has registered. And the
user's other modules, those beside the script, are imported rather than pickled. So their variables
are pickled one by one, and replace those that a life's import has made otherwise.
"""

import dis
import enum
import functools
import gc
import io
import math
import os
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle
import wrapt

from .packing import Packer, Unpacker, is_of_multiprocessing, is_shared_tensor
from .script import MAIN, Script, find, is_in_script, variables_of

# Of a script's global that the job does not name. A larger one is the learner's model or data.
MAX_UNNAMED_BYTES = 16 << 20


class _TooLargeError(Exception):
    pass


@dataclass
class OtherGlobals:
    pickles: list[bytes | None] = field(default_factory=list)  # None for one that is too large
    places: dict[str, dict[str, int]] = field(default_factory=dict)  # by module and path
    aliases: dict[str, tuple[str, str]] = field(default_factory=dict)  # the script's, of a module's

    def __post_init__(self) -> None:
        self._installed: dict[int, object] = {}  # in a life, by position in `pickles`
        self._left_out: set[str] = set()

    @classmethod
    def of(cls, script: Script | None, job: Packer) -> Self:
        self, positions, homes = cls(), dict[int, int](), dict[int, tuple[str, str]]()

        def add(module: str, path: str, value: object, limit: float) -> bool:
            if id(value) not in positions:
                try:
                    self.pickles.append(_pickled(value, job.share, limit))
                except _TooLargeError:
                    self.pickles.append(None)
                except Exception:
                    return False  # so the imported one stays
                positions[id(value)] = len(self.pickles) - 1
            self.places.setdefault(module, {})[path] = positions[id(value)]
            return True

        for module in _modules_beside(script):
            for path, value in _data_of(module):
                if "._" not in f".{path}" and add(module, path, value, math.inf):
                    homes[id(value)] = module, path
        named = _named_by_functions() if script else set()
        for path, value in _data_of(MAIN[0]) if script else ():
            if id(value) in homes and not isinstance(value, _CONSTANTS):
                self.aliases[path] = homes[id(value)]
            is_sent = id(value) in job.met and not isinstance(value, _CONSTANTS)
            if ("." in path or path in named) and not is_sent:
                add(MAIN[0], path, value, MAX_UNNAMED_BYTES)
        return self

    def install(self, inherited: list[object]) -> None:
        """In a life. A module that it has not imported yet gets its values when it does."""
        for name in self.places:
            hook = functools.partial(self._install_in, name, inherited)
            wrapt.register_post_import_hook(hook, name)

    def after_later_imports(self, call: Callable[[types.ModuleType], object]) -> None:
        for name in self.places.keys() - sys.modules.keys():
            wrapt.register_post_import_hook(call, name)

    def _install_in(self, module: str, inherited: list[object], _: object) -> None:
        imported = variables_of(sys.modules[module].__name__)
        for path, position in self.places[module].items():
            if path not in imported and module == MAIN[0] and "." not in path:
                self._left_out.add(path)
                continue
            parent, _, name = path.rpartition(".")
            if (holder := find(module, parent) if parent else sys.modules[module]) is None:
                continue
            try:
                setattr(holder, name, self._owners(position, imported.get(path), inherited))
            except Exception:  # a NameError for whoever needs it is better than a stale value
                self._left_out.add(name)
                if path in imported:
                    delattr(holder, name)

    def _owners(self, position: int, imported: object, inherited: list[object]) -> object:
        """An imported value that is equal stays, since other objects may refer to it."""
        if position not in self._installed:
            if (pickled := self.pickles[position]) is None:
                raise _TooLargeError
            try:
                is_equal = _pickled(imported, lambda _: -1, len(pickled)) == pickled
            except Exception:
                is_equal = False
            self._installed[position] = (
                imported if is_equal else Unpacker(pickled, inherited).load()
            )
        return self._installed[position]

    def restore_aliases(self) -> None:
        """After `from config import SETTINGS`, the two names must still be one object."""
        main = vars(sys.modules[MAIN[0]])
        for name, (module, path) in self.aliases.items():
            if name in main and module in sys.modules and (value := find(module, path)) is not None:
                main[name] = value

    def explain(self, error: BaseException) -> None:
        if isinstance(error, NameError | AttributeError) and error.name in self._left_out:
            error.add_note(
                f"The owner's {error.name!r} was not copied to this worker. Name it in the "
                "worker's function, or pass it in args"
            )


_CONSTANTS = int, float, str, bytes, type(None)  # whose identity means nothing


class _OnePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The script's functions and classes go by name. It gives up beyond `limit` bytes."""

    def __init__(self, share: Callable[[object], int], limit: float) -> None:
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
        if (torch := sys.modules.get("torch")) and isinstance(part, torch.Tensor):
            self._require_room(part.numel() * part.element_size())  # before torch copies it
        return None

    def reducer_override(self, part: Any) -> Any:
        if is_in_script(part):
            return find, (MAIN[0], part.__qualname__)
        return super().reducer_override(part)


def _pickled(value: object, share: Callable[[object], int], limit: float) -> bytes:
    (pickler := _OnePickler(share, limit)).dump(value)
    return pickler.file.getvalue()


def _data_of(module: str) -> Iterator[tuple[str, object]]:
    """Its variables, without its modules, its own definitions and their methods and members."""
    for path, value in variables_of(module).items():
        kind, (parent, _, name) = type(value), path.rpartition(".")
        if parent:
            is_code = hasattr(kind, "__get__") or isinstance(find(module, parent), enum.EnumType)
            is_code = is_code or name.startswith("_")
        else:
            is_code = issubclass(kind, types.ModuleType)
        if not is_code and not (callable(value) and getattr(value, "__name__", None) == name):
            yield path, value


def _modules_beside(script: Script | None) -> list[str]:
    """Those that were imported from the script's folder or the working directory."""
    folders = {os.getcwd(), *([os.path.dirname(os.path.realpath(script.path))] if script else [])}
    found = []
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if type(module) is types.ModuleType and package not in (*MAIN, "shmreplay"):
            path = vars(module).get("__file__") or ""
            homes = tuple(os.path.join(f, package + end) for f in folders for end in (".py", "/"))
            if module.__name__ == name and os.path.abspath(path).startswith(homes):
                found.append(name)
    return found


def _named_by_functions() -> set[str]:
    """The globals that any of the script's functions name."""
    namespace, names = vars(sys.modules[MAIN[0]]), set()
    functions = [f for f in gc.get_referrers(namespace) if type(f) is types.FunctionType]
    codes = [function.__code__ for function in functions if function.__globals__ is namespace]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names |= {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return names
