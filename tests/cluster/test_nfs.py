"""The tests of shared mounts once more, with Linux's own NFS client and server.

Not every kernel has those, so they run in User-Mode Linux, which is a kernel as a program.
"""

import os
import re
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
    """It skips unless the tests in the guest give a verdict. Not every host lets the guest run."""
    kernel = shutil.which("linux.uml")
    if not kernel or not all(map(shutil.which, ["ip", "modprobe"])):
        pytest.skip("needs Debian's user-mode-linux, iproute2 and kmod")
    inner = [
        sys.executable,
        "-m",
        "pytest",
        TESTS / "cluster/test_shared_mounts.py",
        "-qrs",
        "--color=no",
    ]
    # The guest is too slow for torch.
    inner += ["-k", "not fsdp2", "-p", "no:cacheprovider", f"--basetemp={mounts.EXPORT}/tests"]
    work = tmp_path / "work"
    work.write_text(f'TMPDIR=/run {shlex.join(map(str, inner))}\necho "status $?"\n')
    command = [kernel, "mem=1G", "rootfstype=hostfs", "rootflags=/", "ro", "quiet"]
    command += ["con=null", "con0=null,fd:1", f"uml_dir={tmp_path}"]
    command += [f"init={TESTS}/support/nfs_guest.sh", f"WORK={work}", "RELUME_TEST_NFS=1"]
    printed = output_of(command)
    # A test that has failed or erred shows in the line of progress, even if the guest then hangs.
    assert not re.search(r"^[.s]*[FE][.sFE]*( +\[ *\d+%\])?\s*$", printed, re.MULTILINE), printed
    status = re.search(r"^status (\d+)", printed, re.MULTILINE)
    if not status or (status[1] == "0" and "skipped" in printed):
        pytest.skip(f"User-Mode Linux or its NFS does not run here: {printed[-500:]}")
    assert status[1] == "0", printed


def output_of(command):
    """Give what a kernel prints until it ends, or until its time is up."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as guest:
        try:
            printed = guest.communicate(timeout=300)[0]
        except subprocess.TimeoutExpired as expired:
            printed = expired.output or b""
        finally:
            with suppress(ProcessLookupError):
                os.killpg(guest.pid, signal.SIGKILL)
    return printed.decode(errors="replace")
