"""Files that other people wrote read as their own libraries read them."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import relume

LISTING = Path(__file__).parents[3] / "shared" / "samples" / "expected.json"
EXPECTED = json.loads(LISTING.read_text()) if LISTING.exists() else {"absent": []}


def summaries(tree):
    if isinstance(tree, np.ndarray):
        if tree.dtype.kind in "SUO":
            return []
        return [f"{tree.dtype}{list(tree.shape)} {hashlib.sha256(tree.tobytes()).hexdigest()[:16]}"]
    children = tree.values() if isinstance(tree, dict) else tree
    is_container = isinstance(tree, dict | list | tuple)
    return [line for child in children for line in summaries(child)] if is_container else []


@pytest.mark.parametrize("name", EXPECTED)
def test_each_sample_has_the_expected_arrays(samples, name):
    assert sorted(summaries(relume.load(samples / name))) == sorted(EXPECTED[name])


def test_the_sample_with_no_data_is_refused(samples):
    with pytest.raises(relume.CorruptError):
        relume.load(samples / "orbax" / "data_missing")
