"""The owner's main script: importing it in a life, and what that import cannot give.

A life runs the script up to its `if __name__ == "__main__"`, and takes its functions, classes and
globals from there. So a global generator or environment is each life's own. But a global that the
owner sets or changes later would be missing or stale, so the script is read to find those.
"""

import ast
import importlib.util
import os
import sys
import tokenize
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MAIN = ("__main__", "__mp_main__")  # its name in the owner, and as under multiprocessing in a life
importing = False
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Script:
    """With its text, so that editing the file does not change a life that starts later."""

    path: str
    module: str | None  # if it was run with -m
    source: str

    @staticmethod
    def of_this_process() -> "Script | None":
        """None for a notebook, a prompt or a pipe, and for programs that have no guard."""
        main = sys.modules["__main__"]
        path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
        if not path or os.path.basename(path) in ("__main__.py", "ipython", "ipython.py"):
            return None
        if not os.path.isfile(path) or path.endswith(".pyc"):
            return None
        with tokenize.open(path) as file:
            return Script(os.path.abspath(path), spec and spec.name, file.read())

    def compiled(self) -> types.CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)

    def run(self, code: types.CodeType) -> None:
        global importing
        main = types.ModuleType(MAIN[1])
        main.__file__ = self.path
        if self.module:
            main.__spec__ = importlib.util.find_spec(self.module)
            main.__package__ = self.module.rpartition(".")[0]
        sys.modules.update(dict.fromkeys(MAIN, main))
        importing = True
        try:
            exec(code, vars(main))
        except (Exception, SystemExit) as error:
            raise RuntimeError(
                f"importing {self.path} failed. Each worker imports your script, so its work must "
                'be under `if __name__ == "__main__":`'
            ) from error
        finally:
            importing = False


def from_script(qualified_name: str) -> object:
    found: object = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, name)
    return found


class Globals:
    """A script's global names. Where its text leaves doubt, a name counts as the owner's."""

    def __init__(self, script: Script) -> None:
        tree = ast.parse(script.source)
        self._guards = [node for node in tree.body if _is_guard(node)]
        self._statements: dict[str, list[ast.stmt]] = {}  # that make each name, on import
        for statement in tree.body:
            for name in () if statement in self._guards else _bound_by(statement):
                self._statements.setdefault(name, []).append(statement)
        self._rebound = {name for guard in self._guards for name in _bound_by(guard)}
        for node in ast.walk(tree):
            self._rebound.update(node.names if isinstance(node, ast.Global) else ())

    def is_imported(self, name: str) -> bool:
        return name in self._statements and name not in self._rebound

    def used_by(self, names: Iterable[str]) -> set[str]:
        """These, and all that their statements mention, and so on."""
        used, new = set(), set(names)
        while new:
            used.add(name := new.pop())
            for statement in self._statements[name] if self.is_imported(name) else ():
                new |= {n.id for n in ast.walk(statement) if isinstance(n, ast.Name)} - used
        return used

    def changed_outside(self, used: set[str]) -> set[tuple[str, str | None]]:
        """The names, with the attribute if any, that code which no life runs may have changed.

        That is as in `config["lr"] = ...` or `model.load_state_dict(...)`.
        """
        others = [s for name in self._statements.keys() - used for s in self._statements[name]]
        owners = [*self._guards, *(other for other in others if isinstance(other, _SCOPES))]
        return {root for code in owners for node in ast.walk(code) if (root := _changed_by(node))}


def _is_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and any(
        isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test)
    )


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _changed_by(node: ast.AST) -> tuple[str, str | None] | None:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        node = node.value.func
    elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        return None
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node.value, ast.Name):
            return node.value.id, getattr(node, "attr", None)
        node = node.value
    return None
