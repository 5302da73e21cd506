"""What a life must do before it imports the owner's main module, which can take seconds.

Until it has its own process group, a Ctrl-C gives a traceback there. And libraries size their
thread pools from the environment as they load. multiprocessing has no hook this early, but it does
unpickle the process's name. So the name carries the code.
"""

import operator
import os
import sys
from typing import Any, Self

_CODE = """
import gc, os, sys
os.setpgid(0, 0)
gc.freeze()  # a collection would copy every page of objects that came through a fork
os.environ.clear()
os.environ.update(environment)
if piped_script:  # there is no file to import, so tell multiprocessing that it has done so
    sys.modules["__main__"].__file__ = piped_script
"""
_THREAD_COUNTS = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")


class Prelude:
    """Runs when it is unpickled. It has our environment of now, which a fork server's is not."""

    def __init__(self, threads: int | None) -> None:
        from multiprocessing.process import ORIGINAL_DIR  # type: ignore[attr-defined]

        caps = {f"{library}_NUM_THREADS": str(threads) for library in _THREAD_COUNTS if threads}
        is_piped = getattr(sys.modules["__main__"], "__file__", None) == "<stdin>"
        self._names = {
            "environment": {**os.environ, **caps},
            "piped_script": is_piped and os.path.join(ORIGINAL_DIR, "<stdin>"),
        }

    def run(self) -> None:
        exec(_CODE, dict(self._names))

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_CODE, self._names)


class NameWithPrelude(str):
    """Unpickles as the plain name."""

    prelude: Prelude

    def __new__(cls, name: str, prelude: Prelude) -> Self:
        self = super().__new__(cls, name)
        self.prelude = prelude
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((str(self), self.prelude), 0)
