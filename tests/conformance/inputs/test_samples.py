import pytest

from relume_conformance._harness.compare import difference
from relume_conformance._inputs.samples import DTYPES, extremes, unlike


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_element_of_a_target_differs(dtype):
    values = extremes(dtype)
    pairs = zip(values.reshape(-1, 1), unlike(values).reshape(-1, 1), strict=True)
    assert all(difference(one, other) for one, other in pairs)
