import pickle
from pathlib import Path

import relume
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
