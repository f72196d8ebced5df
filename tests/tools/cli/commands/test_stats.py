import math
import shutil

import ml_dtypes
import numpy as np
import pytest

import relume
from relume.plugin import Ranked
from run_support import DAMAGE
from tools_support import on_a_terminal, screen_lines


def by_path(entries):
    return {entry["path"]: entry for entry in entries}


def diverging(steps=(10, 20, 30, 40), nan_from=30):
    with relume.Run("r") as run:
        for step in steps:
            weight, moment = np.full(4, step, np.float32), np.ones(4)
            if step >= nan_from:
                moment[1] = np.nan
            if step > nan_from:
                weight[0] = np.nan
            state = {"model": {"w": weight}, "optimizer": {"mu": moment}, "step": step}
            run.save(step, state, metrics={"loss": 1 / step})


def test_norms_count_a_tie_once_and_leave_out_integers(ok):
    tied = np.array([3, -4], ml_dtypes.bfloat16)
    model = {"a.w": tied, "b.w": tied, "b.z": np.array([12j]), "ids": np.arange(9)}
    relume.save("c", {"model": model, "optimizer": {"mu": np.ones((2, 2))}, "no": np.ones(0)})
    report = ok("stats", "c", "--json").json
    items = by_path(report["items"])
    assert [items["model"][key] for key in ("norm", "max_abs", "elements")] == [13, 12, 3]
    assert (items["optimizer"]["norm"], items["no"]["norm"]) == (2, None)
    assert report["weights"]["norm"] == 13
    assert by_path(report["leaves"])["model/b.w"]["norm"] == 5
    deeper = ok("stats", "c", "--json", "--depth", 2, "--only", "model").json
    assert {e["path"]: e["norm"] for e in deeper["items"]} == {"model/a": 5, "model/b": 13}
    assert ["model", "3", "13", "12", "0", "0"] in map(str.split, ok("stats", "c").out.split("\n"))
    assert "model/b.z" in ok("stats", "c", "--leaves").out


@pytest.mark.parametrize("value", [np.float16(6e4), np.float32(3e38), 1e300, 1e-300])
def test_no_norm_overflows_or_vanishes(ok, value):
    relume.save("c", {"w": np.full((3, 2**20), value)})
    norm = ok("stats", "c", "--json").json["weights"]["norm"]
    assert norm == pytest.approx(float(value) * math.sqrt(3 * 2**20), rel=1e-12, abs=0)


def test_a_nan_is_a_finding_on_any_rank(run):
    gradients = Ranked({0: np.ones(2), 1: np.array([np.nan, np.inf, 2])}, 2, "never")
    relume.save("c", {"grads": gradients})
    result = run("stats", "c", "--json")
    assert (result.code, result.json["nan"], result.json["inf"]) == (1, 1, 1)
    assert "NaN is in 1 array: grads%rank1" in run("stats", "c").out


def test_what_is_infinite_by_design_or_not_measured_is_told_and_is_no_finding(ok):
    state = {"w": np.ones(2), "base": np.ones(3), "best": np.array(np.inf), "loss": math.nan}
    relume.save("c", state, trainable=["w"], omit=["base"])
    text = ok("stats", "c").out
    assert "Only buffers and scalars" in text and "NaN: loss" in text and "1 omitted" in text


def test_a_run_has_its_drift_and_its_first_nan(run):
    diverging()
    result = run("stats", "r", "--json")
    assert result.code == 1 and result.json["first_nan"] == {"step": 30, "leaf": "optimizer/mu"}
    weights = [step["weights"] for step in result.json["steps"]]
    assert [one["drift"] for one in weights] == [None, 1, 0.5, pytest.approx(1 / 3)]
    assert [step["nan"] for step in result.json["steps"]] == [0, 0, 1, 2]
    text = run("stats", "r").out
    assert "first NaN is at step 30, in optimizer/mu" in text and "relume rewind r 20" in text
    assert text.isascii() and "\x1b" not in text
    assert "rewind" not in run("stats", "r", "--last", 2).out
    assert run("stats", "r", "--only", "model", "--json").json["first_nan"]["step"] == 40
    assert "nearest: 'model'" in run("stats", "r", "--only", "modle").refusal()


def test_a_jump_is_named_and_a_longer_gap_is_none(run, ok):
    weights = {1: 100, 2: 101, 3: 102, 4: 103, 50: 149, 51: 150, 52: 300, 53: 900}
    with relume.Run("r", background=False) as writer:
        for step, value in weights.items():
            writer.save(step, {"w": np.full(2, value, float)})
            if step == 51:
                assert "jump" not in ok("stats", "r").out
        assert "jump at step 52" in ok("stats", "r").out
        writer.save(54, {"w": np.full(2, np.nan)})
    advice = [line.split()[-1] for line in run("stats", "r").out.splitlines() if "rewind" in line]
    assert advice == ["53", "51"]


def test_an_infinity_that_was_always_there_is_not_where_a_run_went_wrong(run):
    with relume.Run("r") as writer:
        for step, value in enumerate([1, 2, np.inf]):
            writer.save(step, {"mask": np.full(2, -np.inf), "w": np.full(2, value, float)})
    assert run("stats", "r", "--json").json["last_finite"] == 1


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_named_and_the_rest_are_measured(run, damage):
    diverging(nan_from=99)
    DAMAGE[damage]("r/step-20")
    result = run("stats", "r", "--json")
    assert result.code == 1 and [one["step"] for one in result.json["unreadable"]] == [20]
    assert [step["weights"]["drift"] for step in result.json["steps"]][:2] == [None, 2]
    assert "Step 20 cannot be read" in run("stats", "r").out


def test_a_step_that_is_pruned_meanwhile_is_passed_over(ok, monkeypatch):
    diverging(nan_from=99)
    real_open = relume.open

    def open_while_pruning(path, **options):
        if str(path).endswith("step-20"):
            shutil.rmtree("r/step-10")
            shutil.rmtree("r/step-30")
        return real_open(path, **options)

    monkeypatch.setattr(relume, "open", open_while_pruning)
    steps = ok("stats", "r", "--json").json["steps"]
    assert {step["step"]: step["weights"]["drift"] for step in steps} == {10: None, 20: None, 40: 1}


@pytest.mark.parametrize("columns", [32, 80])
@pytest.mark.usefixtures("without_waiting_for_the_disk")
def test_the_plot_fits_the_terminal_and_loses_no_spike(run, columns):
    with relume.Run("r", background=False) as writer:
        for step in range(1, 71):
            weight = np.full(2, np.nan if step == 70 else 1 + step / 100)
            writer.save(step, {"model": weight}, metrics={"loss": 9.0 if step == 33 else 1.0})
    lines = screen_lines(on_a_terminal("stats", "r", columns=columns))
    assert max(map(len, lines)) <= columns
    loss, drift, norm = (line for line in lines if "▁" in line)
    assert loss.count("█") == 1 and "!" in drift and "█!" in norm
