import numpy as np
import pytest

import relume
from relume_tools import fuse_lora

IDS = np.array([[3, 1, 4, 1]])


def network():
    keras = pytest.importorskip("keras")
    layers = keras.layers
    keras.utils.set_random_seed(0)
    einsum = layers.EinsumDense("abc,cde->abde", (None, 2, 3))
    parts = [layers.Embedding(5, 4), layers.Conv1D(3, 2), einsum, layers.Dense(2)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *parts])


def adapted(**options):
    model = network()
    for layer in model.layers:
        layer.enable_lora(2, b_initializer="normal", **options)
    return model


def test_the_plain_model_takes_the_fused_weights(run, ok):
    model = adapted(lora_alpha=6)
    relume.save("tuned", {"model": model})
    assert "lora_alpha=6" in run("lora", "fuse", "tuned", "fused", "--alpha", 2).refusal()
    assert not ok("lora", "fuse", "tuned", "fused").err
    plain = relume.restore("fused", {"model": network()})["model"]
    np.testing.assert_allclose(plain(IDS), model(IDS), atol=1e-6)
    assert not np.allclose(network()(IDS), model(IDS), atol=1e-3)
    live = fuse_lora(model.layers[-1])["kernel"]
    np.testing.assert_allclose(live, model.layers[-1].kernel, atol=1e-6)


def test_an_alpha_that_nothing_records_is_the_rank_with_a_warning():
    layer = {"kernel": np.zeros((3, 4)), "lora_kernel_a": np.ones((3, 2))}
    with pytest.warns(UserWarning, match="lora_alpha dense had"):
        fused = fuse_lora({"dense": layer | {"lora_kernel_b": np.ones((2, 4))}})
    assert fused["dense"].keys() == {"kernel"} and (fused["dense"]["kernel"] == 2).all()
    with pytest.raises(relume.ContractError, match="do not make"):
        fuse_lora({"dense": layer | {"lora_kernel_b": np.ones((2, 5))}})
