import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import relume
import relume.plugin
from tools_support import dump, w


def cleaned(path="weights/gen_state.pkl"):
    return pickle.loads(Path(path).read_bytes())


def test_clean_with_its_defaults(ok):
    ema = [np.ones(3, ml_dtypes.bfloat16), {"b": w(2)}]
    dump({"trainable": [w(1)], "step": 4, "ema_trainable": ema, "rng": w(5), "non_trainable": []})
    Path("weights/gen_state.pkl").write_text("earlier")
    out = ok("clean").out
    keys = [line.split()[0] for line in out.splitlines() if line.startswith("  ")]
    assert keys[:5] == ["ema_trainable", "non_trainable", "rng", "step", "trainable"]
    assert keys[5:] == [*cleaned()] == ["ema_trainable", "non_trainable"]
    np.testing.assert_equal(cleaned()["ema_trainable"], ema)
    assert cleaned()["ema_trainable"][1]["b"].flags.writeable
    assert b"relume" not in Path("weights/gen_state.pkl").read_bytes()
    assert sorted(os.listdir("weights")) == ["checkpoint.pkl", "gen_state.pkl"]


@pytest.mark.parametrize("extra", [{}, {"ema_trainable": None}, {"ema_trainable": {"w": None}}])
def test_clean_falls_back_on_trainable_and_keeps_rng(ok, extra):
    relume.save("c", {"trainable": {"w": w(1)}, "rng": w(5), 3: "x"} | extra)
    ok("clean", "c", "-o", "new/folder/out.pkl", "--keep-rng")
    expected = {"ema_trainable": {"w": w(1)}, "rng": w(5)}
    np.testing.assert_equal(cleaned("new/folder/out.pkl"), expected)


def test_clean_can_write_nothing(ok):
    dump({"trainable": w(1)})
    assert "Cleaned keys" in ok("clean", "--no-write", "-o", "out/x.pkl").out
    assert os.listdir() == ["weights"]


def test_clean_refusals(run):
    assert "weights/checkpoint.pkl" in run("clean").refusal()
    for state, message in [
        ([w(1)], "should be a dict"),
        ({"non_trainable": w(1)}, "no weights"),
        ({"trainable": {"layer": {}}}, "no weights"),
    ]:
        dump(state)
        assert message in run("clean").refusal()
    dump({"trainable": w(1)})
    assert "another path" in run("clean", "-o", "weights/checkpoint.pkl").refusal()
    assert os.listdir("weights") == ["checkpoint.pkl"]


def test_a_pickled_nnx_state_is_cleaned_to_its_arrays(ok):
    nnx = pytest.importorskip("flax.nnx")
    state = nnx.state(nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)))
    Path("c.pkl").write_bytes(pickle.dumps({"trainable": state}))
    ok("clean", "c.pkl", "-o", "out.pkl")
    found = pickle.loads(Path("out.pkl").read_bytes())["ema_trainable"]
    assert list(found) == ["kernel"] and np.array_equal(found["kernel"], state["kernel"][...])
