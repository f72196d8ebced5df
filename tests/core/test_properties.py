"""Features that must agree with each other, on trees of every kind of node."""

import dataclasses
import enum
import gc
import threading
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relume
from exact_trees import portrait
from relume.plugin import Array, spell
from thread_ranks import Job
from toy_framework import Immutable, Model, Stateful

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Sealed:
    a: object
    b: object


LEAVES = {
    "number": lambda n: n,
    "list": lambda n: [n] * n,
    "array": lambda n: np.full(2, n),
    "immutable": lambda n: Immutable([n]),
    "stateful": lambda n: Stateful({"n": n, "w": np.full(n, n)}),
    "per rank": relume.PerRank,
}
NODES = {
    "dict": dict,
    "model": Model,
    "pair": Pair,
    "sealed": Sealed,
    "sequence": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
}
# A plan is (kind, mark) for a leaf, and (kind, mark, a, b) for a node. Tests give marks a meaning.
plans = st.recursive(
    st.tuples(st.sampled_from([*LEAVES]), st.booleans()),
    lambda inner: st.tuples(st.sampled_from([*NODES]), st.booleans(), inner, inner),
    max_leaves=6,
)
examples = settings(max_examples=60)


def grow(plan, n, marked=None):
    """Make a tree whose leaves hold n. `marked(plan)` makes each marked part instead."""
    kind, mark, *parts = plan
    if mark and marked:
        return marked((kind, False, *parts))
    if not parts:
        return LEAVES[kind](n)
    return NODES[kind](a=grow(parts[0], n, marked), b=grow(parts[1], n, marked))


def marked_paths(plan, keys):
    kind, mark, *parts = plan
    if mark:
        return [spell(keys)]
    names = (0, 1) if kind in ("sequence", "tuple") else "ab"
    pairs = zip(names, parts, strict=False)
    return [path for name, part in pairs for path in marked_paths(part, (*keys, name))]


def content(tree):
    if isinstance(tree, Immutable):
        return portrait(tree.values), tree.freed
    if isinstance(tree, Stateful):
        return portrait(tree.state)
    if isinstance(tree, dict | Model | Sealed | relume.PerRank):
        parts = tree if isinstance(tree, dict) else vars(tree)
        return type(tree), {key: content(part) for key, part in parts.items()}
    if isinstance(tree, list | tuple):
        return type(tree), [*map(content, tree)]
    return portrait(tree)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "checkpoint"


@examples
@given(plans)
def test_a_build_anywhere_gives_what_a_ready_made_target_does(place, plan):
    def build(part):
        return relume.Build(lambda state, saved: grow(part, 0, build))

    relume.save(place, {"old": grow(plan, 1)}, overwrite=True)
    state = relume.restore(place, {"new": grow(plan, 0, build)}, sources={"new": "old"})
    assert content(state["new"]) == content(grow(plan, 1))


@examples
@given(plans)
def test_exactly_what_is_kept_stays_even_when_donating(place, plan):
    relume.save(place, {"item": grow(plan, 1)}, overwrite=True)
    keep = marked_paths(plan, ("item",))
    state = relume.restore(place, {"item": grow(plan, 2)}, keep=keep, donate=True)
    assert content(state["item"]) == content(grow(plan, 1, lambda part: grow(part, 2)))


@examples
@given(plans)
def test_any_part_can_come_from_another_source(place, plan):
    relume.save(place, {"item": grow(plan, 1), "ema": grow(plan, 2)}, overwrite=True)
    sources = {path: path.replace("item", "ema") for path in marked_paths(plan, ("item",))}
    state = relume.restore(place, {"item": grow(plan, 0)}, sources=sources)
    assert content(state["item"]) == content(grow(plan, 1, lambda part: grow(part, 2)))


@examples
@given(plans)
def test_each_rank_gets_back_its_own_tree(place, plan):
    def own(rank):
        return grow(plan, 1, lambda part: grow(part, 2 + rank))

    def work(rank, group):
        relume.save(place, {"item": own(rank)}, overwrite=True, group=group)
        return content(relume.restore(place, {"item": grow(plan, 0)}, group=group)["item"])

    assert Job(2).run(work) == [content(own(0)), content(own(1))]


def test_keeping_an_item_that_the_target_lacks_never_shifts_a_list(path):
    relume.save(path, {"log": ["a", "b", "c"]})
    try:
        log = relume.restore(path, {"log": ["x"]}, keep=["log/1"])["log"]
    except relume.ContractError as error:
        assert "log/1" in str(error)
    else:
        assert log == ["a", "b", "c"]


def test_a_member_that_an_enum_has_lost_is_refused_before_anything_changes(path):
    before, after = enum.Enum("Phase", "WARM COOL"), enum.Enum("Phase", "WARM")
    relume.save(path, {"w": np.ones(1), "phase": before.COOL})
    with pytest.raises(relume.ContractError, match="phase") as caught:
        relume.restore(path, {"w": np.zeros(1), "phase": after.WARM})
    assert not caught.value.modified


def test_one_model_in_two_places_never_takes_two_sets_of_weights(path):
    relume.save(path, {"a": Model(w=np.ones(1)), "b": Model(w=np.full(1, 2.0))})
    one = Model(w=np.zeros(1))
    with pytest.raises(relume.ContractError, match="tied"):
        relume.restore(path, {"a": one, "b": one})


@pytest.mark.parametrize("enabled", [True, False])
def test_saves_that_overlap_leave_the_garbage_collector_as_it_was(tmp_path, enabled):
    class Waiting(Array):
        def get(self, box):
            self.value[0].set()
            self.value[1].wait()
            return np.zeros(1)

    saves = []
    gc.enable() if enabled else gc.disable()
    try:
        for name in "ab":
            array = Waiting((1,), np.dtype(float), (threading.Event(), threading.Event()))
            thread = threading.Thread(target=relume.save, args=(tmp_path / name, array))
            thread.start()
            array.value[0].wait()
            saves.append((thread, array.value[1]))
        for thread, go_on in saves:
            go_on.set()
            thread.join()
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
