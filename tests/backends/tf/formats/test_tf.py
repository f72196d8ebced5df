import errno
import resource
import shutil
import signal

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import relume
from keras_support import bits, sequential, train
from relume_tf._formats.tf import format as tf_format


def trained():
    model = sequential()
    model.compile("adam", "mse")
    train(model, model.optimizer, [0])
    return {"model": model, "optimizer": model.optimizer}


@pytest.mark.filterwarnings("ignore:.*only relume will bring back")
def test_the_whole_contract_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tf_format, "_SHARD_BYTES", 200)
    path, state = tmp_path / "run [1]*", trained()
    dtypes = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ">i4", "u8", "?", "q")
    odd = {(n, "a/b"): np.ones(shape, t) for n, t in enumerate(dtypes) for shape in [(), (2, 0)]}
    odd |= {n: np.ones((), dtype) for n, dtype in enumerate(dtypes)}
    relume.save(path, state | {"odd": odd, "step": 2**100}, format="tf", metadata={"a": 1})
    moved = shutil.move(path, tmp_path / "moved [2]")
    with relume.open(moved) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("tf", {"a": 1})
        assert checkpoint.read("step") == 2**100
        for key, found in checkpoint.read("odd").items():
            assert (found.dtype, found.shape) == (odd[key].dtype, odd[key].shape)
            assert found.tobytes() == odd[key].tobytes()
    other = relume.restore(moved, {"model": sequential(), "optimizer": keras.optimizers.Adam()})
    assert bits(*other.values()) == bits(*state.values())
    with pytest.raises(relume.ExistsError):
        relume.save(moved, state, format="tf")
    with pytest.raises(relume.UnsupportedError, match="atomically"):
        relume.save(moved, state, format="tf", overwrite=True)


def test_tensorflow_opens_what_relume_wrote(path):
    def make(value):
        module = tf.Module()
        module.rows = [tf.Variable([value]), {"inner": tf.Variable(value * 2)}]
        module.tied = module.rows[0]
        return {"module": module, "model": sequential()}

    state, other = make(1.0), make(0.0)
    with pytest.warns(relume.InexactWarning, match="bring back model/layers/3/seed_generator"):
        relume.save(path, state, format="tf")
    reader = tf.train.load_checkpoint(str(path))
    assert reader.get_tensor("module/rows/1/inner/.ATTRIBUTES/VARIABLE_VALUE") == 2
    tf.train.Checkpoint(**other).read(tf.train.latest_checkpoint(path)).expect_partial()
    assert bits(other["module"]) == bits(state["module"])
    for found, saved in zip(other["model"].weights, state["model"].weights, strict=True):
        assert np.array_equal(found, saved)


def test_relume_opens_what_tensorflow_wrote(tmp_path):
    def make(seed):
        inputs = keras.Input((4,))
        outputs = keras.layers.Dense(4)(keras.layers.Dense(4)(inputs) + 1)
        old = [tf_keras.Input((4,)), tf_keras.layers.ReLU(), tf_keras.layers.Dense(2)]
        return {
            "model": trained()["model"],
            "functional": keras.Model(inputs, outputs),
            "old": tf_keras.Sequential(old),
            "noise": tf.random.Generator.from_seed(seed),
        }

    state, other = make(1), make(2)
    prefix = tf.train.Checkpoint(**state, text=tf.Variable("hello")).save(tmp_path / "ckpt")
    other["model"].layers[0].trainable = False
    with pytest.warns(UserWarning) as warned:
        relume.restore(prefix, other)
    assert ["seed_generator" in str(w.message) for w in warned] == [True, False]
    assert other.pop("noise").normal(()) == state.pop("noise").normal(())
    for name, model in state.items():
        assert all(map(np.array_equal, other[name].get_weights(), model.get_weights()))
    for place in (tmp_path, f"{prefix}.index", f"{prefix}.data-00000-of-00001"):
        assert relume.load(place)["text"] == b"hello"
    with pytest.raises(relume.ContractError, match=r"by position.*add the model"):
        target = {"optimizer": keras.optimizers.Adam()}
        relume.restore(prefix, target, sources={"optimizer": "model/optimizer"})
    tf.train.Checkpoint(w=tf.Variable(1)).write(tmp_path / "second")
    assert relume.load(tmp_path)["text"] == b"hello"
    tf.train.Checkpoint(w=tf.Variable(1)).write(tmp_path / "other-2")
    with pytest.raises(relume.NotFoundError, match=r"several checkpoints.*'other-2', 'second'"):
        relume.open(tmp_path)


def test_a_saved_model_and_old_names(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(3)
    tf.saved_model.save(module, tmp_path / "model")
    assert relume.load(tmp_path / "model") == {"w": 3}
    names = ["dense/w", "dense/w/Adam"]
    prefix = str(tmp_path / "old")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=["", ""], tensors=[1, 2])
    assert relume.load(prefix) == {"dense": {"w": 1, "w.Adam": 2}}


@pytest.mark.parametrize("foreign", [False, True])
def test_damage_never_gives_wrong_values(path, foreign):
    if foreign:
        tf.train.Checkpoint(w=tf.Variable([1, 2, 3])).write(path / "ckpt")
    else:
        relume.save(path, {"w": np.array([1, 2, 3])}, format="tf")
    for file in path.iterdir():
        sound = file.read_bytes()
        for at in range(len(sound)):
            file.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
            try:
                found = relume.load(path)
            except relume.CorruptError:
                continue
            # Only the index has bytes that nothing reads.
            assert file.suffix == ".index" and [*found] == ["w"]
            assert found["w"].tolist() == [1, 2, 3]
        for damage in (lambda f: f.write_bytes(sound[:-9]), lambda f: f.unlink()):  # noqa: B023
            damage(file)
            with pytest.raises(relume.CorruptError):
                relume.load(path)
        file.write_bytes(sound)


def test_a_full_disk_is_an_os_error_and_leaves_nothing(path):
    state = {"w": np.zeros(1 << 23)}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            relume.save(path, state, format="tf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert failure.value.errno == errno.EFBIG
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint16", "quint16", "qint32"])
def test_a_quantised_tensor_is_its_integers(tmp_path, dtype):
    integers = np.array([1, 100], dtype[1:])
    tensors = [tf.bitcast(integers, tf.as_dtype(dtype))]
    prefix = str(tmp_path / "ckpt")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["q"], shape_and_slices=[""], tensors=tensors)
    np.testing.assert_array_equal(relume.load(prefix)["q"], integers, strict=True)
