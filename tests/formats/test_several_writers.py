"""What `dcp` and `orbax` promise alike when every rank writes. The ranks here are threads."""

import fsspec
import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact, flip_bit
from relume.plugin import Array, Box
from thread_ranks import Job

WHOLE = np.random.default_rng(0).random((7, 600))
pytestmark = pytest.mark.filterwarnings("ignore::relume.InexactWarning")


@pytest.fixture(params=["dcp", "orbax"])
def format(request):
    pytest.importorskip({"dcp": "torch", "orbax": "orbax.checkpoint"}[request.param])
    return request.param


class Rows(Array):
    """One of three ranks' rows. The last rank has fewer."""

    distributed = True

    def __init__(self, whole, rank):
        super().__init__(whole.shape, whole.dtype, whole)
        self.boxes = [Box((3 * rank, 0), whole[3 * rank :][:3].shape)]

    def get(self, box):
        assert self.boxes[0].intersect(box) == box
        return self.value[box.slices()]


def save(path, format, make):
    Job(3).run(lambda rank, group: relume.save(path, make(rank), format=format, group=group))


@pytest.mark.parametrize("name", ["plain", "7"])
def test_everything_comes_back(tmp_path, format, name):
    odd = {"narrow": (WHOLE * 15).astype(ml_dtypes.uint4), "mask": WHOLE > 0.5}
    # Only the last rank has a value that is neither true nor false.
    odd["mask"].view(np.uint8)[-1, -1] = 2
    rest = {"same": np.arange(3), "empty": np.ones((0, 2)), "name": "run"}

    def make(rank):
        arrays = {key: Rows(whole, rank) for key, whole in odd.items()}
        return {"state": arrays | rest, "own": relume.PerRank(np.full(2, rank))}

    save(path := tmp_path / name, format, make)
    assert_exact(relume.load(path), {"state": odd | rest, "own": np.full(2, 0)})
    assert relume.open(path).verify()
    fsspec.filesystem("memory").put(str(path), url := f"memory://{tmp_path.name}", recursive=True)
    assert_exact(relume.load(url), relume.load(path))

    def restore(rank, group):
        return relume.restore(path, {"own": relume.PerRank(np.full(2, 9))}, group=group)["own"]

    assert [own.value[0] for own in Job(3).run(restore)] == [0, 1, 2]


def test_damage_to_one_ranks_shard_is_found_and_spares_the_others(path, format):
    save(path, format, lambda rank: {"w": Rows(WHOLE, rank)})
    shard = WHOLE[3].tobytes()
    (file,) = [each for each in path.rglob("*") if each.is_file() and shard in each.read_bytes()]
    assert WHOLE[0].tobytes() not in file.read_bytes()
    flip_bit(file, file.read_bytes().index(shard), 0)
    with relume.open(path) as checkpoint:
        assert_exact(checkpoint.read(relume.Source("w")[:3]), WHOLE[:3])
        with pytest.raises(relume.CorruptError):
            checkpoint.read(relume.Source("w")[5:6])


@pytest.mark.parametrize("failing", [0, 2])
def test_a_rank_that_fails_fails_all_and_leaves_nothing(path, format, failing):
    def work(rank, group):
        rows = Rows(WHOLE, rank)
        if rank == failing:
            rows.get = lambda box: open(path / "absent")
        relume.save(path, {"w": rows}, format=format, group=group)

    assert all(isinstance(error, OSError) for error in Job(3).errors(work))
    assert not [*path.parent.iterdir()]


def test_what_the_other_tool_would_not_give_back_is_named(path, format):
    state = {"base": np.ones(2), "bits": np.ones(2, ml_dtypes.uint4), "span": range(3)}
    state |= {"a.b": np.ones(1), "a": {"b": np.ones(1)}}
    with pytest.warns(relume.InexactWarning) as caught:
        relume.save(path, state, format=format, trainable=[], omit=["base"])
    for loss in ("omitted 'base'", "bytes of 'bits'", "for 'span'", "another name for 'a"):
        assert loss in str(caught[0].message)
