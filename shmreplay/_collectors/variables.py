"""A module's variables by path: its globals, and with dots what lies in its classes and configs."""

import argparse
import dataclasses
import os
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from .script import MAIN

_CONFIGS = argparse.Namespace, types.SimpleNamespace
is_library = re.compile(
    f"/(site|dist)-packages/|^{re.escape(os.path.dirname(os.__file__))}/"
).search
_NEVER_THE_USERS = "shmreplay", "torch"  # though they may run from a checkout


def is_users_module(name: str) -> bool:
    """The script, or a Python file that is neither installed nor of the standard library."""
    module = sys.modules.get(name)
    if type(module) is not types.ModuleType or name.partition(".")[0] in _NEVER_THE_USERS:
        return False
    path = vars(module).get("__file__") or ""
    is_own_file = path.endswith(".py") and module.__name__ == name and not is_library(path)
    return name in MAIN or is_own_file


def globals_of(module: str) -> dict[str, Any]:
    """Where multiprocessing has spawned us, `__main__` is only a copy of the script's globals."""
    own = vars(sys.modules[module])
    for value in list(own.values()) if module in MAIN else ():
        if type(value) is types.FunctionType and value.__globals__.get("__name__") == MAIN[1]:
            return value.__globals__
    return own


def homes_of(values: Iterable[object]) -> set[str]:
    """The names of the modules among these, and of those that define the classes and functions."""
    names = []
    for value in values:
        if issubclass(type(value), types.ModuleType):
            names.append(namespace_of(value).get("__name__"))
        elif issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
            names.append(getattr(value, "__module__", None))
    return {name for name in names if isinstance(name, str)}


def namespace_of(module: object) -> dict[str, object]:
    """Without waking a lazy module. Anything but a module has none."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def variables_of(module: str) -> dict[str, object]:
    """Its globals, and the attributes of the classes that it defines."""
    found = list(globals_of(module).items())
    for path, value in found:
        is_class = issubclass(type(value), type) and value.__qualname__ == path
        if is_class and value.__module__ in (MAIN if module in MAIN else (module,)):
            found += [(f"{path}.{name}", part) for name, part in vars(value).items()]
    return {path: value for path, value in found if not path.endswith("__")}


def members_of(value: Any) -> dict[Any, object] | None:
    """Of a dict, a namespace or a dataclass, which are no more than their members."""
    if isinstance(value, dict):
        return value
    is_config = isinstance(value, _CONFIGS) or dataclasses.is_dataclass(type(value))
    return getattr(value, "__dict__", None) if is_config else None


def paths_in(path: str, value: object) -> dict[str, object]:
    members = members_of(value) or {}
    return {f"{path}.{k}": v for k, v in members.items() if isinstance(k, str) and "." not in k}


def find(module: str, path: str) -> Any:
    """None if there is no such variable."""
    found: Any = globals_of(module)
    for name in path.split(".") if path else ():
        found = found.get(name) if isinstance(found, dict) else getattr(found, name, None)
    return found


def is_in_script(definition: Any) -> bool:
    """Whether it is a function or class that the script has under its own name."""
    return (
        issubclass(type(definition), type | types.FunctionType)
        and definition.__module__ in MAIN
        and find(MAIN[0], definition.__qualname__) is definition
    )
