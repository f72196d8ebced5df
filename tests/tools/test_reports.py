"""inspect, ls, verify and backends, and what all commands share."""

import contextlib
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relume

HOSTILE = "[bold red]x[/]\x1b[2J\x9b\u202e\n"


def state(step=7):
    embed = np.full((100, 20), step, np.float32)
    model = {"embed": embed, "blocks.0.w": np.ones(3), "blocks.1.w": np.ones(5), "head": embed}
    return {"model": model, "optimizer": {"mu": np.zeros(8)}, "step": step}


def data_file(path):
    return next(Path(path).glob("*.safetensors"))


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def line_of(text, word):
    return next(line.split() for line in text.splitlines() if word in line)


def test_inspect_shows_shapes_sizes_counts_and_marks(ok):
    relume.save("c", state(), trainable=["model/blocks"], metadata={"note": "first"})
    out = ok("inspect", "c").out
    assert "5 arrays, 8.1 kB, 2.0K parameters (8 trainable)" in out
    assert "note='first'" in out
    assert line_of(out, "embed") == ["embed", "float32[100,", "20]", "2.0K", "8.0", "kB", "frozen"]
    assert line_of(out, "blocks.1.w")[-1] == "trainable"
    assert "model/head is tied to model/embed" in out
    assert line_of(out, "step") == ["step", "7"]


def test_inspect_counts_dots_as_levels(ok):
    relume.save("c", state())
    assert "embed" not in ok("inspect", "c", "--depth", 1).out
    assert line_of(ok("inspect", "c", "--depth", 2).out, "blocks")[:3] == [
        "blocks.*",
        "2",
        "arrays",
    ]


def test_inspect_as_json(ok):
    relume.save("c", state() | {"best": float("nan")}, trainable=["model/blocks"], omit=["model"])
    report = ok("inspect", "c", "--json").json
    model, _, step, best = report["items"]
    head = model["items"][-1]
    assert (report["format"], report["parameters"], report["trainable"]) == ("relume", 2008, 8)
    assert (head["shape"], head["tied_to"], head["omitted"]) == ([100, 20], "model/embed", True)
    assert (model["bytes"], step["value"], best["value"]) == (64, 7, "nan")


def test_inspect_reads_no_data(ok):
    relume.save("c", state())
    data_file("c").unlink()
    assert "float32[100, 20]" in ok("inspect", "c").out


@pytest.mark.parametrize(
    "root", [np.ones(2), 3, [], {}, [np.ones(1), {}], {"n": 10**5000}], ids=type
)
def test_any_root_can_be_reported(ok, root):
    relume.save("c", root)
    for flags in ([], ["--json"]):
        assert ok("inspect", "c", *flags).out and ok("verify", "c", *flags).out
        assert ok("diff", "c", "c", *flags).out


def test_text_from_a_file_stays_text(run):
    tree = {HOSTILE: np.ones(2), "v": HOSTILE, "trainable": {HOSTILE: np.ones(1)}}
    with relume.Run("r") as writer:
        writer.save(1, tree, metadata={HOSTILE: HOSTILE}, metrics={HOSTILE: 1})
    relume.save("other", {HOSTILE: {"w": np.ones(1)}, "v": {"w": np.ones(1)}})
    commands = [
        "inspect r",
        "inspect r --json",
        "ls r",
        "diff r other",
        "clean r",
        "export other o",
    ]
    for command in commands:
        result = run(*command.split())
        text = result.out + result.err
        assert "[bold red]x" in text, command
        assert text.replace("\n", "").isprintable(), command


@pytest.fixture
def history(run):
    with relume.Run("r", keep_best=("loss", "min", 1), keep_last=5) as writer:
        for step, loss in [(2, 0.5), (9, 0.25), (10, float("nan"))]:
            writer.save(step, state(step), metrics={"loss": loss})
    shutil.copytree("r/step-10", "r/step-11")
    Path("r/step-11/manifest.json").unlink()


def test_ls_shows_the_best_and_the_incomplete(ok, history):
    assert [line.split() for line in ok("ls", "r").out.splitlines()[1:]] == [
        ["2", "8.1", "kB", "complete", "loss=0.5"],
        ["9", "8.1", "kB", "complete,", "best", "loss=0.25"],
        ["10", "8.1", "kB", "complete", "loss=nan"],
        ["11", "-", "incomplete"],
    ]
    report = ok("ls", "r", "--json").json
    assert (report["best"], report["steps"][0]["bytes"]) == (9, 8128)


def test_a_run_folder_means_its_newest_checkpoint(ok, history):
    assert ok("inspect", "r", "--json").json["path"].endswith("step-10")
    assert "step-10" in ok("verify", "r").out
    ok("diff", "r", "r/step-10")
    ok("convert", "r", "copy")
    assert relume.load("copy")["step"] == 10


def test_ls_refuses_what_is_no_run(run, history):
    assert "no run folder" in run("ls", "missing").refusal()
    assert "relume inspect" in run("ls", "r/step-2").refusal()
    assert not Path("missing").exists()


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


def test_backends_lists_roles_and_capabilities(ok):
    assert "orbax" in ok("backends").out
    default = ok("backends", "--json").json["safetensors"]["formats"][0]
    assert default["name"] == "relume" and "sharded" in default["capabilities"]


@pytest.mark.parametrize(
    "command",
    [
        "inspect",
        "inspct c",
        "inspect c --depth 0",
        "diff c c --atol -1",
        "diff c c --rtol nan",
        "convert c d --format flax",
        "convert c d --dtype int8",
        "export c d --ema 1 --no-ema",
        "export c d --max-shard-size big",
        "export c d.safetensors --max-shard-size 1GB",
        "lora fuse c d --order xyz",
        "lora fuse c d --rslora",
        "conformance",
    ],
)
def test_wrong_usage_is_one_line_and_exit_2(run, command):
    assert "--help" in run(*command.split()).refusal(2)


@pytest.mark.parametrize(
    "command", ["inspect X", "verify X", "diff X X", "convert X d", "export X d", "lora fuse X d"]
)
def test_a_bad_file_is_one_line_and_exit_1(run, command):
    Path("junk").write_text("not a checkpoint")
    for name in ("missing", "junk"):
        assert name in run(*command.replace("X", name).split()).refusal()
    assert os.listdir() == ["junk"]


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_code_runs_only_with_trust(ok):
    Path("c.pkl").write_bytes(pickle.dumps({"w": np.ones(1), "x": MakesFolder()}))
    ok("convert", "c.pkl", "d")
    assert not Path("ran").exists()
    ok("inspect", "c.pkl", "--trust")
    assert Path("ran").exists()


def test_conformance_passes_on_its_exit_code(run):
    assert "nosuch" in (result := run("conformance", "nosuch")).out + result.err
    assert result.code == 2


def test_the_default_format_imports_no_framework(run):
    relume.save("c", state())
    script = """
import sys
from relume_tools._cli import main
assert main(["inspect", "c"]) == 0 and "ml_dtypes" not in sys.modules
for command in "verify c", "diff c c", "convert c d.pkl", "export c e.safetensors", "backends":
    assert main(command.split()) == 0
assert not {"torch", "jax", "tensorflow", "keras"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def on_a_terminal(*arguments):
    pty = pytest.importorskip("pty")
    reader, writer = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-m", "relume_tools", *arguments]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        output = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                output += chunk
    return output.decode()


def test_a_terminal_gets_a_fitted_tree_and_a_progress_bar(ok):
    name = "blocks.{}.self_attention.query_key_value.weight"
    relume.save("c", {"model": {name.format(i): np.ones((2, 3)) for i in range(50)}})
    lines = re.sub(r"\x1b\[\d*m", "", on_a_terminal("inspect", "c", "--depth", "9")).splitlines()
    assert max(map(len, lines)) <= 80 and f"└ {name.format(49)}" in "\n".join(lines)
    assert "└ blocks.*" in on_a_terminal("inspect", "c")
    assert "100%" in on_a_terminal("convert", "c", "d")
    piped = ok("convert", "c", "e")
    assert (piped.out, piped.err) == ("Wrote e: 50 arrays, 2.4 kB.\n", "")
