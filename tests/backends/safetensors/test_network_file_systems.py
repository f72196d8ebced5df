"""What NFS does and a disk does not, and what a read costs a server."""

import errno
import os
import platform
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, data_files
from fault_trials import make_state
from fault_trials.operations import intercepted, refusing
from thread_ranks import Job

OLD, NEW = make_state(0, 64), make_state(1, 600_000)
STALE = OSError(errno.ESTALE, os.strerror(errno.ESTALE))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("lost", ["link", "replace", "mkdir", "unlink"])
def test_a_request_whose_reply_is_lost_is_made_twice_and_the_save_succeeds(path, lost, overwrite):
    def around(operation, perform):
        if operation.name == lost:
            perform()
        return perform()

    with intercepted(path.parent, around):
        relume.save(path, OLD, files={"a/old": b"1"}, overwrite=overwrite)
        if overwrite:
            relume.save(path, NEW, files={"a/new": b"2"}, overwrite=True)
        with pytest.raises(relume.ExistsError):
            relume.save(path, OLD)
    assert_exact(relume.load(path), NEW if overwrite else OLD)
    assert relume.open(path).verify() and len(os.listdir(path)) == 4


def once(is_due, action):
    """Give an `around` that calls `action` in place of the first operation that is due."""

    def around(operation, perform):
        if around.has_acted or not is_due(operation):
            return perform()
        around.has_acted = True
        action()
        raise STALE

    around.has_acted = False
    return around


def reads_data(operation):
    return operation.name == "preadv"


def test_a_manifest_that_another_machine_replaces_as_it_is_read_is_read_again(path):
    relume.save(path, OLD)
    around = once(lambda op: op.name == "readall", lambda: relume.save(path, NEW, overwrite=True))
    with intercepted(path, around):
        assert_exact(relume.load(path), NEW)
    assert around.has_acted


def test_data_that_another_machine_prunes_as_it_is_read_is_not_called_damaged(path):
    relume.save(path, OLD)
    around = once(reads_data, lambda: relume.remove(path))
    with intercepted(path, around), pytest.raises(relume.NotFoundError, match="replaced or remov"):
        relume.load(path)


def test_a_file_whose_handle_has_gone_stale_is_opened_again(path):
    relume.save(path, NEW)
    with intercepted(path, around := once(reads_data, lambda: None)):
        assert_exact(relume.load(path), NEW)
    assert around.has_acted


@pytest.mark.parametrize("name", ["listdir", "stat", "preadv"])
def test_a_mount_that_stays_stale_passes_for_neither_empty_nor_damaged(path, name):
    run = relume.Run(path, background=False)
    run.save(1, OLD)
    broken = refusing(lambda op: op.name == name, errno.ESTALE)
    with intercepted(path, broken), pytest.raises(OSError, match="Stale"):
        run.resume(make_state(2, 64))


def test_a_save_whose_open_file_a_rival_has_removed_is_told_that_it_lost(path):
    around = once(lambda op: op.name == "write", lambda: relume.save(path, OLD))
    with intercepted(path, around), pytest.raises(relume.ExistsError, match="finished first"):
        relume.save(path, NEW)
    assert_exact(relume.load(path), OLD)
    assert len(os.listdir(path)) == 2


def test_a_removed_file_that_is_still_open_somewhere_is_no_content(path):
    path.mkdir()
    (path / ".nfs000000000001a2b300000007").write_bytes(b"PK")
    with pytest.raises(relume.NotFoundError, match="there is no checkpoint at"):
        relume.open(path)


WITHOUT_FALLOCATE = """
import ctypes, errno, struct, sys
import numpy as np
import relume

LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2
rules = ctypes.create_string_buffer(
    struct.pack("HBBI", LOAD, 0, 0, 0)
    + struct.pack("HBBI", JUMP_IF_EQUAL, 0, 1, int(sys.argv[2]))
    + struct.pack("HBBI", RETURN, 0, 0, FAIL | errno.EOPNOTSUPP)
    + struct.pack("HBBI", RETURN, 0, 0, ALLOW)
)
prctl = ctypes.CDLL(None).prctl
assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", 4, ctypes.addressof(rules)), 0, 0) == 0

def write_calls():
    with open("/proc/self/io") as counts:
        return next(int(line.split()[1]) for line in counts if line.startswith("syscw"))

sys.dont_write_bytecode, before = True, write_calls()
relume.save(sys.argv[1], {"w": np.ones(16 << 20, np.uint8)})
print(write_calls() - before)
"""


def test_where_space_cannot_be_reserved_the_file_is_not_filled_block_by_block(path):
    number = {"x86_64": 285, "aarch64": 47}.get(platform.machine())
    if not number or not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux, to refuse the system call and to count the writes")
    command = [sys.executable, "-c", WITHOUT_FALLOCATE, path, str(number)]
    assert int(subprocess.check_output(command)) < 20
    assert relume.load(path)["w"].all()


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_file_is_opened_as_often_whatever_its_length(path, is_cached):
    state, opened = {"w": np.arange(5 << 20)}, Counter()
    relume.save(path, state)
    [file] = data_files(path)
    if is_cached:
        file.read_bytes()

    def around(operation, perform):
        opened[operation.path] += operation.name == "open"
        return perform()

    with intercepted(path, around):
        assert_exact(relume.load(path), state)
    # Once for the header, once for the data, and once more for direct I/O.
    assert opened[str(file)] in (2, 3)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_few_of_many_files_are_open_at_once_and_none_after_a_read_or_a_failure(path):
    def save(rank, group):
        relume.save(path, {f"w{rank}": np.full(9, rank)}, group=group)

    def count_open():
        folder, links = "/proc/self/fd", []
        for name in os.listdir(folder):
            with suppress(FileNotFoundError):  # It was closed after the listing.
                links.append(os.readlink(f"{folder}/{name}"))
        return sum(link.startswith(str(path)) for link in links)

    def around(operation, perform):
        if reads_data(operation):
            counts.append(count_open())
        return perform()

    Job(40).run(save)
    counts = []
    with intercepted(path, around):
        checkpoint = relume.open(path)
        assert len(checkpoint.read()) == len(data_files(path)) == 40
    assert 1 <= max(counts) <= 10 and count_open() == 0
    with intercepted(path, refusing(reads_data, errno.EIO)), pytest.raises(OSError) as caught:
        checkpoint.verify()
    assert caught.value.errno == errno.EIO and count_open() == 0
