"""Checks on options, and the wording that their errors share."""

import difflib
import math
import numbers
import operator
import os
import reprlib
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

FilePath = str | os.PathLike[str]

MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_OTHER_SUFFIXES = ".npz .npy .pkl .pickle .pt .pth .safetensors .zip .gz .json .csv .parquet"
_KNOWN_SUFFIXES = {*HDF5_SUFFIXES, *_OTHER_SUFFIXES.split()}
_WITHIN = ("shmreplay", "contextlib")

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlevel = 3


def printable(value: object) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def brief(value: object) -> str:
    """A repr that is fit for a message, however large the value."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return _SHORT.repr(value)


def integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    """`value` as an int within bounds. Whole floats pass, since people write 1e6."""
    if type(value) is not int:
        if isinstance(value, float | np.floating) and math.isfinite(value) and value == int(value):
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name}: expected a whole number, got {brief(value)}")
        value = operator.index(value)
    if not least <= value <= most:
        raise ValueError(f"{name}: expected {least} to {most:,}, got {brief(value)}")
    return int(value)


def real(name: str, value: Any, least: float, most: float = 1e300) -> float:
    # `float` is named first because asking an abstract class is slow.
    is_real = isinstance(value, (float, numbers.Real)) and not isinstance(value, bool)
    if not is_real:
        raise TypeError(f"{name}: expected a number, got {brief(value)}")
    if not least <= value <= most:
        bounds = f"{least:g} to {most:g}" if most < 1e300 else f"a finite number >= {least:g}"
        raise ValueError(f"{name}: expected {bounds}, got {brief(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name}: expected True or False, got {brief(value)}")
    return bool(value)


def file_path(name: str, value: Any) -> str:
    """An absolute path with `~` and links resolved, which a change of directory leaves alone."""
    if not isinstance(value, str | bytes | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name}: expected a file's path, got {brief(value)}")
    return os.path.realpath(os.path.expanduser(os.fsdecode(value)))


def warn_of_suffix(path: str, content: str, fitting: tuple[str, ...] = ()) -> None:
    """If the name promises some other well-known format."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _KNOWN_SUFFIXES and suffix not in fitting:
        advice = f"name it {fitting[0]}" if fitting else "choose another suffix"
        warn_the_caller(f"{path!r} will hold {content}, not {suffix} data; {advice}")


def warn_the_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning at the line that called this library."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _WITHIN:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def require_memory(name: str, count: int, bytes_each: int) -> None:
    """Refuses what could never fit, before any of it is touched."""
    if count * bytes_each > MEMORY_BYTES:
        raise ValueError(
            f"{name}: {brief(count)} would take more than this machine's memory, "
            f"{byte_size(MEMORY_BYTES)}; expected at most {MEMORY_BYTES // bytes_each:,}"
        )


def suggestion(unknown: object, known: Iterable[object]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = [str(name) for name in known]
    nearest = difflib.get_close_matches(str(unknown)[:256], names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    if not names:
        return "there are none"
    listed = ", ".join(map(repr, names[:20]))
    return f"expected {listed}, ..." if len(names) > 20 else f"expected {listed}"


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
