"""A private network for servers that listen on every interface, as TensorFlow's and torchrun's."""

import shutil
import subprocess

import pytest


def loopback_only():
    """Give the start of a command that runs the rest with only loopback, or skip the test."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("it needs unshare and ip, to keep the job's servers off the network")
    return prefix
