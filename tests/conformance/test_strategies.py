import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from relume_conformance import strategies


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
