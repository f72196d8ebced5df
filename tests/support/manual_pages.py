"""The pages of the manual, and the Python in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
API_PAGES = sorted(ROOT.glob("docs/reference/api/*.md"))
_BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```", re.M | re.S)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def code_of(page):
    """Give a page's Python blocks as one program, without those that say why they cannot run."""
    return "\n".join(code for excused, code in _BLOCK.findall(page.read_text()) if not excused)
