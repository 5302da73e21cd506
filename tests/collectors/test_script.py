"""What a worker has of its owner's script: its own import, and what only the owner can know."""

import ast
import subprocess
import sys

import pytest
from support import PATIENCE, slow

HEAD = """
import dataclasses, os, sys, threading
import numpy as np
from shmreplay import Collectors

def run(function, count=1, **options):
    with Collectors(function, count, restarts=0, **options) as collectors:
        collectors.join(60)
    return sorted(collectors.reports(), key=lambda report: report.pop("worker"))
"""


@pytest.fixture
def output_of(tmp_path):
    def output_of(text, *command):
        (tmp_path / "train.py").write_text(HEAD + text)
        command = [sys.executable, *(command or ["train.py"])]
        result = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
        )
        assert result.returncode == 0 and not result.stderr, result.stderr
        return ast.literal_eval(result.stdout)

    return output_of


@pytest.mark.parametrize("method", ["forkserver", slow("spawn"), "fork"])
def test_global_generators_differ_between_workers(method, output_of, tmp_path):
    (tmp_path / "noise.py").write_text("import numpy\nrng = numpy.random.default_rng()")
    text = f"""
import noise
rng = np.random.default_rng()
def collect(worker):
    worker.report(own=rng.random(), imported=noise.rng.random(), late=late.random())
if __name__ == "__main__":
    late = np.random.default_rng()
    print(run(collect, 3, start_method={method!r}))
"""
    assert len({number for report in output_of(text) for number in report.values()}) == 9


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]], ids=["file", "module"])
def test_globals_are_imported_unless_the_owner_has_set_or_changed_them(command, output_of):
    text = """
PID, LOCK, RATE, STEPS, CONFIG, SEEN = os.getpid(), threading.Lock(), 1, 1, {"lr": 1}, []
TABLE = np.zeros(1)
class Settings:
    gamma = 1
class Agent:
    def scale(self):
        return SCALE
AGENT = Agent()
def collect(worker):
    with LOCK:
        SEEN.append(PID == os.getpid())
    worker.report(got=[SEEN, RATE, STEPS, CONFIG, Settings.gamma, AGENT.scale(), float(TABLE[0])])
def configure():
    global STEPS
    STEPS = CONFIG["lr"] = Settings.gamma = 2
    LOCK.acquire()
    TABLE.fill(2)
if __name__ == "__main__":
    RATE = SCALE = 2
    configure()
    print(run(collect))
"""
    assert output_of(text, *command) == [{"got": [[True], 2, 2, {"lr": 2}, 2, 2, 2.0]}]


def test_a_function_under_the_guard_is_copied(output_of):
    text = """
def double(x):
    return FACTOR * x
if __name__ == "__main__":
    FACTOR = 2
    def collect(worker):
        worker.report(x=double(4))
    print(run(collect))
"""
    assert output_of(text) == [{"x": 8}]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_a_report_changes_nothing_in_the_owner(method, output_of):
    text = f"""
@dataclasses.dataclass
class Episode:
    total: float
    rate = 1
def collect(worker, kind):
    worker.report(episode=Episode(1.0), other=kind())
def main():
    class Local:
        rate = 1
    with Collectors(collect, 1, args=(Local,), start_method={method!r}) as collectors:
        collectors.join(60)
        Episode.rate = Local.rate = 2
        (report,) = collectors.reports()
    same = [report["episode"] == Episode(1.0), type(report["other"]) is Local]
    print([Episode.rate, Local.rate, *same])
if __name__ == "__main__":
    main()
"""
    assert output_of(text) == [2, 2, True, True]


def test_the_script_is_imported_in_the_owners_environment_of_the_moment(output_of):
    text = """
GAME, THREADS = os.environ.get("GAME"), os.environ.get("OMP_NUM_THREADS")
def collect(worker):
    worker.report(game=GAME, threads=THREADS, argv=sys.argv)
if __name__ == "__main__":
    print([os.environ.update(GAME=game) or run(collect, threads=3)[0] for game in "ab"])
"""
    expected = [{"game": game, "threads": "3", "argv": ["train.py"]} for game in "ab"]
    assert output_of(text) == expected


def test_editing_the_script_does_not_change_a_restarted_worker(output_of):
    text = """
def collect(worker):
    if open(__file__).read() != "broken":
        open(__file__, "w").write("broken")
        os._exit(3)
    worker.report(ran=True)
if __name__ == "__main__":
    import logging; logging.disable()
    with Collectors(collect, 1) as collectors:
        collectors.join(60)
    print(collectors.reports())
"""
    assert output_of(text) == [{"worker": 0, "ran": True}]


@pytest.mark.slow
def test_a_library_is_imported_once_and_only_if_workers_would(output_of):
    pytest.importorskip("torch")
    text = """
HAD = [name in sys.modules for name in ("gymnasium", "torch")]
import gymnasium
def collect(worker):
    worker.report(had=HAD)
def main():
    import torch
    print(run(collect))
if __name__ == "__main__":
    main()
"""
    assert output_of(text) == [{"had": [True, False]}]
