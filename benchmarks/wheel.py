"""The core as zig compiles it for a wheel, beside the same code as this machine's compiler does."""

import contextlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from .measure import Row, race
from .rivals import ROOT, Turn, answer
from .rivals.serving import ERRORS, serve
from .workloads import IMAGE, VECTOR, vector_episodes


def wheel():
    """A wheel, beside a build from source (µs a call)"""
    with tempfile.TemporaryDirectory() as folder:
        version = f"3.{sys.version_info.minor}"
        subprocess.run([ROOT / ".ci" / "wheels", folder, version], check=True, capture_output=True)
        zipfile.ZipFile(next(Path(folder).glob("shmreplay*.whl"))).extractall(folder)
        yield from side_by_side({"the wheel": folder, "from source": ROOT})


def side_by_side(packages):
    """Each is a folder that has a `shmreplay`, and takes its turns in a process of its own."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, folder in packages.items():
            env = os.environ | {"PYTHONPATH": f"{folder}:{ROOT}", "PYTHONSAFEPATH": "1"}
            command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
            process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
            processes[name] = stack.enter_context(process)
            _, calls = answer(process)
        for call in calls:
            turns = {name: Turn(process, call) for name, process in processes.items()}
            ours, other = (times := race(turns, rounds=25)).values()
            yield Row(call, times).note(f"{ours / other:.2f} of that from source")


def _calls():
    rows, images = VECTOR.ours(alpha=0.6), IMAGE.ours()
    uniform, steps = VECTOR.ours(), vector_episodes(1_000_000, 200)
    row, many, selection = VECTOR.row().values(), VECTOR.rows(64), steps.select(balance="episode")
    doubles = [value.astype(float) for value in many.values()]
    return {
        "Prioritized add": lambda: rows.add(*row),
        "extend of 64": lambda: rows.extend(**many),
        "The same, from float64": lambda: rows.extend(*doubles),
        "sample(256) + update": lambda: rows.update_priorities(rows.sample(256).ids, ERRORS),
        "Uniform sample(256)": lambda: uniform.sample(256),
        "Image sample(32)": lambda: images.sample(32),
        "sample(256, n_step=3)": lambda: steps.sample(256, n_step=3),
        "sample(32, length=64)": lambda: steps.sample(32, length=64),
        "A selection's sample(256, n_step=3)": lambda: selection.sample(256, n_step=3),
        "ids()": steps.ids,
    }


if __name__ == "__main__":
    serve("shmreplay", _calls())
