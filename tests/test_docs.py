"""Links lead somewhere. `make docs` checks their anchors too, and `make manual` runs the code."""

import re

import pytest

from manual_pages import PAGES, ROOT, name_of


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [name_of(page) for page in PAGES if page.parent.parent == ROOT / "docs"]
    assert [page for page in pages if f"({page})" not in readme] == []
