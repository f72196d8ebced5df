import json
import struct

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from format_support import assert_exact_or_refused, awkward_state, each_flip

safetensors = pytest.importorskip("safetensors")
library = pytest.importorskip("safetensors.numpy")

WEIGHTS = {"0.bias": np.int8([1]), "a/b": np.float64([[2, 3]]), "é": np.array(4, np.float16)}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def sharded(tmp_path):
    (folder := tmp_path / "model").mkdir()
    library.save_file({"a.w": np.ones(2), "a.b": np.zeros(1)}, folder / "1.safetensors")
    library.save_file({"b.w": np.arange(3)}, folder / "2.safetensors")
    write_index(folder)
    return folder


def write_index(folder, **changes):
    files = {"a.w": "1.safetensors", "a.b": "1.safetensors", "b.w": "2.safetensors"} | changes
    files = {name: file for name, file in files.items() if file is not None}
    (folder / INDEX).write_text(json.dumps({"metadata": {"n": np.nan}, "weight_map": files}))


def sorted_dict(tree):
    return dict(sorted(tree.items()))


def test_a_flat_dict_has_exactly_its_names_in_the_library(file):
    relume.save(file, WEIGHTS, metadata={"author": "me", "step": 3})
    assert_exact(sorted_dict(library.load_file(file)), WEIGHTS)
    with safetensors.safe_open(file, "np") as opened:
        assert opened.metadata().items() >= {"format": "pt", "author": "me"}.items()
    assert relume.open(file).metadata == {"author": "me", "step": 3}


def test_what_the_library_wrote_reads_and_fits_a_nested_target(path):
    library.save_file(WEIGHTS, path, {"format": "np"})
    assert_exact(sorted_dict(relume.load(path)), WEIGHTS)
    assert relume.open(path).metadata == {"format": "np"}
    target = relume.restore(path, [{"bias": np.int8([0])}], unexpected="ignore")
    assert target[0]["bias"] == 1


def test_nesting_ties_and_values_come_back(file):
    relume.save(file, awkward_state())
    assert_exact(found := relume.load(file), awkward_state())
    assert found["embed"] is found["head"]
    with safetensors.safe_open(file, "np") as opened:
        assert set(opened.keys()) >= {"embed", "head", "layers.0.0"}
        assert opened.get_tensor("a.b").tolist() == [1, 2]


def test_weights_fit_a_model_that_trains_other_parts(file):
    relume.save(file, {"a": np.ones(1), "b": np.ones(1)}, trainable=["a"])
    assert relume.check(file, {"a": np.zeros(1), "b": np.zeros(1)}, trainable=["b"]).ok


@pytest.mark.parametrize("dtype", [np.complex128, ml_dtypes.int4, ">f4"])
def test_a_dtype_that_it_lacks_is_refused_by_path(file, dtype):
    with pytest.raises(relume.UnsupportedError, match="layer/w"):
        relume.save(file, {"layer": {"w": np.zeros(2, dtype)}})
    assert not list(file.parent.iterdir())


def test_a_file_that_the_library_edited_reads_as_it_is_now(file):
    relume.save(file, {"w": np.ones(2)})
    with safetensors.safe_open(file, "np") as opened:
        metadata = opened.metadata()
    library.save_file({"w": np.float16([2, 3])}, file, metadata)
    assert_exact(relume.load(file), {"w": np.float16([2, 3])})


def test_a_flipped_bit_in_our_own_file_never_gives_a_wrong_value(file):
    relume.save(file, state := {"n": {"w": (tied := np.arange(2.0))}, "v": tied, "step": 1})
    padding = range(file.read_bytes().index(b"    ") + 4, 4090)
    for position in each_flip(file):
        if position not in padding:
            assert_exact_or_refused(file, state)
        if position >= 4096:
            with pytest.raises(relume.CorruptError):
                relume.open(file).verify()


@pytest.mark.parametrize(
    ("tensors", "size", "cause"),
    [
        ('"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}', 3, "should hold 4"),
        ('"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}', 5, "should hold 4"),
        ('"a":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}', 4, "gap"),
        ('"a":{"dtype":"F32","shape":[4],"data_offsets":[0,4]}', 4, "has 4 bytes"),
        ('"a":{"dtype":"U8","shape":[-2,-2],"data_offsets":[0,4]}', 4, "impossible"),
        ('"\\u001b[2J":{"dtype":"?","shape":[],"data_offsets":[0,4]}', 4, "malformed dtype"),
        ('"a":{"dtype":"Z","shape":[33],"data_offsets":[0,4]}', 4, "has 4 bytes"),
        ('"a":{},"a":{}', 0, "repeats"),
    ],
)
def test_a_header_that_lies_is_refused(path, tensors, size, cause):
    header = f"{{{tensors}}}".encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(size))
    with pytest.raises(relume.CorruptError, match=cause) as refusal:
        relume.open(path)
    assert str(refusal.value).isprintable()


def test_a_tensor_of_an_unknown_dtype_spoils_no_other(path):
    tensors = {
        "w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "\x1b[2J": {"dtype": "F2_E1M0", "shape": [8], "data_offsets": [2, 4]},
    }
    header = json.dumps(tensors).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"\1\2\3\4")
    target = {"w": np.zeros(2, np.uint8), "\x1b[2J": np.zeros(8, np.uint8)}
    with pytest.raises(relume.UnsupportedError, match="as F2_E1M0, a dtype that") as refusal:
        relume.restore(path, target)
    assert str(refusal.value).isprintable()
    # It is listed as uint8, which is no reason to advise a cast.
    with pytest.raises(relume.UnsupportedError, match="as F2_E1M0, a dtype that"):
        relume.restore(path, target | {"\x1b[2J": np.zeros(8, np.float32)})
    assert not target["w"].any()
    assert relume.restore(path, {"w": target["w"]})["w"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["", INDEX])
def test_shards_are_one_checkpoint(sharded, name):
    expected = {"a.w": np.ones(2), "a.b": np.zeros(1), "b.w": np.arange(3)}
    assert_exact(relume.load(sharded / name), expected)


def test_the_links_of_a_model_cache_work(sharded, tmp_path):
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, file in enumerate(sorted(sharded.iterdir())):
        (snapshot / file.name).symlink_to(f"../../model/{number}")
        file.rename(sharded / str(number))
    assert relume.load(snapshot)["b.w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "name",
    ["../outside", "{outside}", "x/../../outside", "..\\outside", "C:outside", "\0", "\x1bc"],
)
def test_an_index_cannot_reach_outside_its_folder(sharded, name):
    (outside := sharded.parent / "outside").write_bytes((sharded / "2.safetensors").read_bytes())
    (sharded / "x").mkdir()
    write_index(sharded, **{"b.w": name.format(outside=outside)})
    with pytest.raises(relume.CorruptError, match="not a file in its folder") as refusal:
        relume.open(sharded)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"b.w": "3.safetensors"}, "3.safetensors is missing"),
        ({"c.w": "2.safetensors"}, "holds 'c.w', and it does not"),
        ({"a.b": None}, "'a.b', which .* does not list"),
        ({"b.w": 2}, "damaged"),
    ],
)
def test_an_index_must_agree_with_its_shards(sharded, changes, cause):
    write_index(sharded, **changes)
    with pytest.raises(relume.CorruptError, match=cause):
        relume.open(sharded)


def test_a_shard_that_was_never_downloaded_is_named(sharded):
    (sharded / "2.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(relume.CorruptError, match=r"2\.safetensors is a Git LFS pointer"):
        relume.open(sharded)


def test_transformers_reads_ours_and_we_read_its_shards(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=4)
    model, other = transformers.GPT2LMHeadModel(config), transformers.GPT2LMHeadModel(config)
    config.save_pretrained(tmp_path / "ours")
    relume.save(tmp_path / "ours" / "model.safetensors", model)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours")
    loaded.save_pretrained(tmp_path / "theirs", max_shard_size="2KB")
    assert (tmp_path / "theirs" / INDEX).exists()
    relume.restore(tmp_path / "theirs", other)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert other.lm_head.weight is other.transformer.wte.weight
