"""`Source`, `grow=` and `check_trainable="saved"` on JAX's trees, optax and NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import relume
from jax_support import assert_same, sharding
from relume import ContractError, Source


def training(tokens, optimizer, fill):
    params = {
        "embed": {"table": jax.device_put(jnp.full((tokens, 4), fill), sharding((2,), "x"))},
        "mix": {"kernel": jnp.arange(16.0).reshape(4, 4) * fill},
    }
    # The slots come first, so they are met before their weights.
    return {"slots": optimizer.update(params, optimizer.init(params), params)[1], "params": params}


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def padded(old, new, rest=0):
    sizes = [(0, after - before) for before, after in zip(old.shape, new.shape, strict=True)]
    return np.pad(old, sizes, constant_values=rest) if sizes else old


FACTORED = optax.adafactor(0.1, min_dim_size_to_factor=2)


@pytest.mark.parametrize("describe", [lambda slots: slots, abstract])
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), FACTORED])
def test_optax_slots_grow_with_zeros(path, optimizer, describe):
    before, after = training(6, optimizer, 1.0), training(10, optimizer, 2.0)
    relume.save(path, before)
    target = after | {"slots": describe(after["slots"])}
    expected = jax.tree.map(padded, before, after)
    table = after["params"]["embed"]["table"]
    expected["params"]["embed"]["table"] = padded(before["params"]["embed"]["table"], table, 2)
    state = relume.restore(path, target, grow=["params/embed"], donate=True)
    assert_same(state, expected)
    assert state["params"]["embed"]["table"].sharding == table.sharding


def test_optax_slots_follow_a_source_or_take_their_own(path):
    before = training(6, optax.adam(0.1), 1.0)
    relume.save(path, before)
    sources = {"params/mix/kernel": Source("params/mix/kernel").T}
    own = {"slots/0/nu/mix/kernel": Source("slots/0/nu/mix/kernel")[::-1]}
    new, old = relume.restore(path, abstract(before), sources=sources | own)["slots"][0], before
    assert_same(new.mu["mix"]["kernel"], old["slots"][0].mu["mix"]["kernel"].T)
    assert_same(new.nu["mix"]["kernel"], old["slots"][0].nu["mix"]["kernel"][::-1])
    assert_same(new.mu["embed"], old["slots"][0].mu["embed"])


def test_a_slot_stays_with_its_weight_when_another_is_made_of_that(path):
    before = training(6, optax.adam(0.1), 1.0)
    relume.save(path, before)
    sources = {"turned": Source("params/mix/kernel").T}
    state = relume.restore(path, abstract(before) | {"turned": jnp.eye(4)}, sources=sources)
    assert_same(state, before | {"turned": before["params"]["mix"]["kernel"].T})


def test_factored_slots_need_sources_of_their_own(path):
    before = training(6, FACTORED, 1.0)
    relume.save(path, before)
    sources = {"params/mix/kernel": Source("params/mix/kernel").T}
    with pytest.raises(ContractError, match="give it a Source of its own"):
        relume.restore(path, abstract(before), sources=sources)
    for own, other in [("v_row", "v_col"), ("v_col", "v_row")]:
        sources[f"slots/0/{own}/mix/kernel"] = Source(f"slots/0/{other}/mix/kernel")[...]
    state = relume.restore(path, abstract(before), sources=sources)
    assert_same(state["slots"][0].v_row["mix"], before["slots"][0].v_col["mix"])


@pytest.mark.parametrize("format", ["relume", "orbax", "safetensors"])
@pytest.mark.parametrize("spec", [("x", "y"), (None, "y", "x")])
def test_layers_are_stacked_into_shards(path, format, spec):
    layers = [np.arange(32, dtype=np.float32).reshape(4, 8) + 32 * i for i in range(2)]
    relume.save(path, {f"h{i}": layer for i, layer in enumerate(layers)}, format=format)
    target = jax.ShapeDtypeStruct((2, 8, 4), jnp.bfloat16, sharding=sharding((2, 4), *spec))
    source = Source.stack([Source("h0").T, Source("h1").T[::-1]])
    found = relume.restore(path, {"w": target}, sources={"w": source}, cast=True)["w"]
    assert_same(found, np.stack([layers[0].T, layers[1].T[::-1]]).astype(jnp.bfloat16))
    assert found.sharding == target.sharding


def test_a_shard_larger_than_a_batch_is_cast(path):
    relume.save(path, {"w": np.ones((3000, 2048), np.float32)})
    target = {"w": jax.ShapeDtypeStruct((3000, 2048), jnp.bfloat16)}
    sources = {"w": Source("w")[::-1]}
    assert relume.restore(path, target, sources=sources, cast=True)["w"].min() == 1


class Language(nnx.Module):
    def __init__(self, tokens):
        rngs = nnx.Rngs(tokens)
        self.embed, self.mix = nnx.Embed(tokens, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)


def nnx_training(tokens):
    model = Language(tokens)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.sin, nnx.state(model, nnx.Param)))
    return {"optimizer": optimizer, "model": model}


def test_an_nnx_model_grows_turns_and_freezes_as_saved(path):
    before, after = nnx_training(5), nnx_training(8)
    before["model"].mix.kernel.set_metadata(trainable=False)
    relume.save(path, before)
    new_rows = after["model"].embed.embedding[5:]
    sources = {"model/mix/kernel": Source("model/mix/kernel").T}
    relume.restore(path, after, grow=["model/embed"], sources=sources, check_trainable="saved")
    old, new = before["model"], after["model"]
    assert_same(new.embed.embedding[...], jnp.concatenate([old.embed.embedding[...], new_rows]))
    assert_same(new.mix.kernel[...], old.mix.kernel[...].T)
    assert new.mix.kernel.get_metadata("trainable") is False
    old, new = (state["optimizer"].opt_state[0].mu for state in (before, after))
    assert_same(new["mix"]["kernel"][...], old["mix"]["kernel"][...].T)
    table = new["embed"]["embedding"][...]
    assert_same(table, padded(old["embed"]["embedding"][...], table))


def test_an_orbax_key_with_a_slash_fills_a_nested_target(path):
    saved = {"layer_0/mlp": {"w": np.ones(2)}, "layer_0/norm": np.full(2, 2.0)}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, saved)
    layer = {"mlp": {"w": np.zeros(2)}, "norm": np.zeros(2)}
    relume.restore(path, {"layer_0": layer})
    assert_same(layer, {"mlp": saved["layer_0/mlp"], "norm": saved["layer_0/norm"]})
    assert "unexpected in the target: layer_0%2Fnorm" in str(
        relume.check(path, {"layer_0": {"mlp": layer["mlp"]}})
    )
    build = relume.Build(lambda state, part: jax.tree.map(np.zeros_like, part.read()))
    assert_same(relume.restore(path, {"layer_0": build})["layer_0"], layer)
