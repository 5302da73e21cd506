import re
import subprocess
import sys

import api_reference
import pytest
from support import ROOT, on_loopback, slow, snippets

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = ("gpu", "in-order", "migrating", "ray", "recipes", "rows", "sb3", "torchrl")


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.stem in SLOW else page for page in PAGES if snippets(page)],
    ids=lambda page: page.stem,
)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text(snippets(page))
    (tmp_path / "buffer.yaml").write_text(snippets(page, "yaml"))
    before = [*on_loopback(), "env", "RAY_USAGE_STATS_ENABLED=0"] if page.stem == "ray" else []
    subprocess.run([*before, sys.executable, "page.py"], cwd=tmp_path, check=True, timeout=150)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_is_current_so_nothing_is_public_by_accident():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run tests/api_reference.py"


def test_ci_runs_the_readmes_test_command():
    (command,) = (
        line for line in (ROOT / "README.md").read_text().splitlines() if line.endswith("/pytest")
    )
    assert command in (ROOT / ".ci" / "run").read_text()
