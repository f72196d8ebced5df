import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from relume_conformance import strategies
from relume_conformance._compare import difference
from relume_conformance._samples import DTYPES, extremes, hard_trees, unlike


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [
        (strategies.arrays(), lambda array: array.dtype.name == "bfloat16"),
        (strategies.arrays(), lambda array: not array.size),
        (strategies.arrays(), lambda array: not array.shape),
        (strategies.arrays(), lambda array: array.size > 1 and array.strides[0] < 0),
        (strategies.arrays(), lambda array: not array.flags.c_contiguous and array.flags.fortran),
        (strategies.trees(), lambda tree: any(type(key) is not str for key in tree)),
        (strategies.trees(), lambda tree: any(type(item) is tuple for item in tree.values())),
        (strategies.ties("ab"), lambda named: named["a"] is named["b"]),
        (strategies.masks("ab"), lambda mask: mask == {"a": True, "b": False}),
        (strategies.layouts((4,), 2), lambda held: held[0] and not held[1]),
    ],
)
def test_a_strategy_reaches_its_hard_cases(strategy, wanted):
    searching = settings(max_examples=1000, phases=[Phase.generate])
    assert wanted(find(strategy, wanted, settings=searching))


@settings(max_examples=40)
@given(strategies.shapes(), st.integers(1, 3), st.data())
def test_a_layout_tiles_its_shape(shape, ranks, data):
    covered = np.zeros(shape, int)
    for box in {box for held in data.draw(strategies.layouts(shape, ranks)) for box in held}:
        covered[box.slices()] += 1
    assert (covered == 1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_element_of_a_target_differs(dtype):
    values = extremes(dtype)
    pairs = zip(values.reshape(-1, 1), unlike(values).reshape(-1, 1), strict=True)
    assert all(difference(one, other) for one, other in pairs)


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        (0.0, -0.0),
        (1, True),
        ((1,), [1]),
        ({1: 0}, {True: 0}),
        ({1}, {1.0}),
        ({"a": 0, "b": 0}, {"b": 0, "a": 0}),
        (np.zeros(1, "f4"), np.zeros(1, "i4")),
        (np.zeros(1), np.zeros(())),
        (np.zeros(()), np.float64(0)),
        (np.array([0x7E00], "u2").view("f2"), np.array([0x7E01], "u2").view("f2")),
    ],
)
def test_the_comparison_tells_apart_what_equality_does_not(expected, found):
    assert difference(expected, found)
    assert difference(found, found) is None


def test_equal_trees_have_no_difference():
    assert difference(hard_trees(), hard_trees()) is None
