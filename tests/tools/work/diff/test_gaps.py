import math
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from relume_tools._work.diff.gaps import Gaps


@settings(max_examples=60)
@given(st.integers(-(2**63), 2**63 - 1), st.integers(-3, 3), st.sampled_from(["u8", "i8", "f8"]))
def test_wide_integers_are_compared_exactly(number, offset, dtype):
    other = np.array([min(abs(number + offset), 2**63 - 1)]).astype(dtype)
    gaps = Gaps(None, None)
    gaps.add(np.array([number]), other)
    exact = abs(number - Fraction(other.item()))
    assert gaps.differing == (exact != 0) and math.isclose(gaps.largest[0], exact)
