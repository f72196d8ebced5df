"""Arrays of records are like any array, and bulk data stays out of the manifest."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from thread_ranks import Job
from toy_framework import Stateful

STEP = np.dtype([("seen", "f4", (2,)), ("action", "i1"), ("name", "U2"), ("at", "M8[s]")])
DTYPES = [
    STEP,
    np.dtype([("a", "i1"), ("b", ">f8")], align=True),
    np.dtype([(("title", "a"), [("b", ml_dtypes.bfloat16), ("c", "S3")])]),
]


def records(shape, dtype=STEP):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=["plain", "aligned", "nested"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
def test_it_is_filled_in_place(path, dtype, shape):
    saved, target = records(shape, dtype), np.zeros(shape, dtype)
    relume.save(path, {"buffer": [saved]})
    assert relume.restore(path, {"buffer": [target]})["buffer"][0] is target
    for got in (target, relume.load(path)["buffer"][0], relume.restore(path, None)["buffer"][0]):
        assert (got.dtype, got.shape) == (dtype, shape) and (got == saved).all()


@pytest.mark.parametrize("format", ["relume", "pickle"])
@pytest.mark.parametrize("target", [np.zeros(4, STEP), np.zeros(3, DTYPES[1]), np.zeros(3)])
def test_another_shape_or_dtype_is_refused(path, format, target):
    relume.save(path, {"buffer": records(3)}, format=format)
    with pytest.raises(relume.ContractError, match=r"buffer: the checkpoint has"):
        relume.restore(path, {"buffer": target})


def test_a_view_of_some_fields_leaves_the_others(path):
    relume.save(path, records(4)[["seen", "name"]][::2])
    table = np.zeros(4, STEP)
    relume.restore(path, table[["seen", "name"]][::2])
    assert table["name"].tolist() == ["1", "", "1", ""] and not table["action"].any()


def test_a_read_only_one_is_replaced(path):
    relume.save(path, records(2))
    target = np.zeros(2, STEP)
    target.flags.writeable = False
    assert_exact(relume.restore(path, target), records(2))


BULK = {
    "records": records(50_000),
    "bytes": bytes(range(256)) * 4096,
    "bytearray": bytearray(1 << 20),
    "text": np.full(100_000, "abc"),
    "dates": np.arange(1 << 17).astype("M8[s]"),
}


@pytest.mark.parametrize("name", BULK)
def test_bulk_data_stays_out_of_the_manifest(path, name):
    value = BULK[name]
    relume.save(path, {"list": [1, value], "object": Stateful({"held": value})})
    assert (path / "manifest.json").stat().st_size < 4000
    state = relume.restore(path, {"list": [], "object": Stateful({"held": np.zeros(1)})})
    for got in (state["list"][1], state["object"].state["held"], relume.load(path)["list"][1]):
        assert_exact(got, value)


def test_a_run_saves_them_in_the_background(path):
    state = {"records": records(3), "bytes": BULK["bytes"]}
    with relume.Run(path) as run:
        run.save(1, state)
    assert_exact(relume.Run(path).resume({"records": np.zeros(3, STEP), "bytes": b""})[1], state)


def test_each_rank_gets_its_own(path):
    def state(rank):
        return {"records": np.full(2, rank, STEP), "bytes": bytes(rank << 20)}

    def target():
        return {"records": records(2), "bytes": None}

    Job(2).run(lambda rank, group: relume.save(path, state(rank), group=group))
    states = Job(2).run(lambda rank, group: relume.restore(path, target(), group=group))
    assert_exact(list(states), [state(0), state(1)])


def test_another_format_holds_them_as_values(path, tmp_path):
    state = {"records": records(3), "bytes": BULK["bytes"]}
    relume.save(path, state)
    with relume.open(path) as saved:
        relume.save(tmp_path / "copy.pkl", saved.record.tree)
    assert_exact(pickle.loads((tmp_path / "copy.pkl").read_bytes()), state)
    target = np.zeros(3, STEP)
    relume.restore(tmp_path / "copy.pkl", {"records": target})
    assert_exact(target, state["records"])
