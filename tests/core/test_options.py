"""`sources`, `keep`, `unexpected`, `cast`, `trainable` and `donate`, alone and together."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact, damage
from toy_framework import Immutable, Model, Optimizer, Stateful, parameter


def arrays(tree):
    """Turn each number of a tree into an array."""
    if isinstance(tree, dict):
        return {key: arrays(value) for key, value in tree.items()}
    return np.full(4, tree, float)


def refused(path, target, named, **options):
    with pytest.raises(relume.ContractError, match=named) as caught:
        relume.restore(path, target, **options)
    assert caught.value.modified is False


class TestSources:
    @pytest.fixture(autouse=True)
    def _saved(self, path):
        state = {"model": {"w": 1, "b": 2}, "ema": {"w": 3, "b": 4}}
        relume.save(path, arrays(state) | {"step": 5, "log": {"loss": 0.5}})

    @pytest.mark.parametrize(
        ("sources", "expected"),
        [
            ({"model": "ema"}, {"model": {"w": 3, "b": 4}}),
            ({"net": "model"}, {"net": {"w": 1, "b": 2}}),
            ({"": "ema"}, {"w": 3, "b": 4}),
            ({"net/": "/ema/"}, {"net": {"w": 3, "b": 4}}),
            (
                {"model": "ema", "ema": "model"},
                {"model": {"w": 3, "b": 4}, "ema": {"w": 1, "b": 2}},
            ),
            ({"a": "ema", "b": "ema"}, {"a": {"w": 3, "b": 4}, "b": {"w": 3, "b": 4}}),
            ({"model": "ema"}, {"model": {"w": 3, "b": 4}, "ema": {"w": 3, "b": 4}}),
            ({"model/kernel": "model/w"}, {"model": {"kernel": 1, "b": 2}}),
            ({"model/w": "ema/w"}, {"model": {"w": 3, "b": 2}}),
            ({"net/body": "ema"}, {"net": {"body.w": 3, "body.b": 4}}),
            ({"x": "ema/b"}, {"x": 4}),
            ({"mode": "ema"}, {"mode": {"w": 3, "b": 4}, "model": {"w": 1, "b": 2}}),
        ],
        ids=str,
    )
    def test_a_prefix_redirects_what_is_under_it(self, path, sources, expected):
        def zeroed(tree):
            return {k: zeroed(v) for k, v in tree.items()} if isinstance(tree, dict) else 0

        state = relume.restore(path, arrays(zeroed(expected)), sources=sources)
        assert_exact(state, arrays(expected))

    @pytest.mark.parametrize("order", [1, -1])
    def test_the_longest_prefix_wins(self, path, order):
        sources = dict([("net", "ema"), ("net/b", "model/b")][::order])
        target = arrays({"net": {"w": 0, "b": 0}})
        relume.restore(path, target, sources=sources, unexpected="ignore")
        assert_exact(target, arrays({"net": {"w": 3, "b": 2}}))

    def test_plain_values_are_redirected_too(self, path):
        sources = {"at": "step", "history": "log", "best/value": "log/loss"}
        state = relume.restore(
            path, {"at": 0, "history": {}, "best": {"value": 0}}, sources=sources
        )
        assert state == {"at": 5, "history": {"loss": 0.5}, "best": {"value": 0.5}}

    def test_a_bare_model_is_a_target(self, path):
        model = Model(w=parameter(np.zeros(4)), b=parameter(np.zeros(4)))
        assert relume.restore(path, model, sources={"": "ema"}) is model
        assert model.w.values[0] == 3

    def test_the_saved_root_is_a_source(self, path):
        relume.save(path, arrays({"w": 1}), overwrite=True)
        state = relume.restore(path, arrays({"model": {"w": 0}}), sources={"model": ""})
        assert_exact(state, arrays({"model": {"w": 1}}))

    def test_a_dot_is_a_boundary_in_the_saved_prefix(self, path):
        relume.save(path, arrays({"ema": {"module.l.0.w": 1, "n_averaged": 2}}), overwrite=True)
        state = relume.restore(
            path, arrays({"model": {"l.0.w": 0}}), sources={"model": "ema/module"}
        )
        assert_exact(state, arrays({"model": {"l.0.w": 1}}))

    def test_a_function_sees_each_target_path_and_all_saved_paths(self, path):
        asked = {}

        def source(target_path, saved_paths):
            asked[target_path] = set(saved_paths)
            return "ema/w" if target_path == "model/w" else None

        target = arrays({"model": {"w": 0, "b": 0}})
        relume.restore(path, target, sources=source, unexpected="ignore")
        assert_exact(target, arrays({"model": {"w": 3, "b": 2}}))
        assert asked.keys() == {"model/w", "model/b"}
        assert asked["model/w"] >= {"model/w", "model/b", "ema/w", "ema/b"}

    def test_a_function_can_load_one_item_into_another(self, path):
        target = arrays({"model": {"w": 0, "b": 0}}) | {"step": 0}
        relume.restore(path, target, sources=lambda p, saved: p.replace("model/", "ema/"))
        assert_exact(target, arrays({"model": {"w": 3, "b": 4}}) | {"step": 5})

    def test_what_is_left_under_a_source_in_use_is_unexpected(self, path):
        refused(path, arrays({"net": {"w": 0}}), "ema/b", sources={"net": "ema"})

    @pytest.mark.parametrize(
        ("sources", "named"),
        [
            ({"modle": "ema"}, "modle"),
            ({"model": "emma"}, "emma.*'ema"),
            ({"model/w": "ema/w", "model.w": "ema/b"}, "ambiguous"),
            (lambda path, saved: "nowhere", "nowhere"),
        ],
    )
    def test_a_faulty_source_is_refused(self, path, sources, named):
        refused(path, arrays({"model": {"w": 0, "b": 0}}), named, sources=sources)

    def test_a_source_that_names_two_leaves_is_refused(self, path):
        relume.save(path, arrays({"s": {"a.b": {"w": 1}, "a": {"b": {"w": 2}}}}), overwrite=True)
        refused(path, arrays({"x": {"w": 0}}), "ambiguous", sources={"x": "s.a.b"})

    def test_one_leaf_feeds_several_without_tying_them(self, path):
        state = relume.restore(path, {"a": None, "b": None}, sources={"a": "ema/w", "b": "ema/w"})
        assert_exact(state, arrays({"a": 3, "b": 3}))
        assert not np.shares_memory(state["a"], state["b"])

    def test_an_optimizer_follows_its_renamed_model(self, path):
        old = Model(a=parameter([1.0]), b=parameter([2.0]))
        relume.save(path, {"old": old, "opt": Optimizer([old.a, old.b], fill=10)}, overwrite=True)
        new = Model(a=parameter([0.0]), b=parameter([0.0]))
        optimizer = Optimizer([new.b, new.a])
        relume.restore(path, {"new": new, "opt": optimizer}, sources={"new": "old"})
        assert [optimizer.slots[p].values[0] for p in (new.a, new.b)] == [10, 11]


class TestKeep:
    def test_kept_leaves_keep_their_values_and_need_not_be_saved(self, path):
        relume.save(path, arrays({"model": {"q.weight": 1}}))
        target = arrays({"model": {"q.weight": 0, "q.lora.a": 7}}) | {"step": 3}
        relume.restore(path, target, keep=["**/lora/**", "step"])
        assert_exact(target, arrays({"model": {"q.weight": 1, "q.lora.a": 7}}) | {"step": 3})

    def test_a_kept_leaf_is_neither_read_nor_compared(self, path):
        relume.save(path, {"body": np.ones(4), "head": np.full(10, 2.0)})
        damage(path, np.full(10, 2.0))
        target = {"body": np.zeros(4), "head": np.full(3, 7)}
        relume.restore(path, target, keep=["head"])
        assert_exact(target, {"body": np.ones(4), "head": np.full(3, 7)})

    def test_a_kept_subtree_may_differ_in_any_way(self, path):
        relume.save(path, arrays({"model": {"w": 1, "head": {"w": 2, "b": 3}}}))
        target = arrays({"model": {"w": 0, "head": {"kernel": 7}}})
        relume.restore(path, target, keep=["model/head"])
        assert_exact(target, arrays({"model": {"w": 1, "head": {"kernel": 7}}}))

    def test_a_kept_object_is_not_loaded(self, path):
        relume.save(path, {"scheduler": Stateful({"n": 1}), "step": 1})
        scheduler = Stateful({"n": 0}, on_load=pytest.fail)
        assert relume.restore(path, {"scheduler": scheduler, "step": 0}, keep=["scheduler"])["step"]

    def test_a_part_of_what_is_replaced_can_be_kept(self, path):
        relume.save(path, {"cfg": {"rate": 1, "depth": 2}, "sched": Stateful({"rate": 1, "n": 2})})
        target = {"cfg": {"rate": 7, "depth": 0, "new": 8}, "sched": Stateful({"rate": 7, "n": 0})}
        relume.restore(path, target, keep=["*/rate", "cfg/new"])
        assert target["cfg"] == {"rate": 7, "depth": 2, "new": 8}
        assert target["sched"].state == {"rate": 7, "n": 2}

    def test_an_item_of_a_plain_list_can_be_kept(self, path):
        relume.save(path, {"groups": [{"rate": 1, "n": 2}]})
        state = relume.restore(path, {"groups": [{"rate": 7, "n": 0}]}, keep=["groups/0/rate"])
        assert state == {"groups": [{"rate": 7, "n": 2}]}

    def test_keep_wins_over_sources(self, path):
        relume.save(path, arrays({"ema": {"w": 1, "b": 2}}))
        target = arrays({"model": {"w": 0, "b": 7}})
        relume.restore(path, target, sources={"model": "ema"}, keep=["model/b"])
        assert_exact(target, arrays({"model": {"w": 1, "b": 7}}))

    def test_a_kept_view_of_a_restored_array_is_not_silently_overwritten(self, path):
        relume.save(path, {"w": np.ones((2, 2))})
        w = np.zeros((2, 2))
        refused(path, {"w": w, "same": w}, "same", keep=["same"])


class TestUnexpected:
    @pytest.fixture(autouse=True)
    def _saved(self, path):
        relume.save(path, arrays({"model": {"w": 1, "extra": 2}, "optimizer": {"mu": 3}}))

    def test_it_is_an_error_by_default(self, path):
        refused(path, arrays({"model": {"w": 0}}), "model/extra")

    def test_warn_gives_one_warning_at_the_line_of_the_caller(self, path):
        with pytest.warns(UserWarning, match="model/extra") as seen:
            state = relume.restore(path, arrays({"model": {"w": 0}}), unexpected="warn")
        assert [warning.filename for warning in seen] == [__file__]
        assert_exact(state, arrays({"model": {"w": 1}}))

    def test_ignore_is_silent(self, path):
        with warnings.catch_warnings(action="error"):
            state = relume.restore(path, arrays({"model": {"w": 0}}), unexpected="ignore")
        assert_exact(state, arrays({"model": {"w": 1}}))

    def test_ignore_does_not_excuse_a_missing_leaf(self, path):
        refused(path, arrays({"model": {"w": 0, "b": 0}}), "model/b", unexpected="ignore")

    def test_other_items_are_not_read(self, path):
        damage(path, arrays(3))
        state = relume.restore(path, arrays({"model": {"w": 0, "extra": 0}}))
        assert_exact(state, arrays({"model": {"w": 1, "extra": 2}}))

    def test_an_item_is_not_mistaken_for_another_that_starts_with_its_name(self, path):
        relume.save(path, arrays({"model": {"w": 1}, "model.ema": {"w": 2}}), overwrite=True)
        assert relume.check(path, arrays({"model": {"w": 0}})).ok

    def test_a_longer_list_at_the_root_is_noticed(self, path):
        relume.save(path, [np.ones(1), np.ones(1)], overwrite=True)
        refused(path, [np.zeros(1)], "1")


class TestCast:
    @pytest.mark.parametrize(
        ("saved", "wanted"),
        [
            *(("f4", "f8"), ("f8", "f2"), ("i8", "i2"), ("i4", "f4"), ("f4", "c8"), (">f4", "<f8")),
            *(("f4", ml_dtypes.bfloat16), (ml_dtypes.bfloat16, "f2"), ("u1", "?")),
            (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16),
            (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        ],
    )
    def test_true_converts_to_the_dtype_of_the_target(self, path, saved, wanted):
        values = np.array([0, 1, 1.7, 96]).astype(saved)
        relume.save(path, {"a": values, "b": values.copy()})
        mutable = np.zeros(4, wanted)
        state = relume.restore(path, {"a": mutable, "b": Immutable(mutable)}, cast=True)
        assert_exact([mutable, state["b"].values], [values.astype("f8").astype(wanted)] * 2)

    def test_saved_gives_an_immutable_target_the_saved_dtype(self, path):
        relume.save(path, [np.ones(2, "f2")])
        [new] = relume.restore(path, [Immutable(np.zeros(2, "f4"), "gpu:1")], cast="saved")
        assert (new.values.dtype, new.device) == ("f2", "gpu:1")

    def test_saved_cannot_change_a_mutable_target(self, path):
        relume.save(path, {"w": np.ones(2, "f2")})
        refused(path, {"w": np.zeros(2, "f4")}, "float16.*float32", cast="saved")

    @pytest.mark.parametrize("cast", [True, "saved"])
    def test_shapes_must_always_agree(self, path, cast):
        relume.save(path, {"w": np.ones(2, "f2")})
        refused(path, {"w": Immutable(np.zeros(3, "f4"))}, "shape", cast=cast)

    @pytest.mark.parametrize("values", [[2**40], [1j], [np.nan], [1e30]], ids=str)
    def test_a_value_that_has_no_counterpart_is_refused(self, path, values):
        relume.save(path, {"w": np.array(values)})
        with pytest.raises(relume.ContractError, match="w"):
            relume.restore(path, {"w": np.zeros(1, np.int32)}, cast=True)


class TestTrainable:
    @staticmethod
    def model(base, lora):
        return Model(base=parameter([1.0], base), lora=parameter([2.0], lora))

    def test_patterns_say_which_leaves_train(self, path):
        state = {"p": arrays({"base": 1, "lora": 2}), "m": self.model(True, False)}
        relume.save(path, state, trainable=["**/lora"])
        flags = {name: leaf.trainable for name, leaf in relume.open(path).leaves.items()}
        assert flags == {"p/base": False, "p/lora": True, "m/base": True, "m/lora": False}

    def test_a_change_lists_the_ids_that_changed(self, path):
        relume.save(path, {"model": self.model(False, True)})
        refused(path, {"model": self.model(True, True)}, "trainable now.*model/base")
        refused(path, {"model": self.model(False, False)}, "frozen now.*model/lora")
        assert relume.check(path, {"model": self.model(True, False)}, check_trainable=False).ok

    @pytest.mark.parametrize(
        ("then", "now", "ok"),
        [
            *((["a"], ["a"], True), (["a"], ["b"], False), ([], ["a"], False), (["a"], [], False)),
            *((None, ["a"], True), (["a"], None, True)),
        ],
    )
    def test_sets_are_compared_wherever_both_sides_know_them(self, path, then, now, ok):
        relume.save(path, arrays({"a": 1, "b": 2}), trainable=then)
        assert relume.check(path, arrays({"a": 0, "b": 0}), trainable=now).ok is ok

    def test_a_renamed_leaf_is_compared_with_its_source(self, path):
        relume.save(path, {"old": self.model(False, True)})
        assert relume.check(path, {"new": self.model(False, True)}, sources={"new": "old"}).ok
        refused(path, {"new": self.model(True, True)}, "new/base", sources={"new": "old"})

    def test_a_leaf_whose_own_path_was_saved_is_compared_with_that_path(self, path):
        relume.save(path, {"model": self.model(True, True), "ema": self.model(False, False)})
        assert relume.check(path, {"model": self.model(True, True)}, sources={"model": "ema"}).ok
        refused(path, {"model": self.model(False, True)}, "model/base", sources={"model": "ema"})

    def test_a_pattern_that_matches_nothing_is_refused(self, path):
        with pytest.raises(relume.ContractError, match="lroa"):
            relume.save(path, arrays({"lora": 1}), trainable=["lroa"])
        assert not path.exists()
        relume.save(path, arrays({"lora": 1}))
        refused(path, arrays({"lora": 0}), "lroa", trainable=["lroa"])


class TestDonate:
    @pytest.fixture(autouse=True)
    def _saved(self, path):
        relume.save(path, arrays({"a": 1, "b": 2}))

    @pytest.mark.parametrize("donate", [False, True])
    def test_it_frees_what_is_replaced_but_never_what_is_kept(self, path, donate):
        a, b = Immutable(arrays(0)), Immutable(arrays(0))
        state = relume.restore(path, {"a": a, "b": b}, keep=["b"], donate=donate)
        assert (a.freed, b.freed, state["a"].freed, state["b"]) == (donate, False, False, b)

    @pytest.mark.parametrize("kept", ["a", "b"])
    def test_an_array_that_is_kept_under_another_name_is_not_freed(self, path, kept):
        shared = Immutable(arrays(0))
        state = relume.restore(path, {"a": shared, "b": shared}, keep=[kept], donate=True)
        assert state[kept] is shared and not shared.freed

    def test_an_array_inside_a_kept_object_is_not_freed(self, path):
        shared = Immutable(arrays(0))
        target = {"a": shared, "teacher": Stateful({"w": shared})}
        relume.restore(path, target, keep=["teacher"], donate=True)
        assert not shared.freed

    def test_a_refusal_frees_nothing(self, path):
        a = Immutable(arrays(0))
        refused(path, {"a": a, "b": Immutable([0.0])}, "shape", donate=True)
        assert not a.freed


@pytest.mark.parametrize(
    "options", [{"unexpected": "skip"}, {"cast": "yes"}, {"on_resize": {"*": "last"}}], ids=str
)
def test_an_unknown_choice_is_refused_with_the_known_ones(path, options):
    relume.save(path, {"step": 1})
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be one of"):
        relume.restore(path, {"step": 0}, **options)


def _layers(spell, count):
    return {spell(index): np.full(2, index + 1.0) for index in range(count)}


@pytest.mark.parametrize(
    ("saved", "source"),
    [
        ({"net": _layers("h.{}.w".format, 3), "other": np.ones(1)}, "net/h.{}.w"),
        (_layers("h.{}.w".format, 3), "h.{}.w"),
        (_layers("layer{}.w".format, 3), "layer{}.w"),
        ({f"layer{index}": {"w": np.full(2, index + 1.0)} for index in range(3)}, "layer{}/w"),
    ],
)
def test_what_a_function_for_sources_leaves_over_is_unexpected(path, saved, source):
    relume.save(path, saved)
    target = {"model": [{"w": np.zeros(2)} for _ in range(2)]}

    def sources(name, known):
        return source.format(name.split("/")[1])

    with pytest.raises(relume.ContractError, match=f"in the target: {source.format(2)};"):
        relume.restore(path, target, sources=sources)
    relume.restore(path, target, sources=sources, unexpected="ignore")
    assert [layer["w"][0] for layer in target["model"]] == [1, 2]


def test_a_function_that_mixes_two_items_leaves_the_other_items_alone(path):
    items = {"ema": {"a": np.ones(1)}, "raw": {"b": np.ones(1)}, "optimizer": {"a": np.ones(1)}}
    relume.save(path, items)
    target = {"model": {"a": np.zeros(1), "b": np.zeros(1)}}
    sources = {"model/a": "ema/a", "model/b": "raw/b"}
    assert relume.check(path, target, sources=lambda name, known: sources[name]).ok
