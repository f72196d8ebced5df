"""`grow=`: targets that are larger than what was saved."""

import random

import numpy as np
import pytest

import relume
from relume import ContractError, Source
from toy_framework import Immutable, Model, Optimizer, Tensor, parameter, shard

SAVED = np.arange(1.0, 7).reshape(2, 3)


def padded(values, shape, rest):
    whole = np.full(shape, rest, values.dtype)
    whole[tuple(map(slice, values.shape))] = values
    return whole


def test_random_shapes_and_shards_get_the_corner(path):
    rng = random.Random(0)
    for _ in range(40):
        shape = [rng.randint(0, 4) for _ in range(rng.randint(1, 3))]
        saved = np.arange(np.prod(shape)).reshape(shape)
        relume.save(path, {"w": saved}, overwrite=True)
        larger = [size + rng.randint(0, 3) for size in shape]
        place = rng.randrange(3), 3, rng.randrange(len(shape))
        for role, rest in [("parameter", -1), ("slot", 0)]:
            part = shard(np.full(larger, -1, rng.choice([np.int64, np.float32])), *place, role=role)
            relume.restore(path, {"w": part}, grow=["w"], cast=True)
            expected = shard(padded(saved, larger, rest), *place)
            np.testing.assert_array_equal(part.values, expected.values)


@pytest.mark.parametrize(
    ("shape", "grow", "is_advised"),
    [((4, 3), [], True), ((4, 3), ["v"], True), ((4, 2), ["w"], False), ((2, 3, 1), ["w"], False)],
)
def test_only_what_is_named_grows_and_nothing_shrinks(path, shape, grow, is_advised):
    relume.save(path, {"w": SAVED, "v": SAVED + 1})
    target = {"w": np.zeros(shape), "v": np.zeros((2, 3))}
    with pytest.raises(ContractError, match=r"w: the saved shape is \(2, 3\)") as caught:
        relume.restore(path, target, grow=grow)
    assert ("grow=" in str(caught.value)) == is_advised
    assert not target["w"].any() and not target["v"].any()


def test_a_pattern_must_match_but_need_not_grow(path):
    relume.save(path, {"w": SAVED})
    assert relume.check(path, {"w": np.zeros((2, 3))}, grow="w")
    assert "'v' in grow= matches nothing" in str(relume.check(path, {"w": None}, grow="v"))


def test_an_immutable_array_that_stands_twice_keeps_its_rest_when_donated(path):
    relume.save(path, {"w": SAVED, "ema": -SAVED})
    old = Immutable(np.full((3, 3), 9.0))
    state = relume.restore(path, {"w": old, "ema": old}, grow=["w", "ema"], donate=True)
    np.testing.assert_array_equal(state["ema"].values, padded(-SAVED, (3, 3), 9))
    assert not old.freed


def test_an_abstract_weight_has_no_rest_to_keep(path):
    relume.save(path, {"w": SAVED})
    target = {"w": Immutable(np.zeros((3, 3)), abstract=True)}
    assert "give it values and name it in grow=" in str(relume.check(path, target))
    assert "has no values to keep" in str(relume.check(path, target, grow=["w"]))


@pytest.mark.parametrize("name", ["embed", "head"])
def test_any_name_of_a_tied_array_will_do(path, name):
    relume.save(path, {"embed": SAVED, "head": SAVED})
    tied = np.full((3, 3), 9.0)
    relume.restore(path, {"embed": tied, "head": tied}, grow=[name])
    np.testing.assert_array_equal(tied, padded(SAVED, (3, 3), 9))


def test_a_source_grows(path):
    relume.save(path, {"w": SAVED})
    state = relume.restore(path, {"x": np.ones((4, 2))}, sources={"x": Source("w").T}, grow=["x"])
    np.testing.assert_array_equal(state["x"], padded(SAVED.T, (4, 2), 1))


def test_an_omitted_base_must_be_in_the_corner(path):
    relume.save(path, {"base": SAVED, "lora": np.ones(1)}, trainable=["lora"], omit=["base"])
    target = {"base": padded(SAVED, (4, 3), 9), "lora": np.zeros(1)}
    assert relume.check(path, target, grow=["base"])
    target["base"][0, 0] = 0
    assert "not the ones it was saved with" in str(relume.check(path, target, grow=["base"]))


def trained(shape, fill):
    model = Model(embed=parameter(np.full(shape, fill)), other=parameter(np.full(shape, fill)))
    return {"optimizer": Optimizer(vars(model).values(), fill), "model": model}


def test_slots_grow_only_with_their_own_weight(path):
    relume.save(path, trained((2,), 1.0))
    target = trained((3,), 5.0)
    report = relume.check(path, target, grow=["model/embed"], keep=["model/other"])
    assert [problem.split(":")[0] for problem in report.problems] == ["optimizer/slots/model/other"]
    relume.restore(path, target, grow=["model/embed"], keep=["**/other"])
    assert target["model"].embed.values.tolist() == [1, 1, 5]
    slots = [slot.values.tolist() for slot in target["optimizer"].slots.values()]
    assert slots == [[1, 1, 0], [6, 6, 6]]


def test_a_slot_that_stays_at_the_old_size_is_named(path):
    before, after = trained((2,), 1.0), trained((3,), 1.0)
    for state in (before, after):
        state["optimizer"].slots[state["model"].embed] = Tensor(np.eye(2), role="slot")
    relume.save(path, before)
    with pytest.warns(relume.InexactWarning, match="though model/embed has grown"):
        relume.restore(path, after, grow=["model"])


@pytest.mark.parametrize("as_function", [False, True])
def test_a_run_resumes_through_a_source_and_grows(tmp_path, as_function):
    table = {"new": Source.concatenate([Source("a"), Source("b")])}
    sources = (lambda target, saved: table.get(target)) if as_function else table
    with relume.Run(tmp_path) as run:
        run.save(1, {"a": np.int64([1]), "b": np.int64([2])})
        step, state = run.resume({"new": np.int64([9, 9, 9])}, sources=sources, grow=["new"])
        assert (step, state["new"].tolist()) == (1, [1, 2, 9])
        run.save(2, {"a": np.int64([1]), "b": np.int64([2]), "c": 3})
        with pytest.raises(ContractError, match="items that the target lacks: c;"):
            run.resume(state, sources=sources, grow=["new"])
