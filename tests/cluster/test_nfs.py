"""The tests of shared mounts once more, with Linux's own NFS client and server.

Not every kernel has those, so they run in User-Mode Linux, which is a kernel as a program.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import mounts

TESTS = Path(__file__).parents[1]


def test_shared_mounts_on_real_nfs(tmp_path):
    kernel = shutil.which("linux.uml")
    if not kernel or not all(map(shutil.which, ["ip", "modprobe"])):
        pytest.skip("needs Debian's user-mode-linux, iproute2 and kmod")
    inner = [
        sys.executable,
        "-m",
        "pytest",
        TESTS / "cluster/test_shared_mounts.py",
        "-q",
        "--color=no",
    ]
    # The guest is too slow for torch.
    inner += ["-k", "not fsdp2", "-p", "no:cacheprovider", f"--basetemp={mounts.EXPORT}/tests"]
    work = tmp_path / "work"
    work.write_text(f'TMPDIR=/run {shlex.join(map(str, inner))}\necho "status $?"\n')
    command = [kernel, "mem=1G", "rootfstype=hostfs", "rootflags=/", "ro", "quiet"]
    command += ["con=null", "con0=null,fd:1", f"uml_dir={tmp_path}"]
    command += [f"init={TESTS}/support/nfs_guest.sh", f"WORK={work}", "RELUME_TEST_NFS=1"]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        ) as guest,
    ):
        try:
            printed = guest.communicate(timeout=380)[0].decode(errors="replace")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(guest.pid, signal.SIGKILL)
    if "the guest has started" not in printed:
        pytest.skip(f"User-Mode Linux does not start here: {(log.read_text() + printed)[-500:]}")
    assert "status 0" in printed and "skipped" not in printed, printed
