"""The states that the tests of object stores save."""

import numpy as np

MIB = 1 << 20


def weights(mebibytes, seed=0):
    return {"w": np.random.default_rng(seed).integers(0, 2**62, mebibytes * MIB // 8), "n": seed}


def small(value):
    return {"w": np.full(1000, value), "n": value}
