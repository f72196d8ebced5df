"""What a path is taken for, what is said when it is nothing, and what every file format shares."""

import gzip
import pickle
import signal
import zipfile

import numpy as np
import pytest

import relume
from exact_trees import assert_exact

FILE_FORMATS = {"pickle": "a.pkl", "safetensors": "a.safetensors", "torch": "a.PTH"}
STATE = {"w": np.arange(3.0)}


@pytest.fixture(params=FILE_FORMATS)
def format(request):
    if request.param == "torch":
        pytest.importorskip("torch")
    return request.param


@pytest.mark.parametrize("name", ["a.ckpt", "a.bin", "a.pth.tar", "a", "a.pkl", "a b [é]*.pt"])
def test_content_decides_and_the_name_does_not(tmp_path, format, name):
    relume.save(tmp_path / FILE_FORMATS[format], STATE)
    checkpoint = relume.open((tmp_path / FILE_FORMATS[format]).rename(tmp_path / name))
    assert checkpoint.format == format
    assert_exact(checkpoint.read(), STATE)


def test_a_safetensors_header_whose_length_looks_like_a_pickle(path):
    path.write_bytes(b"\x80\x02" + bytes(6) + b"{}".ljust(0x280))
    assert relume.open(path).format == "safetensors"


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"), (b"", "empty file")],
)
def test_a_file_that_never_arrived(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(relume.CorruptError, match=cause):
            relume.open(path)


@pytest.mark.parametrize(
    "content",
    [b"<!DOCTYPE html>", b"class,score\ncat,1\n", b'{"a": 1}', gzip.compress(b"text")],
    ids=["html", "csv", "json", "gzip"],
)
def test_a_file_of_another_kind(path, content):
    path.write_bytes(content)
    with pytest.raises(relume.UnsupportedError, match="none of the installed formats"):
        relume.open(path)


def test_a_zip_of_another_kind(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")
    with pytest.raises(relume.UnsupportedError, match="none of the installed formats"):
        relume.open(path)


@pytest.mark.parametrize("first", ["first.safetensors", "model.safetensors"])
def test_a_folder_of_several_checkpoints_names_them(tmp_path, first):
    relume.save(tmp_path / first, STATE)
    relume.save(tmp_path / "second.safetensors", STATE)
    (tmp_path / "third").write_bytes(pickle.dumps(STATE))
    with pytest.raises(relume.NotFoundError, match=f"several checkpoints.*{first}.*third"):
        relume.open(tmp_path)


def test_an_overwrite_is_asked_for_and_leaves_an_open_checkpoint_whole(path, format):
    relume.save(path, STATE, format=format)
    with pytest.raises(relume.ExistsError):
        relume.save(path, {"w": np.ones(3)}, format=format)
    with relume.open(path) as old:
        relume.save(path, {"w": np.ones(3)}, format=format, overwrite=True)
        assert_exact(old.read(), STATE)
    assert_exact(relume.load(path), {"w": np.ones(3)})


def test_a_url(format, tmp_path):
    relume.save(url := f"memory://{tmp_path.name}/state", STATE, format=format)
    assert_exact(relume.load(url), STATE)


@pytest.mark.parametrize("format", [*FILE_FORMATS, "dcp"])
def test_a_full_disk_is_an_oserror_and_leaves_what_was_there(tmp_path, format):
    resource, _ = map(pytest.importorskip, ("resource", "torch"))
    relume.save(old := tmp_path / "old", STATE, format=format)
    path = tmp_path / "new" if format == "dcp" else old
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    before = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            relume.save(path, {"w": np.ones(1 << 20)}, format=format, overwrite=path == old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, before)
    assert list(tmp_path.iterdir()) == [old]
    assert_exact(relume.load(old), STATE)
