"""One rule says which leaves train: for a live state, for saved leaves, and in a restore."""

import numpy as np
import pytest

import relume
from toy_framework import Stateful, parameter


def state(known=True):
    return {"known": parameter([1.0], trainable=known), "a": np.ones(1), "b": np.ones(1)}


def flags(path):
    with relume.open(path) as checkpoint:
        return {name: leaf.trainable for name, leaf in checkpoint.leaves.items()}


RULE = [
    (None, {"known": True, "a": None, "b": None}),
    ([], {"known": True, "a": False, "b": False}),
    (["a"], {"known": True, "a": True, "b": False}),
    (["known"], {"known": True, "a": False, "b": False}),
]


@pytest.mark.parametrize(("patterns", "expected"), RULE)
def test_the_framework_decides_and_then_the_patterns(tmp_path, patterns, expected):
    live, plain, again = (tmp_path / name for name in ("live", "plain", "again"))
    relume.save(live, state(), trainable=patterns)
    relume.save(plain, state())
    with relume.open(plain) as checkpoint:
        relume.save(again, checkpoint.record.tree, trainable=patterns)
    assert flags(live) == flags(again) == expected
    assert relume.check(live, state(), trainable=patterns).ok


def test_the_patterns_say_nothing_outside_the_models(path):
    relume.save(path, {"w": np.ones(1), "item": Stateful({"w": np.ones(1)})}, trainable=["**/w"])
    assert flags(path) == {"w": True, "item/w": None}


def test_each_change_is_named_and_the_advice_lets_it_pass(path):
    relume.save(path, state(), trainable=["a"])
    problems = relume.check(path, state(known=False), trainable=["b"]).problems
    assert [problem.partition(";")[0] for problem in problems] == [
        "trainable now, but frozen when saved: b",
        "frozen now, but trainable when saved: known, a",
    ]
    assert relume.check(path, state(known=False), trainable=["b"], check_trainable=False).ok


@pytest.mark.parametrize(("saved", "now"), [(None, ["a"]), (["a"], None)])
def test_what_either_side_does_not_know_is_not_compared(path, saved, now):
    relume.save(path, state(), trainable=saved)
    assert relume.check(path, state(), trainable=now).ok


def test_saved_is_refused_where_nothing_can_be_frozen(path):
    relume.save(path, state(), trainable=["a"])
    report = relume.check(path, state(known=False), trainable=[], check_trainable="saved")
    assert "known, a; check_trainable='saved' cannot change these" in str(report)
    assert "saved'" not in str(relume.check(path, state(known=False), trainable=[]))


def test_a_mistyped_choice_is_refused(path):
    with pytest.raises(ValueError, match="check_trainable"):
        relume.restore(path, {}, check_trainable="as saved")
