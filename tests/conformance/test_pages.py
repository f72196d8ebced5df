"""The pages about the contract say what the code does."""

import re
import subprocess
import sys
from pathlib import Path

import relume.plugin
from relume.plugin import Scope, Team
from relume_conformance import Kit, strategies
from relume_conformance._clauses.catalogue import CLAUSES
from relume_conformance._harness.subject import CAPABILITIES

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_the_contract_and_the_suite_have_the_same_clauses():
    written = re.findall(r"^\*\*(\d+\.\d+) (.+?)\.\*\*", page("reference/contract"), re.MULTILINE)
    assert written == [(clause.number, clause.title) for clause in CLAUSES.values()]


def test_a_released_clause_keeps_its_number():
    released = Path(__file__).with_name("released_clauses.txt").read_text().splitlines()
    assert set(released) <= {f"{clause.number} {clause.title}" for clause in CLAUSES.values()}


def test_the_contract_defines_each_capability():
    defined = re.findall(r"^\| `(\w+)` \|", page("reference/contract"), re.MULTILINE)
    assert defined == [name for names in CAPABILITIES.values() for name in names]


def test_the_capability_table_is_fresh():
    script = ROOT / "conformance" / "capabilities.py"
    assert page("reference/capabilities") == subprocess.check_output(
        [sys.executable, script], text=True
    )


def test_the_tutorial_quotes_the_example_as_it_is():
    files = [*EXAMPLES.glob("relume-*/**/*.py"), *EXAMPLES.glob("relume-*/pyproject.toml")]
    sources = [file.read_text() for file in files]
    pattern = r"(?:<!-- not run: part of the example -->\n```python|```toml)\n(.*?)```"
    quotes = re.findall(pattern, page("tutorial/writing-a-backend"), re.DOTALL)
    assert len(quotes) >= 4
    assert [quote for quote in quotes if not any(quote in source for source in sources)] == []


def test_the_reference_covers_the_public_names():
    text = "".join(file.read_text() for file in ROOT.glob("docs/reference/api/*.md"))
    modules = (relume.plugin, strategies)
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"(:: |`){name}\b", text)] == []


def test_the_manual_explains_what_an_author_must_choose():
    members = [name for kind in (Kit, Scope, Team) for name in vars(kind) if name[0] != "_"]
    names = [*members, "staging", "replaces", "role", "replaced"]
    text = page("reference/backends")
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
