import weakref

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import relume
from jax_support import assert_same, round_trip, sharding

IS_FIRST_FLAX = flax.__version__ == "0.12.0"


class Net(nnx.Module):
    def __init__(self, seed, width=4, **options):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Sequential(nnx.Linear(4, width, rngs=rngs, **options), nnx.relu)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, inputs):
        return self.dropout(self.norm(self.body(inputs)))


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


def full(value):
    return jax.device_put(np.full(4, value, np.float32))


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: (model(jnp.eye(4)) ** 3).sum())(model))


def test_a_run_goes_on_exactly_from_live_and_abstract_targets(path):
    tx = optax.MultiSteps(optax.adam(0.1), 2)

    def make(seed):
        model = Net(seed)
        return {"model": model, "opt": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    state = make(0)
    for _ in range(3):
        step(*state.values())
    relume.save(path, state)
    step(*state.values())
    for target in (make(1), nnx.eval_shape(lambda: make(1))):
        model, kernel = target["model"], target["model"].body.layers[0].kernel
        relume.restore(path, target)
        assert target["model"] is model and model.body.layers[0].kernel is kernel
        step(*target.values())
        assert_same(target, state)


def test_paths_roles_and_the_trainable_set(path):
    relume.save(path, Net(0))
    leaves = relume.open(path).leaves
    assert {name: (leaf.role, leaf.trainable) for name, leaf in leaves.items()} == {
        **dict.fromkeys(["body/layers/0/kernel", "body/layers/0/bias"], ("parameter", True)),
        **dict.fromkeys(["norm/scale", "norm/bias"], ("parameter", True)),
        **dict.fromkeys(["norm/mean", "norm/var"], ("buffer", False)),
        **dict.fromkeys(["dropout/rngs/key", "dropout/rngs/count"], ("buffer", False)),
    }
    target = Net(1)
    target.norm.scale = nnx.Variable(full(0))
    with pytest.raises(relume.ContractError, match=r"frozen now.*norm/scale"):
        relume.restore(path, target)


def test_modules_states_and_pure_dicts_are_interchangeable(path):
    forms = [lambda net: net, nnx.state, lambda net: nnx.to_pure_dict(nnx.state(net))]
    for saved in forms:
        for target in forms:
            assert_same(round_trip(path, saved(Net(0)), target(Net(1))), target(Net(0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"width": 8}, r"kernel: .*\(4, 4\).*\(4, 8\)"), ({"use_bias": False}, "unexpected.*bias")],
)
def test_a_different_model_is_refused_untouched(path, options, message):
    target = Net(1, **options)
    with pytest.raises(relume.ContractError, match=message) as caught:
        round_trip(path, Net(0), target)
    assert not caught.value.modified
    assert_same(target, Net(1, **options))


def test_rngs_go_on_with_the_same_stream(path):
    rngs, target = nnx.Rngs(0, noise=1), nnx.Rngs(5, noise=6)
    rngs.noise()
    round_trip(path, {"rngs": rngs}, {"rngs": target})
    assert_same([target.noise(), target()], [rngs.noise(), rngs()])


def test_a_shared_variable_is_tied_and_a_shared_array_is_not(path):
    def tied(value):
        shared = nnx.Param(full(value))
        return Holder(embed=shared, head=shared, twin=nnx.Param(shared[...]))

    found = round_trip(path, tied(1), tied(0), donate=True)
    assert found.embed is found.head
    assert_same(found, tied(1))
    assert [leaf.tied_to for leaf in relume.open(path).leaves.values()] == [None, "embed", None]
    untied = Holder(**{name: nnx.Param(full(len(name))) for name in ("embed", "head", "twin")})
    with pytest.raises(relume.ContractError, match="tied"):
        round_trip(path, untied, tied(0))


def test_a_parameter_marked_frozen_can_be_omitted(path):
    def make(value):
        base = nnx.Param(full(7), trainable=False)
        return Holder(base=base, lora=nnx.LoRAParam(full(value)), seen=nnx.BatchStat(full(value)))

    relume.save(path, {"model": make(1)}, omit=["model"])
    assert [leaf.omitted for leaf in relume.open(path).leaves.values()] == [True, False, False]
    assert_same(relume.restore(path, {"model": make(0)})["model"], make(1))


def test_all_that_a_module_may_hold(path):
    class Doubling(nnx.Variable):
        def set_value(self, value, **options):
            super().set_value(2 * value, **options)

        def on_set_value(self, value):
            return 2 * value

    class Graph(nnx.Module, pytree=False):
        def __init__(self, value):
            self.parts, self.name = [nnx.Param(full(value)), nnx.relu], "graph"

    def make(value):
        return Holder(
            raw=full(value),
            count=nnx.Variable(value),
            pair=nnx.Param({"value": full(value)}),
            hooked=Doubling(full(value)),
            named=nnx.Dict(a=nnx.Param(full(value))),
            mixed=nnx.data([nnx.relu, full(value), (nnx.Param(full(value)), nnx.gelu)]),
            ref=nnx.Param(full(value), **{"use_ref" if IS_FIRST_FLAX else "ref": True}),
            graph=nnx.data(Graph(value)),
        )

    target = make(0)
    target.named.owner = target
    round_trip(path, make(1), target)
    arrays = [target.raw, target.pair["value"], target.hooked[...], target.named["a"][...]]
    arrays += [
        target.mixed[1],
        target.mixed[2][0][...],
        target.ref[...],
        target.graph.parts[0][...],
    ]
    assert_same(arrays, [full(1)] * 8)
    assert (jax.tree.leaves(target.count), target.mixed[0]) == ([1], nnx.relu)
    assert target.named.owner is target

    kept = make(0)
    relume.restore(path, kept, keep=["mixed", "named", "ref"])
    assert_same([kept.raw, kept.mixed[1], kept.named["a"][...]], [full(1), full(0), full(0)])
    assert isinstance(*jax.tree.leaves(kept.ref), jax.Ref)


def test_the_items_of_a_list_are_replaced_in_it(path):
    def make(value):
        return nnx.List([full(value), nnx.data([full(value)]), np.random.default_rng(value)])

    restored = round_trip(path, saved := make(1), make(0))
    assert_same([restored[0], *restored[1]], [full(1)] * 2)
    assert restored[2].random() == saved[2].random()
    assert vars(restored).keys() == vars(saved).keys()


def test_a_variable_keeps_its_sharding_and_lets_go_of_its_old_array(path):
    target = Holder(w=nnx.Param(jax.device_put(full(0), sharding((4,), "x"))))
    old = weakref.ref(target.w[...])
    round_trip(path, Holder(w=nnx.Param(full(1))), target)
    assert old() is None
    round_trip(path, Holder(w=nnx.Param(full(1).astype(jnp.bfloat16))), target, cast="saved")
    assert (target.w.sharding, target.w.dtype) == (sharding((4,), "x"), jnp.bfloat16)


def test_one_object_in_two_places_never_takes_two_values(path):
    state = {"params": {"w": full(1)}, "ema": {"w": full(2)}}
    pure = nnx.State({"w": full(0)})
    found = round_trip(path, state, {"params": pure, "ema": pure})
    assert_same([found["params"].w, found["ema"].w], [full(1), full(2)])
    assert found["params"] is pure
    module = Holder(w=full(0))
    with pytest.raises(relume.ContractError, match="tied"):
        relume.restore(path, {"params": module, "ema": module})


def test_a_flat_state_is_matched_by_path(path):
    found = round_trip(path, Net(0), nnx.to_flat_state(nnx.state(Net(1))))
    assert_same(nnx.from_flat_state(found), nnx.state(Net(0)))


@pytest.mark.skipif(IS_FIRST_FLAX, reason="Flax 0.12.0 has no hijax variables")
def test_a_hijax_variable(path):
    saved, target = (Holder(w=nnx.Param(full(value), hijax=True)) for value in (1, 0))
    assert_same(round_trip(path, saved, target).w[...], full(1))


class Tracker:
    def __init__(self, value):
        self.mean, self.total = jnp.full(2, value), nnx.Variable(jnp.array(value))


class Tracked(nnx.Module):
    def __init__(self, value, calls=0):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.tracker, self.calls, self.deterministic = Tracker(value), calls, value > 1
        self.noise = np.random.default_rng(int(value))


@pytest.mark.filterwarnings("error::relume.InexactWarning")
def test_state_in_static_attributes_comes_back(path):
    relume.save(path, {"model": (saved := Tracked(3.0))})
    restored = relume.restore(path, {"model": Tracked(0.0)})["model"]
    assert restored.tracker.mean.tolist() == [3, 3] and restored.tracker.total[...] == 3
    assert restored.noise.random() == saved.noise.random()


def test_a_checkpoint_without_the_static_attributes_restores(path):
    relume.save(path, {"model": nnx.state(Tracked(3.0))})
    with pytest.warns(relume.InexactWarning, match="lacks the attributes noise, tracker"):
        restored = relume.restore(path, {"model": Tracked(1.0)})["model"]
    assert restored.tracker.mean.tolist() == [1, 1]


def test_a_static_number_that_differs_is_named(path):
    relume.save(path, {"model": Tracked(3.0, calls=7)})
    with pytest.warns(relume.InexactWarning, match="calls was 7, and is 0"):
        relume.restore(path, {"model": Tracked(0.0)})


def test_the_saved_marks_can_be_taken(path):
    saved, target = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    saved.kernel.set_metadata(trainable=False)
    target.bias.set_metadata(trainable=False)
    relume.save(path, {"model": saved})
    relume.restore(path, {"model": target}, check_trainable="saved")
    assert not target.kernel.trainable and target.bias.trainable


class Heat:
    def __init__(self, value):
        self.value = value

    def read(self):
        return self.value


@pytest.mark.filterwarnings("error::relume.InexactWarning")
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("rate", nnx.Dropout),
        ("held", lambda value: Holder(held=[value])),
        ("held.value", lambda value: Holder(held=Heat(value))),
        ("read.value", lambda value: Holder(read=Heat(value).read)),
    ],
    ids=["flax's layer", "list", "helper", "method"],
)
def test_a_number_that_is_further_in_is_named(path, name, make):
    relume.save(path, make(0.5))
    relume.restore(path, make(0.5))
    with pytest.warns(relume.InexactWarning, match=rf"{name} was \[?0.5"):
        relume.restore(path, make(0.25))
