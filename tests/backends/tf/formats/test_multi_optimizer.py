"""Keras's `MultiOptimizer`, whose own optimizers `tf.train` does not see."""

import keras
import pytest
import tensorflow as tf
from keras import optimizers

import relume
from keras_support import bits
from tf_train_support import assert_goes_on_alike, new_run, trained

pytestmark = [
    pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="an older Keras"),
    pytest.mark.filterwarnings("ignore:.*bound by position"),
]


def multi_run(for_biases=optimizers.Adam, *, built=True, **options):
    default = optimizers.Adam(0.01)
    by_pattern = {".*bias": for_biases(0.1, **options), ".*gamma": default}
    multi = optimizers.MultiOptimizer(optimizers.OptimizerMap(default, by_pattern))
    run = new_run(keras, optimizer=multi)
    if built:
        multi.build(run["model"].trainable_variables)
    return run


def test_it_comes_from_a_keras_file_if_it_is_made_as_it_was(tmp_path):
    run, file = trained(multi_run(beta_1=0.5)), tmp_path / "model.keras"
    run["model"].compile(run["optimizer"], "mse")
    run["model"].save(file)
    for target, message in [
        (multi_run(beta_1=0.5, built=False), "call optimizer.build before"),
        (multi_run(), "make it with the options that it had"),
        (multi_run(optimizers.AdamW, beta_1=0.5), "saved from a 'Adam', and is now a 'AdamW'"),
    ]:
        with pytest.raises(relume.ContractError, match=message):
            relume.restore(file, target, sources={"model": ""})
    assert_goes_on_alike(run, relume.restore(file, multi_run(beta_1=0.5), sources={"model": ""}))


def test_tf_train_has_only_its_weights(tmp_path):
    run = trained(multi_run())
    prefix = tf.train.Checkpoint(**run).save(tmp_path / "ckpt")
    for target in (multi_run(), multi_run(built=False)):
        with pytest.raises(relume.ContractError, match="leave it out of the target"):
            relume.restore(prefix, target)
    assert bits(relume.restore(prefix, {"model": target["model"]})["model"]) == bits(run["model"])


def test_a_save_for_tf_train_warns_that_only_relume_brings_it_back(path):
    run = trained(multi_run())
    with pytest.warns(relume.InexactWarning, match="optimizer/inner/0, optimizer/inner/1"):
        relume.save(path, run, format="tf")
    model = multi_run()["model"]
    tf.train.Checkpoint(model=model).read(tf.train.latest_checkpoint(path)).expect_partial()
    assert bits(model) == bits(run["model"])
    assert_goes_on_alike(run, relume.restore(path, multi_run(built=False)))
