"""A cast may round a value, and never loses one."""

import ml_dtypes
import numpy as np
import pytest

import relume


def restored(path, values, before, after):
    relume.save(path, {"w": np.array(values).astype(before)})
    return relume.restore(path, {"w": np.zeros(len(values), after)}, cast=True)["w"]


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [
        (70144, ml_dtypes.bfloat16, np.float16),
        (500, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn),
        (-np.inf, np.float32, ml_dtypes.float8_e4m3fn),
        (7, np.float32, ml_dtypes.float4_e2m1fn),
        (1e300, np.float64, ">f4"),
        (1e300j, np.complex128, np.complex64),
        (70000, np.int32, np.float16),
        (300, np.int32, np.uint8),
        (70000, np.int32, ">i2"),
        (9, np.int8, ml_dtypes.int4),
        (-2, np.float32, ml_dtypes.float8_e8m0fnu),
        (57344, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn),
        (np.nan, np.float32, np.int32),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(path, value, before, after):
    relume.save(path, {"a": np.ones(2), "w": np.array([1, value]).astype(before)})
    target = {"a": np.zeros(2), "w": np.ones(2, after)}
    assert not relume.check(path, target, cast=True).ok
    with pytest.raises(relume.ContractError, match=r"\n  w\b.*wider dtype") as refusal:
        relume.restore(path, target, cast=True)
    assert not refusal.value.modified and not target["a"].any()


def test_infinities_and_nans_that_were_saved_come_back(path):
    values = restored(path, [1.0001, -np.inf, np.nan, 65510], np.float32, np.float16)
    np.testing.assert_array_equal(values, [1, -np.inf, np.nan, 65504])
