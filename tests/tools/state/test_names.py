import pytest

from relume_tools._state.names import segments, slashed, split_name, without_segments


def test_dots_slashes_and_nesting_are_alike():
    assert segments(["a.b", 0]) == segments(["a/b.0"]) == ("a", "b", "0")
    assert slashed("a.b/c") == "a/b/c"
    assert split_name("a/b.c", maxsplit=1) == ["a", "b.c"]


@pytest.mark.parametrize(
    ("keys", "unwanted", "expected"),
    [
        (("a", "b.c.d"), {0, 2}, ("b.d",)),
        (("a/b.c", 0), {2}, ("a/b", 0)),
        (("a.", "b"), {2}, ("a.",)),
    ],
)
def test_a_path_keeps_its_spelling_when_segments_go(keys, unwanted, expected):
    assert without_segments(keys, unwanted) == expected
