"""What all commands make of a run folder: other tools' steps, loose files and attached ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import relume
from relume.plugin import Location
from tools_support import MIB, contents, peak_memory, values, w


def by_orbax(folder, steps):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(folder.absolute()) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.StandardSave({"model": {"w": w(step)}}))


def by_tf(folder, steps):
    import tensorflow as tf

    model = tf.train.Checkpoint(w=tf.Variable(w(0)))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), str(folder), None)
    for step in steps:
        model.w.assign(w(step))
        manager.save(step)


def by_dcp(folder, steps):
    import torch
    import torch.distributed.checkpoint as dcp

    for step in steps:
        state = {"model": {"w": torch.tensor(w(step))}}
        dcp.save(state, checkpoint_id=folder / f"step-{step}", no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["orbax", "tf", "dcp"])
def test_another_managers_folder_is_a_run(run, ok, format):
    {"orbax": by_orbax, "tf": by_tf, "dcp": by_dcp}[format](Path("r"), [9, 10])
    report = ok("inspect", "r", "--json").json
    assert (report["format"], report["run"]["steps"]) == (format, [9, 10])
    assert "Not checked: step 9." in ok("verify", "r").out
    ok("copy", relume.Run("r").path(9), "alone/nine")
    assert values("alone/nine")["model/w"] == 9

    with relume.Run("r") as writer:
        writer.save(20, {"model": {"w": w(20)}})
    rows = [line.split() for line in ok("ls", "r").out.splitlines()[1:]]
    assert [row[3:] for row in rows] == [["complete", f"({format})"]] * 2 + [["complete"]]
    assert "Read 3 steps" in ok("verify", "r", "--all").out
    assert ok("stats", "r", "--json").json["steps"][-1]["weights"]["drift"] == 1
    ok("average", "r", "mean", "--last", 3)
    assert values("mean") == {"model/w": 13}
    assert ok("prune", "r", "--keep-last", 1, "--json").json["removed"] == []
    assert ok("rewind", "r", 9, "--json").json["abandoned"] == [10, 20]
    assert ok("copy", "r", "c", "--json").json["steps"] == [9, 10, 20]
    assert contents("c") == contents("r") and values("c")["model/w"] == 9
    assert ok("copy", "r", "c", "--json").json["bytes_sent"] == 0


@pytest.mark.parametrize(
    "loose", ["model.safetensors", "adapter_model.safetensors", "adapter_model.bin"]
)
@pytest.mark.parametrize(
    "command",
    [
        "inspect r",
        "verify r",
        "diff r r/step-2",
        "convert r o",
        "export r o",
        "clean r -o o",
        "lora fuse r o",
    ],
)
def test_a_loose_file_gives_way_to_the_newest_step_and_is_mentioned(ok, command, loose):
    def weights(value):
        lora = {"a": np.zeros((2, 1)), "b": np.zeros((1, 2))}
        return {"trainable": {"dense": {"kernel": np.full((2, 2), float(value)), "lora": lora}}}

    with relume.Run("r") as writer:
        writer.save(2, weights(2))
    relume.save(f"r/{loose}", weights(1), format="torch" if loose.endswith("bin") else None)
    result = ok(*command.split())
    assert "step-2" in result.err and "newest step" in result.err
    if command.endswith(" o"):
        assert max(values("o").values()) == 2


@pytest.mark.parametrize("command", ["verify r --all", "stats r", "average r o --last 1"])
def test_a_command_on_all_steps_names_the_loose_file_that_it_does_not_read(ok, command):
    relume.save("r/step-2", {"model": w(2)})
    relume.save("r/model.safetensors", {"model": w(np.nan)})
    assert "beside them: model.safetensors" in ok(*command.split()).err


def test_attached_files_are_shown_checked_and_carried_or_said_to_stay(run, ok):
    files = {"config.json": b"{}", "step-1/notes.txt": b"mine"}
    relume.save("r/step-1", {"trainable": {"w": w(1)}}, files=files)
    assert "files: config.json, step-1/notes.txt" in ok("inspect", "r").out
    assert "2 attached files" in ok("verify", "r").out
    for command in ("convert r o", "average r o --last 1", "copy r/step-1 o"):
        assert not ok(*command.split()).err and "2 attached" in ok("verify", "o", "--all").out
        with relume.open("o") as output:
            assert dict(output.files) == files
        shutil.rmtree("o")
    for command in ("convert r a.pkl", "average r b.pkl --last 1", "export r c", "clean r -o d"):
        assert "config.json" in ok(*command.split()).err
    assert "config.json" in ok("diff", "r", "a.pkl").err
    Path("r/step-1/config.json").write_text("[]")
    for command in ("verify r", "verify r --all", "convert r o"):
        result = run(*command.split())
        assert result.code == 1 and "config.json" in result.out + result.err


def test_memory_does_not_grow_with_one_large_leaf(ok):
    with relume.Run("r", background=False) as writer:
        for step in (1, 2):
            writer.save(step, {"model": np.broadcast_to(np.float32(step), (160 * MIB // 4,))})
    for command in ("stats r", "verify r --all", "copy r/step-1 c", "average r a --last 2"):
        assert peak_memory(ok, *command.split()) < 100 * MIB, command
    for folder in "rca":
        shutil.rmtree(folder)


@pytest.mark.parametrize("words", [["verify"], ["inspect"], ["stats", "--last", "1"]], ids=str)
def test_a_command_on_the_newest_step_reads_no_other(run, tmp_path, monkeypatch, words):
    with relume.Run(tmp_path / "long") as job:
        for step in range(1, 6):
            job.save(step, {"w": np.ones(3)})
    read, folders = Location.read, set()

    def noting(location, *span):
        folders.add(location.parent.name)
        return read(location, *span)

    monkeypatch.setattr(Location, "read", noting)
    assert run(*words, tmp_path / "long").code == 0
    assert folders == {"step-5"}
