"""A large chunk that is decoded as a stream gives what TensorStore gives, or the same refusal."""

import errno
import os
import shutil
import sys

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
import zstandard

import relume
from exact_trees import assert_exact, flip_bit
from jax_support import assert_same, sharding
from relume_jax._formats.orbax import zarr
from relume_jax._formats.orbax.ocdbt import LooseValues, PackedValues
from relume_jax._formats.orbax.remote import RemoteArray

LARGE = np.random.default_rng(0).normal(size=(1024, 768)).astype(np.float32)
either_zarr = pytest.mark.parametrize("zarr3", [False, True])
compressed_or_not = pytest.mark.parametrize("compressed", [True, False])


def write(path, tree, *, zarr3=False, ocdbt=False):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, tree)


def write_encoded(path, zarr3, metadata):
    """Save `LARGE` as "w", and then store it again with other metadata."""
    write(path, {"w": LARGE}, zarr3=zarr3)
    if zarr3:
        grid = {"name": "regular", "configuration": {"chunk_shape": LARGE.shape}}
        usual = {"data_type": "float32", "chunk_grid": grid}
    else:
        usual = {"dtype": "<f4", "chunks": LARGE.shape, "compressor": {"id": "zstd"}}
    spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": f"file://{path}/w/"}
    spec["metadata"] = usual | metadata | {"shape": LARGE.shape}
    ts.open(spec, create=True, delete_existing=True).result().write(LARGE).result()


def shard(*codecs, chunk=LARGE.shape, endian="little", before=(), **options):
    codecs = [*before, {"name": "bytes", "configuration": {"endian": endian}}, *codecs]
    configuration = {"chunk_shape": chunk, "codecs": codecs, **options}
    return {"codecs": [{"name": "sharding_indexed", "configuration": configuration}]}


def write_one_chunk(path, zarr3, compressed):
    if zarr3:
        write_encoded(path, zarr3, shard({"name": "zstd"}) if compressed else shard())
    else:
        write_encoded(path, zarr3, {} if compressed else {"compressor": None})
    return path / "w" / ("c/0/0" if zarr3 else "0.0")


@pytest.fixture
def only_streams(monkeypatch):
    for kind in (zarr.DiskArray, RemoteArray):
        monkeypatch.setattr(kind, "read", lambda self, box: pytest.fail("TensorStore decoded it"))


@either_zarr
@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("in_a_store", [False, True])
def test_what_orbax_writes_is_streamed(path, only_streams, monkeypatch, zarr3, ocdbt, in_a_store):
    tree = {
        "whole": LARGE,
        "quarters": jax.device_put(LARGE, sharding((2, 2), "x", "y")),
        "inline": np.ones(LARGE.size, np.int16),
        "narrow": [jnp.asarray(LARGE, dtype) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn)],
        "complex": LARGE.view(np.complex64),
    }
    write(path, tree, zarr3=zarr3, ocdbt=ocdbt)
    if in_a_store:
        monkeypatch.setattr(zarr, "BYTES_AT_ONCE", 1 << 20)
        fsspec.filesystem("memory").put(str(path), str(path), recursive=True)
        path = f"memory:/{path}"
    assert_same(relume.load(path), tree)
    target = {"x": np.empty((700, 5), np.float32)}
    relume.restore(path, target, sources={"x": relume.Source("quarters")[510:515, 68:].T})
    assert_same(target["x"], LARGE[510:515, 68:].T)


def test_the_metadata_is_fetched_from_a_store_once(path, only_streams, monkeypatch):
    write(path, {"w": LARGE})
    monkeypatch.setattr(zarr, "BYTES_AT_ONCE", 1 << 20)
    fsspec.filesystem("memory").put(str(path), str(path), recursive=True)
    fetched, get = [], LooseValues.get
    monkeypatch.setattr(LooseValues, "get", lambda self, key: fetched.append(key) or get(self, key))
    assert_same(relume.load(f"memory:/{path}"), {"w": LARGE})
    assert fetched == ["w/.zarray"]


@either_zarr
def test_a_chunk_that_is_not_compressed(path, only_streams, zarr3):
    write_one_chunk(path, zarr3, compressed=False)
    assert_same(relume.load(path), {"w": LARGE})


def test_chunks_that_reach_past_the_edge(path, only_streams):
    write_encoded(path, False, {"chunks": [600, 500], "dimension_separator": "/"})
    assert_same(relume.load(path), {"w": LARGE})


@pytest.mark.parametrize(
    ("zarr3", "metadata"),
    [
        (False, {"order": "F"}),
        (False, {"dtype": ">f4"}),
        (False, {"compressor": {"id": "blosc"}}),
        (True, {}),
        (True, shard(endian="big")),
        (True, shard({"name": "gzip"})),
        (True, shard(chunk=[512, 768])),
        (True, shard(index_location="start")),
        (True, shard(index_codecs=[{"name": "bytes", "configuration": {"endian": "little"}}])),
        (True, shard(before=[{"name": "transpose", "configuration": {"order": [1, 0]}}])),
    ],
)
def test_another_encoding_is_left_to_tensorstore(path, zarr3, metadata):
    write_encoded(path, zarr3, metadata)
    assert_same(relume.load(path), {"w": LARGE})


def test_values_that_are_narrower_than_their_byte(path, only_streams):
    write(path, tree := {"mask": LARGE > 0, "w": jnp.asarray(LARGE, jnp.int4)})
    for name, found in relume.load(path).items():
        assert np.array_equal(found, tree[name])


def test_a_boolean_that_is_neither_is_damage(path):
    write(path, {"w": LARGE > 0})
    (path / "w/0.0").write_bytes(zstandard.compress(b"\2" * LARGE.size))
    with pytest.raises(relume.CorruptError, match="neither 0 nor 1"):
        relume.load(path)


@pytest.mark.filterwarnings("ignore:Orbax by itself")
@pytest.mark.parametrize("dtype", [np.float32, np.longdouble, ">i2", jnp.int4, bool])
def test_the_large_chunks_that_a_job_writes(path, only_streams, monkeypatch, dtype):
    tree = {"w": np.arange(1_100_003).reshape(1, -1).astype(dtype)}
    with monkeypatch.context() as patch:
        # Between the borders of its shards, a job makes chunks as large as it may.
        patch.setattr(zarr, "_small_part", lambda nbytes: nbytes)
        relume.save(path, tree, format="orbax")
    assert_exact(relume.load(path), tree)


def test_our_own_small_chunks_need_no_index_of_the_whole_folder(path, monkeypatch):
    relume.save(path, {"w": LARGE}, format="orbax")
    monkeypatch.setattr(PackedValues, "_read_index", lambda self: pytest.fail("it was read"))
    assert_same(relume.load(path), {"w": LARGE})


def test_a_gzipped_chunk_is_streamed_and_a_part_is_checked_with_all_of_it(path, only_streams):
    write_encoded(path, False, {"compressor": {"id": "gzip", "level": 0}})
    assert_same(relume.load(path), {"w": LARGE})
    flip_bit(path / "w/0.0", LARGE.nbytes // 2)
    with relume.open(path) as checkpoint:
        for _ in range(2):
            with pytest.raises(relume.CorruptError, match="'w'"):
                checkpoint.read(relume.Source("w")[:2])


def test_orbax_is_read_without_zstandard(path, monkeypatch):
    write(path, {"w": LARGE})
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert_same(relume.load(path), {"w": LARGE})


@either_zarr
@compressed_or_not
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: None,
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[1:],
        lambda data: data[: len(data) // 2],
    ],
    ids=["lost", "empty", "last byte", "first byte", "half"],
)
def test_damage_is_a_corrupt_error(path, zarr3, compressed, damage):
    file = write_one_chunk(path, zarr3, compressed)
    data = damage(file.read_bytes())
    file.unlink()
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(relume.CorruptError, match="'w'"):
        relume.load(path)


@either_zarr
def test_a_malformed_frame_is_a_corrupt_error(path, zarr3):
    file = write_one_chunk(path, zarr3, compressed=True)
    file.write_bytes(b"junk" + file.read_bytes()[4:])
    with pytest.raises(relume.CorruptError, match="'w'"):
        relume.load(path)


def test_a_folder_that_is_replaced_after_it_was_opened_gives_none_of_the_new_values(path):
    write(path, {"w": LARGE}, ocdbt=True)
    with relume.open(path) as checkpoint:
        shutil.rmtree(path)
        write(path, {"w": LARGE + 1}, ocdbt=True)
        with pytest.raises(relume.CorruptError, match="'w'"):
            checkpoint.read("w")


@compressed_or_not
def test_a_failure_of_the_storage_is_not_damage(path, only_streams, monkeypatch, compressed):
    write_one_chunk(path, False, compressed)

    def fail(*arguments):
        raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(OSError, match="the disk failed"):
        relume.load(path)
