"""Files that are saved with a state, on a disk and in a store."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import relume
from fault_trials import named_files
from fault_trials.operations import intercepted
from relume.plugin import Location
from thread_ranks import Job

STATE = {"w": np.ones(3)}
FILES = {"config.json": b"{}", "empty": b"", "tokenizer/deep/vocab [é].txt": b"a\nb\n"}


@pytest.fixture(params=["disk", "store"])
def place(request, path):
    return Location(path if request.param == "disk" else f"memory:/{path}")


def put(file, data):
    file.parent.make_folder()
    with file.staged(overwrite=True) as local, open(local, "wb") as written:
        written.write(data)


def walk(folder, start=""):
    found = {}
    for name in folder.listing():
        if (folder / name).size() is None:
            found |= walk(folder / name, f"{start}{name}/")
        else:
            found[start + name] = (folder / name).read()
    return found


def assert_holds(place, files, others=None):
    with relume.open(place) as checkpoint:
        assert checkpoint.verify() and dict(checkpoint.files) == files
    named = {n: data for n, data in walk(place).items() if not n.startswith("relume-")}
    del named["manifest.json"]
    assert named == files | (others or {})
    assert not [name for name in place.listing() if name.endswith((".staged", ".pending"))]


@pytest.mark.parametrize("state", [STATE, {"step": 1}], ids=["arrays", "no data file"])
def test_files_stand_under_their_names_and_go_with_the_checkpoint(place, state):
    relume.save(place, state, files=FILES)
    assert_holds(place, FILES)
    assert relume.load(place).keys() == state.keys()
    relume.remove(place)
    assert not place.exists()


def test_a_path_is_copied_and_the_source_stays(place, tmp_path):
    (source := tmp_path / "source").write_bytes(b"text")
    files = {"a": source, "b": str(source), "c": bytearray(b"text"), "d": memoryview(b"text")}
    relume.save(place, STATE, files=files)
    source.write_bytes(b"changed")
    assert_holds(place, dict.fromkeys("abcd", b"text"))
    relume.remove(place)
    assert source.exists()


def test_a_large_file_is_never_held_in_memory(path, tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    try:
        relume.save(path, {"step": 1}, files={"large": tmp_path / "large"})
        assert relume.open(path).verify()
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "files",
    [{}, FILES, {"config.json": b"[]"}, {"config.json/a": b"1", "tokenizer": b"2"}],
    ids=["none", "the same", "others", "files become folders"],
)
def test_an_overwrite_replaces_all_the_files(place, files):
    relume.save(place, STATE, files=FILES)
    put(place / "config.json", b"damaged")
    relume.save(place, STATE, files=files, overwrite=True)
    assert_holds(place, files)
    assert len([name for name in place.listing() if name.startswith("relume-")]) == 1 + bool(files)


def test_a_checkpoint_can_be_rewritten_from_its_own_files(place):
    relume.save(place, STATE, files=FILES)
    relume.save(place, STATE, files={name: place / name for name in FILES}, overwrite=True)
    relume.save(place, STATE, files=relume.open(place).files, overwrite=True)
    assert_holds(place, FILES)


def test_files_are_still_known_when_the_manifest_is_damaged_or_gone(place):
    relume.save(place, STATE, files=FILES)
    put(place / "manifest.json", b"{")
    relume.save(place, STATE, files={"config.json": b"1"}, overwrite=True)
    (place / "manifest.json").remove()
    relume.save(place, STATE, files={"config.json": b"2"})
    assert_holds(place, {"config.json": b"2"})


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("theirs", ["config.json", "config.json/inside", "tokenizer"])
def test_anothers_file_in_the_way_is_refused_and_stays(place, theirs, overwrite):
    if overwrite:
        relume.save(place, STATE)
    put(place / theirs, b"{}")
    before = walk(place)
    with pytest.raises(relume.ExistsError, match=f"{theirs} is in the way"):
        relume.save(place, STATE, files=FILES, overwrite=overwrite)
    assert walk(place) == before


def test_others_files_outlast_an_overwrite_and_a_removal(place):
    others = {"notes.txt": b"mine", "tokenizer/notes.txt": b"mine"}
    for name, data in others.items():
        put(place / name, data)
    relume.save(place, STATE, files=FILES)
    relume.save(place, STATE, files={"tokenizer/new": b""}, overwrite=True)
    assert_holds(place, {"tokenizer/new": b""}, others)
    relume.remove(place)
    assert walk(place) == others


def test_debris_owns_only_the_bytes_that_it_wrote(place):
    relume.save(place, STATE, files=FILES)
    (place / "manifest.json").remove()
    put(place / "config.json", b"[]")
    relume.remove(place)
    assert walk(place) == {"config.json": b"[]"}


def test_nothing_is_written_or_removed_through_a_link(path, tmp_path):
    relume.save(path, STATE, files={"sub/a": b"1"})
    (path / "sub").rename(tmp_path / "elsewhere")
    (path / "sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(relume.ExistsError, match="sub is in the way"):
        relume.save(path, STATE, files={"sub/a": b"2"}, overwrite=True)
    relume.remove(path)
    assert named_files(tmp_path / "elsewhere") == {"a": b"1"}


@pytest.mark.parametrize("data", [None, b"[]", b"{", b"{} "])
def test_a_damaged_file_is_named_and_the_state_still_loads(place, data):
    relume.save(place, STATE, files=FILES)
    (place / "config.json").remove() if data is None else put(place / "config.json", data)
    with relume.open(place) as checkpoint:
        for use in (checkpoint.verify, lambda: checkpoint.files["config.json"]):
            with pytest.raises(relume.CorruptError, match=r"config\.json is (missing|damaged)"):
                use()
        assert checkpoint.read()["w"].sum() == 3 and "config.json" in checkpoint.files


def test_a_reader_is_told_that_the_files_were_replaced(place):
    relume.save(place, STATE, files={"a": b"1"})
    files = relume.open(place).files
    relume.save(place, STATE, files={"a": b"2"}, overwrite=True)
    with pytest.raises(relume.NotFoundError, match="replaced"):
        files["a"]


BAD_NAMES = ["", ".", "..", "../a", "a/../b", "/a", "a/", "a//b", "a\\b", "C:a", "a\0", "a\x1b[m"]
BAD_NAMES += ["\udcff", "x" * 256, "manifest.json", "Manifest.JSON", "manifest.json/a", 1, b"a"]
BAD_NAMES += [f"relume-{'0' * 16}{end}" for end in (".pending", ".files", "-00000.safetensors")]


@pytest.mark.parametrize("names", [*([name] for name in BAD_NAMES), ["a", "A"], ["a", "a/b"]])
def test_a_bad_name_is_refused_before_anything_is_written(path, names):
    with pytest.raises(relume.UnsupportedError):
        relume.save(path, STATE, files=dict.fromkeys(names, b""))
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("files", "error"),
    [
        (["a"], relume.UnsupportedError),
        ({"a": {"size": 1}}, relume.UnsupportedError),
        *(({"a": text}, relume.NotFoundError) for text in ("", ".", "{}" * 4000, '"a://b"', "\0")),
    ],
)
def test_what_is_neither_bytes_nor_a_file_is_refused(path, files, error):
    with pytest.raises(error, match="files"):
        relume.save(path, STATE, files=files)
    assert not path.exists()


@pytest.mark.parametrize("format", ["safetensors", "pickle"])
def test_a_format_that_cannot_hold_files_refuses(path, format):
    with pytest.raises(relume.UnsupportedError, match="cannot hold files"):
        relume.save(path, STATE, files=FILES, format=format)
    relume.save(path, STATE, files={}, format=format)
    assert not relume.open(path).files


def test_a_forged_name_leads_nowhere(path, tmp_path):
    relume.save(path, STATE, files={"aaaa": b"1"})
    (tmp_path / "a").write_bytes(b"1")
    [claim], manifest = path.glob("*.files"), path / "manifest.json"
    claim.write_bytes(claim.read_bytes().replace(b'"aaaa"', b'"../a"'))
    text = manifest.read_bytes().replace(b'"aaaa"', b'"../a"')
    seal = xxh3_64_hexdigest(text[text.index(b'"metadata"') :])
    manifest.write_bytes(text.replace(json.loads(text)["checksum"].encode(), seal.encode()))
    with pytest.raises(relume.CorruptError, match="cannot be named"):
        relume.open(path)
    relume.remove(path)
    assert (tmp_path / "a").exists()


def test_the_files_of_all_ranks_are_saved(place):
    for version in (b"first", b"second"):

        def save(rank, group, version=version):
            files = {"shared": version, f"ranks/{rank}": version} if rank else None
            relume.save(place, STATE, files=files, overwrite=True, group=group)

        Job(3).run(save)
        assert_holds(place, dict.fromkeys(["shared", "ranks/1", "ranks/2"], version))


def test_ranks_that_differ_about_a_file_are_warned(path):
    def save(rank, group):
        relume.save(path, STATE, files={"rank": bytes([rank])}, group=group)

    with pytest.warns(relume.InexactWarning, match="'rank'"):
        Job(2).run(save)
    assert_holds(Location(path), {"rank": b"\0"})


@pytest.mark.parametrize("names", [["a", "../a"], ["a", "a/b"]], ids=["on one", "together"])
def test_ranks_refuse_bad_names_together(path, names):
    def save(rank, group):
        relume.save(path, STATE, files={names[rank]: b""}, group=group)

    assert [type(error) for error in Job(2).errors(save)] == [relume.UnsupportedError] * 2
    assert not Location(path).exists()


def test_a_source_that_changes_during_the_save_is_refused(path, tmp_path):
    (source := tmp_path / "source").write_bytes(b"1")

    def around(operation, perform):
        if operation.path.endswith(".safetensors"):
            source.write_bytes(b"2")
        return perform()

    with intercepted(path, around), pytest.raises(relume.ContractError, match="changed"):
        relume.save(path, STATE, files={"a": source})
    assert not Location(path).exists()
