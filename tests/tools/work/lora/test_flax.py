import os
from pathlib import Path

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import pytest
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import relume
from relume_tools import export_lora, fuse_lora, merge_lora, split_lora

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def reseed():
    """Give each test the same numbers, whichever tests ran before it."""
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def pair(inputs, outputs):
    return {"lora": {"a": normal(*inputs, 2), "b": normal(2, *outputs)}}


def dense():
    return {"layer": {"kernel": normal(3, 4), "bias": normal(4), **pair([3], [4])}}


def product(adapter):
    return np.tensordot(adapter["lora"]["a"], adapter["lora"]["b"], 1)


class Factors(nn.Module):
    inputs: tuple
    outputs: tuple

    @nn.compact
    def __call__(self, x):
        a = self.param("a", nn.initializers.normal(1), (*self.inputs, 2))
        b = self.param("b", nn.initializers.normal(1), (2, *self.outputs))
        return jax.numpy.tensordot(jax.numpy.tensordot(x, a, len(self.inputs)), b, 1)


class Wrapper(nn.Module):
    inputs: tuple
    outputs: tuple

    @nn.compact
    def __call__(self, x):
        return Factors(self.inputs, self.outputs, name="lora")(x)


class Net(nn.Module):
    adapted: bool

    @nn.compact
    def __call__(self, x):
        def adapter(name, x, inputs, outputs):
            return Wrapper(inputs, outputs, name=name)(x) if self.adapted else 0

        layer = nn.Dense(4, name="dense")
        y = layer(x)
        if self.adapted:
            wrapper = Wrapper((4,), (4,))
            nn.share_scope(wrapper, layer)
            y += wrapper(x)
        query = self.param("query", nn.initializers.normal(1), (3, 4, 5))
        y = jax.numpy.einsum("bd,ndh->bnh", y, query) + adapter(
            "_LoRAEinsum_query", y, (4,), (3, 5)
        )
        w = self.param("w", nn.initializers.normal(1), (3, 5, 6))
        return jax.numpy.einsum("bnh,nhd->bd", y, w) + adapter("_LoRAEinsum_0", y, (3, 5), (6,))


def test_fused_weights_give_the_unfused_forward_pass():
    x = normal(2, 4)
    variables = FrozenDict(jax.jit(Net(True).init)(jax.random.key(0), x))
    fused = fuse_lora(variables)
    assert isinstance(fused, FrozenDict) and isinstance(fused["params"]["w"], jax.Array)
    expected = jax.jit(Net(True).apply)(variables, x)
    plain = jax.jit(Net(False).apply)
    np.testing.assert_allclose(plain(fused, x), expected, rtol=1e-4, atol=1e-3)
    assert not np.allclose(plain(split_lora(variables)[0], x), expected, atol=1)


def test_a_fused_weight_keeps_its_sharding():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))
    w, adapter = normal(8, 4), pair([8], [4])
    fused = fuse_lora({"w": jax.device_put(w, sharding), **adapter})["w"]
    assert fused.sharding == sharding
    np.testing.assert_array_equal(fused, w + product(adapter))


def test_split_and_merge_copy_nothing_and_undo_each_other():
    tree = {"blocks": [{"w": normal(2, 2)}, dense()], "empty": {}, "step": 3}
    base, adapters = split_lora(tree)
    assert [*base["blocks"][1]["layer"]] == ["kernel", "bias"]
    assert adapters["blocks"][1]["layer"]["lora"]["a"] is tree["blocks"][1]["layer"]["lora"]["a"]
    assert [*adapters] == ["blocks"] and [*adapters["blocks"]] == [1]
    np.testing.assert_equal(merge_lora(base, adapters), tree)
    assert split_lora(base)[1] == {}


def test_the_parent_itself_can_be_the_base():
    w, adapter = normal(3, 4), pair([3], [4])
    flat = {"x": w, "x/lora/a": adapter["lora"]["a"], "x/lora/b": adapter["lora"]["b"]}
    for fused in (fuse_lora({"x": w}, {"x": adapter}), fuse_lora(flat)):
        np.testing.assert_equal(fused, {"x": w + product(adapter)})
    with pytest.raises(relume.ContractError, match="fuse the two trees"):
        merge_lora({"x": w}, {"x": adapter})


def test_the_sum_is_taken_in_float32_and_cast_once():
    w = normal(8, 16).astype(ml_dtypes.bfloat16)
    adapter = jax.tree.map(lambda x: x.astype(ml_dtypes.bfloat16), pair([8], [16]))
    before = w.copy()
    exact = w.astype("f4") + product(jax.tree.map(lambda x: x.astype("f4"), adapter))
    fused = fuse_lora({"w": w, **adapter})["w"]
    assert fused.dtype == w.dtype and fused.tobytes() == exact.astype(w.dtype).tobytes()
    assert w.tobytes() == before.tobytes()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("io"), st.integers(1, 3)), min_size=2, max_size=4))
def test_any_order_of_axes_is_right_or_refused(axes):
    order, names = "".join(kind for kind, _ in axes), "abcd"[: len(axes)]
    inputs, outputs = ([n for kind, n in axes if kind == wanted] for wanted in "io")
    left, right = ("".join(n for n, k in zip(names, order, strict=True) if k == w) for w in "io")
    w, adapter = normal(*(n for _, n in axes)), pair(inputs, outputs)
    expected = w + np.einsum(f"{left}r,r{right}->{names}", *adapter["lora"].values())
    tree = {"q": {"w": w, "_LoRAEinsum_0": adapter}}
    for given_order in (order, {"q": order}, {"**/q/w": order}, None):
        try:
            fused = fuse_lora(tree, order=given_order)
        except relume.ContractError as error:
            assert given_order is None and order in str(error)
        else:
            np.testing.assert_allclose(fused["q"]["w"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ({"w": normal(3, 3, 4), **pair([3], [3, 4])}, {}, "ioo or oio"),
        ({"w": normal(3, 3), "_LoRAEinsum_0": pair([3], [3])}, {}, "io or oi"),
        ({"w": normal(3, 4), **pair([3], [4])}, {"order": {"x": "oi"}}, "does not fit"),
        ({"w": normal(3, 4), **pair([3], [4])}, {"order": {"y": "io"}}, "matches no"),
        ({"w": normal(3, 5), **pair([3], [4])}, {}, "do not make x/w"),
        ({"bias": normal(4), **pair([3], [4])}, {}, "no base weight"),
        ({"w": normal(3, 4), "kernel": normal(3, 4), **pair([3], [4])}, {}, "could adapt"),
        ({"w": normal(3, 4), "lora": {"a": normal(3, 2)}}, {}, "half a pair"),
        ({"w": normal(3, 4), "lora": {"b": normal(2, 4)}}, {}, "half a pair"),
        ({"w": normal(3, 4), "lora": pair([3], [4])["lora"] | {"scale": normal(1)}}, {}, "variant"),
        ({"w": np.ones((3, 4), np.int8), **pair([3], [4])}, {}, "quantised"),
        ({"w": normal(3, 4)}, {}, "no LoRA adapters"),
    ],
)
def test_what_cannot_be_fused_is_refused(layer, options, message):
    with pytest.raises(relume.Error, match=message):
        fuse_lora({"x": layer}, **options)


def test_a_square_dense_weight_is_inputs_by_outputs_unless_told():
    w, adapter = normal(3, 3), pair([3], [3])
    tree = {"kernel": w, **adapter}
    np.testing.assert_equal(fuse_lora(tree)["kernel"], w + product(adapter))
    np.testing.assert_equal(fuse_lora(tree, order="oi")["kernel"], w + product(adapter).T)


def test_a_layer_named_like_training_state_is_kept(path):
    tree = {"query": dense()["layer"], "key": dense()["layer"]}
    relume.save(path, tree)
    np.testing.assert_equal(fuse_lora(path), fuse_lora(tree))


def test_an_adapter_needs_its_base_in_a_merge_too():
    with pytest.raises(relume.ContractError, match="no base weight"):
        merge_lora({"y": {"w": normal(3, 4)}}, {"x": pair([3], [4])})


@pytest.mark.parametrize("format", [None, "orbax", "pickle"])
def test_export_writes_three_checkpoints_once(tmp_path, format):
    tree = dense()
    written = export_lora(tree, tmp_path, 7, format=format)
    names = ["original_params_7", "lora_params_7", "fused_lora_params_7"]
    assert written == [str(tmp_path / name) for name in names]
    for path, expected in zip(written, [*split_lora(tree), fuse_lora(tree)], strict=True):
        np.testing.assert_equal(relume.load(path), expected)
    assert export_lora(dense(), tmp_path, 7, format=format) == []
    np.testing.assert_equal(relume.load(written[2]), fuse_lora(tree))


def test_export_replaces_an_incomplete_one_and_keeps_its_files(tmp_path):
    written = export_lora(tree := dense(), tmp_path, 1)
    next(Path(written[1]).glob("*.safetensors")).write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="incomplete"):
        assert export_lora(tree, tmp_path, 1) == [written[1]]
    np.testing.assert_equal(relume.load(written[1]), split_lora(tree)[1])
    assert len(os.listdir(tmp_path)) == 4


def test_export_can_be_switched_off_and_needs_adapters(tmp_path):
    assert len(export_lora(dense(), tmp_path, 1, original=False, fused=False)) == 1
    export_lora({"w": normal(2)}, tmp_path, 2)
    with pytest.raises(relume.ContractError):
        export_lora({"w": normal(9, 9), **pair([3], [4])}, tmp_path, 3)
    assert sorted(os.listdir(tmp_path)) == ["lora_params_1", "original_params_2"]


def test_the_commands_on_a_training_run(run, ok):
    params = dense()
    with relume.Run("r") as writer:
        writer.save(30, {"params": params, "opt_state": ({"mu": split_lora(params)[1]},)})
    assert "Leaving out training state: opt_state" in ok("lora", "split", "r", "base", "top").out
    ok("lora", "merge", "base", "top", "merged")
    np.testing.assert_equal(relume.load("merged"), {"params": params})
    ok("lora", "fuse", "r", "fused")
    np.testing.assert_equal(relume.load("fused"), {"params": fuse_lora(params)})
    np.testing.assert_equal(fuse_lora("r"), relume.load("fused"))
    ok("lora", "fuse", "base", "again", "--adapters", "top", "--order", "layer=io")
    ok("diff", "fused", "again")
    ok("lora", "export", "r", "out", "--no-lora")
    assert ok("lora", "export", "r", "out").out.count("Skipped") == 2
    ok("diff", "fused", "out/fused_lora_params_30")
    assert "--step" in run("lora", "export", "merged", "out").refusal(2)
    assert "already exists" in run("lora", "split", "r", "new", "top").refusal()
    assert not Path("new").exists()
    assert "another path" in run("lora", "merge", "base", "top", "top", "--overwrite").refusal()


def dense_with_ones():
    lora = {"a": np.ones((3, 4), np.float32), "b": np.ones((4, 3), np.float32)}
    return {"dense": {"kernel": np.zeros((3, 3), np.float32), "lora": lora}}


@pytest.mark.parametrize(("options", "value"), [("--alpha 32", 32), ("--alpha 32 --rslora", 64)])
def test_alpha_scales_the_product(ok, options, value):
    relume.save("a", dense_with_ones())
    ok("lora", "fuse", "a", "b", *options.split())
    assert (relume.load("b")["dense"]["kernel"] == value).all()


@pytest.mark.parametrize(
    "command",
    [
        "fuse a b --fan-in-fan-out",
        "fuse a b --order oio",
        "fuse a b --name default",
        "export a b --step 1 --no-fused --alpha 2",
    ],
)
def test_a_flag_that_can_do_nothing_is_refused(run, command):
    relume.save("a", dense_with_ones())
    assert run("lora", *command.split()).code
    assert not Path("b").exists()


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_scanned_adapters_fuse_as_each_layer_does(axes):
    random = np.random.default_rng(0)
    shapes = {"w": (2, 5, 4), "a": (5, 6), "b": (6, 2, 4)}
    lengths = (3, 7)[: len(axes)]
    stacks = {name: random.random((*lengths, *shape), np.float32) for name, shape in shapes.items()}

    def fused(w, a, b):
        tree = {"q": {"w": w, "_LoRAEinsum_0": {"lora": {"a": a, "b": b}}}}
        return fuse_lora(tree, config={"lora_alpha": 3})["q"]["w"]

    scanned = fused(*(np.moveaxis(x, range(len(axes)), axes) for x in stacks.values()))
    for layer in np.ndindex(lengths):
        w, a, b = (stack[layer] for stack in stacks.values())
        found = np.moveaxis(scanned, axes, range(len(axes)))[layer]
        np.testing.assert_allclose(found, w + np.einsum("dr,rnh->ndh", a, b) / 2, rtol=1e-5)
