"""Thousands of names in an option cost no more for each than a hundred do."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relume
from relume import Build
from thread_ranks import Job


def names(count):
    return [f"layers.{index}.weight" for index in range(count)]


def weights(count, value=0.0):
    return {name: np.full(1, value) for name in names(count)}


def builds(count):
    return {name: Build(lambda state, saved: np.zeros(1)) for name in names(count)}


def wrong_prefix(path, count):
    assert not relume.check(path, {"net": weights(count)}, sources={"net": "model/layer"}).ok


WORK = {
    "keep": lambda path, n: relume.restore(
        path, {"model": weights(n)}, keep=[f"model/{name}" for name in names(n)]
    ),
    "globs": lambda path, n: relume.restore(
        path, {"model": weights(n)}, keep=[f"**/{name}" for name in names(n)]
    ),
    "trainable": lambda path, n: relume.restore(
        path, {"model": weights(n)}, trainable=[f"model/{name}" for name in names(n)]
    ),
    "sources": lambda path, n: relume.restore(
        path,
        {"net": {name: [np.zeros(1)] for name in names(n)}},
        sources={f"net/{name}/0": f"model/{name}" for name in names(n)},
    ),
    "builds": lambda path, n: relume.restore(path, {"model": builds(n)}),
    "builds under a prefix": lambda path, n: relume.restore(
        path,
        {"net": [Build(lambda state, saved: {"weight": np.zeros(1)}) for _ in range(n)]},
        sources={"net": "model/layers"},
    ),
    "wrong prefix": wrong_prefix,
}


def calls(work):
    """Count the calls of functions, built-in ones too. Unlike a clock, it repeats."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", WORK)
def test_four_times_the_names_are_at_most_five_times_the_work(tmp_path, name):
    counts = []
    for size in (150, 600):
        relume.save(path := tmp_path / str(size), {"model": weights(size, 1.0)})
        counts.append(calls(lambda path=path, size=size: WORK[name](path, size)))
    assert counts[1] < 5 * counts[0]


def test_each_of_many_builds_sees_all_before_it_restored(path):
    relume.save(path, {"parts": [(np.full(1, index + 1),) for index in range(40)]})
    seen = []

    def make(state, saved):
        seen.append(sum(int(part[0][0]) for part in state["parts"] if type(part) is tuple))
        return (Build(lambda state, saved: np.zeros(1, int)),)

    state = relume.restore(path, {"parts": [Build(make) for _ in range(40)]})
    assert seen == [sum(range(index + 1)) for index in range(40)]
    assert [part[0][0] for part in state["parts"]] == list(range(1, 41))


@pytest.mark.parametrize("odd", [3, 20, 39])
def test_a_leftover_or_a_typo_under_any_of_many_builds_is_found(path, odd):
    saved = {index: {"w": np.ones(1)} for index in range(40)}
    saved[odd]["extra"] = np.ones(1)
    relume.save(path, {"parts": saved})

    def target():
        return {"parts": dict.fromkeys(saved, Build(lambda state, saved: {"w": np.zeros(1)}))}

    with pytest.raises(relume.ContractError, match=f"unexpected in the target: parts/{odd}/extra"):
        relume.restore(path, target())
    with pytest.raises(relume.ContractError, match="matches nothing"):
        relume.restore(path, target(), keep=[f"parts/{odd}/v"], unexpected="ignore")


def test_ranks_with_unequal_numbers_of_builds_account_for_everything_together(path):
    relume.save(path, {"model": weights(50, 1.0)})

    def restore(rank, group):
        own = list(builds(50).items())
        target = {"model": dict(own[:21] if rank else own[21:])}
        return relume.restore(path, target, keep=["model/layers.18"], group=group)["model"]

    assert [sum(model.values()) for model in Job(2).run(restore)] == [29, 20]


SEGMENTS = st.sampled_from(["a", "b", "0", "ab"])
GLOBS = st.lists(SEGMENTS | st.sampled_from(["*", "**", "a*"]), min_size=1, max_size=3)


@given(GLOBS, st.sampled_from("./"))
def test_a_pattern_among_many_keeps_what_it_keeps_alone(tmp_path_factory, glob, boundary):
    path = tmp_path_factory.getbasetemp() / "one-among-many"
    inner = {"a": np.ones(1), 0: np.ones(1), "0": {"b.a": np.ones(1)}, "ab.0": np.ones(1)}
    state = {"a": inner, "b.a": inner, "others": weights(9)}
    if not path.exists():
        relume.save(path, state)
    pattern, others = boundary.join(glob), [f"others/{name}" for name in names(9)]
    alone = relume.check(path, state, keep=[pattern]).kept
    among_many = relume.check(path, state, keep=[*others, pattern]).kept
    assert set(among_many) == {*alone, *others}
