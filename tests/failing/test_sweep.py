"""A call that fails has changed nothing, is complete, or says how far it got."""

import inspect
import json
import subprocess
import sys
from collections import Counter

import pytest
from calls import CASES, OF_OTHER_PROCESSES, ONLY_READ, ONLY_SAMPLE
from cores import FAILING, LONG_RUN, long_run, with_failures
from support import exhaustive, slow
from world import KINDS

import shmreplay

ALL_KINDS = ",".join(KINDS)
WITH_FIELDS = [name for name, case in CASES.items() if case.has_fields]
OF_FILES = [name for name in WITH_FIELDS if name.startswith(("save", "restore", "load_over"))]
IN_MEMORY = [name for name in WITH_FIELDS if name not in OF_FILES]
OTHERS = [name for name in CASES if name not in OF_FILES]


def public_calls():
    from shmreplay import lerobot, minari, ray, sb3, torchrl

    for module in shmreplay, lerobot, minari, ray, sb3, torchrl:
        for name in module.__all__:
            item, label = getattr(module, name), f"{module.__name__}.{name}".split(".", 1)[1]
            if not inspect.isclass(item):
                yield label
            elif not issubclass(item, BaseException):
                yield from (f"{label}.{method}" for method in methods_of(item))


def methods_of(kind):
    for base in (base for base in kind.__mro__ if base.__module__.startswith("shmreplay")):
        for name, item in vars(base).items():
            is_public = not name.startswith("_") or name in ("__call__", "__next__")
            is_call = callable(item) or isinstance(item, classmethod)
            if is_public and (is_call or getattr(item, "fset", None)):
                yield name


def test_the_sweep_knows_every_public_call():
    """A new one needs a case in calls.py, or a place in one of the lists at its end."""
    swept = {call for case in CASES.values() for call in case.calls}
    assert set(public_calls()) == swept | ONLY_READ | ONLY_SAMPLE | OF_OTHER_PROCESSES


def sweep(env, points, kinds, names):
    command = [sys.executable, FAILING / "sweep.py", points, kinds, *names]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=LONG_RUN)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    return Counter(report["counts"]), report["wrong"]


@pytest.mark.parametrize(
    ("points", "kinds", "names"),
    [
        slow("some", "plain", OTHERS, id="plain"),
        slow("some", ALL_KINDS, IN_MEMORY, id="all kinds at once"),
        slow("some", "any length", OF_FILES, id="files"),
        *(exhaustive("every", kind, WITH_FIELDS, id=f"every point, {kind}") for kind in KINDS),
        exhaustive(
            "every", "plain", sorted(CASES.keys() - WITH_FIELDS), id="every point, the rest"
        ),
    ],
)
@long_run
def test_each_call_survives_a_failure_at_each_point(points, kinds, names, tmp_path):
    counts, wrong = sweep(with_failures(tmp_path), points, kinds, names)
    assert not wrong, "\n".join(wrong)
    assert all(counts[failure] for failure in ("an allocation", "a full disk", "Ctrl-C"))
    assert counts["the codec"] or "jpeg" not in kinds


UNDONE = {
    "a take removes its rows first": (
        "take",
        "_queue/consumer.py",
        "            offer = self.await_offer(wish, deadline)\n            try:\n",
        "            offer = self.await_offer(wish, deadline)\n"
        "            self._losses = 99\n            try:\n",
    ),
    "Ctrl-C lands after the removal": (
        "take",
        "_queue/consumer.py",
        "if as_last_step(offer.accept):",
        "if offer.accept():",
    ),
    "an episode is not sized first": (
        "add_episode",
        "csrc/python/py_step.c",
        "write.is_all_or_nothing = true",
        "write.is_all_or_nothing = false",
    ),
    "an extend does not say how far it got": (
        "extend",
        "csrc/python/py_write.c",
        "note_stored(pass.done)",
        "note_stored(0)",
    ),
    "overwrite removes the old rows first": (
        "create_ReplayBuffer",
        "_shm/creating.py",
        "return needed <= old",
        "return needed > old",
    ),
    "a reader gives its rows up first": (
        "take_from_a_reader",
        "_reading/reader.py",
        "        core.set_probabilities(arrays)\n",
        "        self._read = rest\n        core.set_probabilities(arrays)\n",
    ),
}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mistake", UNDONE)
def test_the_sweep_catches_a_mend_that_is_undone(mistake, tmp_path):
    name, *edit = UNDONE[mistake]
    _, wrong = sweep(with_failures(tmp_path, [edit]), "some", "any length", [name])
    assert any("at point" in report for report in wrong)
