"""A part that a backend marks as optional may be on one side of a restore only."""

import numpy as np
import pytest

import relume
from relume.plugin import Branch, Fields, Stage

pytestmark = pytest.mark.filterwarnings("error")


def holder(parts, **options):
    def content(scope):
        fields = Fields(parts)
        fields.optional = frozenset({"new"})
        return fields

    return Branch(content, dict, **options)


KINDS = pytest.mark.parametrize("options", [{}, {"stage": Stage.OPTIMIZER}, {"replaced": True}])


@KINDS
@pytest.mark.parametrize("new", [5, np.ones(2), {"w": np.ones(2)}, holder({"n": 1})], ids=type)
def test_a_checkpoint_that_lacks_it_leaves_the_targets_value(path, options, new):
    relume.save(path, {"item": holder({"old": 1}, **options)})
    target = {"item": holder({"old": 0, "new": new}, **options)}
    assert relume.check(path, target).kept == ["item/new"]
    item = relume.restore(path, target)["item"]
    assert item["old"] == 1 and item["new"] is new


@KINDS
def test_it_is_restored_where_both_sides_have_it(path, options):
    relume.save(path, {"item": holder({"new": np.ones(2)}, **options)})
    item = relume.restore(path, {"item": holder({"new": np.zeros(2)}, **options)})["item"]
    assert item["new"].tolist() == [1, 1]


def test_keep_may_name_a_part_of_one_that_the_checkpoint_lacks(path):
    relume.save(path, {"item": holder({"old": 1})})
    target = {"item": holder({"old": 0, "new": {"w": np.ones(2)}})}
    assert relume.check(path, target, keep=["item/new/w"]).ok


def test_a_saved_one_must_be_whole(path):
    relume.save(path, {"item": holder({"new": {"a": np.ones(2)}})})
    target = {"item": holder({"new": {"a": np.ones(2), "b": np.ones(2)}})}
    assert "item/new/b: missing" in str(relume.check(path, target))


def test_a_target_that_lacks_it_is_warned_and_not_refused(path):
    relume.save(path, {"item": holder({"old": np.ones(2), "new": {"w": np.ones(2)}})})
    with pytest.warns(relume.InexactWarning, match="item/new/w"):
        state = relume.restore(path, {"item": {"old": np.zeros(2)}})
    assert state["item"]["old"].all()
    assert not relume.check(path, {"item": holder({"new": {"w": np.ones(2)}})}).ok


def test_sources_reach_it(path):
    relume.save(path, {"a": holder({"new": {"w": np.ones(2)}})})
    for sources in ({"b": "a"}, lambda target, saved: "a" + target[1:]):
        state = relume.restore(path, {"b": holder({"new": {"w": np.zeros(2)}})}, sources=sources)
        assert state["b"]["new"]["w"].all()
