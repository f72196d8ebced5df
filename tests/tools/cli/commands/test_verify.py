import pickle
from pathlib import Path

import numpy as np
import pytest

import relume
from run_support import DAMAGE, fill, leave_debris, make_future
from tools_support import data_file, state


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def test_verify_names_the_damaged_file_and_leaf(run, ok):
    relume.save("c", state())
    assert "checksums match" in ok("verify", "c").out
    flip_last_byte(file := data_file("c"))
    result = run("verify", "c")
    assert result.code == 1 and file.name in result.out and "model/embed" in result.out
    assert run("verify", "c", "--json").json["damaged_leaves"] == ["model/embed"]
    file.unlink()
    assert len(run("verify", "c", "--json").json["damaged_leaves"]) == 4


def test_verify_reports_a_damaged_manifest(run):
    relume.save("c", state())
    Path("c/manifest.json").write_text('{"version": 1, "checksum": ')
    assert "manifest.json" in run("verify", "c").refusal()
    result = run("verify", "c", "--json")
    assert (result.code, result.json["ok"]) == (1, False)


def test_verify_says_when_there_are_no_checksums(ok):
    Path("c.pkl").write_bytes(pickle.dumps(state()))
    assert "no checksums" in ok("verify", "c.pkl").out
    assert ok("verify", "c.pkl", "--json").json["checksums"] is False


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_older_step_is_found_by_all_and_named_as_unread_without(run, ok, damage):
    fill("r", [1, 2, 3])
    assert "Read 3 steps" in ok("verify", "r", "--all").out
    DAMAGE[damage]("r/step-1")
    assert "Not checked: steps 1, 2. To read every step, pass --all" in ok("verify", "r").out
    assert ok("verify", "r", "--json").json["unchecked_steps"] == [1, 2]
    result = run("verify", "r", "--all")
    assert result.code == 1 and "1 of 3 steps failed: step 1." in result.out
    report = run("verify", "r", "--all", "--json").json
    assert not report["ok"] and [step["ok"] for step in report["steps"]] == [False, True, True]


def test_an_unfinished_save_is_no_damage_and_a_later_format_does_not_pass(run, ok):
    leave_debris("r/step-3")
    assert "no finished step" in run("verify", "r", "--all").refusal()
    fill("r", [1, 2])
    for step in (2, 3):
        leave_debris(f"r/step-{step}")
    assert "step-3 is not checked" in ok("verify", "r", "--all").out
    make_future("r/step-1")
    result = run("verify", "r", "--all")
    assert result.code == 1 and "step-1 cannot be checked" in result.out


@pytest.mark.parametrize("shard_size", ["1GB", "8kB"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_the_rest_of_a_trainers_folder_is_checked_or_named(run, ok, shard_size, kept):
    import torch

    relume.save("c", state())
    ok("export", "c", "t", "--max-shard-size", shard_size)
    torch.save({"state": {0: {"exp_avg": torch.ones(999)}}}, "t/optimizer.pt")
    Path("t/trainer_state.json").write_text("{}")
    Path("t/tokens.bin").write_bytes(bytes(99))
    text = ok("verify", "t").out
    assert "Also sound: optimizer.pt." in text
    assert "Not checked: tokens.bin, trainer_state.json." in text
    whole = Path("t/optimizer.pt").read_bytes()
    Path("t/optimizer.pt").write_bytes(whole[: int(len(whole) * kept)])
    result = run("verify", "t")
    assert result.code == 1 and "Damaged: optimizer.pt." in result.out
    assert "optimizer.pt" in run("verify", "t", "--json").json["damage"][0]


@pytest.mark.parametrize("format", ["dcp", "orbax"])
def test_what_lies_in_another_tools_folder_is_checked_or_named(run, ok, format):
    relume.save("7", {"state": {"w": np.ones(2)}, "config": {"name": "x"}}, format=format)
    assert "Not checked" not in ok("verify", "7").out
    Path("7/train_ds-000-of-001").write_text("position")
    np.savez("7/extra.npz", w=np.ones(99))
    text = ok("verify", "7").out
    assert "Also sound: extra.npz." in text and "Not checked: train_ds-000-of-001." in text
    Path("7/extra.npz").write_bytes(Path("7/extra.npz").read_bytes()[:500])
    assert "Damaged: extra.npz." in run("verify", "7").out
