import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import relume
from jax_support import assert_same, round_trip


def parameters(value):
    def full(*shape):
        return jax.device_put(np.full(shape, value, np.float32))

    return {"base": {"kernel": full(4, 4)}, "lora": {"a": full(4, 1), "b": full(1, 4)}}


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, values, scale, unit):
        self.values, self.scale, self.unit = values, scale, unit

    def tree_flatten(self):
        return (self.values, self.scale), self.unit

    @classmethod
    def tree_unflatten(cls, unit, children):
        return cls(*children, unit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    activation: object = dataclasses.field(metadata={"static": True})


def test_custom_nodes_keep_their_class_and_static_data(path):
    state = {"node": Scaled(jnp.ones(2), 3, len), "layer": Layer(jnp.ones(2), jnp.tanh)}
    layer = Layer(jnp.zeros(2), jnp.tanh)
    found = round_trip(path, state, {"node": Scaled(jnp.zeros(2), 0, len), "layer": layer})
    assert jax.tree.structure(found) == jax.tree.structure(state)
    assert_same(found, state)
    assert found["layer"] is layer
    assert [*relume.open(path).leaves] == ["node/0", "layer/weight"]


def test_a_frozen_dict_is_replaced_and_never_changed(path):
    target = FrozenDict(parameters(0))
    found = round_trip(path, FrozenDict(parameters(1)), target)
    assert_same(found, FrozenDict(parameters(1)))
    assert_same(target, FrozenDict(parameters(0)))
    assert type(found) is FrozenDict
    assert_same(relume.restore(path, parameters(0)), parameters(1))


def test_partitioning_boxes_add_nothing_to_paths(path):
    boxed = {"kernel": linen.Partitioned(jnp.ones(2), ("x",))}
    found = round_trip(path, boxed, {"kernel": linen.Partitioned(jnp.zeros(2), ("y",))})
    assert found["kernel"].names == ("y",)
    assert_same(found, boxed)
    assert_same(relume.load(path), {"kernel": jnp.ones(2)})


def test_aliased_trees_are_not_tied(path):
    params = parameters(0)
    state = {"params": parameters(1), "ema": parameters(2)}
    assert_same(round_trip(path, state, {"params": params, "ema": params}), state)


def lora_only(inner):
    labels = {"base": "frozen", "lora": "trained"}
    return optax.multi_transform({"trained": inner, "frozen": optax.set_to_zero()}, labels)


OPTIMIZERS = {
    "accumulating": lambda: optax.MultiSteps(optax.adamw(0.1), 2),
    "partitioned": lambda: lora_only(optax.adam(0.1)),
    "averaged": lambda: optax.chain(optax.inject_hyperparams(optax.sgd)(0.1), optax.ema(0.9)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_train_state_goes_on_exactly_and_is_not_compiled_again(path, name):
    tx, traces = OPTIMIZERS[name](), []

    @jax.jit
    def step(state):
        traces.append(None)
        return state.apply_gradients(grads=jax.tree.map(jnp.sin, state.params))

    def fresh(value):
        return TrainState.create(apply_fn=len, params=parameters(value), tx=tx)

    state = step(step(step(fresh(1))))
    compiled = len(traces)
    for target in (fresh(0), jax.eval_shape(lambda: fresh(0))):
        assert_same(step(round_trip(path, state, target)), step(state))
    assert len(traces) == compiled
    assert "params/base/kernel" in relume.open(path).leaves


def test_moments_that_the_target_masks_out_are_refused(path):
    def masked(base):
        return optax.masked(optax.adam(0.1), {"base": {"kernel": base}, "lora": True})

    with pytest.raises(relume.ContractError, match=r"mu/base/kernel: .*MaskedNode"):
        round_trip(path, masked(True).init(parameters(0)), masked(False).init(parameters(0)))


def test_a_plain_tree_has_a_trainable_contract_and_a_rebuilt_optimizer(path):
    tx = optax.MultiSteps(lora_only(optax.adam(0.1)), 2)
    params = parameters(1)
    state = {"params": params, "opt": tx.update(params, tx.init(params))[1]}
    relume.save(path, state, trainable=["params/lora"], omit=["**/base/**"])
    omitted = [name for name, leaf in relume.open(path).leaves.items() if leaf.omitted]
    assert omitted == ["params/base/kernel"]

    def target():
        rebuilt = relume.Build(lambda state, saved: tx.init(state["params"]))
        return {"params": parameters(0) | {"base": params["base"]}, "opt": rebuilt}

    found = relume.restore(path, target(), trainable=["params/lora"], donate=True)
    assert_same(found, state)
    assert found["params"]["base"]["kernel"] is params["base"]["kernel"]
    with pytest.raises(relume.ContractError, match=r"trainable now.*params/base/kernel"):
        relume.restore(path, target(), trainable=["params"])


def test_jax_alone_is_enough_and_asking_starts_no_backend(path):
    program = """
import collections, sys
sys.modules.update(dict.fromkeys(["flax", "optax", "orbax"]))
import jax, numpy, relume
from jax._src import xla_bridge
state = {"pair": collections.namedtuple("Pair", "a b")(1, numpy.ones(2)), "rng": relume.RNG()}
relume.save(sys.argv[1], state)
relume.restore(sys.argv[1], state)
assert not xla_bridge.backends_are_initialized()
assert relume.restore(sys.argv[1], {"pair": state["pair"]._replace(a=jax.numpy.int32(0))})["pair"].a
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Sealed:
    """A dataclass that forbids assignment by itself, with functions among its leaves."""

    layers: list
    activation: object
    scale: float = 1.0

    def __setattr__(self, name, value):
        if name in vars(self):
            raise AttributeError("sealed")
        vars(self)[name] = value

    def tree_flatten(self):
        return (self.layers, self.activation), self.scale

    @classmethod
    def tree_unflatten(cls, scale, children):
        return cls(*children, scale)


def sealed(value, activation=jax.nn.relu, scale=1.0):
    return Sealed([jnp.full(2, value), jnp.tanh], activation, scale)


@pytest.mark.filterwarnings("error::relume.InexactWarning")
def test_an_immutable_node_is_made_anew_with_the_targets_functions(path):
    relume.save(path, {"model": sealed(3.0)})
    target = sealed(0.0)
    restored = relume.restore(path, {"model": target})["model"]
    assert restored.layers[0].tolist() == [3, 3] and target.layers[0].tolist() == [0, 0]
    assert restored.layers[1] is jnp.tanh and restored.activation is jax.nn.relu


def test_static_data_and_functions_that_differ_are_named(path):
    relume.save(path, {"model": sealed(3.0)})
    with pytest.warns(relume.InexactWarning, match="scale was 1.0, and is 2.0.*relu.*gelu"):
        restored = relume.restore(path, {"model": sealed(0.0, jax.nn.gelu, 2.0)})["model"]
    assert restored.scale == 2.0


def test_values_are_not_dropped_for_a_function(path):
    relume.save(path, {"model": sealed(3.0, jnp.ones(2))})
    with pytest.raises(relume.ContractError, match="is a function"):
        relume.restore(path, {"model": sealed(0.0)})


def test_attributes_that_flattening_loses_come_back(path):
    (saved := sealed(3.0)).seen = 1234
    saved.mean, saved.best = jnp.ones(2), {"loss": [0.5]}
    saved.noise = np.random.default_rng(1)
    relume.save(path, {"model": saved})
    (target := sealed(0.0)).noise = np.random.default_rng(0)
    restored = relume.restore(path, {"model": target})["model"]
    assert restored.seen == 1234 and restored.mean.tolist() == [1, 1]
    assert restored.best == saved.best and restored.noise.random() == saved.noise.random()


def test_state_behind_a_function_among_the_leaves_is_named(path):
    def make(gains):
        return sealed(3.0, lambda x: x * gains[-1])

    relume.save(path, make([0.5]))
    with pytest.warns(relume.InexactWarning, match=r"activation.gains was \[0.5\], and is \[1\]"):
        relume.restore(path, make([1]))


def test_a_node_that_cannot_be_unflattened_fails_the_check(path):
    class OneWay:
        def __init__(self):
            self.value = jnp.ones(2)

    jax.tree_util.register_pytree_node(OneWay, lambda node: ([node.value], None), OneWay)
    relume.save(path, {"model": OneWay()})
    assert "mend its unflatten" in str(relume.check(path, {"model": OneWay()}))
