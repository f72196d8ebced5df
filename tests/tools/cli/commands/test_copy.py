import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

import relume
from exact_trees import flip_bit
from relume.plugin import Location
from run_support import DAMAGE, fill, leave_debris, make_future, resumed, state_of
from tools_support import MIB, bulky, contents, data_file, state

FILES = {"config.json": b"{}", "tokenizer/vocab.txt": b"a b"}


def test_a_copy_has_the_same_files_and_no_debris(ok):
    relume.save("a", state(), files=FILES)
    Path("a/notes.txt").write_text("mine")
    expected = contents("a")
    leave_debris("a")
    assert ok("copy", "a", "deep/b", "--json").json["bytes_sent"] == sum(
        map(len, expected.values())
    )
    assert contents("deep/b") == expected
    assert ok("copy", "a", "deep/b", "--json").json["bytes_sent"] == 0


def test_a_run_keeps_its_rewinds_its_metrics_and_what_lies_beside_it(ok):
    fill("r", [1, 2, 3], losses=[0.2, 0.5, 0.1], keep_best=("loss", "min", 3)).rewind(2)
    Path("r/logs").mkdir()
    Path("r/logs/0.txt").write_text("log")
    expected = contents("r")
    leave_debris("r/step-4")
    os.symlink("step-2", "r/latest")
    text = ok("copy", "r", "c").out
    assert "Copied 3 steps" in text and "over r/step-4" in text and "over r/latest" in text
    assert contents("c") == expected and resumed(relume.Run("c")) == 2
    assert ok("ls", "c").out.split() == ok("ls", "r").out.split()[:-3]


@pytest.mark.parametrize("damage", [*DAMAGE.values(), make_future], ids=[*DAMAGE, "future"])
def test_a_step_that_cannot_be_verified_is_left_and_named(run, damage):
    fill("r", [1, 2, 3])
    damage("r/step-2")
    result = run("copy", "r", "c")
    assert result.code == 1 and "Left r/step-2" in result.out
    assert sorted(os.listdir("c")) == ["step-1", "step-3"]
    assert "step-2" in run("copy", "r/step-2", "one").refusal() and not Path("one").exists()


def test_a_damaged_attachment_is_not_copied(run):
    relume.save("a", state(), files=FILES)
    Path("a/config.json").write_text("[]")
    assert "config.json" in run("copy", "a", "b").refusal() and not Path("b").exists()


@pytest.mark.parametrize("make", [state, lambda: bulky(9)], ids=["small", "large"])
@pytest.mark.parametrize("is_committed", [True, False])
def test_damage_in_an_earlier_copy_is_mended(ok, make, is_committed):
    relume.save("a", make())
    shutil.copytree("a", "b")
    flip_bit(data_file("b"), -1)
    if not is_committed:
        Path("b/manifest.json").unlink()
    ok("copy", "a", "b")
    assert contents("b") == contents("a")


def test_only_overwrite_replaces_a_checkpoint_and_never_by_a_damaged_one(run, ok):
    relume.save("a", state(1), files={"config.json": b"1"})
    relume.save("b", state(2), files={"config.json": b"2", "old.txt": b""})
    before = contents("b")
    assert "--overwrite" in run("copy", "a", "b").refusal()
    flip_bit(data_file("a"), -1)
    assert "damaged" in run("copy", "a", "b", "--overwrite").refusal()
    assert contents("b") == before
    flip_bit(data_file("a"), -1)
    ok("copy", "a", "b", "--overwrite")
    assert contents("b") == contents("a")


def test_nothing_is_mixed_with_what_is_not_its_copy(run, ok):
    fill("r", [1, 2])
    fill("same numbers", [2])
    fill("later", [3])
    relume.save("one", state())
    ok("export", "one", "hub", "--format", "safetensors")
    Path("theirs").mkdir()
    Path("theirs/manifest.json").write_text('{"name": "app"}')
    Path("theirs/app.js").touch()
    Path("file").touch()
    before = contents(".")
    assert "--overwrite" in run("copy", "r", "same numbers").refusal()
    pairs = ["r later", "r one", "r file", "r r/inside", "r .", "one r", "one hub", "one theirs"]
    for pair in [*pairs, "one file", "one one", "hub one", "hub file"]:
        run("copy", *pair.split(), "--overwrite").refusal()
    assert contents(".") == before


def test_a_mirror_follows_a_run_through_a_rewind(run, ok):
    source = fill("r", [1, 2, 3, 4])
    ok("copy", "r", "c")
    source.rewind(2)
    ok("copy", "r", "c")
    assert resumed(relume.Run("c")) == 2
    fill("r", [3, 5], keep_last=2)
    assert "--overwrite" in run("copy", "r", "c").refusal()
    ok("copy", "r", "c", "--overwrite")
    assert relume.Run("c").steps() == [1, 2, 3, 5]
    assert contents("c/step-3") == contents("r/step-3")


@pytest.mark.parametrize("name", ["a.pkl", "a.safetensors", "hub"])
def test_other_formats_are_copied_as_they_are(run, ok, name):
    relume.save("a", state())
    options = ["--max-shard-size", "8kB"] if name == "hub" else []
    ok("export", "a", f"from/{name}", *options)
    ok("copy", f"from/{name}", f"to/{name}")
    assert contents("to") == contents("from")
    assert ok("copy", f"from/{name}", f"to/{name}", "--json").json["bytes_sent"] == 0
    os.truncate(max(Path("from").rglob("*.*"), key=os.path.getsize), 2000)
    run("copy", f"from/{name}", "damaged").refusal()
    assert not Path("damaged").exists()


def test_a_step_that_is_pruned_while_it_is_copied_leaves_nothing(ok, monkeypatch):
    fill("r", [2])
    relume.save("r/step-1", bulky(9))
    read = Location.read

    def read_while_pruning(self, start=0, size=None):
        if "r/step-1" in self.path and start == 8 * MIB:
            relume.remove("r/step-1")
        return read(self, start, size)

    monkeypatch.setattr(Location, "read", read_while_pruning)
    assert "over r/step-1: it was removed" in ok("copy", "r", "c").out
    assert os.listdir("c") == ["step-2"]


KILLED = """
import os, signal, sys
from relume.plugin import Location
from relume_tools._cli import main

read = Location.read
def read_or_die(self, start=0, size=None):
    if "r/step-2" in self.path and start >= 16 << 20:
        os.kill(os.getpid(), signal.SIGKILL)
    return read(self, start, size)

Location.read = read_or_die
main(["copy", "r", "c"])
"""


def test_a_killed_copy_goes_on_in_the_middle_of_a_file(ok):
    with relume.Run("r") as writer:
        for step in (1, 2, 3, 4):
            writer.save(step, bulky(20) if step == 2 else state_of(step))
        writer.rewind(3)
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    assert relume.Run("c").steps() == [3] and data_file("c/step-2").stat().st_size == 16 * MIB
    report = ok("copy", "r", "c", "--json").json
    assert report["steps"] == [1, 2, 3, 4] and 4 * MIB < report["bytes_sent"] < 4.1 * MIB
    assert contents("c") == contents("r")


def test_any_fsspec_store_takes_a_copy(ok, tmp_path):
    relume.save("a", bulky(9), files=FILES)
    url = f"memory://{tmp_path.name}"
    ok("copy", "a", url)
    ok("copy", url, "b")
    assert contents("b") == contents("a")
    np.testing.assert_equal(relume.load(url), bulky(9))
    relume.remove(url)


def test_a_store_is_reached_through_the_host_that_its_url_names(ok):
    class Hosted(MemoryFileSystem):
        protocol, store, pseudo_dirs = "hosted", {}, [""]

        def __init__(self, host):
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return infer_storage_options(path)["path"].rstrip("/")

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": host} if (host := infer_storage_options(path).get("host")) else {}

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    fill("r", [1, 2])
    url = "hosted://somewhere/r"
    for command in (f"copy r {url}", f"verify {url}", f"verify {url} --all", f"copy {url} c"):
        ok(*command.split())
    assert contents("c") == contents("r")
