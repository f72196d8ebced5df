"""A tensor of a bundle is read in parts, and gives what TensorFlow's own reader gives."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import relume
from exact_trees import assert_exact, flip_bit
from relume import Source
from relume_tf._formats.tf import table
from relume_tf._formats.tf.bundle import Bundle
from resident_memory import SAVED, growths_in_leaves

GRID = np.arange(300 * 200, dtype=np.float32).reshape(300, 200)


def write(folder, arrays, **options):
    checkpoint = tf.train.Checkpoint(**{name: tf.Variable(a) for name, a in arrays.items()})
    checkpoint.write(folder / "ckpt", tf.train.CheckpointOptions(**options))


def in_slices(nbytes):
    return {"experimental_sharding_callback": tf.train.experimental.MaxShardSizePolicy(nbytes)}


def save_slices(folder, slices):
    """Store `GRID` as a partitioned variable is stored. Each slice is its spec and its values."""
    specs = [f"300 200 {spec}" for spec in slices]
    names, tensors = ["w"] * len(slices), [*slices.values()]
    prefix = str(folder / "ckpt")
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=tensors)


@pytest.fixture
def only_in_parts(monkeypatch):
    whole = Bundle.tensor

    def only_text(self, key):
        assert self.dtypes[key] == tf.string
        return whole(self, key)

    monkeypatch.setattr(Bundle, "tensor", only_text)


@pytest.mark.filterwarnings("ignore:.*only relume will bring back")
def test_extra_memory_stays_within_the_largest_leaf(tmp_path):
    write(tmp_path / "whole", SAVED)
    write(tmp_path / "slices", SAVED, **in_slices(5 << 20))
    relume.save(tmp_path / "ours", SAVED, format="tf")
    growths = growths_in_leaves(tmp_path)
    assert len(growths) == 3 and max(growths.values()) < 1, growths


@pytest.mark.parametrize("options", [{}, in_slices(10_000)], ids=["whole", "slices"])
def test_every_kind_of_number(path, only_in_parts, options):
    dtypes = [tf.bfloat16, tf.float16, tf.float64, tf.complex64, tf.int8, tf.uint64, tf.bool]
    arrays = {dtype.name: tf.cast(GRID % 100, dtype).numpy() for dtype in dtypes}
    arrays |= {"scalar": np.array(7), "w": GRID}
    if not options:  # TensorFlow's policy for slices writes nothing of an empty tensor.
        arrays["empty"] = np.ones((0, 3), np.float32)
    write(path, arrays, **options)
    with relume.open(path) as checkpoint:
        for name, values in arrays.items():
            assert_exact(checkpoint.read(name), values)
        assert np.array_equal(checkpoint.read(Source("w")[7:290, 3::5].T), GRID[7:290, 3::5].T)


@pytest.mark.parametrize(
    "slices",
    [
        {f"{at},20:-": GRID[at : at + 20] for at in range(280, -1, -20)},
        {f"-:{at},50": GRID[:, at : at + 50] for at in (150, 0, 100, 50)},
        {"0,300:100,100": GRID[:, 100:], "150,150:0,100": GRID[150:, :100]}
        | {"0,150:0,100": GRID[:150, :100]},
    ],
    ids=["rows", "columns", "blocks"],
)
def test_slices_go_to_their_places_in_whatever_order_they_were_saved(path, only_in_parts, slices):
    save_slices(path, slices)
    assert_exact(relume.load(path), {"w": GRID})


def test_a_slice_that_is_missing_is_damage(path):
    save_slices(path, {"0,100:-": GRID[:100], "200,100:-": GRID[200:]})
    with pytest.raises(relume.CorruptError, match="hole"):
        relume.load(path)


def test_an_index_of_several_blocks(path, only_in_parts):
    arrays = {f"{number:04}{'w' * 200}": np.array([number]) for number in range(1500)}
    names, tensors, prefix = [*arrays], [*arrays.values()], str(path / "ckpt")
    whole = [""] * len(arrays)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=whole, tensors=tensors)
    assert_exact(relume.load(path), arrays)
    assert (path / "ckpt.index").stat().st_size > 300_000
    flip_bit(path / "ckpt.index", 300_000)
    with pytest.raises(relume.CorruptError, match=r"ckpt\.index"):
        relume.load(path)


def test_a_part_is_checked_with_all_of_its_tensor(path):
    write(path, {"w": GRID})
    with relume.open(path) as before:
        assert np.array_equal(before.read(Source("w")[:2]), GRID[:2])
        flip_bit(path / "ckpt.data-00000-of-00001", GRID.nbytes // 2)
        with relume.open(path) as after:
            for _ in range(2):
                with pytest.raises(relume.CorruptError, match="at w, is damaged"):
                    after.read(Source("w")[:2])
        with pytest.raises(relume.CorruptError, match="at w, is damaged"):
            before.verify()


@pytest.mark.filterwarnings("ignore:.*only relume will bring back")
@pytest.mark.parametrize("obstacle", ["no google-crc32c", "a compressed index"])
def test_tensorflow_reads_what_cannot_be_read_in_parts(tmp_path, monkeypatch, obstacle):
    def compressed(*arguments):
        raise table.CompressedError

    write(tmp_path / "theirs", {"w": GRID})
    relume.save(tmp_path / "ours", {"w": GRID}, format="tf")
    if obstacle == "no google-crc32c":
        monkeypatch.setitem(sys.modules, "google_crc32c", None)
    else:
        monkeypatch.setattr(table, "_entries", compressed)
    for path in tmp_path.iterdir():
        assert_exact(relume.load(path), {"w": GRID})
