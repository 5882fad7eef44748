"""The pages' figures are those of benchmarks/results, and their links lead somewhere."""

import re

import pytest

from benchmarks.figures import PAGES, ROOT, filled


@pytest.mark.parametrize("page", [p for p in PAGES if "<!-- figures" in p.read_text()], ids=lambda p: p.name)
def test_figures_are_up_to_date(page):
    assert filled(page.read_text()) == page.read_text(), "run `python -m benchmarks.figures`"


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_outside_the_manual(name):
    """`make docs` checks those inside it."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text()):
        target = ROOT / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], path
