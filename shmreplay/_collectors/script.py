"""The owner's main script, which each life runs up to its `if __name__ == "__main__"`.

That import gives the life what the script does to other modules, such as registering an
environment, and the globals that cannot be copied. The others are then replaced by the owner's.
"""

import importlib.util
import os
import sys
import tokenize
import types
from dataclasses import dataclass

MAIN = ("__main__", "__mp_main__")  # its name in the owner, and as under multiprocessing in a life
importing = False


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
        except ImportError:
            raise
        except (Exception, SystemExit) as error:
            raise RuntimeError(
                f"importing {self.path} failed. Each worker imports your script, so its work must "
                'be under `if __name__ == "__main__":`'
            ) from error
        finally:
            importing = False
