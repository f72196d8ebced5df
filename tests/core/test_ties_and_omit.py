"""Tied storage is written once, and omitted parameters not at all."""

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, data_files
from relume.plugin import capture
from toy_framework import Immutable, Model, Optimizer, Stateful, buffer, parameter

BIG = np.arange(10_000.0)


def stored_bytes(path):
    return sum(file.stat().st_size for file in data_files(path))


def tied(values=BIG, trainable=True):
    shared = parameter(values, trainable)
    return Model(embed=shared, head=shared)


def untied(embed=BIG, head=BIG):
    return Model(embed=parameter(embed), head=parameter(head))


class TestTies:
    def test_tied_storage_is_written_once_and_stays_tied(self, path):
        relume.save(path, {"model": tied()})
        assert stored_bytes(path) < 1.5 * BIG.nbytes
        model = relume.restore(path, {"model": tied(0 * BIG)})["model"]
        assert model.head is model.embed
        assert_exact(model.head.values, BIG)

    def test_numpy_arrays_are_tied_by_their_memory(self, path):
        relume.save(path, {"a": BIG, "b": BIG[:], "part": BIG[:5], "back": BIG[::-1][:5]})
        assert stored_bytes(path) < 1.5 * BIG.nbytes
        state = relume.load(path)
        assert state["a"] is state["b"]
        assert_exact([state["part"], state["back"]], [BIG[:5], BIG[::-1][:5]])

    def test_immutable_arrays_are_never_tied(self, path):
        alias = Immutable([1.0])
        relume.save(path, {"params": alias, "ema": alias})
        assert [leaf.tied_to for leaf in relume.open(path).leaves.values()] == [None, None]

    def test_copies_that_state_dicts_make_in_passing_are_not_tied(self, path):
        class Copying(Stateful):
            def state_dict(self):
                return {"w": np.full(64, self.state)}

        relume.save(path, [Copying(i) for i in range(20)])
        assert [item["w"][0] for item in relume.load(path)] == list(range(20))

    def test_tied_weights_load_into_an_untied_model(self, path):
        relume.save(path, {"model": tied()})
        model = relume.restore(path, {"model": untied(0 * BIG, 0 * BIG)})["model"]
        assert model.head is not model.embed
        assert_exact([model.embed.values, model.head.values], [BIG, BIG])

    def test_but_not_if_an_optimizer_is_restored_too(self, path):
        model = tied()
        relume.save(path, {"model": model, "opt": Optimizer([model.embed])})
        model = untied(0 * BIG, 0 * BIG)
        with pytest.raises(relume.ContractError, match="tied") as caught:
            relume.restore(path, {"model": model, "opt": Optimizer([model.embed, model.head])})
        assert not caught.value.modified and not model.embed.values.any()

    def test_an_optimizer_finds_a_tied_parameter_under_either_name(self, path):
        model = tied()
        relume.save(path, {"model": model, "opt": Optimizer([model.embed], fill=5)})
        shared = parameter(0 * BIG)
        state = {"model": Model(head=shared, embed=shared), "opt": Optimizer([shared])}
        assert relume.restore(path, state)["opt"].slots[shared].values[0] == 5

    def test_untied_weights_load_into_a_tied_model_only_if_they_are_equal(self, path):
        relume.save(path, {"model": untied()})
        assert_exact(relume.restore(path, {"model": tied(0 * BIG)})["model"].head.values, BIG)
        relume.save(path, {"model": untied(head=np.append(BIG[:-1], 0))}, overwrite=True)
        model = tied(0 * BIG)
        with pytest.raises(relume.ContractError, match=r"model/head.*model/embed"):
            relume.restore(path, {"model": model})
        assert not model.embed.values.any()

    def test_equal_bits_of_different_dtypes_are_not_equal_weights(self, path):
        relume.save(path, {"model": untied(np.ones(2), np.ones(2).view(np.int64))})
        with pytest.raises(relume.ContractError, match="model/head"):
            relume.restore(path, {"model": tied(np.zeros(2))}, cast=True)

    def test_the_second_name_is_enough_to_read_a_tied_leaf(self, path):
        relume.save(path, {"first": BIG, "second": BIG})
        assert_exact(relume.restore(path, {"second": 0 * BIG})["second"], BIG)
        assert_exact(relume.open(path).read("second"), BIG)

    def test_a_tie_inside_a_state_dict_comes_back(self, path):
        relume.save(path, {"item": Stateful({"a": BIG, "b": BIG})})
        state = relume.restore(path, {"item": Stateful()})["item"].state
        assert state["a"] is state["b"]

    def test_different_views_of_one_memory_are_stored_apart_and_come_back(self, path):
        relume.save(path, {"w": BIG.reshape(100, 100), "transposed": BIG.reshape(100, 100).T})
        w = np.zeros((100, 100))
        relume.restore(path, {"w": w, "transposed": w.T})
        assert_exact(w, BIG.reshape(100, 100))


def adapted(base=BIG, lora=0.0, mean=0.0):
    return Model(base=parameter(base, False), lora=parameter([lora]), mean=buffer([mean]))


class TestOmit:
    def test_only_frozen_parameters_are_left_out(self, path):
        relume.save(path, {"model": adapted(lora=1.0, mean=2.0)}, omit=["model"])
        leaves = relume.open(path).leaves
        assert [name for name, leaf in leaves.items() if leaf.omitted] == ["model/base"]
        assert (leaves["model/base"].shape, leaves["model/base"].dtype) == (BIG.shape, BIG.dtype)
        assert stored_bytes(path) < BIG.nbytes / 4
        model = relume.restore(path, {"model": adapted()})["model"]
        assert (model.lora.values, model.mean.values) == (1, 2)

    def test_an_omitted_leaf_stays_where_it_is_even_when_donating(self, path):
        options = {"trainable": ["lora"]}
        relume.save(path, {"base": BIG, "lora": np.ones(1)}, omit=["base"], **options)
        base = Immutable(BIG)
        state = relume.restore(path, {"base": base, "lora": np.zeros(1)}, donate=True, **options)
        assert state["base"] is base and not base.freed

    @pytest.mark.parametrize(
        "change",
        [
            lambda w: np.where(w == 4321, np.nextafter(w, 0), w),
            lambda w: np.where(w == 0, -0.0, w),
            lambda w: w[::-1],
            lambda w: w.T,
            lambda w: -w,
            lambda w: w[[1, 0, *range(2, 100)]],
            lambda w: w.astype("f4"),
            lambda w: w.view("i8"),
            lambda w: w.reshape(-1),
        ],
    )
    def test_a_different_base_is_refused_before_anything_changes(self, path, change):
        base = BIG.reshape(100, 100)
        relume.save(path, {"model": adapted(base, lora=1.0)}, omit=["model"])
        model = adapted(change(base))
        with pytest.raises(relume.ContractError, match="model/base") as caught:
            relume.restore(path, {"model": model}, cast=True)
        assert not caught.value.modified and model.lora.values == 0

    @pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "c16"])
    @pytest.mark.parametrize("shape", [(), (0, 2), (3, 1, 2)])
    def test_any_dtype_and_shape_can_be_omitted(self, path, dtype, shape):
        relume.save(path, {"w": np.ones(shape, dtype)}, trainable=[], omit=["w"])
        assert relume.check(path, {"w": np.ones(shape, dtype)}).ok
        assert relume.check(path, {"w": np.zeros(shape, dtype)}).ok is (0 in shape)

    @pytest.mark.parametrize("base", [None, Immutable(BIG, abstract=True)])
    def test_a_target_without_the_values_is_refused(self, path, base):
        relume.save(path, {"base": BIG}, trainable=[], omit=["base"])
        with pytest.raises(relume.ContractError, match=r"base.*omitted"):
            relume.restore(path, {"base": base})

    def test_keep_accepts_another_base(self, path):
        relume.save(path, {"model": adapted(lora=1.0)}, omit=["model"])
        model = relume.restore(path, {"model": adapted(-BIG)}, keep=["model/base"])["model"]
        assert model.lora.values == 1

    def test_a_renamed_base_is_still_compared(self, path):
        relume.save(path, {"old": adapted()}, omit=["old"])
        assert relume.check(path, {"new": adapted()}, sources={"new": "old"}).ok
        assert not relume.check(path, {"new": adapted(-BIG)}, sources={"new": "old"}).ok

    def test_tied_frozen_weights_are_omitted_under_both_names(self, path):
        relume.save(path, {"model": tied(trainable=False)}, omit=["model"])
        assert all(leaf.omitted for leaf in relume.open(path).leaves.values())
        assert relume.check(path, {"model": tied(trainable=False)}).ok

    def test_the_state_of_other_objects_is_always_stored(self, path):
        state = {"base": BIG, "data": Stateful({"order": np.arange(4)}), "rng": relume.RNG()}
        relume.save(path, state, trainable=[], omit=["**"])
        assert [name for name, leaf in relume.open(path).leaves.items() if leaf.omitted] == ["base"]

    @pytest.mark.parametrize(
        ("options", "named"),
        [({"omit": ["bsae"], "trainable": []}, "bsae"), ({"omit": ["base"]}, "trainable=")],
    )
    def test_a_pattern_that_cannot_be_honoured_is_refused(self, path, options, named):
        with pytest.raises(relume.ContractError, match=named):
            relume.save(path, {"base": BIG}, **options)
        assert not path.exists()

    def test_reading_does_not_invent_omitted_values(self, path):
        relume.save(path, {"model": adapted(lora=1.0)}, omit=["model"])
        model = relume.load(path)["model"]
        assert model["lora"] == 1 and model["base"].omitted
        assert relume.open(path).verify()


def test_a_fingerprint_follows_content_and_place_from_one_save_to_the_next():
    def fingerprint(values):
        snapshot = capture({"w": values}, trainable=[], omit=["w"])
        return snapshot.record.leaves["w"].fingerprint

    # Its halves have the same bytes, and only their places tell their sums apart.
    base = np.tile(np.arange(1 << 20, dtype=np.uint16), (2, 1))
    before = fingerprint(base)
    assert int(before, 16) != 2 * int(fingerprint(base[:1]), 16) % 2**64
    assert fingerprint(base.reshape(4, -1)) != before
    base[1, -1] ^= 1
    assert fingerprint(base) != before
    base[1, -1] ^= 1
    assert fingerprint(base) == before


class DictModel(Model, dict):
    """A module whose class is a dict, as MLX's is."""


@pytest.mark.parametrize("kind", [Model, DictModel])
@pytest.mark.parametrize("options", [{}, {"keep": ["other"]}, {"sources": {"other": "embed/w"}}])
def test_a_shared_module_stays_shared(path, kind, options):
    def model(values):
        shared = kind(w=parameter(values))
        return Model(embed=shared, head=shared, other=parameter(values))

    relume.save(path, model([1.0]))
    shared = (target := model([0.0])).embed
    restored = relume.restore(path, target, **options)
    assert restored.embed is restored.head is shared
    assert shared.w.values == [1.0]
