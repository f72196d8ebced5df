"""Preemption of real processes that have DataLoader workers."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import relume
from loopback import loopback_only

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests" / "support" / "preempted_training.py"
PATIENCE = 200


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def ids(folder, kind):
    return [int(file.name.partition("-")[2]) for file in folder.glob(f"{kind}-*")]


@contextmanager
def training(folder, context, scene, launcher=(sys.executable,)):
    """Give a job once its loop is under way. At the end, none of its processes may be left."""
    command = [*launcher, PROGRAM, folder, context, scene]
    with open(folder / "log", "w") as log:
        job = subprocess.Popen(command, stderr=log, cwd=folder, start_new_session=True)
    try:
        wait_until(lambda: ids(folder, "ready") or job.poll() is not None)
        assert len(ids(folder, "worker")) == 2, (folder / "log").read_text()
        yield job
        job.wait(PATIENCE)
        wait_until(lambda: not any(map(is_alive, ids(folder, "worker") + ids(folder, "ready"))))
    finally:
        for pid in filter(is_alive, [job.pid, *ids(folder, "ready"), *ids(folder, "worker")]):
            os.kill(pid, signal.SIGKILL)
        job.wait()


def torchrun(*options):
    """Its store listens on every interface, so it gets a network that has only loopback."""
    address = "--master-addr=127.0.0.1", "--master-port=29500", "--local-addr=127.0.0.1"
    return *loopback_only(), sys.executable, "-m", "torch.distributed.run", *address, *options


def assert_saved(folder):
    log = (folder / "log").read_text()
    assert relume.Run(folder / "run").steps() == [1], log
    assert relume.load(folder / "run" / "step-1")["seen"] == [*range(2, 12)]
    assert "DataLoader" not in log


def test_a_signal_to_torchrun(tmp_path):
    with training(tmp_path, "fork", "plain", torchrun()) as job:
        job.terminate()
    assert_saved(tmp_path)


def test_a_signal_to_every_process_under_torchrun_with_the_manuals_options(tmp_path):
    page = (ROOT / "docs/how-to/preemption.md").read_text()
    options = re.search(r"^torchrun (.*) train.py$", page, re.M)[1].split()
    assert len(options) == 2
    with training(tmp_path, "spawn", "persistent", torchrun(*options)) as job:
        for pid in [*ids(tmp_path, "worker"), job.pid]:
            os.kill(pid, signal.SIGUSR1)
    assert_saved(tmp_path)


@pytest.mark.parametrize(
    ("context", "scene"), [("fork", "persistent"), ("forkserver", "after resume")]
)
def test_a_signal_to_the_process_group(tmp_path, context, scene):
    with training(tmp_path, context, scene) as job:
        os.killpg(job.pid, signal.SIGTERM)
    assert job.returncode == 0
    assert_saved(tmp_path)


def test_a_signal_to_the_group_spares_workers_that_were_forked_before_the_run(tmp_path):
    with training(tmp_path, "fork", "before the run") as job:
        os.killpg(job.pid, signal.SIGTERM)
    assert job.returncode == 0 and relume.load(tmp_path / "run")["seen"] == [*range(2, 12)]


def test_ctrl_c_ends_the_job(tmp_path):
    with training(tmp_path, "fork", "plain") as job:
        os.killpg(job.pid, signal.SIGINT)
    assert job.returncode == -signal.SIGINT


def test_a_stuck_worker_does_not_outlive_a_killed_parent(tmp_path):
    with training(tmp_path, "fork", "stuck") as job:
        job.kill()
    assert job.returncode == -signal.SIGKILL


def test_a_stuck_worker_does_not_hold_up_the_exit(tmp_path):
    with training(tmp_path, "fork", "stuck") as job:
        (tmp_path / "finish").touch()
    assert job.returncode == 0 and "DataLoader" not in (tmp_path / "log").read_text()


SLURM = {
    "srun": """trap 'echo saved >> calls; exit 1' USR1
echo $$ > step; mv step step-id; while :; do sleep 0.05; done""",
    "scancel": 'echo scancel "$@" >> calls; kill -USR1 "$(cat step-id)"',
    "scontrol": 'if [ "$1" = show ]; then echo localhost; else echo scontrol "$@" >> calls; fi',
}


def test_the_manuals_slurm_script_requeues_only_after_the_save(tmp_path):
    page = (ROOT / "docs/how-to/preemption.md").read_text()
    [script] = re.findall(r"^#!/bin/bash.*?(?=^```)", page, re.M | re.S)
    for name, text in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=variables, process_group=0)
    try:
        wait_until((tmp_path / "step-id").exists)
        job.send_signal(signal.SIGUSR1)
        job.wait(PATIENCE)
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == ["scancel --signal=USR1 7", "saved", "scontrol requeue 7"]
