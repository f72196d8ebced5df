"""Sound files in no installed format are named, and so are suffixes that a save cannot honour."""

import bz2
import io
import lzma
import pickle
import pickletools
import struct
import tarfile
import warnings
import zipfile

import msgspec
import numpy as np
import pytest

import relume
from exact_trees import assert_exact

STATE = {"w": np.arange(3.0)}


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model_weights.ckpt"))
    return buffer.getvalue()


LIKE_TORCH = zipped({"archive/data.pkl": pickle.dumps({}), "archive/byteorder": "little"})
FILES = {
    "model.gguf": (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "a GGUF model"),
    "ppo.zip": (
        zipped({"data": "{}", "policy.pth": LIKE_TORCH, "_stable_baselines3_version": "2"}),
        "a stable-baselines3 archive.*policy.pth",
    ),
    "run.zip": (zipped({"run/model.pt": LIKE_TORCH}), "a zip archive.*unpack"),
    "model.nemo": (tarred(), "a tar archive"),
    "model.pkl.bz2": (bz2.compress(pickle.dumps(STATE)), "bzip2"),
    "model.pkl.xz": (lzma.compress(pickle.dumps(STATE)), "xz"),
    "model.onnx": (b"\x08\x09\x12\x07pytorch", "an ONNX model"),
    "model.pt": (b"\n<!DOCTYPE html>", "a web page"),
    "stories.bin": (struct.pack("<4i", 288, 768, 6, 6), "none of the installed formats"),
    "spacy.msgpack": (
        msgspec.msgpack.encode({"w": {b"nd": True, b"type": "|u1", b"shape": [1], b"data": b"a"}}),
        "msgpack-numpy",
    ),
    "two.msgpack": (msgspec.msgpack.encode({"a": 1}) * 2, "several values"),
    "dataset.zip": (zipped({"metadata.json": "{}"}), "a zip archive without.*unpack"),
    "npz.keras": (
        zipped({"metadata.json": '{"keras_version": "3"}', "model.weights.npz": ""}),
        r"without the model\.weights\.h5",
    ),
    "two.pkl": (pickle.dumps(1) + pickle.dumps(2), "several pickles"),
    "bands.pkl": (pickle.dumps(STATE, 5, buffer_callback=lambda _: False), "out of band"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_sound_file_is_named_and_not_called_damaged(tmp_path, name):
    content, what = FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(relume.UnsupportedError, match=what) as caught:
        relume.open(tmp_path / name)
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


LOOKALIKES = {
    "word list": b"cab\ncar\ncat\ncod\ncot\ncow\ncub\ncup\n" * 4,
    "table": b"click/a.py,sha256=x,1\n" * 20,
    "script": b"const a = 1\nconst b = 2\n" * 20,
    "label": b"(repeatable-installs)=\n# A title. And text.\n",
    "remark": b"(Nae note)",
    "listing of a header": b'{"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}',
    "notes": b'header: {"__metadata__": {}, "w": {"data_offsets": [0, 4]}}',
    "Shift JIS": "あいうえお".encode("shift_jis") * 9,
    "tokens like safetensors": np.array([20, 123, 5, 6, 7], "<i8").tobytes(),
    "tokens like a pickle": np.array([640, 15, 700, 9], "<u2").tobytes(),
    "tokens like gzip": np.array([35615, 1626, 9], "<u2").tobytes(),
    "tokens like msgpack": np.array([41610, 28729, 75, 3505], "<u2").tobytes(),
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_a_file_that_only_begins_like_a_format_is_not_called_damaged(path, kind, caplog):
    path.write_bytes(LOOKALIKES[kind])
    with pytest.raises(relume.UnsupportedError) as caught:
        relume.open(path)
    assert "damaged" not in str(caught.value).replace(str(path), "")
    assert not caplog.records


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("optimise", [bytes, pickletools.optimize])
def test_a_pickle_is_still_known_whatever_it_begins_with(path, protocol, optimise):
    numbers = [*range(3000)]
    for value in (STATE, STATE["w"], numbers, tuple(numbers), {"é": '"data_offsets"'}):
        path.write_bytes(optimise(pickle.dumps(value, protocol)))
        assert_exact(relume.load(path), value)
    data = optimise(pickle.dumps(numbers, protocol))
    for damaged in (data[:100], data[:-1], data[:200] + b"\xff" * 9 + data[200:]):
        path.write_bytes(damaged)
        with pytest.raises(relume.CorruptError):
            relume.load(path)


def test_it_is_named_beside_a_checkpoint_too(tmp_path):
    relume.save(tmp_path / "model.safetensors", STATE)
    (tmp_path / "q4.gguf").write_bytes(FILES["model.gguf"][0])
    with pytest.raises(relume.UnsupportedError, match="GGUF"):
        relume.open(tmp_path / "q4.gguf")


def test_a_pickled_keras_model_is_not_read_as_nothing(path):
    archive = io.BytesIO(zipped({"metadata.json": '{"keras_version": "3"}'}))
    path.write_bytes(pickle.dumps({"model": archive, "step": 3}))
    assert relume.open(path).read("step") == 3
    with pytest.raises(relume.UnsupportedError, match="model is a pickled Keras model"):
        relume.load(path)


def test_a_zip_that_is_cut_short_is_said_to_be(path):
    path.write_bytes(zipped({"notes.txt": "text"})[:-10])
    with pytest.raises(relume.UnsupportedError, match="cut short"):
        relume.open(path)


@pytest.mark.parametrize(
    ("name", "tool"),
    [("m.keras", "Keras"), ("M.NPZ", "NumPy"), ("m.eqx", "Equinox"), ("m.pth.tar", "torch.load")],
)
def test_a_suffix_that_promises_another_tool_is_warned_of(tmp_path, name, tool):
    with pytest.warns(UserWarning, match=f"{tool} cannot open it") as caught:
        relume.save(tmp_path / name, STATE)
    assert caught[0].filename == __file__
    assert relume.open(tmp_path / name).format == "relume"
    with warnings.catch_warnings(action="error"):
        relume.save(tmp_path / name, STATE, format="relume", overwrite=True)
        for plain in ("m.pkl", "m.safetensors", "m.ckpt", "v1.5"):
            relume.save(tmp_path / plain, STATE)
