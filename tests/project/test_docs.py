import inspect
import re
import subprocess
import sys
import typing

import api_reference
import pytest
from support import ROOT, on_loopback, slow, snippets

import shmreplay

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "benchmarks" / "README.md"]


def is_slow(page):
    return re.search(r"torch|\bray|sb3|device=|to_arrow", snippets(page))


@pytest.mark.parametrize(
    "page",
    [slow(page) if is_slow(page) else page for page in PAGES if snippets(page)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text(snippets(page))
    (tmp_path / "buffer.yaml").write_text(snippets(page, "yaml"))
    before = [*on_loopback(), "env", "RAY_USAGE_STATS_ENABLED=0"] if page.stem == "ray" else []
    subprocess.run([*before, sys.executable, "page.py"], cwd=tmp_path, check=True, timeout=150)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^):]+)\)", prose(page)):
            file, _, anchor = target.partition("#")
            assert (linked := page.parent / (file or page.name)).exists(), f"{page.name}: {target}"
            assert not anchor or anchor in anchors(linked), f"{page.name}: {target}"


def test_the_reference_is_current_so_nothing_is_public_by_accident():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run tests/api_reference.py"


def test_ci_runs_the_readmes_test_command():
    (command,) = (
        line for line in (ROOT / "README.md").read_text().splitlines() if line.endswith("/pytest")
    )
    assert command in (ROOT / ".ci" / "run").read_text()


def test_every_type_that_a_public_call_returns_is_exported():
    classes = [kind for kind in vars(shmreplay).values() if isinstance(kind, type)]
    members = [m for c in classes for n, m in inspect.getmembers(c) if not n.startswith("_")]
    functions = [inspect.unwrap(getattr(member, "fget", member)) for member in members]
    functions += [
        each for f in functions if inspect.isfunction(f) for each in typing.get_overloads(f)
    ]
    kinds = [getattr(function, "__annotations__", {}).get("return") for function in functions]
    kinds += [
        a
        for c in classes
        for base in vars(c).get("__orig_bases__", ())
        for a in typing.get_args(base)
    ]
    for kind in kinds:  # which grows
        kinds += [*typing.get_args(kind), *filter(None, [typing.get_origin(kind)])]
    ours = {k for k in kinds if isinstance(k, type) and k.__module__.startswith("shmreplay")}
    assert len(ours) > 15 and ours <= set(classes)
