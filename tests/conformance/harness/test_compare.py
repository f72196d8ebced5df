import numpy as np
import pytest

from relume_conformance._harness.compare import difference
from relume_conformance._inputs.samples import hard_trees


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
