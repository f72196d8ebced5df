import pickle

import ml_dtypes
import numpy as np
import pytest

import relume
import relume.plugin

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def diff(run):
    def diff(a, b, *options):
        relume.save("a", a, overwrite=True)
        relume.save("b", b, overwrite=True)
        result = run("diff", "a", "b", "--json", *options)
        assert result.code == run("diff", "a", "b", *options).code == (not result.json["same"])
        return result.json["differences"]

    return diff


def kinds(differences):
    return {entry["path"]: entry["kind"] for entry in differences}


@pytest.mark.parametrize(
    ("a", "b", "dtype", "max_abs", "max_rel"),
    [
        ([1, 2, NAN, INF], [1, 4, NAN, INF], "float32", 2, 0.5),
        ([NAN], [1], "float16", "inf", "inf"),
        ([INF], [-INF], "float64", "inf", "inf"),
        ([0.0], [-0.0], "float32", 0, 0),
        ([2**63 - 1], [2**63 - 2], "int64", 1, 2.0**-63),
        ([2**63 - 1], [-(2**63)], "int64", 2.0**64, 2),
        ([2**64 - 2], [2**64 - 1], "uint64", 1, 2.0**-64),
        ([0], [255], "uint8", 255, 1),
        ([True], [False], "bool", 1, 1),
        ([1, NAN], [2, NAN], ml_dtypes.bfloat16, 1, 0.5),
        ([448, NAN], [-448, NAN], ml_dtypes.float8_e4m3fn, 896, 2),
        ([-8], [7], ml_dtypes.int4, 15, 15 / 8),
        ([3 + 4j], [0], "complex64", 5, 1),
        ([complex(NAN, 1)], [complex(NAN, 3)], "complex128", 2, 2),
    ],
)
def test_the_largest_differences(diff, a, b, dtype, max_abs, max_rel):
    a, b = ({"x": np.array(values, dtype)} for values in (a, b))
    assert diff(a, a) == []
    (found,) = diff(a, b)
    assert (found["differing"], found["max_abs"], found["max_rel"]) == (1, max_abs, max_rel)


def test_tolerances(diff):
    a, b = {"x": np.array([100.0, 0.0]), "lr": 1.0}, {"x": np.array([101.0, -0.0]), "lr": 1.001}
    assert kinds(diff(a, b, "--atol", 0.5)) == {"x": "values"}
    assert diff(a, b, "--atol", 1) == diff(a, b, "--rtol", 0.01) == []
    assert diff({"x": np.array(INF)}, {"x": np.array(1.0)}, "--rtol", 9, "--atol", 1e300)
    assert diff({"x": np.array(NAN)}, {"x": np.array(1.0)}, "--tolerance", 1e300)


def test_plain_values(diff):
    a = {
        "n": NAN,
        "z": 0.0,
        "big": 2**100,
        "t": 1,
        "s": "a",
        "seq": [1],
        "e": {},
        "set": {1},
        "none": None,
        "b": b"a",
    }
    b = {
        "n": NAN,
        "z": -0.0,
        "big": 2**100 + 1,
        "t": True,
        "s": "b",
        "seq": (1,),
        "e": [],
        "set": {2},
        "none": 0,
        "b": b"b",
    }
    assert diff(a, a) == []
    assert kinds(diff(a, b)) == dict.fromkeys(["z", "big", "s", "set", "b"], "value") | (
        dict.fromkeys(["t", "seq", "e", "none"], "type")
    )


def test_structure(diff):
    one = np.ones(2)
    a = {"gone": {"x": 1}, "shape": np.ones(2), "dtype": np.ones(2), "p": one, "q": one, 0: 1}
    b = {"shape": np.ones(3), "dtype": np.ones(2, "f4"), "p": one, "q": one.copy(), "0": 1}
    assert kinds(diff(a, b)) == {
        "gone/x": "only in A",
        "0": "only in A",
        '"0"': "only in B",
        "shape": "shape",
        "dtype": "dtype",
        "q": "tied to",
    }
    assert "dtype" not in kinds(diff(a, b, "--ignore-dtype"))


def test_trainable_sets_and_omitted_leaves(run, ok):
    tree = {"base": np.arange(4.0), "top": np.ones(1)}
    relume.save("whole", tree, trainable=["top"])
    relume.save("small", tree, trainable=["top"], omit=["base"])
    ok("diff", "whole", "small")
    relume.save("other", tree | {"base": np.zeros(4)}, trainable=["top"])
    assert "fingerprint" in run("diff", "small", "other").out
    relume.save("thawed", tree, trainable=["top", "base"])
    assert "trainable: False in A, True in B" in run("diff", "whole", "thawed").out


def test_a_flat_file_is_compared_with_a_nested_one(ok):
    from safetensors.numpy import save_file

    relume.save("a", {"model": {"w": np.arange(3.0)}})
    save_file({"model.w": np.arange(3.0)}, "b.safetensors")
    ok("diff", "a", "b.safetensors")


def test_every_rank_is_compared(diff):
    def per_rank(second):
        return {"seed": relume.plugin.Ranked({0: np.ones(1), 1: np.full(1, second)}, 2, "ask")}

    assert kinds(diff(per_rank(2.0), per_rank(3.0))) == {"seed (rank 1)": "values"}


def test_another_tool_may_spell_an_empty_container_otherwise(run, ok):
    relume.save("a", {"empty": {}, "pair": {}, "full": {"x": 1}})
    with open("b", "wb") as file:
        pickle.dump({"empty": None, "pair": (), "full": None}, file)
    assert [one["path"] for one in run("diff", "a", "b", "--json").json["differences"]] == [
        "full/x"
    ]
