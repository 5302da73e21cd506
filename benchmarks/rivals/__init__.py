"""Rivals that need an environment of their own. Each takes its turns in a process apart.

`install.sh` makes the environments. A rival that has none, and is not installed here, is skipped.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from .serving import ANSWER

ROOT = Path(__file__).parent.parent.parent
MODULES = {
    "Tianshou": "tianshou",
    "Flashbax": "flashbax",
    "TorchRL": "torchrl",
    "Reverb": "reverb",
}
# Reverb's server listens on every interface, so it gets a network with none but loopback.
_ALONE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Turn:
    """Stands for a `timeit.Timer` in a race."""

    def __init__(self, process, call):
        self._process, self._call = process, call

    def timeit(self, number):
        print(json.dumps([self._call, number]), file=self._process.stdin, flush=True)
        return answer(self._process)


def answer(process):
    """None if it has ended. Other lines are the rival's own logging."""
    lines = (line.removeprefix(ANSWER) for line in process.stdout if line.startswith(ANSWER))
    return json.loads(next(lines, "null"))


@contextlib.contextmanager
def running(modules=MODULES):
    """Yields `{call: {rival: turn}}`, and the rivals' versions."""
    turns, versions = {}, {}
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            own = ROOT / "build" / "rivals" / module / "bin" / "python"
            command = [own if own.exists() else sys.executable, "-m", f"{__name__}.with_{module}"]
            process = subprocess.Popen(
                _ALONE * (module == "reverb") + command,
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            stack.enter_context(process)  # closing its input ends it
            if not (greeting := answer(process)):
                print(f"skipping {name}; see benchmarks/rivals/install.sh", file=sys.stderr)
                continue
            versions[name], calls = greeting
            for call in calls:
                turns.setdefault(call, {})[name] = Turn(process, call)
        yield turns, versions
