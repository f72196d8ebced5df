import pytest

import relume

jax = pytest.importorskip("jax")
nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")

BASE = {"layers/0/kernel", "layers/0/bias", "head/kernel", "head/bias"}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Net(nnx.Module):
    def __init__(self, seed=0):
        self.layers = nnx.List([nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(seed))])
        self.head = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))


def training(wrt=nnx.LoRAParam, tx=None, seed=0):
    model = Net(seed)
    return {"model": model, "optimizer": nnx.Optimizer(model, tx or optax.adam(0.1), wrt=wrt)}


def frozen(path, item="model"):
    leaves = relume.open(path).leaves
    return {
        name.removeprefix(f"{item}/")
        for name, leaf in leaves.items()
        if name.startswith(f"{item}/") and leaf.trainable is False
    }


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.sgd(0.1)])
@pytest.mark.parametrize("order", [1, -1])
def test_wrt_says_what_may_be_omitted(path, tx, order):
    state = training(tx=tx)
    state["model"].layers[0].lora.lora_b[...] += 1
    relume.save(path, dict([*state.items()][::order]), omit=["model"])
    omitted = {name for name, leaf in relume.open(path).leaves.items() if leaf.omitted}
    assert omitted == {f"model/{name}" for name in BASE}
    assert relume.restore(path, training(tx=tx))["model"].layers[0].lora.lora_b[...].all()
    with pytest.raises(relume.ContractError, match="kernel"):
        relume.restore(path, training(tx=tx, seed=1))


def test_a_filter_sees_the_paths_within_its_model(path):
    relume.save(path, {"train": training(wrt=lambda keys, _: keys[0] == "layers")})
    assert frozen(path, "train/model") == {"head/kernel", "head/bias"}


def test_only_what_no_optimizer_takes_is_frozen(path):
    state = training() | {"other": nnx.Linear(2, 2, rngs=nnx.Rngs(0))}
    state["second"] = nnx.Optimizer(state["model"], optax.adam(0.1), wrt=nnx.PathContains("head"))
    relume.save(path, state)
    assert frozen(path) == {"layers/0/kernel", "layers/0/bias"}
    assert not frozen(path, "other")


def test_a_mark_wins_and_a_tied_variable_is_judged_once(path):
    state = training()
    state["model"].head.bias.set_metadata(trainable=True)
    state["shared"] = state["model"].head
    relume.save(path, state)
    assert frozen(path) == BASE - {"head/bias"}
    assert frozen(path, "shared") == {"kernel"}


def test_the_model_restores_without_its_optimizer_and_the_reverse(path):
    state = training()
    relume.save(path, state)
    relume.restore(path, {"net": Net(1)}, sources=lambda name, _: name.replace("net", "model"))
    relume.save(path, {"model": state["model"]}, overwrite=True)
    assert not frozen(path)
    assert relume.check(path, training(), keep=["optimizer"]).ok


def test_another_wrt_does_not_pass_in_silence(path):
    relume.save(path, training())
    with pytest.raises(relume.ContractError, match="head/kernel"):
        relume.restore(path, training(wrt=nnx.Param))
    relume.save(path, training(tx=optax.sgd(0.1)), overwrite=True)
    with pytest.warns(relume.InexactWarning, match="wrt was LoRAParam, and is Param"):
        relume.restore(path, training(wrt=nnx.Param, tx=optax.sgd(0.1)))
