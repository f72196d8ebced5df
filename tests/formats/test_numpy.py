"""NumPy's own files, and the streams of them that Equinox writes."""

import io
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from format_support import Trap, assert_exact_or_refused, each_flip

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "block/kernel": CUBE,
    "columns": np.asfortranarray(CUBE),
    "big": np.arange(3, dtype=">i2"),
    "half": np.array([1.5, -0.0], ml_dtypes.bfloat16),
    "eighth": np.array([1.5], ml_dtypes.float8_e5m2),
    "step": np.array(7),
    "empty": np.ones((0, 2)),
    "names": np.array(["a", "bé"]),
    "rows": np.ones(2, [("größe", "f4"), ("名", "i1")]),
}
pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format 3.0")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_a_dict_under_any_name(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    with relume.open((tmp_path / "a.npz").rename(path := tmp_path / "weights")) as checkpoint:
        assert (checkpoint.format, checkpoint.verify()) == ("numpy", True)
        assert_exact(checkpoint.read(), ARRAYS)
        assert_exact(checkpoint.read(relume.Source("columns")[1:, :, 2:]), CUBE[1:, :, 2:])
    assert_exact(relume.restore(path, {"block": {"kernel": 0 * CUBE}}), {"block": {"kernel": CUBE}})


def test_objects_are_read_as_data(tmp_path):
    np.savez(tmp_path / "a.npz", params={"w": CUBE}, trap=Trap(tmp_path / "sprung"))
    np.save(tmp_path / "a.npy", {"w": CUBE})
    assert_exact(relume.load(tmp_path / "a.npz")["params"], {"w": CUBE})
    assert_exact(relume.load(tmp_path / "a.npy"), {"w": CUBE})
    assert not (tmp_path / "sprung").exists()
    relume.load(tmp_path / "a.npz", trust=True)
    assert (tmp_path / "sprung").exists()


def test_a_member_that_is_no_array_is_its_bytes(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=CUBE)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("config.json", "{}")
    assert_exact(relume.load(path), {"w": CUBE, "config.json": b"{}"})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_to_an_archive_never_gives_other_arrays(tmp_path, save):
    save(path := tmp_path / "a.npz", **(state := {"w": np.arange(2.0), "e": np.ones(0)}))
    for _ in each_flip(path):
        assert_exact_or_refused(path, state)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(relume.CorruptError, match="cut short"):
        relume.open(path)


def test_one_array_is_itself_and_several_are_a_list(path):
    with path.open("wb") as file:
        np.save(file, CUBE)
    assert_exact(relume.load(path), CUBE)
    with path.open("ab") as file:
        np.save(file, np.array(3))
    assert_exact(relume.load(path), [CUBE, np.array(3)])
    assert_exact(relume.restore(path, [0 * CUBE, np.array(0)]), [CUBE, np.array(3)])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(relume.CorruptError, match="cut short"):
        relume.open(path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_what_follows_an_array_is_no_damage(tmp_path, name):
    def write(array, rest):
        np.save(data := io.BytesIO(), array)
        if name == "a.npy":
            return file.write_bytes(data.getvalue() + rest)
        with zipfile.ZipFile(file, "w") as archive:
            return archive.writestr("w.npy", data.getvalue() + rest)

    def of(content):
        return content if name == "a.npy" else content["w"]

    file = tmp_path / name
    write(CUBE, b"\r\n")
    assert_exact(of(relume.load(file)), CUBE)
    write(CUBE, bytes(4000))
    with pytest.raises(relume.UnsupportedError, match=r"4,000 more bytes.*numpy\.load"):
        relume.load(file)
    write(of(np.load(file)), b"")
    assert_exact(of(relume.load(file)), CUBE)


def test_a_shape_that_has_shrunk_in_an_archive_is_damage(tmp_path):
    np.savez(file := tmp_path / "a.npz", w=CUBE)
    file.write_bytes(file.read_bytes().replace(b"(2, 3, 4)", b"(2, 2, 4)"))
    with pytest.raises(relume.CorruptError, match="CRC"):
        relume.load(file)


def test_what_follows_several_arrays_is_no_damage_unless_it_was_one(path):
    with path.open("wb") as file:
        for _ in range(2):
            np.save(file, CUBE)
    sound = path.read_bytes()
    path.write_bytes(sound + b"\n")
    assert_exact(relume.load(path), [CUBE, CUBE])
    path.write_bytes(sound + b"step 3")
    with pytest.raises(relume.UnsupportedError, match="6 more bytes after its last array"):
        relume.load(path)
    for damaged in (sound + sound[:3], sound + b"?" + sound[1:], sound[: len(sound) // 2 + 3]):
        path.write_bytes(damaged)
        with pytest.raises(relume.CorruptError):
            relume.load(path)


def test_a_first_line_of_json_is_the_metadata(path):
    with path.open("wb") as file:
        file.write(json.dumps({"width": 4}).encode() + b"\n")
        np.save(file, CUBE)
    with relume.open(path) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("eqx", {"width": 4})
        assert_exact(checkpoint.read(), [CUBE])
    path.with_suffix(".eqx").write_bytes(path.read_bytes().partition(b"\x93")[0])
    with pytest.raises(relume.CorruptError, match="before its first array"):
        relume.open(path.with_suffix(".eqx"))


def test_a_member_is_an_array_by_its_content_as_in_numpy(tmp_path):
    np.save(tmp_path / "w.npy", CUBE)
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.mkdir("folder")
        archive.write(tmp_path / "w.npy", "folder/w?")
        archive.writestr("note.npy", "text")
    path.write_bytes(path.read_bytes().replace(b"/w?", "/wü".encode("cp437")))
    assert_exact(relume.load(path), {"folder/wü": CUBE, "note": b"text"})


@pytest.mark.filterwarnings("ignore:Stored array in format 2.0")
def test_an_array_with_a_very_long_header_needs_trust_and_spoils_no_other(tmp_path):
    wide = np.ones(1, [("x" * (1 << 20), "u1")])
    np.savez(path := tmp_path / "a.npz", w=CUBE, wide=wide)
    np.save(alone := tmp_path / "a.npy", wide)
    assert_exact(relume.open(path).read("w"), CUBE)
    for file in (path, alone):
        with pytest.raises(relume.UnsupportedError, match=r"has a header of.*trust=True"):
            relume.load(file)
    assert relume.load(path, trust=True)["wide"] == relume.load(alone, trust=True) == wide
    alone.write_bytes(alone.read_bytes().replace(b"}", b"x"))
    with pytest.raises(relume.CorruptError):
        relume.load(alone)


def test_a_dtype_that_numpy_cannot_read_back_spoils_no_other(tmp_path):
    np.save(tmp_path / "w.npy", CUBE)
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "w.npy", "w.npy")
        # NumPy writes this name for the complex32 of ml_dtypes.
        archive.writestr("z.npy", (tmp_path / "w.npy").read_bytes().replace(b"<f4", b"<W4"))
    assert_exact(relume.open(path).read("w"), CUBE)
    with pytest.raises(relume.UnsupportedError, match="z has a dtype that NumPy cannot read back"):
        relume.load(path)
