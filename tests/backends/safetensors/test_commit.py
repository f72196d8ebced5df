"""The commit protocol, debris, and file systems that lack what Linux offers."""

import errno
import os
import shutil

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, data_files, flip_bit
from fault_trials import make_state
from fault_trials.operations import intercepted, refusing
from fault_trials.power import record

OLD, NEW = make_state(0, 64), make_state(1, 600_000)


@pytest.mark.parametrize("overwrite", [False, True])
def test_data_is_synced_before_the_manifest_appears_and_old_files_go_last(path, overwrite):
    if overwrite:
        relume.save(path, OLD)
    old = [*map(str, data_files(path))]
    trace = record(path.parent, lambda: relume.save(path, NEW, overwrite=overwrite))
    [commit] = [i for i, op in enumerate(trace) if op.arguments == (str(path / "manifest.json"),)]
    before, after = ([op[:2] for op in part] for part in (trace[:commit], trace[commit + 1 :]))
    assert trace[commit].name == ("replace" if overwrite else "link")
    assert {("fsync", str(data_files(path)[0])), ("fsync", trace[commit].path)} <= {*before}
    assert {("fsync", str(path)), ("fsync", str(path.parent))} <= {*after}
    for file in old:
        assert after.index(("fsync", str(path))) < after.index(("unlink", file))


def test_without_its_manifest_there_is_no_checkpoint_and_a_save_clears_the_debris(path):
    relume.save(path, OLD)
    (path / "manifest.json").unlink()
    with pytest.raises(relume.NotFoundError):
        relume.open(path)
    relume.save(path, NEW)
    assert len(os.listdir(path)) == 2
    assert_exact(relume.load(path), NEW)


def test_files_that_are_not_relumes_are_never_touched(path):
    relume.save(path, OLD)
    others = ["notes.txt", "relume-notes.safetensors", f"{data_files(path)[0].name}.bak", "a.tmp"]
    for name in others:
        (path / name).write_text(name)
    relume.save(path, NEW, overwrite=True)
    assert_exact(relume.load(path), NEW)
    assert [(path / name).read_text() for name in others] == others


def test_a_damaged_checkpoint_can_be_overwritten_but_only_on_request(path):
    relume.save(path, OLD)
    flip_bit(path / "manifest.json", 0)
    with pytest.raises(relume.ExistsError):
        relume.save(path, NEW)
    relume.save(path, NEW, overwrite=True)
    assert len(os.listdir(path)) == 2
    assert_exact(relume.load(path), NEW)


def test_overwriting_spares_a_copy_made_of_hard_links(path, tmp_path):
    relume.save(path, OLD)
    best = shutil.copytree(path, tmp_path / "best", copy_function=os.link)
    relume.save(path, NEW, overwrite=True)
    assert_exact(relume.load(best), OLD)


def test_a_checkpoint_can_be_rewritten_from_itself(path):
    relume.save(path, NEW)
    relume.save(path, {"model": relume.open(path).record.tree}, overwrite=True)
    assert_exact(relume.load(path), {"model": NEW})


def is_direct_open(operation):
    return operation.name == "open" and any(flag & os.O_DIRECT for flag in operation.arguments)


def is_folder_sync(operation):
    return operation.name == "fsync" and "." not in os.path.basename(operation.path)


def named(*names):
    return lambda operation: operation.name in names


def assert_saving_works(path):
    relume.save(path, NEW)
    with pytest.raises(relume.ExistsError):
        relume.save(path, OLD)
    relume.save(path, NEW | {"step": np.array(2)}, overwrite=True)
    assert len(os.listdir(path)) == 2
    if hasattr(os, "posix_fadvise"):
        with open(data_files(path)[0], "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_exact(relume.load(path), NEW | {"step": np.array(2)})


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs Linux")
@pytest.mark.parametrize(
    ("is_refused", "code"),
    [
        pytest.param(is_direct_open, errno.EINVAL, id="O_DIRECT"),
        pytest.param(named("pwrite", "preadv"), errno.EINVAL, id="direct transfers"),
        pytest.param(named("posix_fallocate"), errno.EOPNOTSUPP, id="fallocate"),
        *(
            pytest.param(is_refused, getattr(errno, code), id=f"{what} {code}")
            for what, is_refused, codes in [
                ("hard links", named("link"), ["EPERM", "ENOTSUP", "ENOSYS"]),
                ("folder sync", is_folder_sync, ["EINVAL", "ENOTSUP", "EBADF", "EACCES"]),
                ("flock", named("flock"), ["ENOLCK", "ENOSYS"]),
            ]
            for code in codes
        ),
    ],
)
def test_saving_works_on_a_file_system_that_refuses(path, is_refused, code):
    with intercepted(path.parent, system := refusing(is_refused, code)):
        assert_saving_works(path)
    assert system.refusals


@pytest.mark.parametrize(
    "absent", ["O_DIRECT", "pwrite", "preadv", "posix_fallocate", "pwrite preadv O_DIRECT"]
)
def test_saving_works_on_a_platform_without(path, monkeypatch, absent):
    for name in absent.split():
        monkeypatch.delattr(os, name, raising=False)
    assert_saving_works(path)


def test_short_writes_and_reads_are_carried_on(path):
    def around(operation, perform):
        if operation.name not in ("pwrite", "preadv"):
            return perform()
        return min(perform(), 8192)

    with intercepted(path.parent, around):
        assert_saving_works(path)


def test_a_failed_sync_of_data_is_never_ridden_out(path):
    relume.save(path, OLD)
    failing = refusing(lambda op: op.name == "fsync" and "safetensors" in op.path, errno.EIO)
    with intercepted(path, failing), pytest.raises(OSError, match="Input/output"):
        relume.save(path, NEW, overwrite=True)
    assert_exact(relume.load(path), OLD)


def test_a_failure_to_read_stays_an_oserror(path):
    relume.save(path, OLD)
    failing = refusing(lambda op: op.name == "preadv" and "safetensors" in op.path, errno.EIO)
    for use in (relume.load, lambda path: relume.open(path).verify()):
        with intercepted(path, failing), pytest.raises(OSError, match="Input/output"):
            use(path)
