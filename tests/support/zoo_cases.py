"""The zoo's cases, and their table. Run this file to write docs/evidence/libraries.md.

Each module of tests/zoo/cases/ has a list `CASES`. It imports its libraries inside its functions
where it can, since every worker and the table's command import them all.
"""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/evidence/libraries.md"
TABLE_HEAD = "| Library | Objects | Outcome |\n|---|---|---|\n"


@dataclass(frozen=True)
class Case:
    """One real object in training. It resumes exactly, unless the case names what relume says.

    `make_state`, `step` and `steps` are those of `relume_tools.rehearse`. `refused` and `warned`
    are a part of relume's message, which the manual quotes. Cases with the same `row` stand in the
    manual as that one text, in place of their objects.
    """

    library: str
    object: str
    make_state: Callable
    step: Callable
    refused: str = ""
    warned: str = ""
    steps: int = 4
    row: str = ""

    @property
    def outcome(self):
        if self.refused:
            return f'Refused: "{self.refused}"'
        return f'Warns: "{self.warned}"' if self.warned else "Exact"


@cache
def all_cases():
    cases = []
    for file in sorted((ROOT / "tests" / "zoo" / "cases").glob("*.py")):
        spec = importlib.util.spec_from_file_location(f"zoo_cases_{file.stem}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        cases += [(file.stem, case) for case in module.CASES]
    return cases


def table():
    rows = {}
    for _, case in all_cases():
        rows.setdefault((case.library, case.outcome), {})[case.row or case.object] = None
    ordered = sorted(rows, key=lambda row: (row[0].lower(), row[1]))
    lines = [f"| {row[0]} | {'; '.join(rows[row])} | {row[1]} |\n" for row in ordered]
    return TABLE_HEAD + "".join(lines)


def page():
    """Give the manual's page with a new table, which is its last part."""
    return PAGE.read_text().partition(TABLE_HEAD)[0] + table()


if __name__ == "__main__":
    PAGE.write_text(page())
