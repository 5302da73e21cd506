"""The shape of the code. import-linter holds the Python layers, and these tests the rest."""

import graphlib
import re
import subprocess
import sys
from collections import Counter

import pytest
from support import ROOT

CSRC = ROOT / "shmreplay" / "csrc"
LAYERS = ["base", "channel", "store", "ring", "queue", "walk", "index", "read", "select", "python"]
# The tests' build supplies the first, and in the binding all methods of a type reach each other.
SHARED_HEADERS = ["faults.h", "exports.h", "write_rows.h"]


def includes():
    """For each module, which is a source and its header, the others that it includes."""
    graph = {}
    for path in CSRC.rglob("*.[ch]"):
        module = str(path.relative_to(CSRC).with_suffix(""))
        included = set(re.findall(r'#include "(.*)\.h"', path.read_text()))
        graph.setdefault(module, set()).update(included - {module, "python/exports"})
    return graph


def test_c_includes_point_down_and_form_no_circle():
    graph = includes()
    for module, included in graph.items():
        allowed = LAYERS[: LAYERS.index(module.split("/")[0]) + 1]
        assert all(other.split("/")[0] in allowed for other in included), module
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_a_header_declares_only_what_its_own_source_defines():
    """Or else two sources could call each other through a third's header."""
    declared = 0
    for header in CSRC.rglob("*.h"):
        for name in re.findall(
            r"(?m)^(?!static|typedef|INLINED)\w[\w *]*?(\w+)\(", header.read_text()
        ):
            if header.name not in SHARED_HEADERS:
                assert f"{name}(" in header.with_suffix(".c").read_text(), f"{header.name}: {name}"
                declared += 1
    assert declared > 50


def test_no_two_c_sources_call_each_other():
    """A header's order does not show that for the binding, whose files share `exports.h`."""
    sources = {path.stem: path.read_text() for path in CSRC.glob("*/*.c")}
    definition = r"(?m)^(?!static|typedef|_)\w[\w *]*?(\w+)\([^;{]*\{"
    homes = {name: stem for stem, text in sources.items() for name in re.findall(definition, text)}
    calls = {
        stem: {homes[name] for name in re.findall(r"(\w+)\(", text) if name in homes} - {stem}
        for stem, text in sources.items()
    }
    assert "sample" in calls["py_read"]
    graphlib.TopologicalSorter(calls).prepare()  # which names a circle


def test_no_two_classes_share_a_name():
    """But for public classes that take another's place under its name."""
    paths = [path for path in ROOT.glob("shmreplay/**/*.py") if "_torchrl" not in path.parts]
    paths.remove(ROOT / "shmreplay" / "_cluster" / "collectors.py")
    names = [name for path in paths for name in re.findall(r"(?m)^class (\w+)", path.read_text())]
    assert "Window" in names and [name for name, n in Counter(names).items() if n > 1] == []


def test_no_tests_name_leans_on_the_one_before():
    leaning = r"def (test_(?:so|nor|and|or|but|it|its|they|also)_\w+)"
    assert [n for p in ROOT.glob("tests/**/*.py") for n in re.findall(leaning, p.read_text())] == []


@pytest.mark.slow
def test_the_public_types_accept_ordinary_use_and_catch_mistakes():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "tests/project/typed_use.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout
