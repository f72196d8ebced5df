import runpy
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import relume

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(("name", "stop"), [("keras_training.py", 4), ("progressive_keras.py", 6)])
def test_a_new_process_resumes_bit_for_bit(tmp_path, name, stop):
    train = runpy.run_path(str(EXAMPLES / name))["train"]
    unbroken = train(tmp_path / "unbroken")
    assert train(tmp_path / "broken", stop) != unbroken
    command = [sys.executable, EXAMPLES / name, tmp_path / "broken"]
    lines = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()
    assert lines[0].startswith(f"step {stop + 1}")
    assert lines[-1] == f"state {unbroken}"


def test_progressive_training_resumes_at_the_end_of_a_stage(tmp_path):
    train = runpy.run_path(str(EXAMPLES / "progressive_keras.py"))["train"]
    train(tmp_path / "broken", 4)
    assert train(tmp_path / "broken", 6) == train(tmp_path / "unbroken", 6)


def test_progressive_training_resumes_from_tf_train(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "progressive_keras.py"))
    keras.utils.set_random_seed(0)  # The file will have no seeds, so these are the example's own.
    model = example["make_model"](stage=1)
    optimizer = example["make_optimizer"](model, stage=1)
    optimizer.apply(
        [tf.ones(v.shape) for v in model.trainable_variables], model.trainable_variables
    )
    checkpoint = tf.train.Checkpoint(step=tf.Variable(5), model=model, optimizer=optimizer)
    tf.train.CheckpointManager(checkpoint, tmp_path, max_to_keep=2).save(checkpoint_number=5)

    with pytest.warns(relume.InexactWarning, match="holds no rng|seed_generator"):
        assert example["train"](tmp_path, 5) == example["digest"](model, optimizer)
        example["train"](tmp_path, 6)
    saved = relume.load(tmp_path)
    assert type(saved["step"]) is int and saved["step"] == 6
    assert saved["optimizer"]["variables"]["iterations"] == 2
