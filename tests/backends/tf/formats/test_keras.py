import zipfile

import h5py
import keras
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from keras_support import bits, sequential, train

pytestmark = pytest.mark.filterwarnings("ignore:.*the file:UserWarning")


def same_weights(one, other):
    pairs = zip(one.get_weights(), other.get_weights(), strict=True)
    return all(a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in pairs)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.keras", keras.Model.save),
        ("a.weights.h5", keras.Model.save_weights),
        ("folder", lambda model, path: model.save(path, zipped=False)),
        ("a.weights.json", lambda model, path: model.save_weights(path, max_shard_size=2e-7)),
    ],
)
def test_weights_go_to_their_own_layers(tmp_path, name, save):
    model, other = sequential(frozen=[0]), sequential(frozen=[1])
    model.compile("adam", "mse")
    train(model, model.optimizer, [0])
    save(model, str(tmp_path / name))
    assert relume.open(tmp_path / name).format == "keras"
    with pytest.warns(UserWarning, match="seed_generator|optimizer is left out") as warned:
        relume.restore(tmp_path / name, {"model": other}, sources={"model": ""})
    assert len(warned) == 2
    assert same_weights(other, model)


def test_bfloat16_and_any_suffix(tmp_path):
    def make():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="bfloat16")])

    model = make()
    model.save(tmp_path / "a.keras")
    assert same_weights(
        relume.restore((tmp_path / "a.keras").rename(tmp_path / "a"), make()), model
    )


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_an_archive_that_was_zipped_again(tmp_path, method):
    model = sequential()
    model.save(first := tmp_path / "a.keras")
    with zipfile.ZipFile(first) as old, zipfile.ZipFile(tmp_path / "b.keras", "w", method) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_exact(relume.load(tmp_path / "b.keras"), relume.load(first))


def test_another_model_is_refused(tmp_path):
    sequential().save_weights(file := tmp_path / "a.weights.h5")
    shorter, adapted = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), sequential()
    adapted.layers[0].enable_lora(2)
    for model, message in ((shorter, "unexpected.*dense_1"), (adapted, "load_weights")):
        before = bits(model)
        with pytest.raises(relume.ContractError, match=message):
            relume.restore(file, model)
        assert bits(model) == before


def test_damage(tmp_path):
    model = sequential()
    model.save(archive := tmp_path / "a.keras")
    model.save_weights(weights := tmp_path / "a.weights.h5")
    data, kernel = archive.read_bytes(), model.get_weights()[0].tobytes()
    flipped = data.replace(kernel, bytes([kernel[0] ^ 1]) + kernel[1:])
    for damaged in (flipped, data[:-100], weights.read_bytes()[:-100]):
        archive.write_bytes(damaged)
        with pytest.raises(relume.CorruptError, match=r"a\.keras"):
            relume.load(archive)


def test_a_file_cannot_have_another_read(tmp_path):
    (other := tmp_path / "other").write_bytes(b"1234")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", (4,), np.uint8, external=[(str(other), 0, 4)])
    with pytest.raises(relume.UnsupportedError, match="another file"):
        relume.load(tmp_path / "a.h5")


def test_a_dataset_that_was_never_written_has_its_fill_value(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("zeros", (3,), "f4")
        file.create_dataset("sparse", (1 << 13,), "u1", chunks=(4,), fillvalue=7)[:2] = 1
        file["rows"] = np.ones(2, "f4,i2")
        expected = {name: file[name][...] for name in file}
    assert_exact(relume.load(path), expected)


def unknown_filter(file):
    options = {"chunks": (4,), "compression": 32015, "allow_unknown_filter": True}
    file.create_dataset("x", (4,), "u1", **options).id.write_direct_chunk((0,), b"data")


def unwritten_beyond_the_limit(file):
    file.create_dataset("first", (256 << 20,), "u1")
    file.create_dataset("x", (4,), "u1")


def dates(file):
    h5py.h5d.create(file.id, b"x", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((4,)))


def external(file):
    file.create_dataset("x", (4,), "u1", external=[("other", 0, 4)])


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (unknown_filter, "by the HDF5 filter 32015"),
        (unwritten_beyond_the_limit, "never written.*limit of 256 MiB"),
        (dates, "type that NumPy lacks"),
        (external, "another file"),
    ],
)
def test_a_dataset_that_cannot_be_read_spoils_no_other(path, add, cause):
    with h5py.File(path, "w") as file:
        file["w"] = np.ones(2)
        add(file)
    target = {"w": np.zeros(2), "x": np.zeros(4, "u1")}
    with pytest.raises(relume.UnsupportedError, match=f"^x (is|has) .*{cause}"):
        relume.restore(path, target)
    assert not target["w"].any()
    assert relume.restore(path, {"w": target["w"]})["w"].all()
