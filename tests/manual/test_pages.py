"""The Python on each page runs, from top to bottom, in an empty folder.

test_reference.py runs the API's pages, and watches what they call.
"""

import subprocess
import sys

import pytest

from manual_pages import API_PAGES, PAGES, code_of, name_of


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page not in API_PAGES], ids=name_of
)
def test_the_code_of_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
