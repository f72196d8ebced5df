"""Every built-in backend conforms, and so does the example, as installed."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import relume_conformance
from relume_conformance._runner import Worker, plan

SEED, EXAMPLES = 0, 10
# TensorFlow's server listens on every interface, so it gets a network that has only loopback.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_tf_conforms():
    if shutil.which("unshare") and not subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        command = [Path(sys.executable).with_name("relume"), "conformance", "tf"]
        options = [f"--seed={SEED}", f"--examples={EXAMPLES}"]
        assert subprocess.run([*LOOPBACK_ONLY, *command, *options]).returncode == 0
        return
    with closing(Worker()) as worker:
        results = [worker.run(task) for task in plan("tf", SEED, EXAMPLES) if task.role != "group"]
    assert [result.details() for result in results if result.failed] == []
    pytest.skip("all but the group conforms; that needs unshare and ip, to stay off the network")


@pytest.mark.parametrize("name", ["safetensors", "jax_orbax", "pickle", "torch_fsdp", "hdf5"])
def test_the_backend_conforms(name):
    assert relume_conformance.main([name], seed=SEED, examples=EXAMPLES) == 0
