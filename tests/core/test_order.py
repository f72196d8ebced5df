"""`Build`, the order of a restore, and what an error says of the target."""

import dataclasses
import json
import random

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, damage, flip_bit, portrait
from relume import Build
from relume.plugin import Stage, build_fresh
from toy_framework import Immutable, Model, Optimizer, Staged, Stateful, parameter


def make_model(depth, fill=0.0):
    return Model(layers=[parameter([fill + i]) for i in range(depth)])


def never(*arguments):
    pytest.fail("this must not be called")


@pytest.fixture
def run(path):
    model = make_model(3, fill=1.0)
    optimizer = Optimizer(model.layers, fill=10, rate=0.5)
    state = {"stage": 3, "model": model, "optimizer": optimizer, "scheduler": Stateful({"n": 7})}
    relume.save(path, state, metadata={"name": "run"})
    return path


def test_a_model_takes_its_shape_first_and_its_optimizer_is_rebuilt(run):
    def make_scheduler(state, saved):
        state["optimizer"].rate = 0.0
        return Stateful()

    target = {
        "model": Build(lambda state, saved: make_model(state["stage"])),
        "optimizer": Build(lambda state, saved: Optimizer(state["model"].layers)),
        "scheduler": Build(make_scheduler),
        "stage": 0,
    }
    assert relume.restore(run, target) is target
    assert [p.values[0] for p in target["model"].layers] == [1, 2, 3]
    assert [target["optimizer"].slots[p].values[0] for p in target["model"].layers] == [10, 11, 12]
    assert (target["optimizer"].rate, target["scheduler"].state) == (0.5, {"n": 7})


@pytest.mark.parametrize("model", [make_model(3), Build(lambda state, saved: make_model(3))])
def test_a_build_sees_the_models_before_it_loaded(run, model):
    def make_optimizer(state, saved):
        assert [p.values[0] for p in state["model"].layers] == [1, 2, 3]
        return Optimizer(state["model"].layers)

    state = relume.restore(run, {"model": model, "optimizer": Build(make_optimizer)})
    assert state["optimizer"].rate == 0.5


def test_saved_is_a_lazy_view_of_that_node_alone(run):
    def make(state, saved):
        assert type(saved) is type(relume.open(run))
        assert (saved.format, saved.metadata) == ("relume", {"name": "run"})
        assert [*saved.leaves] == ["layers/0", "layers/1", "layers/2"]
        assert saved.read("layers/2") == 3 and [*saved.read()] == ["layers"]
        return make_model(len(saved.leaves))

    assert (
        len(relume.restore(run, {"net": Build(make)}, sources={"net": "model"})["net"].layers) == 3
    )


def test_a_view_verifies_only_its_own_node(path):
    relume.save(path, {"mine": np.ones(4), "other": np.full(4, 2.0)})
    damage(path, np.full(4, 2.0))
    state = relume.restore(path, {"mine": Build(lambda state, saved: saved.verify() and None)})
    assert_exact(state["mine"], np.ones(4))


@dataclasses.dataclass(frozen=True)
class Holder:
    part: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda part: part,
        lambda part: [part],
        lambda part: (1, (part,)),
        lambda part: {"a": {"b": part, "n": 1}},
        lambda part: {"a": Holder(part)},
        lambda part: {"a": relume.PerRank(part)},
    ],
)
@pytest.mark.parametrize("depth", [1, 2])
def test_any_node_may_be_a_build_and_a_build_may_give_another(path, wrap, depth):
    relume.save(path, wrap(np.arange(3)))
    part = np.zeros(3, int)
    for _ in range(depth):
        part = Build(lambda state, saved, inner=part: inner)
    assert_exact(relume.restore(path, wrap(part)), wrap(np.arange(3)))


def test_builds_are_called_once_each_in_the_order_of_the_target(path):
    relume.save(path, {"a": 1, "b": {"x": 2, "y": 3}, "c": 4})
    calls = []

    def build(name, made=0):
        return Build(lambda state, saved: calls.append(name) or made)

    target = {"c": build("c"), "b": build("b", {"y": build("y"), "x": build("x")}), "a": build("a")}
    assert relume.restore(path, target) == relume.load(path)
    assert calls == list("cbyxa")


def test_a_later_build_sees_the_new_values_of_an_immutable_root(path):
    relume.save(path, (2, np.ones(2)))
    state = relume.restore(path, (0, Build(lambda state, saved: np.zeros(state[0]))))
    assert_exact(state, (2, np.ones(2)))


def test_the_optimizer_of_a_built_model_must_be_built_too(run):
    model = make_model(3)
    target = {"model": Build(never), "optimizer": Optimizer(model.layers)}
    with pytest.raises(relume.ContractError, match="optimizer"):
        relume.restore(run, target)


def test_options_reach_inside_what_is_built(run):
    model = make_model(4)
    target = {"model": Build(lambda state, saved: model)}
    relume.restore(run, target, keep=["model/layers/3"])
    assert [p.values[0] for p in model.layers] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("depth", "options", "named"),
    [(2, {}, "layers/2"), (4, {}, "layers/3"), (3, {"keep": ["**/lroa"]}, "lroa")],
)
def test_what_is_built_is_checked_before_it_is_loaded(run, depth, options, named):
    model = make_model(depth)
    with pytest.raises(relume.ContractError, match=named) as caught:
        relume.restore(run, {"stage": 0, "model": Build(lambda state, saved: model)}, **options)
    assert caught.value.modified is True
    assert model.layers[0].values == 0


def test_a_build_that_forgets_to_return_is_refused(run):
    with pytest.raises(relume.ContractError, match="model"):
        relume.restore(run, {"model": Build(lambda state, saved: None)})


def test_no_build_is_called_if_something_ready_made_does_not_fit(run):
    with pytest.raises(relume.ContractError):
        relume.restore(run, {"optimizer": Build(never), "model": make_model(2)})


def test_a_kept_build_that_was_never_saved_is_called_without_a_record(run):
    target = {"stage": 0, "new": Build(lambda state, saved: [saved, state["stage"]])}
    assert relume.restore(run, target, keep=["new"])["new"] == [None, 3]


def test_a_fresh_start_calls_each_build_without_a_record():
    target = {"n": 2, "a": Build(lambda state, saved: [saved] * state["n"]), "w": np.ones(1)}
    assert_exact(build_fresh(target), {"n": 2, "a": [None, None], "w": np.ones(1)})


def test_the_stages_load_in_their_order_whatever_the_order_of_the_target(path):
    seen = []
    stages = [Stage.RANDOM, Stage.GRADIENTS, Stage.STATE, Stage.OPTIMIZER, Stage.MODEL]

    def staged(stage):
        return Staged(stage, lambda: seen.append(stage.name), value=np.zeros(1))

    relume.save(path, {stage.name: staged(stage) for stage in stages} | {"built": 1})
    build = Build(lambda state, saved: seen.append("Build") or 0)
    relume.restore(path, {"built": build} | {stage.name: staged(stage) for stage in stages})
    assert seen == ["MODEL", "Build", "OPTIMIZER", "STATE", "GRADIENTS", "RANDOM"]


def test_generators_come_last_so_that_building_and_loading_may_draw(path):
    relume.save(path, {"rng": relume.RNG(), "loader": Stateful({"n": 1})})
    expected = random.random()
    loader = Build(lambda state, saved: random.random() and Stateful(on_load=random.random))
    relume.restore(path, {"rng": relume.RNG(), "loader": loader})
    assert random.random() == expected


def test_an_object_is_loaded_once_even_if_its_state_is_empty_or_unchanged(path):
    loads = []
    relume.save(path, {"a": Stateful(), "b": Stateful({"n": 1}), "c": 0})
    target = {
        "a": Stateful(on_load=lambda: loads.append("a")),
        "b": Stateful({"n": 1}, on_load=lambda: loads.append("b")),
        "c": Build(lambda state, saved: 0),
    }
    relume.restore(path, target)
    assert loads == ["a", "b"]


@pytest.mark.parametrize("version", [0, 2, 999, "2.0"])
def test_the_version_is_read_before_any_checksum(run, version):
    manifest = json.loads((run / "manifest.json").read_text())
    assert manifest["version"] == 1
    for content in (manifest | {"version": version}, {"version": version}):
        (run / "manifest.json").write_text(json.dumps(content))
        with pytest.raises(relume.VersionError, match=str(version)) as caught:
            relume.restore(run, {"stage": Build(never)})
        assert caught.value.modified is False


class TestModified:
    @pytest.fixture(autouse=True)
    def _saved(self, path):
        relume.save(path, {"step": 1, "w": np.ones(4), "item": Stateful({"n": 1})})

    def error(self, path, target, kind, **options):
        with pytest.raises(kind) as caught:
            relume.restore(path, target, **options)
        return caught.value

    def test_it_is_false_if_the_checkpoint_is_absent(self, path):
        assert self.error(path / "absent", {}, relume.NotFoundError).modified is False

    @pytest.mark.parametrize(
        "harm",
        [
            lambda file: file.unlink(),
            lambda file: file.write_bytes(file.read_bytes()[:-1]),
            lambda file: flip_bit(file, 20),
        ],
    )
    def test_damage_that_shows_without_the_data_leaves_the_target_alone(self, path, harm):
        harm(next(path.glob("*.safetensors")))
        target = {"step": 0, "w": np.zeros(4)}
        assert self.error(path, target, relume.CorruptError).modified is False
        assert_exact(target, {"step": 0, "w": np.zeros(4)})

    def test_it_is_true_if_damaged_data_may_have_reached_the_target(self, path):
        damage(path, np.ones(4))
        target = {"step": 0, "w": np.zeros(4)}
        before = portrait(target)
        assert self.error(path, target, relume.CorruptError).modified or portrait(target) == before

    def test_damaged_data_never_reaches_an_immutable_target(self, path):
        damage(path, np.ones(4))
        old = Immutable(np.zeros(4))
        target = {"step": 0, "w": old}
        assert self.error(path, target, relume.CorruptError).modified is False
        assert target == {"step": 0, "w": old}

    def test_an_error_of_the_user_passes_through_and_has_it_too(self, path):
        item = Stateful(on_load=lambda: {}["boom"])
        assert self.error(path, {"item": item}, KeyError).modified is True
        build = Build(lambda state, saved: 1 / 0)
        assert self.error(path, {"step": 0, "w": build}, ZeroDivisionError).modified is True
        assert self.error(path, {"w": build}, ZeroDivisionError).modified is False


class TestCheck:
    def test_it_changes_nothing_and_calls_no_build(self, run):
        model = make_model(3)
        target = {"stage": 0, "model": model, "optimizer": Build(never)}
        target["scheduler"] = Stateful(on_load=never)
        report = relume.check(run, target)
        assert report.ok and report.unchecked == ["optimizer"] and "optimizer" in str(report)
        assert target["stage"] == 0 and model.layers[0].values == 0

    def test_its_text_is_the_error_that_restore_would_raise(self, run):
        report = relume.check(run, {"model": make_model(2), "stgae": 0})
        with pytest.raises(relume.ContractError) as caught:
            relume.restore(run, {"model": make_model(2), "stgae": 0})
        assert not report.ok and str(report) == str(caught.value)

    def test_it_takes_every_option_of_restore(self, run):
        report = relume.check(
            *(run, {"net": Model(layers=[parameter([0]), parameter([0.0])])}),
            sources={"net": "model"},
            keep=["**/1"],
            unexpected="ignore",
            cast=True,
            trainable=None,
            check_trainable=False,
            on_resize="keep",
            donate=True,
            trust=False,
            group=False,
            timeout=1,
        )
        assert report.ok
        assert all(name in str(report) for name in ("net/layers/0", "net/layers/1", "layers/2"))

    def test_it_leaves_shared_containers_and_generators_alone(self, path):
        relume.save(path, {"a": [1], "b": [2], "rng": relume.RNG()})
        random.random()
        shared, before = [], random.getstate()
        target = {"a": shared, "b": shared, "rng": relume.RNG()}
        assert relume.check(path, target).ok
        assert target["a"] is target["b"] is shared and not shared
        assert random.getstate() == before
