"""A seed gives the same examples, whatever the process has imported."""

from importlib.util import find_spec

from hypothesis import given, seed, settings
from hypothesis import strategies as st

LITERALS = f"NUMBERS = {list(range(1000, 1500))}\n"
DRAW = """
import hypothesis
from relume_conformance._harness import generation

{before}
drawn = []
test = hypothesis.given(hypothesis.strategies.integers(0, 10**6))(lambda n: drawn.append(n))
hypothesis.seed(0)(generation.settings_for(300)(test))()
print(drawn)
"""


def test_the_private_names_of_hypothesis_are_where_the_suite_looks(python_with, tmp_path):
    (tmp_path / "literals.py").write_text(LITERALS)

    def drawn(before):
        done = python_with([], "-c", DRAW.format(before=before))
        assert done.returncode == 0, done.stderr
        return done.stdout

    cure = "generation.ignore_local_constants()"
    cured = drawn(cure)
    assert drawn(f"import literals; {cure}") == cured
    if find_spec("hypothesis.internal.constants_ast"):  # Older releases harvest nothing.
        assert drawn("import literals") != cured, "the test has no literal that Hypothesis draws"


def test_the_projects_own_tests_ignore_what_is_imported(tmp_path, monkeypatch):
    def drawn():
        numbers = []
        test = given(st.integers(0, 10**6))(lambda number: numbers.append(number))
        seed(0)(settings(max_examples=300)(test))()
        return numbers

    before = drawn()
    (tmp_path / "imported_later.py").write_text(LITERALS)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("imported_later")
    assert drawn() == before
