"""How one value is pickled for a worker: what is copied, what is shared, and what cannot be."""

import ctypes
import io
import marshal
import mmap
import sys
import types
from collections.abc import Container
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from .._values.tensors import is_tensor


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """With what cloudpickle would lose."""

    def reducer_override(self, part: Any) -> Any:
        kind = type(part)
        if kind is types.CodeType:  # with its file's name, for tracebacks and for `torch.jit`
            return marshal.loads, (marshal.dumps(part, 2),)  # later versions vary between calls
        if kind is io.TextIOWrapper and part not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")  # cloudpickle would read all of it
        if kind is np.memmap and part.mode in ("r", "r+", "w+"):
            return _reopened(part)
        if _has_only_getattr(kind):  # which pickle would ask for `__setstate__`, before any state
            return *part.__reduce_ex__(2), _set_attributes
        return super().reducer_override(part)


def _reopened(array: Any) -> Any:
    if isinstance(array.base, mmap.mmap):
        mode, order = array.mode.replace("w", "r"), "C" if array.flags.c_contiguous else "F"
        return np.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    if type(whole := array.base) is not np.memmap:
        return NotImplemented
    offset = array.ctypes.data - whole.ctypes.data
    return np.ndarray, (array.shape, array.dtype, whole, offset, array.strides)


def _has_only_getattr(kind: Any) -> bool:
    ways = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"
    return (
        hasattr(kind, "__getattr__")
        and not issubclass(kind, type | types.ModuleType)
        and all(getattr(kind, way, None) is getattr(object, way, None) for way in ways)
    )


def _set_attributes(instance: object, state: dict[str, object]) -> None:
    object.__setattr__(instance, "__dict__", state)


class TrialPickler(Pickler):
    """Pickles into nothing. It skips the values with these ids, and if asked all code."""

    def __init__(self, skipped: Container[int], skips_code: bool = False) -> None:
        super().__init__(self)
        self._skipped, self._skips_code = skipped, skips_code

    def write(self, _: object) -> None:
        pass

    def refusal_of(self, value: object) -> Exception | None:
        try:
            self.dump(value)
        except MemoryError:
            raise
        except Exception as error:
            return error
        return None

    def persistent_id(self, part: object) -> int | None:
        is_code = isinstance(part, type | types.FunctionType)
        is_skipped = id(part) in self._skipped or (is_code and self._skips_code)
        return 0 if is_skipped or is_shared_tensor(part) or is_of_multiprocessing(part) else None


def is_shared_tensor(part: Any) -> bool:
    if not is_tensor(part):
        return False
    torch = sys.modules["torch"]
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
