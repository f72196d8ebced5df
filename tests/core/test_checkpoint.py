"""Reading with no target, and what is said when there is nothing to read or no room to write."""

import logging
import shutil

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, damage, files_in
from relume.plugin import capture

STATE = {
    "model": {"l.0.w": np.arange(6, dtype="f4").reshape(2, 3), "l.1.w": np.full(4, 7.0)},
    "history": [{"loss": 1.5}, {"loss": 0.5}],
    "step": 3,
}


@pytest.fixture
def saved(path):
    relume.save(path, STATE, metadata={"run": "a", "betas": (0.9, float("inf"))})
    return path


def test_open_describes_a_checkpoint_without_its_data(saved):
    damage(saved, np.full(4, 7.0))
    checkpoint = relume.open(saved)
    assert checkpoint.format == "relume"
    assert_exact(checkpoint.metadata, {"run": "a", "betas": (0.9, float("inf"))})
    described = {name: (x.path, x.shape, x.dtype) for name, x in checkpoint.leaves.items()}
    assert described == {
        "model/l.0.w": ("model/l.0.w", (2, 3), "f4"),
        "model/l.1.w": ("model/l.1.w", (4,), "f8"),
    }


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("", STATE),
        ("step", 3),
        ("model", STATE["model"]),
        ("model/", STATE["model"]),
        ("model/l.1.w", STATE["model"]["l.1.w"]),
        ("model/l/1/w", STATE["model"]["l.1.w"]),
        ("model/l.1", {"w": STATE["model"]["l.1.w"]}),
        ("history/1/loss", 0.5),
    ],
)
def test_read_gives_what_is_under_a_prefix(saved, prefix, expected):
    assert_exact(relume.open(saved).read(prefix), expected)


def test_a_mistyped_prefix_gets_the_nearest_name(saved):
    with pytest.raises(relume.NotFoundError, match=r"modle.*'model'"):
        relume.open(saved).read("modle")


def test_each_read_is_the_callers_own_to_change(saved):
    checkpoint = relume.open(saved)
    first = checkpoint.read()
    first["model"]["l.1.w"] += 1
    first["history"][0].clear()
    assert_exact(checkpoint.read(), STATE)


def test_verify_names_all_damage_and_the_rest_stays_readable(path):
    state = {name: np.full(4, float(i + 1)) for i, name in enumerate(["first", "sound", "last"])}
    relume.save(path, state)
    assert relume.open(path).verify()
    file = damage(path, state["first"])
    damage(path, state["last"])
    with pytest.raises(relume.CorruptError) as caught:
        relume.open(path).verify()
    text = str(caught.value)
    assert file.name in text and "first" in text and "last" in text and "sound" not in text
    assert_exact(relume.open(path).read("sound"), state["sound"])


def test_a_copy_is_valid_and_reading_changes_nothing_on_disk(saved, tmp_path):
    moved = shutil.move(shutil.copytree(saved, tmp_path / "copy"), tmp_path / "moved")
    shutil.rmtree(saved)
    before = files_in(tmp_path)
    assert_exact(relume.load(moved), STATE)
    assert relume.open(moved).verify() and relume.restore(moved, {"step": 0}) == {"step": 3}
    assert files_in(tmp_path) == before


def test_an_open_checkpoint_never_mixes_in_the_one_that_replaced_it(saved):
    checkpoint = relume.open(saved)
    relume.save(saved, STATE | {"step": 4}, overwrite=True)
    with pytest.raises(relume.NotFoundError, match="replaced"):
        checkpoint.read()


def test_a_snapshot_holds_the_plain_values_of_its_moment(path):
    state = {"losses": [1.0], "config": {"tags": {"a"}}, "raw": bytearray(b"a")}
    snapshot = capture(state)
    state["losses"].append(2.0)
    state["config"]["tags"].add("b")
    state["raw"] += b"b"
    relume.save(path, snapshot)
    assert relume.load(path) == {"losses": [1.0], "config": {"tags": {"a"}}, "raw": b"a"}


def test_every_error_is_a_relume_error_and_has_modified():
    for name in "NotFound Exists Version Contract Corrupt Unsupported Untrusted Group".split():  # noqa: SIM905
        error = getattr(relume, f"{name}Error")("text")
        assert isinstance(error, relume.Error) and not isinstance(error, OSError)
        assert error.modified is False


@pytest.mark.parametrize(
    "read",
    [relume.open, relume.load, lambda p: relume.restore(p, {}), lambda p: relume.check(p, {})],
)
def test_a_mistyped_path_gets_the_nearest_name(saved, read):
    with pytest.raises(relume.NotFoundError, match=r"chekpoint.*'checkpoint'"):
        read(saved.with_name("chekpoint"))


def test_a_folder_of_checkpoints_lists_them(saved):
    with pytest.raises(relume.NotFoundError, match="'checkpoint'"):
        relume.load(saved.parent)


def test_the_manifest_itself_leads_to_its_folder(saved):
    try:
        assert_exact(relume.load(saved / "manifest.json"), STATE)
    except relume.Error as error:
        assert "folder" in str(error)


def test_an_empty_folder_and_a_path_through_a_file_hold_nothing(path, tmp_path):
    path.mkdir()
    (tmp_path / "file").write_text("text")
    for place in (path, path / "a" / "b", tmp_path / "file" / "below"):
        with pytest.raises(relume.NotFoundError):
            relume.load(place)


@pytest.mark.parametrize(
    ("content", "kind", "cause"),
    [
        (b"", relume.CorruptError, "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", relume.CorruptError, "LFS"),
        (b"<!DOCTYPE html><title>404</title>", relume.UnsupportedError, "formats"),
    ],
)
def test_a_file_that_is_no_checkpoint_gets_its_cause(path, content, kind, cause):
    path.write_bytes(content)
    with pytest.raises(kind, match=cause):
        relume.load(path)


def test_a_checkpoint_is_replaced_only_on_request(saved):
    before = files_in(saved)
    with pytest.raises(relume.ExistsError, match="overwrite=True"):
        relume.save(saved, {"step": 4})
    assert files_in(saved) == before
    relume.save(saved, {"step": 4}, overwrite=True)
    assert relume.load(saved) == {"step": 4}
    assert relume.open(saved).metadata == {}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_is_never_replaced_by_a_folder(path, overwrite):
    path.write_text("notes")
    with pytest.raises(relume.ExistsError) as caught:
        relume.save(path, STATE, overwrite=overwrite)
    assert path.read_text() == "notes"
    assert "overwrite=True" not in str(caught.value)


@pytest.mark.parametrize("alone", [False, True])
def test_the_manifest_of_another_program_is_never_replaced(path, alone):
    path.mkdir()
    (path / "manifest.json").write_text('{"name": "an extension", "manifest_version": 3}')
    if not alone:
        (path / "index.html").write_text("")
    before = files_in(path)
    with pytest.raises(relume.Error):
        relume.save(path, STATE, overwrite=True)
    assert files_in(path) == before


@pytest.mark.parametrize(
    ("options", "kind", "named"),
    [
        ({"format": "rleume"}, relume.UnsupportedError, "rleume.*relume"),
        ({"metadata": {"w": np.ones(2)}}, relume.UnsupportedError, "metadata"),
        ({"metadata": {"f": print}}, relume.UnsupportedError, "metadata"),
        ({"group": "world"}, relume.UnsupportedError, "group="),
        ({"omit": ["absent"]}, relume.ContractError, "absent"),
    ],
)
def test_a_refused_save_harms_nothing(saved, options, kind, named):
    before = files_in(saved)
    with pytest.raises(kind, match=named):
        relume.save(saved, {"step": 4}, overwrite=True, **options)
    assert files_in(saved) == before


def test_a_failure_of_storage_stays_an_oserror(path):
    path.write_text("a file where a folder should be")
    with pytest.raises(OSError):
        relume.save(path / "below" / "checkpoint", STATE)


def test_a_save_and_a_restore_each_log_one_line_and_print_nothing(path, caplog, capfd):
    with caplog.at_level(logging.INFO, "relume"):
        relume.save(path, STATE)
        relume.restore(path, {"step": 0, "new": 1}, keep=["new"])
    first, second = caplog.messages
    assert first.startswith(f"saved {path}") and second.startswith(f"restored {path}")
    assert "kept: new" in second
    assert capfd.readouterr() == ("", "")
