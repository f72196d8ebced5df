"""Across processes: what the ranks hold is united at a save, and shared out at a restore."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relume
from exact_trees import assert_exact
from relume import Build, PerRank
from relume.plugin import Box, Stage
from thread_ranks import Job
from toy_framework import Model, Optimizer, Staged, Stateful, Tensor, buffer, parameter, shard

WHOLE = np.arange(35.0).reshape(5, 7)


def save(path, size, state, **options):
    Job(size).run(lambda rank, group: relume.save(path, state(rank), group=group, **options))


def restore(path, size, target, **options):
    return Job(size).run(
        lambda rank, group: relume.restore(path, target(rank), group=group, **options)
    )


def refusals(path, size, target, **options):
    errors = Job(size).errors(
        lambda rank, group: relume.restore(path, target(rank), group=group, **options)
    )
    assert all(isinstance(e, relume.ContractError) and not e.modified for e in errors), errors
    return "\n".join(map(str, errors))


layouts = st.tuples(st.integers(1, 6), st.integers(0, 1))


@settings(max_examples=20)
@given(layouts, layouts)
def test_shards_come_back_under_any_other_layout(tmp_path_factory, before, after):
    path = tmp_path_factory.getbasetemp() / "any-layout"
    save(path, before[0], lambda rank: {"w": shard(WHOLE, rank, *before)}, overwrite=True)
    assert_exact(relume.load(path), {"w": WHOLE})
    states = restore(path, after[0], lambda rank: {"w": shard(0 * WHOLE, rank, *after)})
    assert_exact(np.concatenate([state["w"].values for state in states], after[1]), WHOLE)


def test_replicas_are_written_once_and_the_work_is_spread(path):
    def model(rank):
        return {f"w{i}": parameter(np.full(10_000, i)) for i in range(8)}

    save(path, 4, model)
    sizes = [file.stat().st_size for file in path.glob("*.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 2.5 * 80_000
    assert relume.restore(path, {"w5": np.zeros(10_000, int)})["w5"][0] == 5


def test_shards_that_are_also_replicated_are_written_once(path):
    whole = np.arange(40_000.0)
    save(path, 4, lambda rank: {"w": shard(whole, rank % 2, 2)})
    assert sum(file.stat().st_size for file in path.iterdir()) < 1.1 * whole.nbytes
    assert_exact(relume.load(path), {"w": whole})


@pytest.mark.parametrize(
    "boxes",
    [[(0, 2), (3, 1)], [(0, 3), (2, 2)], [(0, 2), (0, 2)], [(0, 2), (1, 2)], [(0, 2), (3, 2)]],
    ids=["hole", "overlap", "same half", "right volume", "outside"],
)
def test_shards_must_tile_their_array(path, boxes):
    def work(rank, group):
        start, size = boxes[rank]
        part = Tensor(np.ones(size), box=Box((start,), (size,)), shape=(4,))
        relume.save(path, {"weights": part}, group=group)

    for error in Job(2).errors(work):
        assert isinstance(error, relume.Error) and "weights" in str(error)
    assert not path.exists()


def test_one_rank_alone_cannot_save_its_shard_as_the_whole(path):
    with pytest.raises(relume.Error, match="tile"):
        relume.save(path, {"w": shard(WHOLE, 0, 2)}, group=False)


def stage(rank, size, fill=None):
    mine = range(4)[rank * 4 // size : (rank + 1) * 4 // size]
    model = Model(**{f"layer{i}": parameter([i if fill is None else fill]) for i in mine})
    return {"model": model, "optimizer": Optimizer(vars(model).values(), fill or 10 + mine[0])}


@pytest.mark.parametrize("size", [1, 2, 4])
def test_pipeline_stages_are_united_and_can_be_divided_anew(path, size):
    save(path, 2, lambda rank: stage(rank, 2))
    assert [*relume.load(path)["model"]] == ["layer0", "layer1", "layer2", "layer3"]
    states = restore(path, size, lambda rank: stage(rank, size, fill=-9))
    found = [(p.values[0], s.values[0]) for x in states for p, s in x["optimizer"].slots.items()]
    assert found == [(0, 10), (1, 11), (2, 12), (3, 13)]


def test_a_leaf_that_no_rank_takes_is_unexpected(path):
    save(path, 2, lambda rank: stage(rank, 2))
    assert "model/layer3" in refusals(path, 3, lambda rank: stage(rank, 4))


def test_an_item_may_live_on_one_rank_and_a_pattern_may_match_on_one(path):
    def state(rank, fill):
        return {"step": fill} | ({"ema": np.full(2, fill), "log": [fill]} if rank else {})

    save(path, 2, lambda rank: state(rank, 1), trainable=["ema"])
    first, second = restore(path, 2, lambda rank: state(rank, 0), keep=["log"])
    assert_exact([first, second], [{"step": 1}, {"step": 1, "ema": np.full(2, 1), "log": [0]}])


DIFFERING = {
    "number": lambda rank: rank,
    "type": lambda rank: [1, 1.0, True][rank],
    "signed zero": lambda rank: [0.0, -0.0, 0.0][rank],
    "none": lambda rank: None if rank else np.ones(2),
    "list": lambda rank: [rank] * rank,
    "keys": lambda rank: {f"file{rank}": 1},
    "key order": lambda rank: dict.fromkeys("abc"[rank:] + "abc"[:rank], 1),
    "field": lambda rank: {"same": 1, "own": rank},
    "array": lambda rank: np.append(np.zeros(5000), rank),
    "shape": lambda rank: np.zeros(rank),
    "dtype": lambda rank: np.zeros(2, ["i4", "f4", "u4"][rank]),
    "arrays": lambda rank: [np.full(1, rank) for _ in range(rank + 1)],
}


@pytest.mark.parametrize("value", DIFFERING.values(), ids=DIFFERING)
def test_a_value_that_differs_is_kept_for_each_rank(path, value):
    save(path, 3, lambda rank: {"x": value(rank), "object": Stateful({"x": value(rank)})})
    states = restore(path, 3, lambda rank: {"x": None, "object": Stateful()})
    for rank, state in enumerate(states):
        assert_exact([state["x"], state["object"].state], [value(rank), {"x": value(rank)}])
    assert_exact(relume.load(path)["x"], value(0))
    assert "on_resize" in refusals(path, 2, lambda rank: {"x": None})


def test_an_object_never_gains_the_keys_of_another_rank(path):
    save(path, 2, lambda rank: {"loader": Stateful({f"shard{rank}": np.full(2, rank)})})
    states = restore(path, 2, lambda rank: {"loader": Stateful()})
    assert [[*state["loader"].state] for state in states] == [["shard0"], ["shard1"]]


def test_parameters_that_are_plainly_not_replicas_are_kept_per_rank(path):
    save(path, 2, lambda rank: {"expert": parameter(np.full(5000, rank))})
    states = restore(path, 2, lambda rank: {"expert": parameter(np.full(5000, -1))})
    assert [state["expert"].values[-1] for state in states] == [0, 1]


@pytest.mark.parametrize("role", ["parameter", "slot"])
@pytest.mark.parametrize(("size", "place"), [(64_000, 6_400), (5_000_000, 4_400_000)])
def test_copies_that_differ_in_one_element_are_kept_per_rank(path, role, size, place):
    def state(rank):
        values = np.zeros(size, np.float32)
        values[place] = rank
        return {"table": Tensor(values, role=role)}

    save(path, 2, state)
    states = restore(path, 2, lambda rank: state(7))
    assert [state["table"].values[place] for state in states] == [0, 1]


def test_a_difference_that_shows_only_while_writing_leaves_nothing_of_the_first_attempt(path):
    job = Job(2)
    for step in range(3):

        def work(rank, group, step=step):
            table = np.zeros(1 << 18)
            table[5000] = rank * step
            state = {"table": table, "same": np.ones(1 << 18)}
            relume.save(path, state, overwrite=True, files={"note": b"%d" % step}, group=group)
            found = relume.restore(path, {"table": np.ones(1 << 18)}, group=group)
            return found["table"][5000]

        assert job.run(work) == [0, step]
        with relume.open(path) as checkpoint:
            assert checkpoint.verify() and len(checkpoint.record.stored) == (3 if step else 2)
        assert len([*path.glob("*.safetensors")]) == 2


def test_equal_copies_are_one_whatever_their_order_in_memory(path):
    save(path, 2, lambda rank: {"w": np.asarray(WHOLE, order="CF"[rank])})
    assert_exact(relume.restore(path, {"w": 0 * WHOLE}), {"w": WHOLE})


def test_a_tie_is_followed_on_each_rank(path):
    def state(rank):
        own = np.full(2, rank)
        return {"a": own, "b": own, "c": own if rank else np.full(2, 9)}

    save(path, 2, state)
    states = restore(path, 2, lambda rank: {name: np.full(2, -1) for name in "abc"})
    assert_exact(states, [state(0), state(1)])


def test_a_tie_that_only_one_rank_has_does_not_give_it_the_values_of_another(path):
    def state(rank):
        own = np.full(2, rank)
        return {"a": own, "b": own} if rank else {"a": own}

    save(path, 2, state)
    states = restore(path, 2, lambda rank: dict.fromkeys(state(rank)))
    assert_exact(states, [state(0), state(1)])


def test_values_that_are_equal_on_all_ranks_resize_freely(path):
    def state(n):
        return {"step": n, "nan": float("nan"), "w": np.full(2, n), "sched": Stateful({"n": n})}

    save(path, 2, lambda rank: state(5))
    for restored in restore(path, 3, lambda rank: state(0)):
        assert (restored["step"], restored["w"][0], restored["sched"].state) == (5, 5, {"n": 5})


def test_buffers_are_kept_per_rank_and_resize_to_rank_0s(path):
    save(path, 2, lambda rank: Model(mean=buffer([rank + 1])))
    for size, expected in [(2, [1, 2]), (3, [1, 1, 1]), (1, [1])]:
        models = restore(path, size, lambda rank: Model(mean=buffer([0])))
        assert [model.mean.values[0] for model in models] == expected


class TestResize:
    @pytest.fixture(autouse=True)
    def _saved(self, path):
        save(
            path, 4, lambda rank: {"seed": PerRank(7), "at": rank + 10, "w": np.full(1, rank + 20)}
        )

    @staticmethod
    def target(rank):
        return {"seed": PerRank(0), "at": 0, "w": np.zeros(1, int)}

    def values(self, path, size, **options):
        states = restore(path, size, self.target, **options)
        return [(state["seed"].value, state["at"], state["w"][0]) for state in states]

    def test_the_same_number_of_ranks_needs_no_policy(self, path):
        expected = [(7, 10 + rank, 20 + rank) for rank in range(4)]
        assert self.values(path, 4) == self.values(path, 4, on_resize="keep") == expected

    @pytest.mark.parametrize("size", [1, 2, 5])
    def test_another_number_names_the_values_and_the_option(self, path, size):
        text = refusals(path, size, self.target)
        assert all(word in text for word in ("seed (", "at (", "w (", "on_resize"))

    @pytest.mark.parametrize(
        ("policy", "expected"),
        [
            ("keep", (0, 0, 0)),
            ("first", (7, 10, 20)),
            ({"seed": "first", "at": "keep", "w": "first"}, (7, 0, 20)),
            ({"**": "first", "seed": "keep"}, (0, 10, 20)),
            ({"**": "keep", "w": "first"}, (0, 0, 20)),
        ],
        ids=str,
    )
    def test_a_policy_says_what_they_become(self, path, policy, expected):
        assert self.values(path, 2, on_resize=policy) == [expected] * 2

    def test_a_value_that_no_pattern_covers_is_still_an_error(self, path):
        text = refusals(path, 2, self.target, on_resize={"seed": "keep", "w": "keep"})
        assert "at (" in text and "seed (" not in text

    def test_values_that_are_kept_or_left_out_need_no_policy(self, path):
        assert restore(path, 2, lambda rank: {"at": 0}, keep=["at"]) == [{"at": 0}] * 2

    def test_read_gives_rank_0s(self, path):
        assert_exact(relume.load(path), {"seed": 7, "at": 10, "w": np.full(1, 20)})


def test_a_build_sees_the_record_of_its_own_rank(path):
    save(path, 2, lambda rank: {"queue": np.full(rank + 1, rank)})
    build = Build(lambda state, saved: 0 * saved.read())
    assert_exact(
        restore(path, 2, lambda rank: {"queue": build}),
        [{"queue": np.full(1, 0)}, {"queue": np.full(2, 1)}],
    )


def test_ranks_may_have_different_numbers_of_builds(path):
    save(path, 2, lambda rank: {"a": 1, "b": 2})
    part = [0, Build(lambda state, saved: 0)]
    assert restore(path, 2, lambda rank: dict.fromkeys("ab", part[rank])) == [{"a": 1, "b": 2}] * 2


@pytest.mark.parametrize("item", [relume.RNG(), PerRank(1)])
def test_rng_and_per_rank_are_per_rank_even_when_saved_alone(path, item):
    relume.save(path, {"item": item})
    assert "on_resize" in refusals(path, 2, lambda rank: {"item": item})


def test_a_per_rank_value_that_one_rank_lacked_is_not_given_to_it(path):
    save(path, 2, lambda rank: {"step": 1} | ({"own": PerRank(5)} if rank else {}))
    assert "own" in refusals(path, 2, lambda rank: {"own": PerRank(0)})


def test_a_per_rank_value_inside_an_object_comes_back_to_its_rank(path):
    save(path, 2, lambda rank: {"item": Stateful({"own": PerRank(PerRank(np.full(1, rank)))})})
    states = restore(path, 2, lambda rank: {"item": Stateful({"own": PerRank(PerRank(None))})})
    assert [state["item"].state["own"].value.value[0] for state in states] == [0, 1]


@pytest.mark.parametrize("policy", ["error", "keep", "first"])
def test_what_is_unreduced_refuses_every_resize(path, policy):
    def state(rank):
        return {"gradients": Staged(Stage.GRADIENTS, value=rank, per_rank="never")}

    save(path, 2, state)
    assert "gradients" in refusals(path, 1, state, on_resize=policy)


class TestOmit:
    @staticmethod
    def base(values, size, axis):
        options = {"role": "parameter", "trainable": False}
        if axis is None:
            return lambda rank: {"base": Tensor(values, **options)}
        return lambda rank: {"base": shard(values, rank, size, axis, **options)}

    @pytest.mark.parametrize("before", [(1, None), (2, None), (2, 0), (6, 0)])
    def test_the_fingerprint_does_not_depend_on_sharding(self, path, before):
        save(path, before[0], self.base(WHOLE, *before), omit=["base"])
        assert not [*path.glob("*.safetensors")]
        other = np.where(WHOLE == 34, 0, WHOLE)
        for after in [(1, None), (3, None), (3, 1)]:
            assert len(restore(path, after[0], self.base(WHOLE, *after))) == after[0]
            assert "base" in refusals(path, after[0], self.base(other, *after))

    def test_one_replica_with_another_base_is_refused(self, path):
        save(path, 2, self.base(WHOLE, 2, None), omit=["base"])
        for other in (WHOLE + 1, 0 * WHOLE):
            bases = [self.base(values, 2, None) for values in (WHOLE, other)]
            assert "base" in refusals(path, 2, lambda rank, bases=bases: bases[rank](rank))

    def test_bases_that_differ_by_rank_are_each_compared_with_their_own(self, path):
        def state(rank):
            return self.base(WHOLE + rank, 2, None)(rank)

        save(path, 2, state, omit=["base"])
        assert len(restore(path, 2, state)) == 2
        assert "base" in refusals(path, 2, lambda rank: state(1 - rank))
