import numpy as np
import pytest

import relume
from relume_tools import fuse_lora, merge_lora, split_lora

jax = pytest.importorskip("jax")
nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


class Net(nnx.Module):
    """It has each kind of adapter that NNX offers, and a stack of layers as a scan has it."""

    def __init__(self, *, adapted):
        def linear(key, rank=2 if adapted else None):
            if rank is None:
                return nnx.Linear(3, 3, rngs=nnx.Rngs(params=key))
            start = nnx.initializers.normal(1)
            return nnx.LoRALinear(
                3, 3, lora_rank=rank, b_initializer=start, rngs=nnx.Rngs(params=key)
            )

        keys = jax.random.split(jax.random.key(0), 5)
        self.first, wrapped = linear(keys[0]), linear(keys[1], None)
        self.stack = nnx.vmap(lambda key: linear(key))(keys[2:])
        if adapted:
            wrapped = nnx.LoRA(3, 2, 3, base_module=wrapped, rngs=nnx.Rngs(1))
            wrapped.lora_b[...] += 1
        self.second = wrapped

    def __call__(self, x):
        scanned = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scanned(self.second(self.first(x)), self.stack)


@pytest.fixture(scope="module")
def net():
    return Net(adapted=True)


def assert_same_function(plain, net):
    np.testing.assert_allclose(plain(X), net(X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "view", [lambda net: net, nnx.state, lambda net: nnx.to_pure_dict(nnx.state(net))]
)
def test_the_plain_model_takes_the_fused_weights(net, view):
    plain, before = Net(adapted=False), net.first.kernel[...]
    nnx.update(plain, fuse_lora(view(net)))
    assert (net.first.kernel[...] == before).all()
    assert_same_function(plain, net)


def test_a_checkpoint_that_omits_its_base_is_fused_into_the_plain_one(ok, net):
    optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.LoRAParam)
    relume.save("tuned", {"model": net, "optimizer": optimizer}, omit=["model"])
    relume.save("base", {"model": Net(adapted=False)})
    ok("lora", "fuse", "base", "fused", "--adapters", "tuned")
    assert_same_function(relume.restore("fused", {"model": Net(adapted=False)})["model"], net)


def test_splitting_and_merging_keep_the_wrappers(net):
    tree = nnx.to_pure_dict(nnx.state(net))
    base, adapters = split_lora(tree)
    assert adapters["second"].keys() == {"lora_a", "lora_b"}
    assert jax.tree.structure(merge_lora(base, adapters)) == jax.tree.structure(tree)
    assert (
        fuse_lora(base, adapters)["second"]["kernel"] == fuse_lora(net)["second"]["kernel"]
    ).all()


def test_orbax_may_have_boxed_each_variable():
    layer = {"kernel": np.zeros((3, 3)), "lora": {"lora_a": X.T, "lora_b": X}}
    boxed = jax.tree.map(lambda array: {"value": array}, layer)
    np.testing.assert_allclose(fuse_lora(boxed)["kernel"]["value"], X.T @ X, rtol=1e-6, atol=1e-6)


def test_a_wrapper_that_is_itself_called_lora():
    wrapper = nnx.LoRA(3, 2, 4, base_module=nnx.Linear(3, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    wrapper.lora_b[...] += 1
    fused = fuse_lora(nnx.to_pure_dict(nnx.state(nnx.Dict(lora=wrapper))))
    assert fused.keys() == {"lora"} and fused["lora"].keys() == {"kernel", "bias"}
    found = np.ones(3) @ fused["lora"]["kernel"] + fused["lora"]["bias"]
    np.testing.assert_allclose(found, wrapper(np.ones(3, "f4")), rtol=1e-5)
