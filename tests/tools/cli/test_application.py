"""What all commands share."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relume
from tools_support import peak_memory, state, training_state, values, w


@pytest.mark.parametrize(
    "root", [np.ones(2), 3, [], {}, [np.ones(1), {}], {"n": 10**5000}], ids=type
)
def test_any_root_can_be_reported(ok, root):
    relume.save("c", root)
    for flags in ([], ["--json"]):
        assert ok("inspect", "c", *flags).out and ok("verify", "c", *flags).out
        assert ok("diff", "c", "c", *flags).out and ok("stats", "c", *flags).out


def test_a_run_folder_means_its_newest_checkpoint(ok, history):
    assert ok("inspect", "r", "--json").json["path"].endswith("step-10")
    assert "step-10" in ok("verify", "r").out
    ok("diff", "r", "r/step-10")
    ok("convert", "r", "copy")
    assert relume.load("copy")["step"] == 10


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
        "rewind r",
        "rewind r -1",
        "prune r",
        "prune r --keep-last 0",
        "prune r --keep-best loss",
        "average r d",
        "average r d --last 0",
        "average r d --last 2 --steps 1,2",
        "average r d --steps 1-3",
    ],
)
def test_wrong_usage_is_one_line_and_exit_2(run, command):
    assert "--help" in run(*command.split()).refusal(2)


@pytest.mark.parametrize(
    "command",
    [
        "inspect X",
        "verify X",
        "verify X --all",
        "stats X",
        "copy X d",
        "rewind X 0",
        "prune X --keep-last 1",
        "average X d --last 1",
        "diff X X",
        "convert X d",
        "export X d",
        "lora fuse X d",
    ],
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


@pytest.mark.parametrize("command", ["convert", "export"])
def test_no_input_or_output_is_replaced_by_mistake(run, ok, command):
    relume.save("a", training_state())
    relume.save("b", {"mine": w(9)})
    os.symlink("a", "link")
    before = values("a")
    assert "--overwrite" in run(command, "a", "b").refusal()
    for output in ("a", "link", "a/inside", "."):
        assert "another path" in run(command, "a", output, "--overwrite").refusal()
    assert (values("a"), values("b")) == (before, {"mine": 9})
    ok(command, "a", "b", "--overwrite")
    assert "mine" not in values("b")


def test_commands_hold_a_few_leaves_at_a_time(ok):
    leaf = np.ones((1024, 1024), np.float32)
    factors = {"a": leaf[:, :1], "b": leaf[:1]}
    layers = {
        f"layer_{i}": {"w": np.broadcast_to(leaf, leaf.shape), "lora": factors} for i in range(40)
    }
    relume.save("a", {"params": layers})
    commands = [
        "convert a b --dtype float16",
        "diff a a",
        "export a c.safetensors",
        "lora fuse a d",
    ]
    for command in commands:
        assert peak_memory(ok, *command.split()) < 20 * leaf.nbytes, command
