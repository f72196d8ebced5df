"""Format 1 stores the names of relume's own classes as text, so those names never change."""

import pickle

import pytest

import relume
from relume.plugin import Box


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (relume.Report("somewhere"), "relume._report:Report"),
        (Box((0,), (2,)), "relume._boxes:Box"),
    ],
)
def test_an_object_is_stored_under_its_released_name_and_made_from_it(path, value, kind):
    relume.save(path, {"item": value})
    with relume.open(path) as checkpoint:
        assert checkpoint.record.tree["item"].kind == kind
    assert relume.restore(path, {"item": None})["item"] == value


def test_the_global_generators_are_stored_under_their_released_name(path):
    relume.save(path, relume.RNG())
    with relume.open(path) as checkpoint:
        assert checkpoint.record.tree.first.kind == "relume._items:RNG"


@pytest.mark.parametrize("name", ["RNG", "PerRank", "Build"])
def test_a_released_pickle_finds_the_markers(name):
    assert pickle.loads(f"crelume._items\n{name}\n.".encode()) is getattr(relume, name)
