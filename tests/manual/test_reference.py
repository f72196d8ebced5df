"""The API's pages have each name of interface.txt, with a docstring and an example that runs."""

import ast
import inspect
import re
import subprocess
import sys
from functools import cached_property
from pkgutil import resolve_name

import pytest

from manual_pages import API_PAGES, ROOT, code_of, name_of

TEXT = "\n".join(page.read_text() for page in API_PAGES)
INTERFACE = (ROOT / "tests" / "interface.txt").read_text().splitlines()

ENTRY = "relume.Run.history[]."
NAMES = [
    re.match(r"[\w.]+", line)[0]
    for line in INTERFACE
    if line.startswith("relume") and not line.startswith(ENTRY)
]
MEMBERS = [name for name in NAMES if name.rpartition(".")[0] in NAMES]
EXPORTS = [name for name in NAMES if name not in MEMBERS]

DIRECTIVE = re.compile(r"^\.\. (?:auto\w+|py:data):: ([\w.]+).*\n((?:   :.*\n)*)", re.MULTILINE)


@pytest.fixture(scope="module")
def values():
    return {name: resolve_name(name) for name in EXPORTS}


def is_code(value):
    return inspect.isfunction(value) or inspect.isclass(value)


def members_of(values):
    """Give each member's name, with its class and its name inside that."""
    for name in MEMBERS:
        owner, _, member = name.rpartition(".")
        yield name, values[owner], member


def names_used(page):
    """Give the full name of each import that a page's code goes on to use, and of its parts."""
    nodes = list(ast.walk(ast.parse(code_of(page))))
    imports = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            yield imports.get(first, first) + dot + rest


def watch(code, members, folder):
    """Run some code in a process of its own, which fails if it does not run each method."""
    (folder / "page.py").write_text(code)
    command = [sys.executable, ROOT / "tests" / "manual" / "watch_calls.py", *members]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("page", API_PAGES, ids=name_of)
def test_a_page_runs_each_method_of_its_classes(page, tmp_path):
    shown = [name for name, _ in DIRECTIVE.findall(page.read_text())]
    members = [name for name in MEMBERS if name.rpartition(".")[0] in shown]
    done = watch(code_of(page), members, tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_method_that_is_only_mentioned_or_used_inside_relume_has_no_example(tmp_path):
    code = """
from relume.plugin import Array, Location

class Lazy(Array):
    def get(self, box): ...
    def put(self, box, buffer): ...

Lazy((), None).get(None)
Location("here").exists()  # It calls `size`.
if False:
    Location("here").remove()
"""
    run = ["Array.get", "Location.exists"]
    others = ["Array.put", "Location.size", "Location.remove"]
    done = watch(code, [f"relume.plugin.{name}" for name in run + others], tmp_path)
    assert done.returncode == 1
    assert re.findall(r"relume\.plugin\.(\S+)", done.stderr) == others


def test_each_name_is_on_a_page(values):
    shown = [name for name, _ in DIRECTIVE.findall(TEXT)]
    aliases = re.findall(r"`([\w.]+)` is the same class", TEXT)
    assert sorted(shown + aliases) == sorted(EXPORTS)
    assert [name for name in aliases if values[name] not in map(values.get, shown)] == []


def test_each_member_is_shown(values):
    """Autodoc lists what a class itself defines. Its docstring must name what `__init__` sets."""
    shown = set()
    for name, options in DIRECTIVE.findall(TEXT):
        if inspect.isclass(kind := values[name]):
            shown.update(kind.__mro__ if ":inherited-members:" in options else [kind])

    def is_shown(kind, member):
        return (
            member in {*vars(kind), *inspect.get_annotations(kind)}
            or re.search(rf"`{member}`|^ +{member}: ", kind.__doc__, re.MULTILINE)
            or re.search(rf'self\.{member}\b.* = .*\n +"""', inspect.getsource(kind))
        )

    def bases(kind):
        return [base for base in kind.__mro__ if base in shown and base is not object]

    assert [
        name
        for name, kind, member in members_of(values)
        if not any(is_shown(base, member) for base in bases(kind))
    ] == []


def test_each_hook_and_each_attribute_of_a_history_entry_has_a_row():
    rows = [re.sub(rf"^hook |^{re.escape(ENTRY)}", "", line) for line in INTERFACE]
    rows = [row for row in rows if row not in INTERFACE]
    assert rows
    assert [row for row in rows if f"\n| `{row}` |" not in TEXT] == []


def test_each_function_and_class_is_used_in_an_example(values):
    used = [values[name] for page in API_PAGES for name in names_used(page) if name in values]
    assert [name for name, value in values.items() if is_code(value) and value not in used] == []


def test_each_function_class_and_method_has_a_docstring(values):
    found = {name: value for name, value in values.items() if is_code(value)}
    for name, kind, member in members_of(values):
        value = inspect.getattr_static(kind, member, None)
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        if inspect.isfunction(value) or isinstance(value, property | cached_property):
            found[name] = value

    def has_one(name):
        # A dataclass or a named tuple that has none gets its signature as one.
        text = found[name].__doc__
        return text and not text.startswith(name.rpartition(".")[2] + "(")

    assert [name for name in found if not has_one(name)] == []


def test_the_index_links_each_page():
    index = (ROOT / "docs" / "reference" / "api.md").read_text()
    assert [page.name for page in API_PAGES if f"(api/{page.name})" not in index] == []
