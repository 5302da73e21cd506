"""What a worker has of its owner's script: the owner's globals, over an import of its own."""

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
    (tmp_path / "noise.py").write_text("import numpy\nrng = numpy.random.default_rng(0)")
    (tmp_path / "lazy.py").write_text("import numpy\nrng = numpy.random.default_rng(1)")
    text = f"""
import noise
class Locked:
    def __init__(self):
        self.lock, self.rng = threading.Lock(), np.random.RandomState(2)
rng, locked = np.random.default_rng(3), Locked()
def collect(worker):
    import lazy
    each = rng, noise.rng, lazy.rng, late, locked.rng
    worker.report(drawn=[generator.random() for generator in each])
if __name__ == "__main__":
    import lazy
    late = np.random.default_rng(4)
    print(run(collect, 3, start_method={method!r}))
"""
    assert len({number for report in output_of(text) for number in report["drawn"]}) == 15


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]], ids=["file", "module"])
def test_globals_are_the_owners_however_they_were_changed(command, output_of):
    text = """
PID, LOCK, RATE, STEPS, CONFIG, SEEN = os.getpid(), threading.Lock(), 1, 1, {"lr": 1}, []
TABLE = np.zeros(1)
class Settings:
    gamma, lock = 1, threading.Lock()
class Agent:
    def scale(self):
        return SCALE
AGENT = Agent()
def collect(worker):
    with LOCK:
        SEEN.append(PID != os.getpid())
    worker.report(got=[SEEN, RATE, STEPS, CONFIG, Settings.gamma, AGENT.scale(), float(TABLE[0])])
def configure():
    global STEPS
    STEPS = CONFIG["lr"] = 2
    setattr(Settings, "gamma", 2)
    LOCK.acquire()
    TABLE.fill(2)
if __name__ == "__main__":
    RATE = SCALE = 2
    configure()
    print(run(collect))
"""
    assert output_of(text, *command) == [{"got": [[True], 2, 2, {"lr": 2}, 2, 2, 2.0]}]


def test_what_was_one_object_stays_one_and_classes_are_the_imported_ones(output_of):
    text = """
import enum, pickle, typing
class Mode(enum.Enum):
    FAST = 1
class Pair(typing.NamedTuple):
    mode: Mode
class Locked:
    def __init__(self):
        self.lock, self.pair = threading.Lock(), Pair(Mode.FAST)
WEIGHTS, UNSET, LOCKED, PAIR = {"w": [1]}, object(), Locked(), Pair(Mode.FAST)
OPTIMIZER = [WEIGHTS["w"]]
def collect(worker, given, function, default=UNSET):
    same = [given is WEIGHTS["w"] is OPTIMIZER[0], default is UNSET, type(LOCKED.pair) is Pair]
    same += [LOCKED.pair.mode is PAIR.mode, pickle.loads(pickle.dumps(function)) is function]
    worker.report(same=same)
if __name__ == "__main__":
    print(run(collect, args=(WEIGHTS["w"], run)))
"""
    assert output_of(text) == [{"same": [True] * 5}]


def test_code_that_the_function_does_not_name_has_the_owners_globals_too(output_of):
    text = """
import copyreg, functools
SIZE, CONFIG, BIG = 1, {"walls": 1}, np.zeros(1)
class Maze:
    speed = 1
    def __init__(self):
        self.made_with = [SIZE, CONFIG["walls"], self.speed]
    def look(self):
        return BIG
copyreg.registered = Maze  # as gymnasium's `register` keeps a class
@functools.cache
def cached():
    return LATE
class Locked:
    def __init__(self):
        self.lock = threading.Lock()
    def get(self):
        return LATER
LOCKED = Locked()
def collect(worker):
    worker.report(got=[*(maze := copyreg.registered()).made_with, cached(), LOCKED.get()])
    maze.look()
if __name__ == "__main__":
    import logging; logging.disable()
    SIZE = CONFIG["walls"] = Maze.speed = LATE = 2
    BIG, LATER = np.zeros(3 << 20), 3
    try:
        with Collectors(collect, 1, restarts=0) as collectors:
            collectors.join(60)
    except Exception as error:
        print([collectors.reports()[0]["got"], str(error)])
"""
    got, error = output_of(text)
    assert got == [2, 2, 2, 2, 3] and "'BIG' was not copied to this worker" in error


def test_the_users_other_modules_have_the_owners_globals(output_of, tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg" / "__init__.py").write_text("")
    (tmp_path / "pkg" / "late.py").write_text("RATE = 1")
    (tmp_path / "config.py").write_text("""
import threading
LR, SETTINGS, UNSET, LOCK = 1, {"game": 1}, object(), threading.Lock()
_GUARDED = {"lock": LOCK, "size": 1}
class Limits:
    class Inner:
        steps = 1
def game(settings=SETTINGS):
    return settings["game"]
def is_unset(value=UNSET):
    return value is UNSET
""")
    text = """
import config
from config import SETTINGS, UNSET
def collect(worker):
    import pkg.late
    got = [config.LR, config.game(), config.Limits.Inner.steps, config.NEW, pkg.late.RATE]
    same = [SETTINGS is config.SETTINGS, config.is_unset(), config.is_unset(UNSET)]
    worker.report(got=got, same=[*same, config._GUARDED["size"] == 2, not config.LOCK.locked()])
if __name__ == "__main__":
    import pkg.late
    config.LR = SETTINGS["game"] = config.Limits.Inner.steps = config.NEW = pkg.late.RATE = 2
    config._GUARDED["size"] = 2
    config.LOCK.acquire(), os.chdir("/")
    print(run(collect))
"""
    assert output_of(text) == [{"got": [2] * 5, "same": [True] * 5}]


def test_a_global_that_can_be_neither_copied_nor_imported_is_refused(output_of):
    text = """
LOCK, LOG = threading.Lock(), None
def refusal(function, *args):
    try:
        Collectors(function, 2, args=args)
    except TypeError as error:
        return str(error)
if __name__ == "__main__":
    LOG, LATE = open("log", "w"), threading.Lock()
    print([refusal(lambda w: LOG), refusal(lambda w: LATE), refusal(lambda w, x: 0, [LOCK])])
"""
    starts = ["the global 'LOG' cannot be", "the global 'LATE' cannot be", "args[0]: "]
    assert all(map(str.startswith, output_of(text), starts))


def test_what_a_plain_pickle_would_lose_arrives(output_of):
    text = """
import argparse, inspect, gymnasium
class Wrapper:
    def __init__(self):
        self.values = {"lr": 1}
    def __getattr__(self, name):
        return self.values[name]
class Cart(gymnasium.Env, gymnasium.utils.EzPickle):
    def __init__(self, mass):
        gymnasium.utils.EzPickle.__init__(self, mass)
        self.mass = mass
ARGS, WRAPPED, H = argparse.Namespace(lr=1, lock=threading.Lock()), Wrapper(), 1
ENV, OTHER, SOURCE = gymnasium.Wrapper(Cart(1)), Cart(1), open(__file__)
ENV.unwrapped.gravity = 2
def collect(worker):
    FILE[0], PART[0] = 2, 2
    got = [ARGS.lr, WRAPPED.lr, ENV.unwrapped.gravity, OTHER.mass, globals()["H"]]
    worker.report(got=got, same=[SOURCE.fileno() > 0, "FILE[0]" in inspect.getsource(collect)])
if __name__ == "__main__":
    ARGS.lr = WRAPPED.values["lr"] = H = 2
    OTHER, FILE = Cart(2), np.memmap("counts", "int64", "w+", shape=3)
    PART = FILE[2:]
    print([*run(collect), FILE.tolist()])
"""
    assert output_of(text) == [{"got": [2] * 5, "same": [True] * 2}, [2, 0, 2]]


def test_an_owner_that_multiprocessing_has_spawned_gives_its_own_globals(output_of):
    text = """
import multiprocessing
RATE = 1
class Settings:
    gamma = 1
def collect(worker):
    worker.report(got=[RATE, Settings.gamma])
def rank():
    global RATE
    RATE = Settings.gamma = 2
    print(run(collect))
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=rank).start()
"""
    assert output_of(text) == [{"got": [2, 2]}]


@pytest.mark.slow
def test_an_object_from_the_import_gets_the_owners_weights_and_says_what_differs(output_of):
    text = """
import logging, torch
logging.basicConfig(filename="log")
class Agent:
    def __init__(self):
        self.lock, self.model, self.epsilon = threading.Lock(), torch.nn.Linear(1, 1), 1
AGENT, TRACED = Agent(), torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1))
def collect(worker):
    worker.report(got=[AGENT.model.bias.item(), TRACED.bias.item()])
if __name__ == "__main__":
    AGENT.model.bias.data[0] = TRACED.bias.data[0] = AGENT.epsilon = 2
    print([*run(collect), "not the owner's: AGENT.epsilon" in open("log").read()])
"""
    assert output_of("import warnings; warnings.simplefilter('ignore')" + text) == [
        {"got": [2, 2]},
        True,
    ]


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
    imported = sys.modules["__main__"]
    worker.report(game=imported.GAME, threads=imported.THREADS, argv=sys.argv)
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
    text = """
HAD = [name in sys.modules for name in ("gymnasium", "torch")]
import gymnasium
def collect(worker):
    worker.report(had=sys.modules["__main__"].HAD)
def main():
    import torch
    print(run(collect))
if __name__ == "__main__":
    main()
"""
    assert output_of(text) == [{"had": [True, False]}]


@pytest.mark.parametrize(
    ("top", "argument"),
    [
        ("", "gymnasium.spaces.Discrete(2)"),
        ("", "gymnasium"),
        ("from gymnasium import make", "None"),
        ("import installed", "None"),
    ],
)
def test_a_library_is_imported_once_however_the_job_leads_to_it(output_of, tmp_path, top, argument):
    """Or each of hundreds of workers would have a copy of its own."""
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "installed.py").write_text("import gymnasium")
    text = f"""
HAD = "gymnasium" in sys.modules
sys.path.append("site-packages")
{top}
def collect(worker, _):
    worker.report(had=sys.modules["__main__"].HAD)
def main():
    import gymnasium
    print(run(collect, args=({argument},)))
if __name__ == "__main__":
    main()
"""
    assert output_of(text) == [{"had": True}]
